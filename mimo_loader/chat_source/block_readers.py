"""Threads that bring blocks into the cache before a worker asks for them."""

import logging
import queue
import threading
from collections import Counter, deque

from ..batch.sample import SampleReader
from ..errors import MimoLoaderError
from ..sample_source import ReadAhead
from ..storage.rows import BlockKey
from .task import ChatTask

logger = logging.getLogger("mimo_loader")
_THREADS = 8
_CACHE_SHARE = 0.6  # for the blocks of coming batches; the rest keeps those that a buffer will come back to


class BlockReaders(ReadAhead):
    def __init__(self, reader: SampleReader) -> None:
        self._reader, self._closed = reader, False
        self._wanted: queue.SimpleQueue[BlockKey | None] = queue.SimpleQueue()
        self._queued: set[BlockKey] = set()
        self.release_all()
        for _ in range(_THREADS):
            threading.Thread(target=self._read, daemon=True, name="mimo-loader").start()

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
                self._wanted.put(key)

    def has_room(self) -> bool:
        """Whether reading further ahead would leave in the cache what earlier batches still need."""
        return len(self._needed) < _CACHE_SHARE * self._reader.catalog.blocks.capacity

    def release(self) -> None:
        self._needed -= self._by_task.popleft()

    def release_all(self) -> None:
        self._by_task: deque[Counter[BlockKey]] = deque()
        self._needed: Counter[BlockKey] = Counter()

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._wanted.put(None)

    def _read(self) -> None:
        while (key := self._wanted.get()) and not self._closed:
            try:
                self._reader.catalog.blocks.get(key, key.read)
            except MimoLoaderError as error:
                logger.debug("Reading ahead failed, and the worker that needs it will try again: %s", error)
            self._queued.discard(key)
