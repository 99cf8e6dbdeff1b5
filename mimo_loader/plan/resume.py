"""Starts a schedule, saves its place, and builds one that goes on from a state."""

import warnings
from collections.abc import Sequence

import numpy as np

from ..config import global_batch_size, order_kind
from ..errors import ConfigError, StateError
from ..order.blend import Draw
from . import compare
from .balance import described, is_of_first_rule
from .compare import Difference, Match
from .entries import Identity
from .schedule import Place, Schedule, Stream, weighted_from
from .slots import Cursor, Served
from .state import StreamState

RESTART = "pass restart_if_changed=True (mimo-sft: --restart-if-changed) to start the data afresh"


def check_count(consumed: object) -> None:
    if not isinstance(consumed, int) or isinstance(consumed, bool) or consumed < 0:
        raise ConfigError(f"consumed_samples={consumed!r} is not valid: it must be a whole number from 0.")


def start(stream: Stream, consumed: int = 0, *, warn: bool = False) -> Schedule:
    """At the beginning, or at a bare count of slots where that is enough to tell the stream."""
    schedule = Schedule(stream)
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
    if kind == "single" and consumed > len(stream.entries[0]):
        raise StateError(
            f"consumed_samples={consumed} is past the {len(stream.entries[0])} samples of the 'single' "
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
            f"consumed_samples={consumed} assumes that the blend's datasets and weights never changed. "
            "If they did, resume with load_state_dict().",
            stacklevel=3,
        )
    return Schedule(stream, resumed_at=Place(Cursor(consumed, consumed)))


def save(schedule: Schedule, identity: Identity) -> StreamState:
    (cursor, done), served = schedule.place, schedule.slots.served
    if not schedule.arranger:
        cursor, done = schedule.slots.advance(cursor, done * schedule.config.micro_batch_size), 0
    return StreamState(
        epoch=schedule.slots.blend.epoch_at(cursor.position).number,
        start=cursor,
        done=done,
        geometry=_geometry(schedule, cursor == schedule.first_rule_at) if done else [],
        served=served if cursor.position < served.stop else Served(),
        origin=compare.origin_record(schedule.stream),
        settings=compare.settings(schedule.config, identity),
        datasets=[compare.dataset_record(entry, identity) for entry in schedule.entries],
        blend=schedule.slots.blend.segments,
    )


def restore(
    stream: Stream,
    found: Match,
    identity: Identity,
    *,
    restart_if_changed: bool = False,
    consumed: int | None = None,
    remedy: str = RESTART,
) -> Schedule:
    """At the state, or on from it at `consumed` slots. `remedy` tells this caller's users how to leave the stream."""
    state = found.state
    differences = compare.setting_differences(state, stream, identity) + compare.dataset_differences(found, identity)
    if differences:
        _refuse_or_warn(differences, restart_if_changed, ". ".join([remedy, *found.advice]))
        return Schedule(stream)

    entries = [entry for entry in found.entries if entry is not None]
    numbers = [entry.number for entry in entries]
    if stream.config.exclude_samples and numbers != sorted(numbers):
        raise StateError(
            "The blend is in another order than the run began with, so exclude_samples may now name other rows. List "
            "the datasets in that first order with any new ones last, and give the ids as they are then."
        )
    stream = stream._replace(entries=entries, origin=state.origin or stream.origin)
    place, served = _place_in_todays_plan(stream, found, consumed)

    # New weights take over behind everything that the run has planned already.
    slots = Schedule(stream, state.blend, served).slots
    planned = slots.advance(place.start, global_batch_size(stream.config)) if place.done else place.start
    blend = weighted_from(max(slots.settled_until(planned), served.stop), slots.blend, entries)
    by_first_rule = place.done and is_of_first_rule(state.geometry)
    return Schedule(stream, blend.segments, served, place, first_rule_at=place.start if by_first_rule else None)


def _refuse_or_warn(differences: Sequence[Difference], restart: bool, remedy: str) -> None:
    shown = [["none" if value == "" else value for value in difference] for difference in differences]
    table = "\n".join(f"  {name}: saved {saved}, now {now}" for name, saved, now in shown)
    if not restart:
        raise StateError(
            f"The saved state belongs to another stream:\n{table}\nGo back to the saved values, or {remedy}."
        )
    warnings.warn(f"The stream has changed, so the data starts afresh:\n{table}", stacklevel=4)


def _place_in_todays_plan(stream: Stream, found: Match, consumed: int | None) -> tuple[Place, Served]:
    """With the samples beyond it that the run has had, if it was planned from other lengths."""
    state, by_first_rule = found.state, is_of_first_rule(found.state.geometry)
    todays = Schedule(stream, state.blend, state.served)
    if found.costs is stream.costs:
        return _place(state, todays, consumed), state.served
    if found.costs is None:
        return _place_without_plan(state, todays, consumed), state.served
    earlier = Schedule(stream._replace(costs=found.costs), state.blend, state.served)
    place = _place(state, earlier, consumed)
    given = _given(earlier, place, by_first_rule)
    if given == _given(todays, place, by_first_rule):
        return place, state.served
    return Place(place.start._replace(pack_offset=0), place.done), given


def _place(state: StreamState, schedule: Schedule, consumed: int | None) -> Place:
    if consumed is not None:
        if consumed < state.start.consumed:
            raise StateError(
                f"The state is at {state.start.consumed} samples, past the checkpoint's {consumed}, so it belongs to "
                "another run. Restore the loader states that were saved with this checkpoint."
            )
        return Place(schedule.slots.advance(state.start, consumed - state.start.consumed))
    if state.done and state.geometry != (now := _geometry(schedule, is_of_first_rule(state.geometry))):
        raise StateError(
            f"The state was saved {state.done} micro-batches into a balanced global batch, whose rest depends on how "
            f"it was dealt out. Saved: {described(state.geometry)}. Now: {described(now) if now else 'balance=False'}. "
            "Resume with the saved values, or from a state saved between global batches."
        )
    return Place(state.start, state.done)


def _given(schedule: Schedule, place: Place, by_first_rule: bool) -> Served:
    """What the trainer has received of the pack window and the global batch that a place is in."""
    (cursor, done), config, slots = place, schedule.config, schedule.slots
    taken = slots.take(cursor._replace(pack_offset=0), cursor.pack_offset + global_batch_size(config))
    given, batch = taken[: cursor.pack_offset], taken[cursor.pack_offset :]
    if done and schedule.arranger:
        given += schedule.arranger.arranged(batch, by_first_rule)[: done * config.micro_batch_size]
    draws = {draw for slot in given for draw in slot}
    positions = np.arange(cursor.position, slots.settled_until(slots.advance(cursor, len(batch))))
    is_given = [Draw(*row) in draws for row in slots.blend.draws(positions).tolist()]
    return Served.of(cursor.position, is_given, done * config.micro_batch_size)


def _place_without_plan(state: StreamState, schedule: Schedule, consumed: int | None) -> Place:
    """Nothing tells which samples of a pack window, or of a balanced global batch, the run has had."""
    place = _place(state, schedule, consumed)
    harm = "If rows of its unfinished global batch have other lengths now, some take the place of others"
    if schedule.config.packing == "full":
        place = Place(Cursor(state.consumed if consumed is None else consumed, state.start.position))
        harm = f"Rows have other lengths now, so its pack window starts again at position {state.start.position}"
    if place != Place(state.start) or state.start.pack_offset or state.done:
        warnings.warn(
            f"An earlier release saved this state, and the index that it planned from is not in the cache. {harm}. "
            "To serve each row once, build that index with that release's `mimo-loader index`, and resume again.",
            stacklevel=6,
        )
    return place


def _geometry(schedule: Schedule, by_first_rule: bool) -> list[int]:
    return schedule.arranger.geometry(by_first_rule) if schedule.arranger else []
