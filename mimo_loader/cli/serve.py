"""Start, show or stop a named pool of workers on a Ray cluster."""

import argparse

from ..errors import ConfigError, WorkerError
from ..workers.cluster import connect
from .console import table
from .flags import read_settings


def run(args: argparse.Namespace) -> None:
    workers = read_settings(args).config.workers
    if workers.service is None or workers.pool is None:
        raise ConfigError("A pool needs a cluster and a name; pass --service HOST:PORT and --pool NAME.")
    ray = connect(workers.service, workers.timeout)
    from ..workers import service

    if args.action == "start":
        service.start_actors(workers.num_workers, workers.pool)
    actors = service.find_pool(workers.pool)
    if args.action == "stop":
        for actor in reversed(actors):
            ray.kill(actor)
        print(f"Stopped the {len(actors)} workers of {workers.pool!r}.")
        return
    asked = [service.ask_status(actor) for actor in actors]
    patience = service.START_TIMEOUT if args.action == "start" else 5
    ready = ray.wait(asked, num_returns=len(asked), timeout=patience)[0]
    columns = ("pid", "version", "jobs", "tasks")
    rows = [
        [number, *(["ready", *map(ray.get(answer).get, columns)] if answer in ready else ["waiting", *"----"])]
        for number, answer in enumerate(asked)
    ]
    print(table(["worker", "state", *columns], rows))
    if args.action == "start" and len(ready) < len(asked):
        raise WorkerError(
            f"Only {len(ready)} of {len(asked)} workers found a free CPU in {patience:g} s. The others start "
            "when nodes join; or stop the pool and start it with a lower --num-workers."
        )
