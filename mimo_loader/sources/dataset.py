"""One dataset: its shards joined end to end, with rows fetched by number."""

import array
import bisect
import functools
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from ..config import DatasetConfig, LoaderConfig
from ..errors import BadSample, DataError
from ..hashing import digest
from .adapter import Adapter
from .block_cache import BlockCache
from .cache import Cache
from .files import Storage, redact
from .image_columns import IMAGE_COLUMNS, named_image_columns
from .image_files import EncodedImage, ImageFinder
from .in_memory import open_rows
from .locate import open_shards, with_preset
from .shard import Block, Shard

_SAMPLED_ROWS = 16  # in a fingerprint; part of the state format
_DETECTION_ROWS = 64


class Dataset:
    def __init__(
        self,
        config: DatasetConfig,
        source: Any,
        loader: LoaderConfig,
        cache: Cache,
        blocks: BlockCache,
        on_read: Callable[[int], None],
    ) -> None:
        config, storage = with_preset(config), Storage(config.storage_options, on_read)
        self.name = "the source" if source is not None else redact(str(config.path))
        found = open_shards(config, storage, cache) if source is None else [open_rows(source, self.name, storage)]
        self.shards = [shard for shard in found if shard.rows]
        if not self.shards:
            raise DataError(f"{self.name} has 0 rows, and at least 1 is needed; check that it is the right data.")
        *self._starts, self.rows = itertools.accumulate((shard.rows for shard in self.shards), initial=0)
        self._order, self._timeout, self._blocks = loader.order, loader.workers.timeout, blocks
        self._images = ImageFinder(config, storage)
        self.adapter = Adapter(config, self.name, self._examples(config))

    def row(self, number: int, omit: Collection[str] = ()) -> Any:
        """A row as its format gives it. The columns in `omit` may be left unread."""
        shard, local = self._locate(number)
        if not self._cached(shard):
            return shard.read(local, local + 1, omit).row(0)
        key, read = self.block_of(number, omit)
        return self._blocks.get(key, read).row(local - key[1])

    def reader(self) -> Callable[[int], Any]:
        """As `row`, for rows that are asked for in turn: it reads a block at a time."""
        held: dict[Any, Block] = {}

        def row(number: int) -> Any:
            key, read = self.block_of(number, ())
            if key[0].whole_blocks:
                return self.row(number)
            if key not in held:
                held.clear()
                held[key] = read()
            return held[key].row(self._locate(number)[1] - key[1])

        return row

    def block_of(self, number: int, omit: Collection[str]) -> tuple[tuple[Any, ...], Callable[[], Block]]:
        """The cache key of the block that holds a row, and how to read that block."""
        shard, local = self._locate(number)
        offset, size = number - local, self._order.block_size
        if size and not shard.whole_blocks:
            start, stop = number // size * size - offset, (number // size + 1) * size - offset
        else:
            after = bisect.bisect_right(self._own_blocks, number)
            start, stop = (edge - offset for edge in self._own_blocks[after - 1 : after + 1])
        start, stop = max(start, 0), min(stop, shard.rows)
        return (shard, start, tuple(omit)), lambda: shard.read(start, stop, omit)

    @property
    def cached(self) -> bool:
        """Whether its rows come through the block cache."""
        return self._cached(self.shards[0])

    @property
    def stored_blocks(self) -> int:
        """How many blocks it is read in."""
        return len(self._own_blocks) - 1 if self.shards[0].whole_blocks else len(self.block_starts())

    def block_starts(self) -> np.ndarray:
        size = self._order.block_size
        return np.arange(0, self.rows, size) if size else np.array(self._own_blocks[:-1])

    def image(self, number: int, image: Any) -> EncodedImage:
        return self._images.find(image, self._folder(self._locate(number)[0]))

    def describe(self, number: int) -> str:
        shard, local = self._locate(number)
        return f"{shard.name}, row {local}"

    @functools.cached_property
    def fingerprint(self) -> str:
        """Row count, shard sizes and a fixed sample of rows: never paths or file times."""
        sizes = [[shard.rows, shard.file and shard.file.size] for shard in self.shards]
        # A file's size stands for the images in it, which are costly to read.
        omit = self.adapter.image_columns if self.shards[0].file else ()
        content = functools.partial(self._content, omit=omit)
        return digest(sizes, [self._in_time(content, number) for number in self._spread(_SAMPLED_ROWS)])

    def identity(self) -> list[Any]:
        """Stricter than the fingerprint, and tied to this machine: the key of anything derived from it."""
        versions = [[s.name, s.file.stamp] if s.file else s.version for s in self.shards]
        if "" in versions:  # rows in memory have no stamp, so all of them are looked at
            versions = [self._content(number, (), whole_paths=True) for number in range(self.rows)]
        roots = [self._images.identity(folder) for folder in dict.fromkeys(map(self._folder, self.shards))]
        return [self.fingerprint, versions, self.adapter.identity(), roots]

    @functools.cached_property
    def _own_blocks(self) -> Sequence[int]:
        pairs = zip(self._starts, self.shards, strict=True)
        starts = (first + start for first, shard in pairs for start in shard.block_starts())
        return array.array("q", itertools.chain(starts, [self.rows]))

    def _cached(self, shard: Shard) -> bool:
        return shard.whole_blocks or (self._order._kind == "block" and shard.file is not None)

    def _locate(self, number: int) -> tuple[Shard, int]:
        which = bisect.bisect_right(self._starts, number) - 1
        return self.shards[which], number - self._starts[which]

    @staticmethod
    def _folder(shard: Shard) -> str | None:
        if shard.file:
            return shard.file.folder
        return shard.name if os.path.isdir(shard.name) else None

    def _spread(self, count: int) -> list[int]:
        return sorted({step * (self.rows - 1) // (count - 1) for step in range(count)})

    def _peek(self, number: int, omit: Collection[str]) -> Any:
        """One row, without pulling in its block where the format allows."""
        shard, local = self._locate(number)
        return self.row(number, omit) if shard.whole_blocks else shard.read(local, local + 1, omit).row(0)

    def _in_time(self, read: Callable[[int], Any], number: int) -> Any:
        """For the few rows that the trainer's own thread reads, which no worker's timeout covers."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(read(number))
            except BaseException as error:  # raised below
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([result], self._timeout).done:
            raise DataError(
                f"Reading {self.describe(number)} took over {self._timeout:g} s. Check the storage behind it, or "
                "raise WorkerConfig's timeout."
            )
        return result.result()

    def _examples(self, config: DatasetConfig) -> Iterator[Any]:
        faults, numbers = [], dict.fromkeys([*range(min(self.rows, 4)), *self._spread(_DETECTION_ROWS)])
        omit = named_image_columns(config.columns or {}) or IMAGE_COLUMNS
        for number in numbers:
            try:
                yield self._in_time(functools.partial(self._peek, omit=omit), number)
            except BadSample as fault:  # judged again when its turn comes
                faults.append(f"{self.describe(number)}: {fault}.")
        if len(faults) == len(numbers):
            raise DataError(f"None of the rows tried can be read. {faults[0]}")

    def _content(self, number: int, omit: Collection[str], whole_paths: bool = False) -> str:
        """A digest of the row's own values, so that a better schema in a later release changes nothing."""
        try:
            row = self._peek(number, omit)
        except BadSample:
            return "unreadable"
        if isinstance(row, Mapping):
            row = {key: value for key, value in row.items() if key not in omit or self._is_named(value)}
        return digest(_plain(row, whole_paths, 0))

    @staticmethod
    def _is_named(image: Any) -> bool:
        return isinstance(image, str) or (isinstance(image, list) and all(isinstance(i, str) for i in image))


def _plain(value: Any, whole_paths: bool, depth: int) -> Any:
    if depth > 16:
        return None
    if isinstance(value, Mapping):
        return {str(key): _plain(item, whole_paths, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, whole_paths, depth + 1) for item in value]
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if whole_paths or not text.startswith("/") else text.rpartition("/")[2]
    if hasattr(value, "getpixel"):  # its size, since its pixels may not be decoded yet
        return list(value.size)
    if hasattr(value, "__array__"):
        return np.asarray(value).tobytes()
    return value if isinstance(value, bytes | int | float | None) else type(value).__name__
