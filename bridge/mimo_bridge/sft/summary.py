"""What a checkpoint notes of its run, and the batch sizes that a resumed run takes from that."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from mimo_loader import ConfigError, LoaderConfig, StateError
from mimo_loader.cli.flags import Settings, flag_name
from mimo_loader.common.atomic import atomic_write
from mimo_loader.loader.saved_states import iteration_name, read_state, saved_iterations
from mimo_loader.plan.state import upgrade

from .options import TrainOptions

logger = logging.getLogger("mimo_loader")
_VERSION = 3
_LATEST = "latest.json"  # written last, so it never names a checkpoint that is not whole
_OWN = "summary.json"  # the same in each iteration's folder, for a run that goes back to it


class Summary(NamedTuple):
    iteration: int
    files: list[str]
    micro_batch_size: int | None = None
    global_batch_size: int | None = None
    lora: list[float] | None = None  # its rank and alpha
    objective: str = "sft"  # the only one before version 3
    hyperparameters: dict[str, Any] | None = None  # only to tell a resumed run what it changes


def read_summary(folder: str) -> Summary | None:
    """Of a run's folder, or of one iteration's."""
    path = next((own for name in (_LATEST, _OWN) if (own := Path(folder, name)).exists()), None)
    if not path:
        return None
    try:
        return Summary(**_upgraded(json.loads(path.read_bytes()), folder))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def write_summary(folder: str, summary: Summary) -> None:
    for path in (Path(folder, iteration_name(summary.iteration), _OWN), Path(folder, _LATEST)):
        with atomic_write(path) as out:
            out.write(json.dumps({"version": _VERSION, **summary._asdict()}).encode())


def run_folder(folder: str, summary: Summary) -> str:
    """That holds the folder of the iteration whose summary was read from `folder`."""
    if Path(folder, _LATEST).exists():
        return folder
    path, name = Path(folder).resolve(), iteration_name(summary.iteration)
    if path.name != name:
        raise StateError(
            f"{folder} holds iteration {summary.iteration}, and loads only under the name {name}; rename it."
        )
    return str(path.parent)


def with_saved_sizes(settings: Settings, summary: Summary, options: TrainOptions) -> LoaderConfig:
    """The config, with the checkpoint's global batch size unless the user has given one."""
    config, grid, saved = settings.config, settings.layout.grid_size, summary.global_batch_size
    if given := config.global_batch_size:
        if saved not in (None, given) and os.environ.get("RANK", "0") == "0":
            logger.warning("The global batch size changes from %d to %d, as global_batch_size says.", saved, given)
        return config
    sizes = [config.micro_batch_size] if "micro_batch_size" in settings.given else [config.micro_batch_size, grid]
    if saved and (fitting := [size for size in sizes if saved % size == 0]):
        # A run goes on as it was where it can.
        size = next((size for size in fitting if size == summary.micro_batch_size), fitting[0])
        return dataclasses.replace(config, micro_batch_size=size, global_batch_size=saved)
    if options.train_iters != 0:
        raise ConfigError(
            f"The run in {options.resumed_folder} cannot keep its global batch size: {_reason(settings, saved)}."
        )
    return config


def warn_of_changes(summary: Summary, options: TrainOptions) -> None:
    """A flag that is left out at a resume goes back to its default, which is easy to miss."""
    if options.train_iters != 0 and os.environ.get("RANK", "0") == "0":
        for name, saved in (summary.hyperparameters or {}).items():
            if saved != (now := options.hyperparameters[name]):
                logger.warning("%s was %s before this resume, and is now %s.", flag_name(name), saved, now)


def _upgraded(stored: dict[str, Any], folder: str) -> dict[str, Any]:
    """The fields of today's version."""
    if (version := stored.pop("version")) not in range(1, _VERSION + 1):
        raise ValueError(f"it has version {version}, and this release reads up to {_VERSION}")
    # Version 1 has no batch sizes, but the loader state of a run that never changed its global batch shows that one.
    if version == 1 and stored["iteration"] in saved_iterations(folder):
        state = upgrade(read_state(folder, stored["iteration"]))
        size, rest = divmod(state.consumed, stored["iteration"])
        stored["global_batch_size"] = None if rest else size
    return stored


def _reason(settings: Settings, saved: int | None) -> str:
    if not saved:
        return "it has had several, or has lost its loader state, so the last is not known. Pass --global-batch-size"
    grid, micro = settings.layout.grid_size, settings.config.micro_batch_size
    divisor = f"the least common multiple of the DP sizes, {grid}," if saved % grid else f"micro_batch_size={micro}"
    return f"{divisor} does not divide {saved}. Choose sizes that do, or change it with --global-batch-size"
