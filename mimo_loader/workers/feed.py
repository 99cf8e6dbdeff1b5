"""Keeps a bounded number of batches, and the blocks behind later ones, on their way to the trainer."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..batch.batch_task import BatchTask
from ..batch.pipeline import Pipeline
from ..common.ahead import Ahead
from ..config import micro_batches, order_kind
from ..plan.schedule import Step
from .block_readers import BlockReaders
from .finisher import Finisher
from .pool import Job, Pool

_READ_AHEAD = 16  # micro-batches past the prefetched ones whose blocks are fetched, if the cache has room
_JOIN = 1.0


class Feed:
    """`finish` gives each batch and its size in bytes."""

    def __init__(self, pipeline: Pipeline, rank: int, finish: Callable[[Any], tuple[Any, int]]) -> None:
        self._pipeline, self._workers = pipeline, pipeline.config.workers
        self._finish, self._finisher = finish, Finisher(finish)
        # A finished batch is up to eight times as large, so only the next few are finished ahead.
        self._finished_ahead = -(-self._workers.num_workers // 2)
        self._finishing: deque[Future[Any]] = deque()  # of the first that are running
        self._work: Iterator[tuple[Step, BatchTask]] = iter(())
        self._planned: deque[tuple[Step, BatchTask]] = deque()
        self._running: deque[tuple[Step, Job]] = deque()
        self._largest = 0
        local = self._workers.num_workers and self._workers.service is None
        self._readers: BlockReaders | None = None
        self.pool = Pool(pipeline, rank)
        try:
            self._finisher.start(self._finished_ahead)
            if local and order_kind(pipeline.config.order) == "block":
                self._readers = BlockReaders(pipeline)
        except BaseException:  # Ctrl-C, before anyone owns them
            self.close()
            raise

    def follow(self, work: Iterator[tuple[Step, BatchTask]]) -> None:
        """Drop whatever was on its way, and take this work instead. With workers, it is planned on a thread."""
        self._drop()
        config = self._pipeline.config
        # Two global batches, because the trainer asks which epoch the next one ends in.
        ahead = 2 * micro_batches(config)
        self._work = Ahead(work, ahead) if self._workers.num_workers else work

    def next(self) -> tuple[Step, Any]:
        self._fill()
        step, job = self._running.popleft()
        made = self.pool.result(job)
        batch, size = self._finishing.popleft().result() if self._finishing else self._finish(made)
        if self._readers:
            self._readers.release()
        self._largest = max(self._largest, size)
        self._fill()
        return step, batch

    def close(self) -> None:
        self._drop(_JOIN)
        self.pool.close()
        self._finisher.close()
        if self._readers:
            self._readers.close()

    def _drop(self, patience: float = 0) -> None:
        while self._finishing:
            self._finishing.pop().cancel()
        for _, job in self._running:
            job.future.cancel()
        if isinstance(self._work, Ahead):
            self._work.close(patience)
        if self._readers:
            self._readers.release_all()
        self._work, self._planned, self._running = iter(()), deque(), deque()

    def _reads_further(self, ahead: int) -> bool:
        return self._readers is not None and ahead < _READ_AHEAD and self._readers.has_room()

    def _fill(self) -> None:
        workers = self._workers
        # Until a batch has shown its size, nothing is known to fit but the one that is needed.
        fitting = workers.prefetch_bytes // self._largest if self._largest else 1
        depth = max(1, min(workers.num_workers * workers.prefetch_factor, fitting))
        while (ahead := len(self._running) + len(self._planned)) < depth or self._reads_further(ahead - depth):
            if (work := next(self._work, None)) is None:
                break
            self._planned.append(work)
            if self._readers:
                self._readers.fetch_for(work[1])
        while self._planned and len(self._running) < depth:
            step, task = self._planned.popleft()
            self._running.append((step, self.pool.submit(task)))
        for _, job in itertools.islice(self._running, len(self._finishing), self._finished_ahead):
            self._finishing.append(self._finisher.after(job.future))
