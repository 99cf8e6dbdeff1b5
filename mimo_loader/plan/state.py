"""A schedule's place as plain JSON, and the rules for what may change across a resume.

Every state has the same keys, and its lists hold no dicts. `torch.distributed.checkpoint` needs both,
because it loads only the keys that the fresh state has.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ConfigError, StateError
from ..hashing import digest, digest_bytes
from ..order import Origin
from ..order.blend import Segment
from .schedule import EvaluationSchedule, Extent, Place, Schedule
from .slots import Cursor

VERSION = 1
Difference = tuple[str, object, object]
# These are recorded only while they shape the stream, and a state without them has nothing to compare.
_OPTIONAL = ("processor", "seq_length")


def save(schedule: Schedule, processor: Callable[[], str] = str) -> dict[str, Any]:
    (cursor, done), config = schedule.place, schedule.config
    if not config.balance:
        cursor, done = schedule.slots.advance(cursor, done * config.micro_batch_size), 0
    state = {
        "version": VERSION,
        "consumed_samples": schedule.consumed,
        "epoch": schedule.slots.blend.epoch_at(cursor.position).number,
        "position": cursor.position,
        "pack_offset": cursor.pack_offset,
        "unfinished": [done, *_geometry(schedule)] if done else None,
        "origin": _origin_record(schedule, schedule.origin),
        "stream": _settings(schedule, processor),
        "datasets": [_dataset_record(extent) for extent in schedule.extents],
        "blend": [[*s[:3], list(s.weights), list(s.drawn)] for s in schedule.slots.blend.segments],
    }
    return {**state, "checksum": digest(state)}


def restore(
    schedule: Schedule,
    state: Mapping[str, Any],
    processor: Callable[[], str] = str,
    *,
    restart_if_changed: bool = False,
    consumed: int | None = None,
) -> None:
    """Move the schedule to the state, or on from it to `consumed` slots. An error leaves it unmoved."""
    _check_whole(state)
    extents, differences = _match_datasets(state["datasets"], schedule.extents)
    differences = _compare_settings(schedule, state, processor) + differences
    if differences:
        table = "\n".join(f"  {name}: saved {saved}, now {now}" for name, saved, now in differences)
        if not restart_if_changed:
            raise StateError(
                f"The saved state belongs to another stream:\n{table}\nGo back to the saved values, or pass "
                "restart_if_changed=True (mimo-sft: --restart-if-changed) to start the data afresh."
            )
        warnings.warn(f"The stream has changed, so the data starts afresh:\n{table}", stacklevel=3)
        schedule.restart()
        return

    origin = Origin(*state["origin"]) if state["origin"] else schedule.own_origin()
    blend = schedule.make_blend(extents, origin, [Segment(*segment) for segment in state["blend"]])
    done, *geometry = state["unfinished"] or [0]
    begun = state["consumed_samples"] - (done and done * geometry[0])
    cursor, slots = Cursor(begun, state["position"], state["pack_offset"]), schedule.make_slots(blend)
    if consumed is not None and consumed < begun:
        raise StateError(
            f"The state is at {begun} samples, past the checkpoint's {consumed}, so it belongs to another run. "
            "Restore the loader states that were saved with this checkpoint."
        )
    if consumed is not None:
        cursor, done = slots.advance(cursor, consumed - begun), 0
    if done and (not schedule.config.balance or geometry != _geometry(schedule)):
        now = _geometry(schedule) if schedule.config.balance else "balance=False"
        raise StateError(
            f"The state was saved {done} micro-batches into a balanced global batch, whose rest depends on "
            f"[micro-batch, global batch, encoder DP, language DP]: saved {geometry}, now {now}. Resume with "
            "the saved values, or from a state saved between global batches."
        )
    planned = slots.advance(cursor, schedule.config._global_batch_size) if done else cursor
    blend = blend.reweighted(slots.settled_until(planned), schedule.weights(extents))
    schedule.origin, schedule.extents = origin, extents
    schedule.slots, schedule.place = schedule.make_slots(blend), Place(cursor, done)


def start_at(schedule: Schedule, consumed: int, *, warn: bool) -> None:
    """Go to a bare count of slots, where that is enough to tell the stream."""
    if not isinstance(consumed, int) or isinstance(consumed, bool) or consumed < 0:
        raise ConfigError(f"consumed_samples={consumed!r} is not valid: it must be a whole number from 0.")
    if consumed == 0:
        return
    if isinstance(schedule, EvaluationSchedule):
        schedule.go_to(consumed)
        return
    config, kind = schedule.config, schedule.config.order._kind
    needs = {
        "block order depends on the micro-batch size that the run began with": kind == "block",
        "a count of packs does not tell which window they end in": config.packing == "full",
        "it may fall inside a balanced global batch": config.balance and consumed % config._global_batch_size,
    }
    for reason in (reason for reason, holds in needs.items() if holds):
        raise StateError(
            f"consumed_samples={consumed} is not enough to resume this stream: {reason}. "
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
    schedule.place = Place(Cursor(consumed, consumed))


def _check_whole(state: object) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"The state is empty or not a loader's: {str(state)[:80]}. Pass what state_dict() returned.")
    if state["version"] != VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, and this release reads version {VERSION}; "
            "upgrade mimo-loader to the release that wrote it."
        )
    if state.get("checksum") != digest({str(k): v for k, v in state.items() if k != "checksum"}):
        raise StateError("The state is damaged or was edited: its checksum is wrong. Use an earlier one.")


def _settings(schedule: Schedule, processor: Callable[[], str]) -> dict[str, Any]:
    config, order = schedule.config, schedule.config.order
    packed = config.packing == "full"
    measured = packed or (config._indexed and config.on_bad_sample == "skip")
    return {
        "order": order._kind,
        "seed": order.seed if order._kind in ("full", "block") else None,
        "data_sharding": order.data_sharding if order._kind == "megatron" else None,
        "block_size": order.block_size if order._kind == "block" else None,
        "use_index": config._indexed,
        "packing": "full" if packed else "none or in_batch",
        "pack_window": config.pack_window if packed else None,
        "seq_length": config.seq_length if measured or config.balance else None,
        "processor": processor() if measured or config.balance else None,
    }


def _compare_settings(schedule: Schedule, state: Mapping[str, Any], processor: Callable[[], str]) -> list[Difference]:
    differences: list[Difference] = [
        (name, state["stream"][name], now)
        for name, now in _settings(schedule, processor).items()
        if state["stream"][name] != now and not (name in _OPTIONAL and None in (state["stream"][name], now))
    ]
    if differences or not state["origin"]:
        return differences
    saved, own = Origin(*state["origin"]), schedule.own_origin()
    if schedule.config.order.origin_framework and _origin_record(schedule, own) != state["origin"]:
        differences.append(("origin", state["origin"][:3], list(dataclasses.astuple(own))[:3]))
    # A larger micro-batch may have forced a larger buffer_blocks, and then the saved lanes simply go on.
    lanes = saved.micro_batch_size
    if saved.lane_blocks not in (0, own.lane_blocks) and lanes == own.micro_batch_size:
        differences.append(("buffer_blocks", saved.lane_blocks * lanes, own.lane_blocks * lanes))
    return differences


def _origin_record(schedule: Schedule, origin: Origin) -> list[Any] | None:
    records: dict[str, list[Any]] = {
        "megatron": [origin.framework, origin.dp_size, origin.micro_batch_size, 0],
        "block": ["", 0, origin.micro_batch_size, origin.lane_blocks],
    }
    return records.get(schedule.config.order._kind)


def _geometry(schedule: Schedule) -> list[int]:
    return [schedule.config.micro_batch_size, schedule.config._global_batch_size, *schedule.dp_sizes[:2]]


def _dataset_record(extent: Extent) -> list[Any]:
    starts = extent.block_starts
    blocks = None if starts is None else digest_bytes(starts.astype("<i8").tobytes())
    return [extent.rows, extent.fingerprint(), len(extent), extent.index_digest, blocks]


def _match_datasets(saved: list[list[Any]], extents: list[Extent]) -> tuple[list[Extent], list[Difference]]:
    """The current datasets in the order in which they joined the run, new ones last."""
    waiting = sorted(extents, key=lambda extent: extent.first_id)
    matched: list[Extent] = []
    differences: list[Difference] = []
    names = ("rows", "fingerprint", "usable rows", "index", "blocks")
    for number, record in enumerate(saved):
        label = "dataset" if len(saved) == 1 else f"dataset {number}"
        known = {other[1] for other in saved}
        same = [i for i, extent in enumerate(waiting) if extent.fingerprint() == record[1]]
        new = [i for i, extent in enumerate(waiting) if extent.fingerprint() not in known]
        if not same and not new:
            differences.append((label, f"{record[0]} rows", "absent (keep it, with weight 0)"))
            continue
        matched.append(waiting.pop((same or new)[0]))
        pairs = zip(names, record, _dataset_record(matched[-1]), strict=True)
        differences += [(f"{label} {name}", before, now) for name, before, now in pairs if before != now]
    return matched + waiting, differences
