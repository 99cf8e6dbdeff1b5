"""A checkpoint folder's `latest.json`, and the batch sizes that a resumed run takes from it."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from mimo_loader import LoaderConfig, StateError
from mimo_loader.cli.flags import Settings
from mimo_loader.common.atomic import atomic_write
from mimo_loader.config import global_batch_size
from mimo_loader.loader.saved_states import read_state
from mimo_loader.plan.state_format import check_whole

logger = logging.getLogger("mimo_loader")
_VERSION = 2
_LATEST = "latest.json"  # written last, so it never names a checkpoint that is not whole


class Summary(NamedTuple):
    """Version 1 has only the first two."""

    iteration: int
    files: list[str]
    micro_batch_size: int | None = None
    global_batch_size: int | None = None
    lora: list[float] | None = None  # its rank and alpha


def read_summary(folder: str) -> Summary | None:
    path = Path(folder) / _LATEST
    if not path.exists():
        return None
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if (version := stored.pop("version")) not in range(1, _VERSION + 1):
            raise ValueError(f"it has version {version}, and this release reads up to {_VERSION}")
        return Summary(**stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StateError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def write_summary(folder: str, summary: Summary) -> None:
    with atomic_write(Path(folder) / _LATEST) as out:
        out.write(json.dumps({"version": _VERSION, **summary._asdict()}).encode())


def with_saved_sizes(settings: Settings, folder: str | None) -> LoaderConfig:
    """The config, with the checkpoint's global batch size unless the user has given one."""
    config, grid, summary = settings.config, settings.layout.grid_size, read_summary(folder) if folder else None
    if not folder or not summary:
        return config
    saved = summary.global_batch_size or _mean_global_batch(folder, summary.iteration)
    if config.global_batch_size is None and saved:
        sizes = [config.micro_batch_size]
        if not settings.has_micro_batch:
            sizes = [size for size in (config.micro_batch_size, grid) if saved % size == 0]
            if summary.micro_batch_size in sizes:  # a run goes on as it was where it can
                sizes = [summary.micro_batch_size]
        if sizes and saved % sizes[0] == 0:
            return dataclasses.replace(config, micro_batch_size=sizes[0], global_batch_size=saved)
    if saved != global_batch_size(config) and os.environ.get("RANK", "0") == "0":
        logger.warning(
            "The global batch size changes from %s to %d, because %s. The stream goes on, but the losses will differ "
            "from the run's.",
            saved or "several earlier ones",
            global_batch_size(config),
            _reason(settings, saved),
        )
    return config


def _mean_global_batch(folder: str, iteration: int) -> int | None:
    """Version 1 does not record it, but a run that never changed it shows it."""
    state = read_state(folder, iteration)
    check_whole(state)
    size, rest = divmod(state["consumed_samples"], iteration)
    return None if rest else size


def _reason(settings: Settings, saved: int | None) -> str:
    if settings.config.global_batch_size:
        return "global_batch_size says so"
    if not saved:
        return "the checkpoint does not tell the last; pass --global-batch-size"
    if saved % settings.layout.grid_size:
        return f"this layout's grid of {settings.layout.grid_size} does not divide it; choose DP sizes that do"
    return f"micro_batch_size={settings.config.micro_batch_size} does not divide it; choose one that does"
