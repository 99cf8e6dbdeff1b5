"""Saves the trained model for `from_pretrained`. Weights go to the first rank's CPU memory, one at a time."""

from typing import Any

import torch
import torch.distributed as dist

from . import pretrained
from .groups import owned_weights
from .options import TrainOptions
from .trainer import Trainer
from .tuning import merge_adapters


def export(options: TrainOptions, trainer: Trainer, processor: Any) -> None:
    """All ranks must call it, and train no further, since their adapters are merged."""
    own: dict[str, torch.nn.Parameter] = {}
    for piece in trainer.pieces:
        if options.lora:
            merge_adapters(piece)
        own |= {name: weight for name, weight in owned_weights(piece).items() if ".lora_" not in name}
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    group: Any = dist.new_group(backend="gloo")  # NCCL would take the weights through GPU memory
    names_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names_by_rank, list(own), group)
    if dist.get_rank():
        for weight in own.values():
            dist.send(weight.detach().to("cpu", dtype).contiguous(), 0, group)
        return
    model = pretrained.load(str(options.hf_model), dtype)  # a tower that had no module stays as it was
    for rank, names in enumerate(names_by_rank):
        for name in names:
            weight = model.get_parameter(name)
            arrived = own[name].detach().to("cpu", dtype) if rank == 0 else torch.empty(weight.shape, dtype=dtype)
            if rank:
                dist.recv(arrived, rank, group)
            weight.data = arrived
    model.save_pretrained(options.output_dir)
    processor.save_pretrained(options.output_dir)
    print(f"Saved the model to {options.output_dir}.", flush=True)
