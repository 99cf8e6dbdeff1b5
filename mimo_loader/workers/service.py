"""Runs tasks on Ray actors. Ray does the placing, the transport and the restarting."""

import dataclasses
import importlib.metadata
import os
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools

from ..common.hashing import digest
from ..config import DatasetConfig, LoaderConfig, datasets_of
from ..errors import WorkerError
from ..prepare.pipeline import Pipeline
from ..storage.files import is_remote
from . import cluster
from .process import attempt, unwrap
from .runner import NO_SAMPLE, Runner, Stopped, WorkerLost
from .task import Task

_KEPT_JOBS = 8  # opened configs that a shared worker keeps warm


class Recipe(NamedTuple):
    """What a worker needs to open a job, and what it must then find."""

    config: LoaderConfig
    source: Any
    expected: dict[str, Any]


class ServiceWorker:
    """The actor. It is told a job's recipe once, and afterwards only the job's key."""

    def __init__(self) -> None:
        self._pipelines: cachetools.LRUCache[str, Pipeline] = cachetools.LRUCache(_KEPT_JOBS)
        self._at: tuple[str, int] = ("", NO_SAMPLE)
        self._tasks = 0

    def open(self, key: str, recipe: Recipe) -> tuple[Any, Exception | None]:
        return attempt(self._open, key, recipe)

    def run(self, key: str, caller: str, task: Task) -> Any:
        """A reference to the outcome, or None if the job is not open here, as after a restart."""
        import ray

        if key not in self._pipelines:
            return None
        self._tasks += 1
        outcome = attempt(task.run, self._pipelines[key], lambda sample: setattr(self, "_at", (caller, sample)))
        # A returned value belongs to the caller, so nobody frees one that is finished after a trainer's death.
        return ray.put(outcome)

    def status(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "version": _version(),
            "jobs": len(self._pipelines),
            "tasks": self._tasks,
            "at": self._at,
        }

    def _open(self, key: str, recipe: Recipe) -> None:
        import torch

        torch.set_num_threads(1)
        if key in self._pipelines:
            return
        pipeline = Pipeline(recipe.config, recipe.source)
        for name, found in _identity(pipeline).items():
            if found != recipe.expected[name]:
                raise _differs(name, found, recipe.expected[name])
        self._pipelines[key] = pipeline


class ServiceRunner(Runner):
    """Uses one of `actors`, and moves on to the next when that one is lost."""

    def __init__(self, pipeline: Pipeline, actors: list[Any], first: int, key: str, recipe: Any) -> None:
        super().__init__(pipeline)
        self._actors, self._at, self._key, self._recipe = actors, first, key, recipe
        self._name, self._checked = uuid.uuid4().hex, False

    @property
    def _actor(self) -> Any:
        return self._actors[self._at % len(self._actors)]

    def run(self, task: Task, ready: Callable[[], None]) -> Any:
        import ray

        try:
            while True:
                if not self._checked:
                    self._open()
                ready()
                outcome = self._get(self._actor.run.remote(self._key, self._name, task))
                if outcome is not None:
                    return unwrap(self._get(outcome))
                self._checked = False
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
            self._at, self._checked = self._at + 1, False
            raise WorkerLost(type(error).__name__) from None

    def current_sample(self) -> int:
        import ray

        try:
            caller, sample = ray.get(cluster.ask_status(self._actor), timeout=5)["at"]
        except ray.exceptions.RayError:  # the timeout that is being reported says enough
            return NO_SAMPLE
        return sample if caller == self._name else NO_SAMPLE

    def abandon(self) -> None:
        import ray

        if self.current_sample() != NO_SAMPLE:
            ray.kill(self._actor, no_restart=False)  # so that a shared pool gets its worker back

    def close(self) -> None:
        import ray

        super().close()
        if self.pipeline.config.workers.pool is None and ray.is_initialized():
            ray.kill(self._actor)

    def _open(self) -> None:
        import ray

        patience = max(self.pipeline.config.workers.timeout, cluster.START_TIMEOUT)
        try:
            version = self._get(cluster.ask_status(self._actor), patience)["version"]
        except ray.exceptions.GetTimeoutError:
            raise WorkerError(
                f"Ray found no place for a loader worker in {patience:g} s. Each needs a free CPU on a node "
                "that has mimo-loader installed; add nodes or lower num_workers."
            ) from None
        if version != _version():  # asked first, since another version may not even read the recipe
            raise _differs("mimo-loader version", version, _version())
        unwrap(self._get(self._actor.open.remote(self._key, self._recipe)))
        self._checked = True

    def _get(self, reference: Any, timeout: float = float("inf")) -> Any:
        import ray

        while not ray.wait([reference], timeout=0.5)[0]:
            timeout -= 0.5
            if self.closed:
                raise Stopped
            if timeout <= 0:
                raise ray.exceptions.GetTimeoutError
        return ray.get(reference)


def service_runners(pipeline: Pipeline, rank: int) -> list[Runner]:
    workers = pipeline.config.workers
    ray = cluster.connect(str(workers.service), workers.timeout)
    count = workers.num_workers
    actors = cluster.find_pool(workers.pool) if workers.pool else cluster.start_actors(ServiceWorker, count)
    config, expected = _portable(pipeline.config), _identity(pipeline)
    # Only what shapes a batch is in the key, so that a restarted job finds its warm workers.
    shaping = dataclasses.replace(config, workers=type(workers)(), device="cpu")
    named = isinstance(config.processor, str) and not any(callable(dataset.schema) for dataset in datasets_of(config))
    plain = named and pipeline.source is None
    secrets = [dataset.storage_options for dataset in datasets_of(config)]
    identities = [dataset.identity() for dataset in pipeline.catalog.datasets] if plain else None
    key = digest(repr(shaping), secrets, expected, identities) if plain else uuid.uuid4().hex
    recipe = ray.put(Recipe(config, pipeline.source, expected))
    return [ServiceRunner(pipeline, actors, rank * count + number, key, recipe) for number in range(count)]


def _identity(pipeline: Pipeline) -> dict[str, Any]:
    fingerprints = [dataset.fingerprint for dataset in pipeline.catalog.datasets]
    return {"mimo-loader version": _version(), "data": fingerprints, "processor": pipeline.processor.settings}


def _version() -> str:
    return importlib.metadata.version("mimo-loader")


def _differs(name: str, found: object, expected: object) -> WorkerError:
    return WorkerError(
        f"A service worker's {name} is {found}, and the trainer's is {expected}, so their batches could "
        "differ. Give the cluster the same packages, and the same files under the same paths."
    )


def _portable(config: LoaderConfig) -> LoaderConfig:
    """With absolute paths, since a worker has another working directory."""

    def absolute(path: str | None, pattern: bool = False) -> str | None:
        local = path and not is_remote(path) and (os.path.exists(path) or (pattern and "*" in path))
        return os.path.abspath(os.path.expanduser(path)) if path and local else path

    def moved(dataset: DatasetConfig) -> DatasetConfig:
        return dataclasses.replace(dataset, path=absolute(dataset.path, True), image_root=absolute(dataset.image_root))

    return dataclasses.replace(
        config,
        dataset=tuple(map(moved, datasets_of(config))),
        processor=absolute(config.processor) if isinstance(config.processor, str) else config.processor,
        cache_dir=config.cache_dir and os.path.abspath(os.path.expanduser(config.cache_dir)),
    )
