"""Each dataset's tokens and passes in an epoch and in a run, from the schedule that a loader would follow."""

import dataclasses
import math
from typing import Any

from ..config.derived import global_batch_size, order_kind
from ..errors import ConfigError
from ..plan.history import Mark
from ..plan.past import passes_at, totals_at
from ..plan.schedule import Schedule
from ..plan.slots import Cursor, SampleSlots
from .flags import DEFAULT_ITERATIONS, RunLength, Settings

_PACKED = 1 << 18  # samples, for each set of weights. The packs after those are estimated
_STEP = 256  # packs


def run_length(settings: Settings) -> RunLength | None:
    """None unless a flag or a section `train` tells of a run."""
    names = [own.name for own in dataclasses.fields(RunLength)]
    given = {name: settings.train[name] for name in names if name in settings.train}
    return RunLength.from_dict(given) if settings.train else None


def in_first_epoch(schedule: Schedule) -> list[dict[str, Any]]:
    return _until(schedule, Cursor(0, schedule.slots.blend.epoch_start(1)))


def in_run(schedule: Schedule, length: RunLength) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The run's size, and each dataset's part in it."""
    schedule.check_size()
    iterations = DEFAULT_ITERATIONS if length.train_iters is None else length.train_iters
    if length.train_full_dataset:
        iterations = schedule.global_batches_until(1)
    elif order_kind(schedule.config.order) == "single" and iterations > (last := schedule.global_batches_until(1)):
        raise ConfigError(
            f"The 'single' order ends at iteration {last}, before the {iterations} asked for; pass "
            "--train-full-dataset, a lower --train-iters or --dataloader-type cyclic."
        )
    size, packs = global_batch_size(schedule.config), schedule.stream.packs
    count = iterations * size
    end, is_estimate = _after_packs(schedule.slots, count) if packs else (Cursor(count, count), False)
    run = {"iterations": iterations, "global_batch_size": size, "unit": "packs" if packs else "samples"}
    return run | {"estimated": is_estimate}, _until(schedule, end)


def _until(schedule: Schedule, end: Cursor) -> list[dict[str, Any]]:
    mark = Mark(end, served=schedule.slots.served(end, ()))
    tokens, passes = totals_at(schedule, mark)[1], passes_at(schedule, mark)
    total = sum(tokens) or 1
    return [{"tokens": own, "token_share": own / total, "passes": n} for own, n in zip(tokens, passes, strict=True)]


def _after_packs(slots: SampleSlots, count: int) -> tuple[Cursor, bool]:
    """Also whether it is an estimate: once enough is packed, its samples per pack hold until the weights change."""
    cursor = since = Cursor(0, 0)
    is_estimate = False
    while cursor.consumed < count:
        cursor = slots.advance(cursor, min(_STEP, count - cursor.consumed))
        window = Cursor(cursor.consumed - cursor.pack_offset, cursor.position)
        if since.position < slots.blend.segment_at(window.position).start:
            since = window
        if window.position - since.position >= _PACKED and cursor.consumed < count:
            per_pack, packs = (window.position - since.position) / (window.consumed - since.consumed), count
            for segment in slots.blend.segments:
                if segment.start > window.position:
                    packs = min(packs, window.consumed + math.ceil((segment.start - window.position) / per_pack))
            cursor = since = Cursor(packs, window.position + round((packs - window.consumed) * per_pack))
            is_estimate = True
    return cursor, is_estimate
