"""Starts a schedule, saves its place, and builds one that goes on from a state."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..config.derived import global_batch_size, order_kind
from ..errors import ConfigError, StateError
from ..order.dataset import DatasetOrder, Passes
from . import changes, compare, earlier, revise
from .changes import DatasetRecord, Followed
from .entries import BlendEntry, DatasetIdentity, Identity
from .history import Mark, Plan, Stream, first_orders
from .past import Past, totals_at
from .schedule import Place, Schedule
from .slots import Cursor
from .state import EarlierState, StreamState

logger = logging.getLogger("mimo_loader")
_SHOWN = 40  # lines of a refusal
_MAY_CROSS = (
    "if new or rewritten files hold old rows with other image paths, image bytes or (without media) text, the holdout "
    "takes them for new rows, and they may change sides"
)


class Request(NamedTuple):
    """What a resume is asked to do, and how its caller's users can ask for something else."""

    accept_changes: bool = False
    restart_if_changed: bool = False
    consumed: int | None = None  # go on from the state to this count of slots
    iteration: int | None = None  # that the checkpoint has, which an earlier release's state does not tell
    looks_back: bool = False  # and will not train, so no change can do harm
    logs: bool = True  # the changes that it accepts, as one rank does
    how_to_accept: str = "pass accept_changes=True (mimo-sft: --accept-changes)"
    how_to_restart: str = "pass restart_if_changed=True (mimo-sft: --restart-if-changed) to start the data afresh"


def check_count(consumed: object) -> None:
    if not isinstance(consumed, int) or isinstance(consumed, bool) or consumed < 0:
        raise ConfigError(f"consumed_samples={consumed!r} is not valid: it must be a whole number from 0.")


def start(stream: Stream, consumed: int = 0, *, warn: bool = False) -> Schedule:
    """At the beginning, or at a bare count of slots where that is enough to tell the stream."""
    schedule = Schedule.new(stream)
    schedule.check_size()
    check_count(consumed)
    if consumed == 0:
        return schedule
    config, kind = stream.config, order_kind(stream.config.order)
    needs = {
        "block order depends on the micro-batch size that the run began with": kind == "block",
        "a count of packs does not tell which window they end in": config.packing == "full",
        "it may fall inside a balanced global batch": config.balance and consumed % global_batch_size(config),
    }
    if reasons := [reason for reason, holds in needs.items() if holds]:
        raise StateError(
            f"consumed_samples={consumed} is not enough to resume this stream: {reasons[0]}. "
            "Save the loader's state_dict() and resume with load_state_dict()."
        )
    if kind == "single" and consumed > len(stream.present[0]):
        raise StateError(
            f"consumed_samples={consumed} is past the {len(stream.present[0])} samples of the 'single' "
            "order; check the dataset, or use dataloader_type='cyclic'."
        )
    if kind == "megatron" and config.order.origin_framework is None:
        origin = stream.origin
        raise StateError(
            f"consumed_samples={consumed} is not enough to resume Megatron's order, which depends on the sizes that "
            "the run began with. Name them in OrderConfig. If it began on mimo-loader with today's sizes, they are "
            f"origin_framework={origin.framework!r}, origin_dp_size={origin.dp_size}, "
            f"origin_micro_batch_size={origin.micro_batch_size}."
        )
    if warn and len(stream.entries) > 1:
        warnings.warn(
            f"consumed_samples={consumed} assumes that the blend's datasets and weights never changed, and that the "
            "run began on release 0.3.0 or later. If not, resume with load_state_dict().",
            stacklevel=3,
        )
    mark = Mark(Cursor(consumed, consumed))
    schedule = Schedule.new(stream, schedule.slots.blend, mark)
    schedule.place, schedule.resumed_at = Place(mark.start, totals=totals_at(schedule, mark)), mark.start
    return schedule


def save(schedule: Schedule, identity: Identity) -> StreamState:
    if not schedule.records:  # not before they are needed, since rows in memory must be read for them
        records = [changes.first_record(entry, identity.datasets[entry.number]) for entry in schedule.entries]
        schedule.records = _with_excluded(records, schedule.stream, identity)
    mark, blend = schedule.mark(), schedule.slots.blend
    return StreamState(
        epoch=blend.epoch_at(mark.start.position).number,
        next_epoch=schedule.epoch,
        mark=mark,
        totals=schedule.place.totals,
        origin=compare.origin_record(schedule.stream),
        settings=compare.settings(schedule.config, identity),
        datasets=schedule.records,
        revisions=[own.passes.revisions for own in blend.datasets],
        history=schedule.history,
    )


def restore(
    stream: Stream,
    state: StreamState | EarlierState,
    identity: Identity,
    request: Request,
    carry_over: Callable[[earlier.Match], earlier.Match] = lambda found: found,
    truncating: Callable[[BlendEntry], BlendEntry] = lambda entry: entry,
) -> Schedule:
    """The last two are a source's allowances for runs that an earlier release began."""
    afresh, stream = stream, stream.as_begun(*state.rules)
    differences = compare.differences(state.settings, state.origin, stream, identity)
    dealt: Sequence[int] = ()
    if isinstance(state, EarlierState):
        found = earlier.match(state, stream, identity)
        found = found if differences else carry_over(found)
        more, advice = earlier.differences(found, identity)
        if differences or more:
            note = (
                "An earlier release saved it, so accept_changes needs one resume and save on the unchanged data first"
            )
            iterations = request.iteration or state.consumed // global_batch_size(stream.config)
            return _refuse_or_restart(afresh, [*differences, *more], request, iterations, [*advice, note])
        state, dealt = earlier.adopt(found, stream, identity, request.consumed, request.iteration)
        request = request._replace(consumed=None)

    plan, leg = state.history.plans[-1], state.history.legs[-1]
    # A seek may have gone back before some datasets were added.
    weights = [*plan.segments[-1].weights, *[0.0] * len(state.datasets)]
    entries = changes.match(state.datasets, weights, stream.present, identity.datasets)
    begun = leg.iterations(max(state.consumed, request.consumed or 0) + leg.batch_size - 1)
    followed, lines = [], []
    for number, (record, view) in enumerate(zip(state.datasets, plan.views, strict=True)):
        if (entry := entries[number]) is not None and record.truncates:
            entry = entries[number] = truncating(entry)
        own = DatasetIdentity() if entry is None else identity.datasets[entry.number]
        followed.append(changes.follow(record, entry, own, begun))
        has_other_lengths = entry is not None and view.lengths and stream.packs and view.lengths != entry.index_digest
        lines += followed[-1].changes
        if has_other_lengths and not followed[-1].changes:
            lines.append(f"{followed[-1].record.label}: its samples have other lengths")

    has_new_files = len(entries) > len(followed) or any(own.has_new_files for own in followed)
    if lines and has_new_files and any(own.record.holdout and own.record.gone for own in followed):
        lines.insert(0, _MAY_CROSS)
    is_of_data = all(difference.name in compare.OF_LENGTHS for difference in differences)
    if (differences or lines) and not (is_of_data and request.accept_changes):
        advice = [f"If the changes are meant, {request.how_to_accept} to go on with them"] if is_of_data else []
        return _refuse_or_restart(afresh, [*differences, *lines], request, begun, advice)
    stream = stream._replace(entries=entries, origin=state.origin or stream.origin)
    schedule = _continued(stream, state, followed, identity, request)
    schedule.place = schedule.place._replace(dealt=dealt or schedule.place.dealt)
    if (differences or lines) and request.logs:
        logger.info("The run goes on with these changes:\n%s", _table([*differences, *lines]))
    return schedule


def _continued(
    stream: Stream, state: StreamState, followed: Sequence[Followed], identity: Identity, request: Request
) -> Schedule:
    config, history, plan, mark = stream.config, state.history, state.history.plans[-1], state.mark
    passes = [stream.passes(number, own) for number, own in enumerate(state.revisions)]
    numberings = [own.numbering for own in followed]
    rows = [revise.new_rows(*each) for each in zip(stream.entries, followed, passes, strict=False)]
    is_revised = any(own is not None for own in rows)
    orders = list(map(DatasetOrder, passes, numberings, [view.served for view in plan.views]))
    records: list[DatasetRecord] = [own.record for own in followed]
    joining = (entry for entry in stream.entries[len(orders) :] if entry is not None)
    records += [changes.first_record(entry, identity.datasets[entry.number]) for entry in joining]
    orders += first_orders(stream, len(orders))
    zeros = (0,) * (len(orders) - len(passes))
    between: Iterable[tuple[np.ndarray, np.ndarray]] = ()
    if not request.looks_back:
        _check_harmless(stream, state, followed, records, passes, identity, is_revised)
    if request.consumed not in (None, mark.consumed):
        mark, between = Past(stream, history, passes, numberings, mark).advanced(request.consumed or 0)

    blend, start = stream.blend(orders, plan.segments), mark
    place = slots = None
    # Lanes are cut for a long way ahead, from the weights of that time.
    is_recut = stream.blends_in_lanes and stream.weighted_from(mark.start.position, blend).segments != plan.segments
    if not (is_revised or is_recut or (mark.done and history.legs[-1].batch_size != global_batch_size(config))):
        trial = Schedule(stream, blend, history.turned(config, mark, mark, plan), Place(mark.start))
        if place := trial.place_at(mark):
            # New weights take over behind everything that the run has planned already.
            planned = trial.slots.advance(place.start, len(place.dealt))
            blend = stream.weighted_from(trial.slots.settled_until(planned), blend)
            slots = trial.slots if blend.segments == plan.segments else None  # whose window is planned already
    if not place:
        blend = revise.planned_anew(stream, blend, mark, [*rows, *[None] * len(zeros)])
        start = Mark(Cursor(mark.consumed, mark.positions.total))
        place = Place(start.start)

    schedule = Schedule(stream, blend, history.turned(config, mark, start, Plan.of(stream, blend)), place)
    schedule.slots = slots or schedule.slots
    totals = state.totals[0] + zeros, state.totals[1] + zeros
    for datasets, ids in between:
        totals = schedule.counted(totals, datasets, ids)
    schedule.place, schedule.resumed_at = place._replace(totals=totals), place.start
    schedule.records = _with_excluded(records, stream, identity)
    schedule.epochs_gained = schedule.epoch - state.next_epoch if is_revised and mark is state.mark else 0
    return schedule


def _check_harmless(
    stream: Stream,
    state: StreamState,
    followed: Sequence[Followed],
    records: Sequence[DatasetRecord],
    passes: Sequence[Passes],
    identity: Identity,
    is_revised: bool,
) -> None:
    excluded = stream.config.exclude_samples
    if is_revised and order_kind(stream.config.order) == "megatron":
        raise StateError(
            "Rows have come or gone, and Megatron's order is defined only for fixed data. Restore the data, or start "
            "a new run with shuffle='full'."
        )
    revise.check_sides(state.datasets, records, [bool(own.changes) for own in followed])
    crossing, is_same = [], dict[int, bool]()
    for entry, saved, today, order in zip(stream.entries, state.datasets, followed, passes, strict=False):
        if entry is not None:
            crossing += revise.crossing_ids(entry, saved, today, order)
            found = changes.excluded_digests(entry, identity.datasets[entry.number], excluded if today.changes else ())
            known = set(saved.excluded)
            is_same |= {sample_id: digest in known for sample_id, digest in found.items()}
    numberings = [view.numbering for view in state.history.plans[-1].views], [own.numbering for own in followed]
    revise.check_excluded(state.history.exclusions[-1], excluded, numberings, is_same | dict.fromkeys(crossing, True))
    revise.check_holdout(crossing, excluded)


def _with_excluded(records: Sequence[DatasetRecord], stream: Stream, identity: Identity) -> list[DatasetRecord]:
    """Each with the digests of its rows in exclude_samples. A dataset that is gone keeps those that it had."""
    result = list(records)
    for number, entry in enumerate(stream.entries):
        if entry is not None:
            digests = changes.excluded_digests(entry, identity.datasets[entry.number], stream.config.exclude_samples)
            result[number] = dataclasses.replace(records[number], excluded=list(digests.values()))
    return result


def _refuse_or_restart(
    stream: Stream, lines: Sequence[object], request: Request, iterations: int, advice: Sequence[str]
) -> Schedule:
    if not request.restart_if_changed:
        ways = ". ".join(
            [*advice, f"{'Or else go' if advice else 'Go'} back to what was saved, or {request.how_to_restart}"]
        )
        raise StateError(f"The data or its order has changed since the state was saved:\n{_table(lines)}\n{ways}.")
    warnings.warn(f"The stream has changed, so the data starts afresh:\n{_table(lines)}", stacklevel=4)
    return Schedule.new(stream, iterations=iterations)


def _table(lines: Sequence[object]) -> str:
    more = [f"and {len(lines) - _SHOWN:,} more"] if lines[_SHOWN:] else []
    return "\n".join(f"  {line}" for line in [*lines[:_SHOWN], *more])
