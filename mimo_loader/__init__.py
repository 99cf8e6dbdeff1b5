"""Load data for multimodal models whose modules have different data-parallel sizes.

The stream of samples is a pure function of data, seed and position; the layout only cuts it.
One sample passes through these stages, each a module or package here:

    order     position -> sample id
    plan      sample ids -> micro-batches
    layout    micro-batch -> this rank's share
    sources   sample id -> conversation
    prepare   conversation -> tensors
    workers   run the above ahead of the trainer, in order
    loader    what the trainer holds
"""

import importlib
from typing import TYPE_CHECKING, Any

from .config import DatasetConfig, LoaderConfig, OrderConfig, WorkerConfig
from .errors import AlignmentError, ConfigError, DataError, MimoLoaderError, StateError, WorkerError
from .layout import Layout, ModuleParallelism
from .sampler import CanonicalGroupBatchSampler

if TYPE_CHECKING:
    from .horizon import probe_horizon
    from .loader import Batch, MimoLoader

__all__ = [
    "AlignmentError",
    "Batch",
    "CanonicalGroupBatchSampler",
    "ConfigError",
    "DataError",
    "DatasetConfig",
    "Layout",
    "LoaderConfig",
    "MimoLoader",
    "MimoLoaderError",
    "ModuleParallelism",
    "OrderConfig",
    "StateError",
    "WorkerConfig",
    "WorkerError",
    "probe_horizon",
]

# These need torch, which the sampler and the configs do without.
_LATE = {"Batch": ".loader", "MimoLoader": ".loader", "probe_horizon": ".horizon"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name], __name__), name)
