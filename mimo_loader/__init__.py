"""Load data for multimodal models whose modules have different data-parallel sizes.

The stream of samples is a pure function of data, seed and position; the layout only cuts it.
`order`, `plan`, `workers` and `loader` decide which samples a rank gets, and a `SampleSource` makes them.
Start with `help(MimoLoader)` to use it, or with docs/architecture.md to change it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .config import DatasetConfig, LoaderConfig, OrderConfig, WorkerConfig
from .errors import AlignmentError, ConfigError, DataError, MimoLoaderError, StateError, WorkerError
from .layout import Layout, ModuleParallelism
from .sampler import CanonicalGroupBatchSampler

if TYPE_CHECKING:
    from .loader import Batch, MimoLoader
    from .loader.opening import probe_horizon
    from .models.own_family import ImageFamily

__all__ = [
    "AlignmentError",
    "Batch",
    "CanonicalGroupBatchSampler",
    "ConfigError",
    "DataError",
    "DatasetConfig",
    "ImageFamily",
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
_LATE = {
    "Batch": ".loader",
    "ImageFamily": ".models.own_family",
    "MimoLoader": ".loader",
    "probe_horizon": ".loader.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name], __name__), name)
