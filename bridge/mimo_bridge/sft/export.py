"""Saves the trained model for `from_pretrained`. Weights go to the first rank's CPU memory, one at a time."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader.common import patched

from . import pretrained
from .groups import owned_weights
from .options import TrainOptions
from .trainer import Trainer
from .tuning import merge_adapters


def export(options: TrainOptions, trainer: Trainer, processor: Any) -> None:
    """All ranks must call it, and train no further, since their adapters are merged."""
    own: dict[str, torch.nn.Parameter] = {}
    for chunk in trainer.chunks:
        if options.lora:
            merge_adapters(chunk)
        own |= {name: weight for name, weight in owned_weights(chunk).items() if ".lora_" not in name}
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    group: Any = dist.new_group(backend="gloo")  # NCCL would take the weights through GPU memory
    names_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names_by_rank, list(own), group)
    if dist.get_rank():
        for weight in own.values():
            dist.send(weight.detach().to("cpu", dtype).contiguous(), 0, group)
        return
    # A tower that had no module stays as it was.
    model, unread = pretrained.load(str(options.hf_model), dtype, _report_every_unread_weight)
    for rank, names in enumerate(names_by_rank):
        for name in names:
            weight = model.get_parameter(name)
            arrived = own[name].detach().to("cpu", dtype) if rank == 0 else torch.empty(weight.shape, dtype=dtype)
            if rank:
                dist.recv(arrived, rank, group)
            weight.data = arrived
    _save_whole(model, unread, str(options.hf_model), str(options.output_dir))
    processor.save_pretrained(options.output_dir)
    print(f"Saved the model to {options.output_dir}.", flush=True)


def _report_every_unread_weight(model: Any) -> None:
    model._keys_to_ignore_on_load_unexpected = set()


def _save_whole(model: Any, unread: set[str], source: str, folder: str) -> None:
    """With the source's weights that transformers does not load, such as Qwen3.5's MTP head and Omni's talker."""
    from safetensors import safe_open
    from transformers import AutoConfig, modeling_utils
    from transformers.utils import cached_file

    copied: dict[str, Any] = {}
    for file in Path(cached_file(source, "config.json")).parent.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            copied |= {name: stored.get_tensor(name).clone() for name in unread.intersection(stored.keys())}
    # They join once the model's own weights have their stored names again, since that renaming would spoil theirs.
    whole, rename = AutoConfig.from_pretrained(source), modeling_utils.revert_weight_conversion
    with patched(modeling_utils, "revert_weight_conversion", lambda *arguments: copied | rename(*arguments)):
        model.save_pretrained(folder)
    if hasattr(whole, "thinker_config"):
        whole.thinker_config, whole.dtype = model.config, model.dtype
        whole.save_pretrained(folder)
        voices = cached_file(source, "spk_dict.pt", _raise_exceptions_for_missing_entries=False)
        if voices:
            Path(folder, "spk_dict.pt").write_bytes(Path(voices).read_bytes())
