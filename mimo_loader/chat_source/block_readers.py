"""Threads that bring blocks into the cache before a worker asks for them."""

import functools
from collections import Counter, deque

from ..batch.sample import SampleReader
from ..sample_source import ReadAhead
from ..storage.rows import BlockKey
from ..workers.threads import Threads
from .task import ChatTask

_THREADS = 8
_CACHE_SHARE = 0.6  # for the blocks of coming batches; the rest keeps those that a buffer will come back to


class BlockReaders(ReadAhead):
    def __init__(self, reader: SampleReader) -> None:
        self._reader, self._threads = reader, Threads()
        self._queued: set[BlockKey] = set()
        self.release_all()
        for _ in range(_THREADS):
            self._threads.start()

    def fetch_for(self, task: ChatTask) -> None:
        keys = dict.fromkeys(
            dataset.stored.block_of(row, task.unneeded_columns(self._reader, dataset))
            for dataset, row in map(self._reader.catalog.locate, task.sample_ids)
            if dataset.stored.cached
        )
        self._by_task.append(Counter(keys.keys()))
        self._needed += self._by_task[-1]
        for key in keys:
            if key not in self._queued and not self._reader.catalog.blocks.touch(key):
                self._queued.add(key)
                self._threads.submit(functools.partial(self._read, key))

    def has_room(self) -> bool:
        """Whether reading further ahead would leave in the cache what earlier batches still need."""
        return len(self._needed) < _CACHE_SHARE * self._reader.catalog.blocks.capacity

    def release(self) -> None:
        self._needed -= self._by_task.popleft()

    def release_all(self) -> None:
        self._by_task: deque[Counter[BlockKey]] = deque()
        self._needed: Counter[BlockKey] = Counter()

    def close(self) -> None:
        self._queued.clear()
        self._threads.close(patience=0)

    def _read(self, key: BlockKey) -> None:
        """Nobody asks for its outcome: after a failure, the worker that needs the block tries again, and reports."""
        try:
            if key in self._queued:
                self._reader.catalog.blocks.get(key, key.read)
        finally:
            self._queued.discard(key)
