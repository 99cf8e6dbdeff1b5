"""Runs tasks on workers: repeats those whose worker was lost, and gives up on those that hang."""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Protocol

from tqdm import tqdm

from ..config import WorkerConfig
from ..errors import ConfigError, WorkerError
from ..sample_source import SampleSource
from ..sample_source.task import Task
from .cluster import connect
from .process import ProcessRunner
from .runner import NO_SAMPLE, Runner, Stopped, WorkerLost
from .threads import Threads

logger = logging.getLogger("mimo_loader")
_TRIES = 4
_MOST_LOCAL_WORKERS = 32
START_UP_SECONDS = 600.0  # that a worker may take to start, on top of the timeout
_WARN_AFTER = 120.0  # seconds; well within the 600 after which NCCL ends a job whose ranks wait for this one


class RunTasks(Protocol):
    def __call__(self, tasks: Iterable[Task], title: str, rows: int, inline: bool = False) -> Iterator[Any]:
        """`title` and `rows` are for the progress bar."""


class Job:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.future: Future[Any] = Future()
        self.runner: Runner | None = None
        self.ready = False  # whether its worker has started up


class Pool:
    """No workers means inline."""

    def __init__(self, source: SampleSource, rank: int, inline: bool = False) -> None:
        self._source, self._rank = source, rank
        self._runners, self._threads = [] if inline else _make_runners(source, rank), Threads()
        self._stuck: Runner | None = None
        self.restarts = 0
        try:
            for runner in self._runners:  # first, so that no thread of ours holds a lock when a process is forked
                runner.launch()
            for runner in self._runners:
                self._threads.start(runner)
        except BaseException:  # Ctrl-C, before anyone owns them
            self.close()
            raise

    def submit(self, task: Task) -> Job:
        job = Job(task)
        if self._runners:
            self._threads.submit(functools.partial(self._run, job), job.future)
        return job

    def result(self, job: Job) -> Any:
        if not self._runners:
            return Runner(self._source).run(job.task, lambda: None)
        timeout, seen, since, warned = self._source.config.workers.timeout, None, 0.0, False
        while not wait([job.future], min(timeout / 4, 0.5)).done:
            runner = job.runner if job.ready else None
            sample = runner.current_sample() if runner else NO_SAMPLE
            if (job.ready, sample) != seen:  # the timeout is for one sample, not for the whole task
                seen, since, warned = (job.ready, sample), time.monotonic(), False
            waited = time.monotonic() - since
            where = "its start" if sample == NO_SAMPLE else self._source.describe(sample)
            if waited > timeout + (0 if runner else START_UP_SECONDS):
                self._stuck = job.runner
                if runner:
                    runner.abandon()
                fix = "raise WorkerConfig's timeout" if runner else "set WorkerConfig's kind to 'thread'"
                raise WorkerError(
                    f"Rank {self._rank} waited over {timeout:g} s for a worker that is stuck at {where}. Check "
                    f"the storage behind it, or {fix}."
                )
            if waited > _WARN_AFTER and not warned:
                logger.warning("Rank %d has waited %.0f s for a worker that is at %s.", self._rank, waited, where)
                warned = True
        if isinstance(job.future.exception(), Stopped):
            raise WorkerError("The loader was closed while it was being read.")
        return job.future.result()

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
        self._threads.close(stuck=self._stuck)

    def _run(self, job: Job, runner: Runner) -> Any:
        def ready() -> None:
            job.ready = True

        job.runner = runner
        for _ in range(_TRIES):
            if runner.closed:
                raise Stopped
            try:
                return runner.run(job.task, ready)
            except WorkerLost as loss:
                started, job.ready, reason = job.ready, False, loss
                self.restarts += 1
                logger.warning("Rank %d lost a worker (%s); its work is done again.", self._rank, loss)
        where = self._culprit(runner, job.task) if started else "its start (is the script's code under `__main__`?)"
        raise WorkerError(
            f"A worker of rank {self._rank} died {_TRIES} times ({reason}) at {where}. If memory ran out, lower "
            "the size of samples or num_workers; otherwise mend or remove that row."
        )

    def _culprit(self, runner: Runner, task: Task) -> str:
        for sample_id in task.sample_ids:
            try:
                runner.run(task.only(sample_id), lambda: None)
            except WorkerLost:
                return self._source.describe(sample_id)
        return f"the samples {list(task.sample_ids)[:16]} together, though at none of them alone"


@contextlib.contextmanager
def running(source: SampleSource, rank: int = 0) -> Iterator[RunTasks]:
    """A function that gives tasks' results in order, under a progress bar. Its workers start when first needed."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def pool(inline: bool) -> Pool:
            return stack.enter_context(contextlib.closing(Pool(source, rank, inline)))

        def run(tasks: Iterable[Task], title: str, rows: int, inline: bool = False) -> Iterator[Any]:
            jobs = map(pool(inline).submit, tasks)
            waiting = deque(itertools.islice(jobs, 2 * source.config.workers.num_workers + 1))
            with tqdm(total=rows, unit="row", desc=title, disable=None, leave=False) as bar:
                while waiting:
                    yield pool(inline).result(job := waiting.popleft())
                    bar.update(len(job.task.sample_ids))
                    waiting.extend(itertools.islice(jobs, 1))

        yield run


def most_workers(workers: WorkerConfig) -> int:
    """One for each core: of this machine, of the named pool, or of the cluster."""
    if workers.service in (None, "local"):
        return min(os.cpu_count() or 1, _MOST_LOCAL_WORKERS)
    ray = connect(str(workers.service), workers.timeout)
    from .service import find_pool

    if workers.pool:
        return len(find_pool(workers.pool))
    # A worker for a CPU that another job holds would never start.
    return int(ray.available_resources().get("CPU", 0)) or workers.num_workers


def uses_threads(source: SampleSource) -> bool:
    """Whether its workers share the trainer's process."""
    workers = source.config.workers
    if not workers.num_workers or workers.service is not None:
        return False
    return source.prefers_threads() if workers.kind == "auto" else workers.kind == "thread"


def _make_runners(source: SampleSource, rank: int) -> list[Runner]:
    workers = source.config.workers
    if workers.service is not None:
        connect(workers.service, workers.timeout)
        from .service import service_runners

        return service_runners(source, rank)
    if not workers.num_workers or uses_threads(source):
        return [Runner(source) for _ in range(workers.num_workers)]
    if multiprocessing.current_process().daemon:
        raise ConfigError(
            "This is a daemon process, which may start no worker processes. Set WorkerConfig's num_workers=0, or its "
            "kind='thread' if your dataset is safe for threads."
        )
    method = workers.start_method or ("fork" if workers.kind == "auto" and sys.platform == "linux" else None)
    opener = source.opener(for_service=False)
    return [ProcessRunner(source, opener, method) for _ in range(workers.num_workers)]
