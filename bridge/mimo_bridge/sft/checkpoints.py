"""Weights and optimizer moments under their names in the unsplit model, so that any layout loads them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader import MimoLoader, StateError
from mimo_loader.common.atomic import atomic_write
from mimo_loader.layout import LANGUAGE, Role
from mimo_loader.loader.saved_states import iteration_name

from .trainer import Trainer

_VERSION = 1
_LATEST = "latest.json"  # written last, so it never names a checkpoint that is not whole


def latest(folder: str) -> dict[str, Any] | None:
    path = Path(folder) / _LATEST
    if not path.exists():
        return None
    try:
        summary = json.loads(path.read_bytes())
        if summary["version"] != _VERSION:
            raise ValueError(f"it has version {summary['version']}, and this release reads {_VERSION}")
    except (ValueError, KeyError, TypeError) as error:
        raise StateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    return summary


def file_of(role: Role) -> str | None:
    """The file that a rank writes, unless another holds the same weights."""
    if role.dp_rank or role.cp_rank or (role.tp_rank and role.module != LANGUAGE):
        return None
    return f"{role.module}_pp{role.pp_rank}_tp{role.tp_rank}.pt"


def save(folder: str, iteration: int, trainer: Trainer, optimizer: Any, loader: MimoLoader) -> None:
    if name := file_of(trainer.role):
        tensors = {
            key: {"weight": weight.data, **(optimizer.state.get(weight, {}) if optimizer else {})}
            for key, weight in trainer.piece.weights.items()
        }
        split = {k: dim for k, weight in trainer.piece.weights.items() if (dim := _split_dim(weight)) is not None}
        with atomic_write(Path(folder, iteration_name(iteration), name)) as out:
            torch.save({"tensors": tensors, "split": split}, out)
    dist.barrier()
    if trainer.role.rank == 0:
        loader.save_state(folder, iteration)
        files = [file_of(loader.layout.role(rank)) for rank in range(loader.layout.world_size)]
        summary = {"version": _VERSION, "iteration": iteration, "files": list(filter(None, files))}
        with atomic_write(Path(folder) / _LATEST) as out:
            out.write(json.dumps(summary).encode())


def load(folder: str, summary: dict[str, Any], trainer: Trainer, optimizer: Any) -> None:
    shards: dict[str, list[dict[str, torch.Tensor]]] = defaultdict(list)
    split: dict[str, int] = {}
    for name in summary["files"]:
        path = Path(folder, iteration_name(summary["iteration"]), name)
        try:
            stored = torch.load(path, map_location="cpu", mmap=True)
        except (OSError, RuntimeError) as error:
            raise StateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
        split |= stored["split"]
        for key, tensors in stored["tensors"].items():
            shards[key].append(tensors)

    for key, weight in trainer.piece.weights.items():
        values = {
            name: _own_part([s[name] for s in shards[key]], split.get(key), trainer)
            for name in (shards[key] or [{}])[0]
        }
        if "weight" not in values or values["weight"].shape != weight.shape:
            raise StateError(
                f"The checkpoint in {folder} has no weight {key} of shape {list(weight.shape)}; resume with the "
                "model, processor and seq_length that wrote it."
            )
        weight.data.copy_(values.pop("weight"))
        if values and weight.requires_grad:
            optimizer.state[weight] = {
                k: v.to(weight.device if v.ndim else "cpu", copy=True) for k, v in values.items()
            }


def _own_part(shards: list[torch.Tensor], dim: int | None, trainer: Trainer) -> torch.Tensor:
    if dim is None or shards[0].ndim == 0:
        return shards[0]
    return torch.cat(shards, dim).chunk(trainer.groups.own.tp.size(), dim)[trainer.role.tp_rank]


def _split_dim(weight: Any) -> int | None:
    return weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None
