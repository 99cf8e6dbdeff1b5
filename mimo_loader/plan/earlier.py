"""Makes a state of today from one of release 0.1.0 or 0.2.0, once its fingerprints show that the data is the same."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..common.hashing import digest_bytes
from ..config.derived import global_batch_size, keeps_lanes
from ..errors import StateError
from .changes import first_record
from .compare import Difference
from .entries import BY_ROW_NUMBER, BlendEntry, Costs, DatasetIdentity, Identity
from .first_balance import first_balance
from .history import Mark, Stream, first_orders
from .past import check_not_past, totals_at
from .schedule import Place, Schedule
from .slots import Cursor
from .state import EarlierRecord, EarlierState, StreamState

_RULE_FOLLOWS = 0  # in the geometry of release 0.2.0, where it can be no DP size


class Match(NamedTuple):
    """A state beside today's datasets."""

    state: EarlierState
    entries: Sequence[BlendEntry | None]  # for each saved one, or None if it has gone
    served: Sequence[BlendEntry | None]  # the same, with the usable rows that the run began with
    costs: Costs | None  # by which the run was planned; None if they may have changed, and are lost
    advice: Sequence[str] = ()  # for a refusal, on how to get the saved rows back


def match(state: EarlierState, stream: Stream, identity: Identity) -> Match:
    """The most alike are paired first. Of several alike, a record takes the first that has kept its weight."""
    # A seek may have gone back before some datasets were added.
    weights = [*state.blend[-1].weights, *[0.0] * len(state.datasets)]
    known = {(record.rows, record.fingerprint) for record in state.datasets}
    waiting, matched, records = {entry.number: entry for entry in stream.present}, {}, list(state.datasets)
    for distance in range(5):
        for place, record in enumerate(state.datasets):
            alike = [e for n, e in waiting.items() if _distance(record, e, identity.datasets[n], known) == distance]
            if alike and place not in matched:
                entry = min(alike, key=lambda entry: entry.last_weight != weights[place])
                matched[place], own = waiting.pop(entry.number), identity.datasets[entry.number]
                if record.fingerprint in own.former:
                    records[place] = record._replace(fingerprint=own.fingerprint)
    entries = [*map(matched.get, range(len(records)))]
    return Match(state._replace(datasets=records), entries, entries, stream.costs)


def _distance(
    record: EarlierRecord, entry: BlendEntry, own: DatasetIdentity, known: set[tuple[int, str]]
) -> int | None:
    """From 0 for the same rows, read in the same way, to 4 for new rows, which are paired to show the change."""
    if (entry.rows, own.fingerprint) == (record.rows, record.fingerprint):
        if entry.selection != record.selection:
            return 2
        return 0 if own.reading == record.reading else 1
    if record.fingerprint in own.former:
        return 3
    return None if (entry.rows, own.fingerprint) in known else 4


def differences(found: Match, identity: Identity) -> tuple[list[Difference], list[str]]:
    """With advice for the refusal."""
    names, records = ("rows", "fingerprint", "usable rows", "index", "blocks"), found.state.datasets
    result, advice = [], list(found.advice)
    for place, (record, entry) in enumerate(zip(records, found.served, strict=True)):
        label = "dataset" if len(records) == 1 else f"dataset {place}"
        if entry is None:
            result.append(Difference(label, f"{record.rows} rows", "absent"))
            continue
        today = entry.rows, identity.datasets[entry.number].fingerprint, len(entry), entry.index_digest, _blocks(entry)
        values = zip(names, record, today, strict=False)
        result += [Difference(f"{label} {name}", saved, now) for name, saved, now in values if saved != now]
        if record.selection != entry.selection:
            result.append(
                Difference(f"{label} filter, holdout or slice", record.selection or "", entry.selection or "")
            )
            if entry.holdout.endswith("None"):
                advice.append(
                    f"Earlier releases drew a holdout by rows' numbers. To keep it, set holdout_by={BY_ROW_NUMBER!r}, "
                    "and list any real column of that name under ignore"
                )
    return result, list(dict.fromkeys(advice))


def _blocks(entry: BlendEntry) -> str | None:
    if (starts := entry.block_starts) is None:
        return None
    if entry.usable is not None:
        starts = np.unique(np.searchsorted(entry.usable, starts))
    return digest_bytes(starts[starts < len(entry)].astype("<i8").tobytes())


def adopt(
    found: Match, stream: Stream, identity: Identity, consumed: int | None, iterations: int | None
) -> tuple[StreamState, Sequence[int]]:
    """At the state, or on from it at `consumed` slots. `iterations` are complete there, if that is known.

    Also how the release dealt out the global batch that it left unfinished.
    """
    state, entries = found.state, [entry for entry in found.entries if entry is not None]
    numbers = [entry.number for entry in entries]
    if stream.config.exclude_samples and numbers != list(range(len(numbers))):
        raise StateError(
            "The blend is in another order than the run began with, so exclude_samples may now name other rows. List "
            "the datasets in that first order with any new ones last, and give the ids as they are then."
        )
    then = stream._replace(
        entries=found.served, costs=found.costs or stream.costs, origin=state.origin or stream.origin
    )
    blend = then.blend(first_orders(then), state.blend)
    planned = Schedule.new(then, blend, Mark(state.start))
    planned.place = _place(state, planned, consumed)
    mark = planned.mark()
    if stream.costs and not found.costs:
        mark = _without_plan(mark, stream)
    schedule = Schedule.new(then._replace(entries=entries, costs=stream.costs), blend, mark, iterations)
    adopted = StreamState(
        epoch=blend.epoch_at(mark.start.position).number,
        next_epoch=schedule.epoch,
        mark=mark,
        totals=totals_at(schedule, mark),
        origin=state.origin,
        settings=state.settings,
        datasets=[dataclasses.replace(first_record(e, identity.datasets[e.number]), truncates=True) for e in entries],
        revisions=[own.passes.revisions for own in blend.datasets],
        history=schedule.history,
    )
    return adopted, planned.place.dealt if mark.done and then.costs is stream.costs else ()


def _place(state: EarlierState, schedule: Schedule, consumed: int | None) -> Place:
    """Of a schedule that has the lengths which the run was planned from."""
    if consumed is not None:
        check_not_past(state.start.consumed, consumed)
        return Place(schedule.slots.advance(state.start, consumed - state.start.consumed))
    if state.done:
        config, arranger, by_first_rule = schedule.config, schedule.arranger, _RULE_FOLLOWS not in state.geometry
        slots = schedule.slots.take(state.start, global_batch_size(config))
        works = arranger.given_work(slots) if arranger else []
        now = [config.micro_batch_size, len(slots), *(work.ranks for work in works)]
        if not by_first_rule:
            now += [_RULE_FOLLOWS, config.packing != "none", config.pad_to_seq_length, keeps_lanes(config)]
        if not arranger or state.geometry != now:
            raise StateError(
                f"An earlier release saved the state {state.done} micro-batches into a balanced global batch, whose "
                f"rest depends on how it was dealt out. Saved: {_described(state.geometry)}. Now: "
                f"{_described(now) if arranger else 'balance=False'}. Resume with the saved values, or from a state "
                "saved between global batches."
            )
        costs, ranks = [work.costs for work in works], [work.ranks for work in works]
        dealt = first_balance(costs, ranks, config.micro_batch_size) if by_first_rule else arranger.evened(slots)
        return Place(state.start, state.done, dealt)
    return Place(state.start)


def _without_plan(mark: Mark, stream: Stream) -> Mark:
    """Nothing tells which samples of a pack window, or of a balanced global batch, the run has had."""
    harm = "If rows of its unfinished global batch have other lengths now, some take the place of others"
    if stream.packs:
        harm = f"Rows have other lengths now, so its pack window starts again at position {mark.start.position}"
    if mark.served.mask or not stream.packs:
        warnings.warn(
            f"An earlier release saved this state, and the index that it planned from is not in the cache. {harm}. "
            "To serve each row once, build that index with that release's `mimo-loader index`, and resume again.",
            stacklevel=6,
        )
    return Mark(Cursor(mark.consumed, mark.start.position)) if stream.packs else mark


def _described(geometry: Sequence[int]) -> str:
    end = geometry.index(_RULE_FOLLOWS) if _RULE_FOLLOWS in geometry else len(geometry)
    micro, whole, *dp_sizes = geometry[:end]
    switches = zip(("packing", "pad_to_seq_length", "keep_lanes"), geometry[end + 1 :], strict=False)
    settings = "".join(f", {name} {'on' if is_on else 'off'}" for name, is_on in switches)
    return f"micro-batch {micro}, global batch {whole}, DP sizes {dp_sizes}{settings}"
