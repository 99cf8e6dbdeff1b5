"""The place where a task runs."""

from collections.abc import Callable
from typing import Any

from ..sample_source import SampleSource
from ..sample_source.task import Task

NO_SAMPLE = -1


class WorkerLost(Exception):
    """The worker died. Its task can be run again."""


class Stopped(BaseException):
    """Ends a task whose pool has closed."""


class Runner:
    """Runs tasks in the calling thread."""

    def __init__(self, source: SampleSource) -> None:
        self.source, self.closed, self._sample = source, False, NO_SAMPLE

    def launch(self) -> None:
        """Begin any start-up, without waiting for it."""

    def run(self, task: Task, ready: Callable[[], None]) -> Any:
        """`ready` is called once any start-up is over, which the timeout does not count."""
        ready()
        return task.run(self.source, self._note)

    def current_sample(self) -> int:
        """The id of the sample at work. Another thread may ask."""
        return self._sample

    def abandon(self) -> None:
        """Told that its task is stuck, before it is closed."""

    def close(self) -> None:
        """Another thread may call this, while a task runs."""
        self.closed = True

    def _note(self, sample_id: int) -> None:
        if self.closed:
            raise Stopped
        self._sample = sample_id
