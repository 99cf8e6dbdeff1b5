"""What this project's own commands and trainers need of a `MimoLoader`, beyond its public methods."""

from collections.abc import Mapping
from typing import Any

from ..plan.evaluation import EvaluationSchedule
from ..plan.resume import Request
from ..plan.schedule import Schedule
from .guard import Claim
from .iteration import MimoLoader


def restore(loader: MimoLoader, state: Mapping[str, Any], request: Request) -> None:
    loader._restore(state, request)


def truncate_like(training: MimoLoader, evaluation: MimoLoader) -> None:
    """Call it after a restore, and before a pass: a run that goes on truncating does so in evaluation too."""
    if any(own.truncates for own in training._schedule.entries) and not evaluation._schedule.entries[0].truncates:
        evaluation.close()
        entries, size = source_of(evaluation).entries(True, truncates=True), evaluation.config.micro_batch_size
        evaluation._schedule = EvaluationSchedule(entries, size, evaluation.consumed_samples)


def fill_passes(evaluation: MimoLoader, batch_size: int, consumed: int) -> None:
    """Call it before a pass. Each then has whole global batches, and it starts at the one in which `consumed` ends."""
    entries, size = evaluation._schedule.entries, evaluation.config.micro_batch_size
    evaluation._schedule = EvaluationSchedule(entries, size, consumed - consumed % batch_size, batch_size // size)


def schedule_of(loader: MimoLoader) -> Schedule:
    return loader._training_schedule()


def source_of(loader: MimoLoader) -> Any:
    """For callers that know which kind they have given it."""
    return loader._source


def claims_of(loader: MimoLoader) -> list[Claim]:
    """What `check_alignment` would compare, for ranks that are played in one process."""
    return list(loader._guard.claims(loader._shared_claims()))
