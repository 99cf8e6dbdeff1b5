"""What a worker is given to do."""

from collections.abc import Sequence
from typing import Any, Protocol

from ..batch.pipeline import Pipeline, Progress


class Task(Protocol):
    """It holds all that its result depends on but the pipeline, so any worker may run or repeat it."""

    @property
    def sample_ids(self) -> Sequence[int]: ...

    def run(self, pipeline: Pipeline, progress: Progress) -> Any: ...

    def only(self, sample_id: int) -> "Task":
        """The same work for one of its samples."""

    def with_rows(self, pipeline: Pipeline, progress: Progress) -> "Task":
        """The task, carrying whatever rows the pipeline's block cache serves."""
