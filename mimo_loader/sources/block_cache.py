"""Blocks in memory, bounded in bytes, read once however many of a rank's workers want them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from .shard import Block


class BlockCache:
    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._blocks: OrderedDict[Hashable, Block] = OrderedDict()
        self._reading: dict[Hashable, Future[Block]] = {}
        self._lock = threading.Lock()

    def touch(self, key: Hashable) -> bool:
        """Keep a block that will be needed soon from being dropped. False if it is not here."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
            return key in self._blocks or key in self._reading

    def get(self, key: Hashable, read: Callable[[], Block]) -> Block:
        mine: Future[Block] = Future()
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key]
            pending = self._reading.setdefault(key, mine)
        if pending is mine:
            try:
                mine.set_result(self._keep(key, read()))
            except BaseException as error:  # raised below, to every thread that waits for this block
                mine.set_exception(error)
            finally:
                del self._reading[key]
        return pending.result()

    def _keep(self, key: Hashable, block: Block) -> Block:
        with self._lock:
            self._blocks[key] = block
            self.size += block.size
            while self.size > self.limit and len(self._blocks) > 1:
                self.size -= self._blocks.popitem(last=False)[1].size
        return block
