"""A schedule's place as plain JSON, and the rules for what may change across a resume.

Every state has the same keys, and its lists hold no dicts. `torch.distributed.checkpoint` needs both,
because it loads only the keys that the fresh state has.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..common.hashing import digest
from ..config import global_batch_size, order_kind
from ..errors import ConfigError, StateError
from ..order import Origin
from ..order.blend import Segment
from . import identity
from .arrangement import described, is_of_first_rule
from .extent import Extent
from .identity import DatasetRecord, Difference
from .schedule import Place, Schedule, weighted_from
from .slots import Cursor, SampleSlots
from .state_format import VERSION, check_whole

RESTART = "pass restart_if_changed=True (mimo-sft: --restart-if-changed) to start the data afresh"


def save(schedule: Schedule, processor: Callable[[], str | None] = str) -> dict[str, Any]:
    (cursor, done), config = schedule.place, schedule.config
    if not schedule.arranger:
        cursor, done = schedule.slots.advance(cursor, done * config.micro_batch_size), 0
    state = {
        "version": VERSION,
        "consumed_samples": schedule.consumed,
        "epoch": schedule.slots.blend.epoch_at(cursor.position).number,
        "position": cursor.position,
        "pack_offset": cursor.pack_offset,
        "unfinished": [done, *_geometry(schedule, cursor == schedule.first_rule_at)] if done else None,
        "origin": identity.origin_record(schedule, schedule.origin),
        "stream": identity.settings(schedule, processor),
        "datasets": [identity.dataset_record(extent).stored() for extent in schedule.extents],
        "blend": [[*s[:3], list(s.weights), list(s.drawn)] for s in schedule.slots.blend.segments],
    }
    return {**state, "checksum": digest(state)}


def restore(
    schedule: Schedule,
    state: Mapping[str, Any],
    processor: Callable[[], str | None] = str,
    *,
    restart_if_changed: bool = False,
    consumed: int | None = None,
    remedy: str = RESTART,
) -> None:
    """Move the schedule to the state, or on from it to `consumed` slots. An error leaves it unmoved.

    `remedy` tells how this caller's users can go on with another stream.
    """
    check_whole(state)
    saved = [DatasetRecord(*record) for record in state["datasets"]]
    # A seek may have gone back before some were added.
    weights = [*Segment(*state["blend"][-1]).weights, *[0.0] * len(saved)]
    differences = identity.compare_settings(state["stream"], identity.settings(schedule, processor))
    differences = differences or identity.compare_origin(schedule, state["origin"])
    matched, records = identity.match_datasets(saved, weights, schedule.own_extents), saved
    if not differences:
        matched, records = _under_kept_indexes(matched, saved, state["version"])
    if differences := differences + identity.compare_datasets(records, matched):
        _refuse_or_restart(schedule, differences, restart_if_changed, remedy)
        return

    extents = [extent for extent in matched if extent is not None]
    first_ids = [extent.first_id for extent in extents]
    if schedule.config.exclude_samples and first_ids != sorted(first_ids):
        raise StateError(
            "The blend is in another order than the run began with, so exclude_samples may now name other rows. List "
            "the datasets in that first order with any new ones last, and give the ids as they are then."
        )
    origin = Origin(*state["origin"]) if state["origin"] else schedule.own_origin()
    blend = schedule.make_blend(extents, origin, [Segment(*segment) for segment in state["blend"]])
    slots = schedule.make_slots(blend, origin)
    if records != saved and schedule.config.packing == "full":
        place = _start_of_pack_window(state, consumed)
    elif consumed is not None:
        place = _place_at_count(state, slots, consumed)
    else:
        place = _saved_place(state, schedule)

    # New weights take over behind everything that the run has planned already.
    planned = slots.advance(place.start, global_batch_size(schedule.config)) if place.done else place.start
    blend = weighted_from(slots.settled_until(planned), blend, extents)
    schedule.origin, schedule.extents = origin, extents
    schedule.slots, schedule.place = schedule.make_slots(blend, origin), place
    schedule.resumed_at = place
    schedule.first_rule_at = place.start if place.done and is_of_first_rule(state["unfinished"][1:]) else None


def check_count(consumed: object) -> None:
    if not isinstance(consumed, int) or isinstance(consumed, bool) or consumed < 0:
        raise ConfigError(f"consumed_samples={consumed!r} is not valid: it must be a whole number from 0.")


def start_at(schedule: Schedule, consumed: int, *, warn: bool) -> None:
    """Go to a bare count of slots, where that is enough to tell the stream."""
    check_count(consumed)
    if consumed == 0:
        return
    config, kind = schedule.config, order_kind(schedule.config.order)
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
    if kind == "single" and consumed > len(schedule.extents[0]):
        raise StateError(
            f"consumed_samples={consumed} is past the {len(schedule.extents[0])} samples of the 'single' "
            "order; check the dataset, or use dataloader_type='cyclic'."
        )
    if warn and kind == "megatron" and config.order.origin_framework is None:
        warnings.warn(
            f"consumed_samples={consumed} with no origin assumes an unchanged geometry: that the run began "
            f"on a grid of {schedule.origin.dp_size} with micro-batch {schedule.origin.micro_batch_size}. "
            "If not, samples repeat and go missing; set OrderConfig's origin_* fields.",
            stacklevel=3,
        )
    if warn and len(schedule.extents) > 1:
        warnings.warn(
            f"consumed_samples={consumed} assumes that the blend's datasets and weights never changed. "
            "If they did, resume with load_state_dict().",
            stacklevel=3,
        )
    schedule.place = schedule.resumed_at = Place(Cursor(consumed, consumed))


def _under_kept_indexes(
    extents: Sequence[Extent | None], saved: Sequence[DatasetRecord], version: int
) -> tuple[list[Extent | None], list[DatasetRecord]]:
    """A run that began under version 1 keeps the usable rows that its index gave it, and takes today's lengths.

    Returns the extents that hold for it, and its records as they would be with today's lengths.
    """
    extents, records = list(extents), list(saved)
    for number, (record, extent) in enumerate(zip(saved, extents, strict=False)):
        if extent is None or extent.under_kept_index is None or extent.fingerprint() != record.fingerprint:
            continue
        kept = record.kept_index
        if version == 1 and record.index_digest not in (None, extent.index_digest):
            records[number], kept = record._replace(index_digest=extent.index_digest), record.index_digest
        if kept:
            found = extent.under_kept_index(kept, record.usable_rows)
            extents[number] = dataclasses.replace(found, fingerprint=extent.fingerprint)
    return extents, records


def _refuse_or_restart(schedule: Schedule, differences: Sequence[Difference], restart: bool, remedy: str) -> None:
    table = "\n".join(f"  {name}: saved {saved}, now {now}" for name, saved, now in differences)
    if not restart:
        raise StateError(
            f"The saved state belongs to another stream:\n{table}\nGo back to the saved values, or {remedy}."
        )
    warnings.warn(f"The stream has changed, so the data starts afresh:\n{table}", stacklevel=4)
    schedule.restart()


def _start_of_global_batch(state: Mapping[str, Any]) -> Cursor:
    done, micro_batch_size, *_ = state["unfinished"] or (0, 0)
    return Cursor(state["consumed_samples"] - done * micro_batch_size, state["position"], state["pack_offset"])


def _saved_place(state: Mapping[str, Any], schedule: Schedule) -> Place:
    if not state["unfinished"]:
        return Place(_start_of_global_batch(state))
    done, *geometry = state["unfinished"]
    now = _geometry(schedule, is_of_first_rule(geometry))
    if geometry != now:
        raise StateError(
            f"The state was saved {done} micro-batches into a balanced global batch, whose rest depends on how it was "
            f"dealt out. Saved: {described(geometry)}. Now: {described(now) if now else 'balance=False'}. Resume with "
            "the saved values, or from a state saved between global batches."
        )
    if state["version"] == 1 and schedule.config.packing != "full":  # packs would have shown a change of lengths
        warnings.warn(
            "Release 0.1.0 saved this state inside a balanced global batch. If rows of that batch are read otherwise "
            "now, it is dealt out anew, and some of its samples take the place of others.",
            stacklevel=4,
        )
    return Place(_start_of_global_batch(state), done)


def _place_at_count(state: Mapping[str, Any], slots: SampleSlots, consumed: int) -> Place:
    start = _start_of_global_batch(state)
    if consumed < start.consumed:
        raise StateError(
            f"The state is at {start.consumed} samples, past the checkpoint's {consumed}, so it belongs to another "
            "run. Restore the loader states that were saved with this checkpoint."
        )
    return Place(slots.advance(start, consumed - start.consumed))


def _start_of_pack_window(state: Mapping[str, Any], consumed: int | None) -> Place:
    warnings.warn(
        "Some rows have other lengths than under the release that saved this state, so the packs differ. The run "
        f"goes on from the start of its pack window, at position {state['position']}, and repeats the samples since.",
        stacklevel=4,
    )
    return Place(Cursor(state["consumed_samples"] if consumed is None else consumed, state["position"]))


def _geometry(schedule: Schedule, by_first_rule: bool) -> list[int]:
    return schedule.arranger.geometry(by_first_rule) if schedule.arranger else []
