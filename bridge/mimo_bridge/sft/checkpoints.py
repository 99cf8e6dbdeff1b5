"""Saves the model: as a checkpoint, or for `from_pretrained`.

A checkpoint has weights and optimizer moments under their names in the unsplit model, so that any layout loads them.
That of a DPO run also has the reference's value of each weight that has learnt.
For an export, weights go to the first rank's CPU memory, one at a time.
"""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader import MimoLoader, StateError
from mimo_loader.common import patched
from mimo_loader.common.atomic import atomic_write
from mimo_loader.config.derived import global_batch_size
from mimo_loader.layout import LANGUAGE, Role
from mimo_loader.loader.saved_states import iteration_name, saved_iterations

from . import pretrained
from .groups import ModelChunk, owned_weights, split_dim
from .options import TrainOptions
from .summary import Summary, write_summary
from .trainer import Trainer
from .tuning import merge_adapters

Moments = dict[Any, dict[str, torch.Tensor]]  # the optimizer's, by weight


def save(options: TrainOptions, iteration: int, trainer: Trainer, moments: Moments, loader: MimoLoader) -> None:
    folder, layout, config = str(options.checkpoint_dir), loader.layout, loader.config
    for chunk in trainer.chunks:
        if name := _file_of(chunk.role):
            tensors = {key: {"weight": weight.data, **moments.get(weight, {})} for key, weight in chunk.weights.items()}
            for key, weight in chunk.weights.items():
                if weight in trainer.reference:
                    tensors[key]["reference"] = trainer.reference[weight]
            split = {key: dim for key, weight in chunk.weights.items() if (dim := split_dim(weight)) is not None}
            with atomic_write(Path(folder, iteration_name(iteration), name)) as out:
                torch.save({"tensors": tensors, "split": split}, out)
    dist.barrier()
    if loader.role.rank:
        return
    loader.save_state(folder, iteration)
    files = [name for rank in range(layout.world_size) for role in layout.roles(rank) if (name := _file_of(role))]
    sizes = config.micro_batch_size, global_batch_size(config)
    summary = Summary(iteration, files, *sizes, _adapter_sizes(options), config.objective, options.hyperparameters)
    write_summary(folder, summary)
    if options.most_recent_k:  # only now, so that a whole checkpoint exists at every moment
        for old in [saved for saved in saved_iterations(folder) if saved <= iteration][: -options.most_recent_k]:
            shutil.rmtree(Path(folder, iteration_name(old)))


def load(
    folder: str,
    summary: Summary,
    options: TrainOptions,
    chunks: Sequence[ModelChunk],
    moments: Moments,
    reference: dict[Any, torch.Tensor] | None = None,
) -> None:
    """Into the chunks, `moments` and, for a DPO run, `reference`."""
    if summary.lora != _adapter_sizes(options):
        flags = "--lora --lora-dim {} --lora-alpha {:g}".format(*summary.lora) if summary.lora else "no --lora"
        raise StateError(
            f"The checkpoint in {folder} was written with {flags}; resume it so, also for an export. To train "
            "otherwise, start a new run from that export."
        )
    if (summary.objective == "preference") != (reference is not None):
        raise StateError(
            f"The checkpoint in {folder} was written with --objective {summary.objective}; resume it so, also for an "
            "export. To train otherwise, start a new run from that export."
        )
    shards, split = _open(folder, summary)
    for chunk in chunks:
        for key, weight in chunk.weights.items():
            names = shards[key][0] if shards[key] else ()
            values = {name: _own_shard([s[name] for s in shards[key]], split.get(key), chunk) for name in names}
            if "weight" not in values or values["weight"].shape != weight.shape:
                raise StateError(
                    f"The checkpoint in {folder} has no weight {key} of shape {list(weight.shape)}; resume with the "
                    "model, processor and seq_length that wrote it."
                )
            weight.data.copy_(values.pop("weight"))
            if reference is not None and "reference" in values:
                reference[weight] = values.pop("reference").to(weight.device, copy=True).contiguous()
            if values and weight.requires_grad:
                moments[weight] = {k: v.to(weight.device if v.ndim else "cpu", copy=True) for k, v in values.items()}


def _adapter_sizes(options: TrainOptions) -> list[float] | None:
    return list(options.adapter_sizes) if options.lora else None


def _file_of(role: Role) -> str | None:
    """The file that a rank writes, unless another holds the same weights."""
    if role.dp_rank or role.cp_rank or (role.tp_rank and role.module != LANGUAGE):
        return None
    return f"{role.module}_pp{role.pp_rank}_tp{role.tp_rank}.pt"


def _open(folder: str, summary: Summary) -> tuple[dict[str, list[dict[str, torch.Tensor]]], dict[str, int]]:
    """Each weight's shards, mapped and not yet read, and the dimension along which they join."""
    shards: dict[str, list[dict[str, torch.Tensor]]] = defaultdict(list)
    split: dict[str, int] = {}
    for name in summary.files:
        path = Path(folder, iteration_name(summary.iteration), name)
        try:
            stored = torch.load(path, map_location="cpu", mmap=True)
        except (OSError, RuntimeError) as error:
            raise StateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
        split |= stored["split"]
        for key, tensors in stored["tensors"].items():
            shards[key].append(tensors)
    return shards, split


def _own_shard(shards: list[torch.Tensor], dim: int | None, chunk: ModelChunk) -> torch.Tensor:
    if dim is None or shards[0].ndim == 0:
        return shards[0]
    return torch.cat(shards, dim).chunk(chunk.groups.tp.size(), dim)[chunk.role.tp_rank]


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
        if voices := cached_file(source, "spk_dict.pt", _raise_exceptions_for_missing_entries=False):
            Path(folder, "spk_dict.pt").write_bytes(Path(voices).read_bytes())
