"""Draws from an iterator on a thread of its own, a bounded number of items ahead."""

import queue
import threading
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Ahead(Iterator[T]):
    """Errors come where the iterator raised them. `close()` it to end the thread."""

    def __init__(self, items: Iterator[T], count: int) -> None:
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()  # unlike a semaphore, safe under Ctrl-C
        self._closed = False
        for _ in range(count):
            self._permits.put(True)
        self._thread = threading.Thread(target=self._draw, args=(items,), daemon=True, name="mimo-loader")
        try:
            self._thread.start()
        except BaseException:  # Ctrl-C, before anyone owns the thread
            self._closed = True
            raise

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)
            raise item
        self._permits.put(True)
        return item

    def close(self, patience: float = 0) -> None:
        self._closed = True
        self._permits.put(True)
        self._ready.put(StopIteration())
        if self._thread is not threading.current_thread():
            self._thread.join(patience)

    def _draw(self, items: Iterator[T]) -> None:
        try:
            while self._permits.get() and not self._closed:
                self._ready.put(next(items))
        except BaseException as error:  # raised again in the consumer
            self._ready.put(error)
