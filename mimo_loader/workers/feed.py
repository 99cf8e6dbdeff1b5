"""Keeps a bounded number of batches, and the blocks behind later ones, on their way to the trainer."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..config.derived import micro_batches
from ..plan.schedule import Step
from ..sample_source import ReadAhead, SampleSource
from ..sample_source.task import BatchTask
from .pool import Job, Pool
from .threads import Threads

_READ_AHEAD = 16  # samples for each slot, past the prefetched ones, whose blocks are fetched if the cache has room


class Feed:
    """`finish` gives each batch and its size in bytes."""

    def __init__(self, source: SampleSource, rank: int, finish: Callable[[Any], tuple[Any, int]]) -> None:
        self._source, self._workers = source, source.config.workers
        self._finish, self._finishers, self._planner = finish, Threads(), Threads()
        # A finished batch is up to eight times as large, so only the next few are finished ahead.
        self._finished_ahead = -(-self._workers.num_workers // 2)
        self._finishing: deque[Future[Any]] = deque()  # of the first that are running
        self._work: Iterator[tuple[Step, BatchTask]] = iter(())
        self._planning: deque[Future[Any]] = deque()
        self._planned: deque[tuple[Step, BatchTask]] = deque()
        self._running: deque[tuple[Step, Job]] = deque()
        self._largest = 0
        self._readers = ReadAhead()
        self.pool = Pool(source, rank)
        try:
            for _ in range(self._finished_ahead):
                self._finishers.start()
            if self._workers.num_workers:
                self._planner.start()
                if self._workers.service is None:
                    self._readers = source.read_ahead()
        except BaseException:  # Ctrl-C, before anyone owns them
            self.close()
            raise

    def follow(self, work: Iterator[tuple[Step, BatchTask]]) -> None:
        """Drop whatever was on its way, and take this work instead. With workers, it is planned on a thread."""
        self._drop()
        self._work = work
        # Two global batches, because the trainer asks which epoch the next one ends in.
        for _ in range(2 * micro_batches(self._source.config) if self._workers.num_workers else 0):
            self._planning.append(self._planner.submit(functools.partial(next, work, None)))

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
        self._drop()
        self.pool.close()
        self._planner.close(patience=1.0)
        self._finishers.close()
        self._readers.close()

    def _drop(self) -> None:
        for future in (*self._planning, *self._finishing, *(job.future for _, job in self._running)):
            future.cancel()
        self._readers.release_all()
        self._work, self._planning, self._planned = iter(()), deque(), deque()
        self._running, self._finishing = deque(), deque()

    def _next_work(self) -> tuple[Step, BatchTask] | None:
        if not self._planning:
            return next(self._work, None)
        self._planning.append(self._planner.submit(functools.partial(next, self._work, None)))
        return self._planning.popleft().result()

    def _finished(self, made: Future[Any]) -> Future[Any]:
        """A thread finishes the batch once a worker has made it."""
        finished: Future[Any] = Future()
        made.add_done_callback(lambda done: self._finishers.submit(lambda: self._finish(done.result()), finished))
        return finished

    def _reads_further(self, ahead: int) -> bool:
        slots = self._planned[-1][0].slots if self._planned else [()]
        return ahead * sum(len(slot) or 1 for slot in slots) < _READ_AHEAD * len(slots) and self._readers.has_room()

    def _fill(self) -> None:
        workers = self._workers
        # Until a batch has shown its size, nothing is known to fit but the one that is needed.
        fitting = workers.prefetch_bytes // self._largest if self._largest else 1
        depth = max(1, min(workers.num_workers * workers.prefetch_factor, fitting))
        while (ahead := len(self._running) + len(self._planned)) < depth or self._reads_further(ahead - depth):
            if (work := self._next_work()) is None:
                break
            self._planned.append(work)
            self._readers.fetch_for(work[1])
        while self._planned and len(self._running) < depth:
            step, task = self._planned.popleft()
            self._running.append((step, self.pool.submit(task)))
        for _, job in itertools.islice(self._running, len(self._finishing), self._finished_ahead):
            self._finishing.append(self._finished(job.future))
