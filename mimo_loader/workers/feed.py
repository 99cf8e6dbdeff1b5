"""Keeps a bounded number of batches, and the blocks behind later ones, on their way to the trainer."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..common.ahead import Ahead
from ..config import micro_batches
from ..plan.schedule import Step
from ..sample_source import ReadAhead, SampleSource
from ..sample_source.task import BatchTask
from .pool import Job, Pool
from .threads import join_threads, start_thread

_READ_AHEAD = 16  # micro-batches past the prefetched ones whose blocks are fetched, if the cache has room
_JOIN = 1.0


class Feed:
    """`finish` gives each batch and its size in bytes."""

    def __init__(self, source: SampleSource, rank: int, finish: Callable[[Any], tuple[Any, int]]) -> None:
        self._source, self._workers = source, source.config.workers
        self._finish, self._finisher = finish, _Finisher(finish)
        # A finished batch is up to eight times as large, so only the next few are finished ahead.
        self._finished_ahead = -(-self._workers.num_workers // 2)
        self._finishing: deque[Future[Any]] = deque()  # of the first that are running
        self._work: Iterator[tuple[Step, BatchTask]] = iter(())
        self._planned: deque[tuple[Step, BatchTask]] = deque()
        self._running: deque[tuple[Step, Job]] = deque()
        self._largest = 0
        self._readers = ReadAhead()
        self.pool = Pool(source, rank)
        try:
            self._finisher.start(self._finished_ahead)
            if self._workers.num_workers and self._workers.service is None:
                self._readers = source.read_ahead()
        except BaseException:  # Ctrl-C, before anyone owns them
            self.close()
            raise

    def follow(self, work: Iterator[tuple[Step, BatchTask]]) -> None:
        """Drop whatever was on its way, and take this work instead. With workers, it is planned on a thread."""
        self._drop()
        config = self._source.config
        # Two global batches, because the trainer asks which epoch the next one ends in.
        ahead = 2 * micro_batches(config)
        self._work = Ahead(work, ahead) if self._workers.num_workers else work

    def next(self) -> tuple[Step, Any]:
        self._fill()
        step, job = self._running.popleft()
        made = self.pool.result(job)
        batch, size = self._finishing.popleft().result() if self._finishing else self._finish(made)
        self._readers.release()
        self._largest = max(self._largest, size)
        self._fill()
        return step, batch

    def close(self) -> None:
        self._drop(_JOIN)
        self.pool.close()
        self._finisher.close()
        self._readers.close()

    def _drop(self, patience: float = 0) -> None:
        while self._finishing:
            self._finishing.pop().cancel()
        for _, job in self._running:
            job.future.cancel()
        if isinstance(self._work, Ahead):
            self._work.close(patience)
        self._readers.release_all()
        self._work, self._planned, self._running = iter(()), deque(), deque()

    def _reads_further(self, ahead: int) -> bool:
        return ahead < _READ_AHEAD and self._readers.has_room()

    def _fill(self) -> None:
        workers = self._workers
        # Until a batch has shown its size, nothing is known to fit but the one that is needed.
        fitting = workers.prefetch_bytes // self._largest if self._largest else 1
        depth = max(1, min(workers.num_workers * workers.prefetch_factor, fitting))
        while (ahead := len(self._running) + len(self._planned)) < depth or self._reads_further(ahead - depth):
            if (work := next(self._work, None)) is None:
                break
            self._planned.append(work)
            self._readers.fetch_for(work[1])
        while self._planned and len(self._running) < depth:
            step, task = self._planned.popleft()
            self._running.append((step, self.pool.submit(task)))
        for _, job in itertools.islice(self._running, len(self._finishing), self._finished_ahead):
            self._finishing.append(self._finisher.after(job.future))


class _Finisher:
    """Finishes batches in the trainer's process, on threads of their own."""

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
