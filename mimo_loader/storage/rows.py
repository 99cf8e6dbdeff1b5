"""A dataset's shards joined end to end, with rows fetched by number, alone or through the block cache."""

import array
import bisect
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from ..config import OrderConfig
from ..config.derived import order_kind
from .shard import Block, Shard


class BlockCache:
    def __init__(self, limit: int) -> None:
        # A block above the limit is kept alone, or it would be read again for each of its rows.
        self._blocks: cachetools.LRUCache[Hashable, Block] = cachetools.LRUCache(limit, lambda b: min(b.size, limit))
        self._changed = threading.Condition()
        self.get = cachetools.cached(self._blocks, lambda key, read: key, condition=self._changed)(_read)

    @property
    def capacity(self) -> float:
        """How many blocks fit, if they are like those that are here. 0 until one is."""
        with self._changed:
            return self._blocks.maxsize * len(self._blocks) / (self._blocks.currsize or 1)

    def touch(self, key: Hashable) -> bool:
        """Keep a block that will be needed soon from being dropped. False if it is not here."""
        with self._changed:
            return self._blocks.get(key) is not None


def _read(key: Hashable, read: Callable[[], Block]) -> Block:
    return read()


class BlockKey(NamedTuple):
    shard: Shard
    start: int
    stop: int
    omit: tuple[str, ...]  # the columns that may be left unread

    def read(self) -> Block:
        return self.shard.read(self.start, self.stop, self.omit)


class StoredRows:
    def __init__(self, shards: Sequence[Shard], order: OrderConfig, blocks: BlockCache) -> None:
        self.shards, self._block_size, self._blocks = shards, order.block_size, blocks
        *self._starts, self.count = itertools.accumulate((shard.rows for shard in shards), initial=0)
        self._in_blocks = order_kind(order) == "block" and shards[0].file is not None
        self.reads_rows = not any(shard.whole_blocks for shard in shards)  # whether a row can be read alone
        self.cached = self._in_blocks or not self.reads_rows  # whether any rows come through the block cache

    def get(self, number: int, omit: Collection[str] = ()) -> Any:
        """A row as its format gives it. The columns in `omit` may be left unread."""
        if not (self._in_blocks or self.locate(number)[0].whole_blocks):
            return self.peek(number, omit)
        key = self.block_of(number, omit)
        return self._blocks.get(key, key.read).row(self.locate(number)[1] - key.start)

    def peek(self, number: int, omit: Collection[str] = ()) -> Any:
        """As `get`, without pulling in the row's block where the format allows."""
        shard, local = self.locate(number)
        return self.get(number, omit) if shard.whole_blocks else shard.read(local, local + 1, omit).row(0)

    def reader(self, omit: Collection[str] = ()) -> Callable[[int], Any]:
        """As `get`, for rows that are asked for in turn: it reads a block at a time."""
        latest_block = functools.lru_cache(1)(BlockKey.read)

        def row(number: int) -> Any:
            key = self.block_of(number, omit)
            if key.shard.whole_blocks:
                return self.get(number, omit)
            return latest_block(key).row(self.locate(number)[1] - key.start)

        return row

    def locate(self, number: int) -> tuple[Shard, int]:
        """The shard that holds a row, and the row's number in it."""
        which = bisect.bisect_right(self._starts, number) - 1
        return self.shards[which], number - self._starts[which]

    def block_of(self, number: int, omit: Collection[str]) -> BlockKey:
        shard, local = self.locate(number)
        offset, size = number - local, self._block_size
        if size and not shard.whole_blocks:
            start, stop = number // size * size - offset, (number // size + 1) * size - offset
        else:
            after = bisect.bisect_right(self._own_blocks, number)
            start, stop = (edge - offset for edge in self._own_blocks[after - 1 : after + 1])
        return BlockKey(shard, max(start, 0), min(stop, shard.rows), tuple(omit))

    def check_unchanged(self) -> None:
        for shard in self.shards:
            if shard.file:
                shard.file.check_unchanged()

    def block_starts(self) -> np.ndarray:
        """Of the blocks that the block order shuffles."""
        size = self._block_size
        return np.arange(0, self.count, size) if size else np.array(self._own_blocks[:-1])

    @functools.cached_property
    def size(self) -> int:
        """About how much memory all of its blocks take."""
        return sum(shard.stored_bytes() for shard in self.shards)

    @functools.cached_property
    def stored_blocks(self) -> int:
        """How many blocks the rows are read in."""
        return len(self.block_starts()) if self.reads_rows else len(self._own_blocks) - 1

    @functools.cached_property
    def _own_blocks(self) -> Sequence[int]:
        pairs = zip(self._starts, self.shards, strict=True)
        starts = (first + start for first, shard in pairs for start in shard.block_starts())
        return array.array("q", itertools.chain(starts, [self.count]))
