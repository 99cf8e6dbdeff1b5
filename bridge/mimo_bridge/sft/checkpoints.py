"""Weights and optimizer moments under their names in the unsplit model, so that any layout loads them."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader import MimoLoader, StateError
from mimo_loader.common.atomic import atomic_write
from mimo_loader.config import global_batch_size
from mimo_loader.layout import LANGUAGE, Role
from mimo_loader.loader.saved_states import iteration_name, saved_iterations

from .groups import ModelChunk, split_dim
from .options import TrainOptions
from .summary import Summary, write_summary

Moments = dict[Any, dict[str, torch.Tensor]]  # the optimizer's, by weight


def save(
    options: TrainOptions, iteration: int, chunks: Sequence[ModelChunk], moments: Moments, loader: MimoLoader
) -> None:
    folder, layout, config = str(options.checkpoint_dir), loader.layout, loader.config
    for chunk in chunks:
        if name := _file_of(chunk.role):
            tensors = {key: {"weight": weight.data, **moments.get(weight, {})} for key, weight in chunk.weights.items()}
            split = {key: dim for key, weight in chunk.weights.items() if (dim := split_dim(weight)) is not None}
            with atomic_write(Path(folder, iteration_name(iteration), name)) as out:
                torch.save({"tensors": tensors, "split": split}, out)
    dist.barrier()
    if loader.role.rank:
        return
    loader.save_state(folder, iteration)
    files = [name for rank in range(layout.world_size) for role in layout.roles(rank) if (name := _file_of(role))]
    sizes = config.micro_batch_size, global_batch_size(config)
    write_summary(folder, Summary(iteration, files, *sizes, _adapter_sizes(options)))
    if options.most_recent_k:  # only now, so that a whole checkpoint exists at every moment
        for old in [saved for saved in saved_iterations(folder) if saved <= iteration][: -options.most_recent_k]:
            shutil.rmtree(Path(folder, iteration_name(old)))


def load(folder: str, summary: Summary, options: TrainOptions, chunks: Sequence[ModelChunk], moments: Moments) -> None:
    if summary.lora != _adapter_sizes(options):
        flags = "--lora --lora-dim {} --lora-alpha {:g}".format(*summary.lora) if summary.lora else "no --lora"
        raise StateError(
            f"The checkpoint in {folder} was written with {flags}; resume it so, also for an export. To train "
            "otherwise, start a new run from that export."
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
