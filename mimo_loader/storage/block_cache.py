"""Blocks in memory, bounded in bytes, read once however many of a rank's workers want them."""

import threading
from collections.abc import Callable, Hashable

import cachetools

from .shard import Block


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
