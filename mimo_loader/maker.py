"""What every worker holds: the opened datasets and the processor, which turn a sample id into a sample."""

import bisect
import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .config import LoaderConfig
from .errors import BadSample, ConfigError
from .prepare import images
from .prepare.chat import Sample
from .prepare.family import Size
from .prepare.processor import Processor, load_processor
from .sources.block_cache import BlockCache
from .sources.cache import Cache
from .sources.dataset import Dataset

Progress = Callable[[int], None]  # told the id of each sample that work starts on


class Task(Protocol):
    """Work for a `Maker`. It holds all that the result depends on, so any worker may run or repeat it."""

    @property
    def sample_ids(self) -> Sequence[int]: ...

    def run(self, maker: "Maker", progress: Progress) -> Any: ...

    def only(self, sample_id: int) -> "Task":
        """The same work for one of its samples."""

    def with_rows(self, maker: "Maker", progress: Progress) -> "Task":
        """The task, carrying whatever rows the maker's block cache serves."""


class Indexed(NamedTuple):
    """What the index says of a sample."""

    sizes: list[Size]
    length: int


class Timer:
    """Seconds by stage."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] += now - self._last  # type: ignore[assignment]
        self._last = now


class Maker:
    """The opened datasets, joined end to end, and the processor. Threads may share one."""

    def __init__(self, config: LoaderConfig, source: Any = None) -> None:
        if source is not None and len(config._datasets) > 1:
            raise ConfigError("source= replaces one dataset, and the config blends several; save it to a path.")
        self.config, self.source = config, source
        self.cache, self.blocks = Cache(config.cache_dir), BlockCache(config.workers.block_cache_bytes)
        self._bytes = _ByteCount()
        self.datasets = [
            Dataset(dataset, source, config, self.cache, self.blocks, self._bytes.add) for dataset in config._datasets
        ]
        self.first_ids = list(itertools.accumulate((d.rows for d in self.datasets[:-1]), initial=0))

    @functools.cached_property
    def processor(self) -> Processor:
        return load_processor(self.config.processor, self.config.processor_kwargs)

    def locate(self, sample_id: int) -> tuple[Dataset, int]:
        which = bisect.bisect_right(self.first_ids, sample_id) - 1
        return self.datasets[which], sample_id - self.first_ids[which]

    def describe(self, sample_id: int) -> str:
        dataset, row = self.locate(sample_id)
        return dataset.describe(row)

    def take_bytes_read(self) -> int:
        return self._bytes.take()

    def sample(
        self, sample_id: int, row: Any, timer: Timer, indexed: Indexed | None = None, open_images: bool = True
    ) -> tuple[Sample, list[tuple[Any, images.Header]]]:
        """A row's tokens, and its images with their headers. Without `open_images`, the index gives sizes."""
        dataset, number = self.locate(sample_id)
        conversation = dataset.adapter(row, len(indexed.sizes) if indexed else 0)
        found = [dataset.image(number, image) for image in conversation.images] if open_images else []
        headers = [images.read_header(image) for image in found]
        sizes = [header[:2] for header in headers] if open_images or not indexed else indexed.sizes
        timer.lap("read")
        sample = self.processor.chat.encode(conversation, sizes, self.config.seq_length)
        if indexed and indexed != (sizes, len(sample.ids)):
            raise BadSample(
                "stale index",
                f"it has {len(sample.ids)} tokens and images of {sizes}, not {indexed.length} and {indexed.sizes}",
            )
        timer.lap("tokenize")
        return sample, list(zip(found, headers, strict=True))


class _ByteCount:
    def __init__(self) -> None:
        self._count, self._lock = 0, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._count += count

    def take(self) -> int:
        with self._lock:
            count, self._count = self._count, 0
        return count
