"""A run's datasets, joined end to end. A sample id counts rows through all of them."""

import bisect
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..config import LoaderConfig, datasets_of
from ..errors import ConfigError
from ..storage.cache import Cache
from ..storage.files import ByteCount
from ..storage.rows import BlockCache
from .dataset import Dataset, Resolved, SharedResources


class Resolution(NamedTuple):
    """All that opening a run's data has looked up."""

    here: str  # the working directory
    datasets: Sequence[Resolved]


class Catalog:
    """Threads may share one. With another's `resolution`, it opens just what that one has found."""

    def __init__(self, config: LoaderConfig, source: Any, resolution: Resolution | None = None) -> None:
        if source is not None and len(datasets_of(config)) > 1:
            raise ConfigError("source= replaces one dataset, and the config blends several; save it to a path.")
        self.cache, self.blocks = Cache(config.cache_dir), BlockCache(config.workers.block_cache_bytes)
        self.bytes_read = ByteCount()
        here = resolution.here if resolution else os.getcwd()
        resolved: Sequence[Resolved | None] = resolution.datasets if resolution else [None] * len(datasets_of(config))
        shared = SharedResources(config, self.cache, self.blocks, self.bytes_read, here)
        pairs = zip(datasets_of(config), resolved, strict=True)
        self.datasets = [Dataset(dataset, source, shared, found) for dataset, found in pairs]
        self.resolution = Resolution(here, [dataset.resolved for dataset in self.datasets])
        *self.first_ids, self.rows = itertools.accumulate((dataset.rows for dataset in self.datasets), initial=0)

    @functools.cached_property
    def modalities(self) -> set[str]:
        """Those that a dataset has a column for, or has in its first row."""
        return {name for d in self.datasets for name in (*d.adapter.media_columns, *d.adapter.first_modalities)}

    def number_of(self, sample_id: int) -> int:
        """Which dataset holds a sample."""
        return bisect.bisect_right(self.first_ids, sample_id) - 1

    def locate(self, sample_id: int) -> tuple[Dataset, int]:
        """The dataset that holds a sample, and its row there."""
        number = self.number_of(sample_id)
        return self.datasets[number], sample_id - self.first_ids[number]
