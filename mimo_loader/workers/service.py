"""Runs tasks on Ray actors. Ray does the placing, the transport and the restarting."""

import importlib.metadata
import itertools
import os
import uuid
from collections.abc import Callable
from typing import Any

import cachetools
import ray
import torch

from ..errors import ConfigError, WorkerError
from ..sample_source import SampleSource
from ..sample_source.task import Task
from .process import Opener
from .runner import NO_SAMPLE, Runner, Stopped, WorkerLost, attempt, unwrap

START_TIMEOUT = 120.0
_NAMESPACE = "mimo-loader"
_KEPT_JOBS = 8  # opened configs that a shared worker keeps warm


class ServiceWorker:
    """The actor. It is told how to open a job's source once, and afterwards only the job's key."""

    def __init__(self) -> None:
        self._sources: cachetools.LRUCache[str, SampleSource] = cachetools.LRUCache(_KEPT_JOBS)
        self._at: tuple[str, int] = ("", NO_SAMPLE)
        self._tasks = 0

    def open(self, key: str, opener: Opener) -> tuple[Any, Exception | None]:
        """Its result tells whether this worker's files are only copies of the trainer's."""
        return attempt(self._open, key, opener)

    def run(self, key: str, caller: str, task: Task) -> Any:
        """A reference to the outcome, or None if the job is not open here, as after a restart."""
        if key not in self._sources:
            return None
        self._tasks += 1
        outcome = attempt(task.run, self._sources[key], lambda sample: setattr(self, "_at", (caller, sample)))
        # A returned value belongs to the caller, so nobody frees one that is finished after a trainer's death.
        return ray.put(outcome)

    def status(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "version": _version(),
            "jobs": len(self._sources),
            "tasks": self._tasks,
            "at": self._at,
        }

    def _open(self, key: str, opener: Opener) -> bool:
        torch.set_num_threads(1)
        if key not in self._sources:
            self._sources[key] = opener()
        return self._sources[key].is_copy


class ServiceRunner(Runner):
    """Uses one of `actors`, and moves on to the next when that one is lost."""

    def __init__(self, source: SampleSource, actors: list[Any], first: int, key: str, opener: Any) -> None:
        super().__init__(source)
        self._actors, self._at, self._key, self._opener = actors, first, key, opener
        self._name, self._checked = uuid.uuid4().hex, False

    @property
    def _actor(self) -> Any:
        return self._actors[self._at % len(self._actors)]

    def run(self, task: Task, ready: Callable[[], None]) -> Any:
        errors = ray.exceptions
        try:
            while True:
                if not self._checked:
                    self._open()
                ready()
                outcome = self._get(self._actor.run.remote(self._key, self._name, task))
                if outcome is not None:
                    return unwrap(self._get(outcome))
                self._checked = False
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
            self._at, self._checked = self._at + 1, False
            raise WorkerLost(type(error).__name__) from None

    def current_sample(self) -> int:
        try:
            caller, sample = ray.get(ask_status(self._actor), timeout=5)["at"]
        except ray.exceptions.RayError:  # the timeout that is being reported says enough
            return NO_SAMPLE
        return sample if caller == self._name else NO_SAMPLE

    def abandon(self) -> None:
        if self.current_sample() != NO_SAMPLE:
            ray.kill(self._actor, no_restart=False)  # so that a shared pool gets its worker back

    def close(self) -> None:
        super().close()
        if self.source.config.workers.pool is None and ray.is_initialized():
            ray.kill(self._actor)

    def _open(self) -> None:
        patience = max(self.source.config.workers.timeout, START_TIMEOUT)
        try:
            version = self._get(ask_status(self._actor), patience)["version"]
        except ray.exceptions.GetTimeoutError:
            raise WorkerError(
                f"Ray found no place for a loader worker in {patience:g} s. Each needs a free CPU on a node "
                "that has mimo-loader installed; add nodes or lower num_workers."
            ) from None
        if version != _version():  # asked first, since another version may not even read the opener
            raise WorkerError(
                f"A worker's mimo-loader version is {version}, and the trainer's is {_version()}, so their batches "
                "could differ. Install the same packages on a service's nodes."
            )
        if unwrap(self._get(self._actor.open.remote(self._key, self._opener))):
            self.source.check_unchanged()
        self._checked = True

    def _get(self, reference: Any, timeout: float = float("inf")) -> Any:
        while not ray.wait([reference], timeout=0.5)[0]:
            timeout -= 0.5
            if self.closed:
                raise Stopped
            if timeout <= 0:
                raise ray.exceptions.GetTimeoutError
        return ray.get(reference)


def service_runners(source: SampleSource, rank: int) -> list[Runner]:
    workers = source.config.workers
    count = workers.num_workers
    actors = find_pool(workers.pool) if workers.pool else start_actors(count)
    key, shared = source.service_key(), ray.put(source.opener(for_service=True))
    return [ServiceRunner(source, actors, rank * count + number, key, shared) for number in range(count)]


def _version() -> str:
    return importlib.metadata.version("mimo-loader")


def start_actors(count: int, pool: str | None = None) -> list[Any]:
    """Actors that end with this process, or that stay if they are a named `pool`."""
    actor = ray.remote(num_cpus=1, max_restarts=-1, scheduling_strategy="SPREAD", concurrency_groups={"status": 1})(
        ServiceWorker
    )
    if pool is None:
        return [actor.remote() for _ in range(count)]
    if find_pool(pool, required=False):
        raise ConfigError(f"The pool {pool!r} already runs; stop it first, or choose another name.")
    named = {"namespace": _NAMESPACE, "lifetime": "detached"}
    return [actor.options(name=f"{pool}/{number}", **named).remote() for number in range(count)]


def find_pool(pool: str, required: bool = True) -> list[Any]:
    actors = []
    for number in itertools.count():
        try:
            actors.append(ray.get_actor(f"{pool}/{number}", namespace=_NAMESPACE))
        except ValueError:  # Ray's word for "no such actor"
            break
    if required and not actors:
        raise WorkerError(f"The cluster has no pool {pool!r}; start it with `mimo-loader serve start`.")
    return actors


def ask_status(actor: Any) -> Any:
    """Answered on a thread of its own, also while a task hangs, and once a restart is over."""
    return actor.status.options(concurrency_group="status", max_task_retries=-1).remote()
