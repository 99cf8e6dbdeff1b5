"""Finishes batches in the trainer's process, on threads of their own."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .threads import join_threads, start_thread


class Finisher:
    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self._finish = finish
        self._ready: queue.SimpleQueue[tuple[Future[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._started = 0  # counted before each start, so that Ctrl-C leaves none unknown

    def start(self, count: int) -> None:
        for _ in range(count):
            self._started += 1
            self._threads.append(start_thread(self._drive))

    def after(self, made: Future[Any]) -> Future[Any]:
        """The finished batch, once a worker has made it."""
        finished: Future[Any] = Future()
        made.add_done_callback(lambda done: self._ready.put((done, finished)))
        return finished

    def close(self) -> None:
        for _ in range(self._started):
            self._ready.put(None)
        join_threads(self._threads)

    def _drive(self) -> None:
        while pair := self._ready.get():
            made, finished = pair
            if finished.set_running_or_notify_cancel():
                try:
                    finished.set_result(self._finish(made.result()))
                except BaseException as error:  # raised again in the trainer
                    finished.set_exception(error)
            del pair, made, finished  # or the batch would outlive its use
