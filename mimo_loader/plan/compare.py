"""What a state records of its stream, and how that differs from today's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..common.hashing import digest_bytes
from ..config import LoaderConfig, order_kind, packs_in_lanes
from ..order import Origin
from .entries import LABELLED, BlendEntry, Costs, DatasetIdentity, Identity
from .schedule import Stream
from .state import DatasetRecord, StreamState

# These are recorded only while they shape the stream, and a state without them has nothing to compare.
_OPTIONAL = ("processor", "seq_length")
_LAST = 1 << 63  # a position past every change of weights


class Difference(NamedTuple):
    name: str
    saved: object
    now: object


class Match(NamedTuple):
    """A state beside today's datasets."""

    state: StreamState
    entries: Sequence[BlendEntry | None]  # for each saved one, or None if it has gone; and after those, the new ones
    costs: Costs | None  # by which the run was planned; None if they may have changed, and are lost
    advice: Sequence[str] = ()  # for a refusal, on how to get the saved rows back


def settings(config: LoaderConfig, identity: Identity) -> dict[str, Any]:
    """A new setting must be None where it gives the old stream, since that is what older states have for it."""
    order, kind, packed = config.order, order_kind(config.order), config.packing == "full"
    return {
        "order": kind,
        "seed": order.seed if kind in ("full", "block") else None,
        "data_sharding": order.data_sharding if kind == "megatron" else None,
        "block_size": order.block_size if kind == "block" else None,
        "use_index": False,
        "packing": "full in lanes" if packs_in_lanes(config) else "full" if packed else "none or in_batch",
        "pack_window": config.pack_window if packed else None,
        **dict.fromkeys(_OPTIONAL),
        **identity.settings,
    }


def origin_record(stream: Stream) -> Origin | None:
    """Just what its order computes on."""
    records = {
        "megatron": dataclasses.replace(stream.origin, lane_blocks=0),
        "block": dataclasses.replace(stream.origin, framework="", dp_size=0),
    }
    return records.get(order_kind(stream.config.order))


def dataset_record(entry: BlendEntry, identity: Identity) -> DatasetRecord:
    own, starts = identity.datasets[entry.number], entry.block_starts
    return DatasetRecord(
        rows=entry.rows,
        fingerprint=entry.kept_fingerprint or own.fingerprint,
        usable_rows=len(entry),
        index_digest=entry.index_digest,
        blocks=None if starts is None else digest_bytes(starts.astype("<i8").tobytes()),
        kept_index=entry.kept_index,
        reading=own.reading,
        selection=entry.selection,
        truncates=entry.truncates,
    )


def match(state: StreamState, stream: Stream, identity: Identity) -> Match:
    """The most alike are paired first. Of several alike, a record takes the first that has kept its weight."""
    # A seek may have gone back before some datasets were added.
    weights = [*state.blend[-1].weights, *[0.0] * len(state.datasets)]
    known = {(record.rows, record.fingerprint) for record in state.datasets}
    waiting, matched = {entry.number: entry for entry in stream.entries}, {}
    for distance in range(5):
        for place, record in enumerate(state.datasets):
            if place in matched:
                continue
            alike = [e for n, e in waiting.items() if _distance(record, e, identity.datasets[n], known) == distance]
            if alike:
                entry = waiting.pop(min(alike, key=lambda entry: entry.weight_at(_LAST) != weights[place]).number)
                is_former = record.fingerprint in identity.datasets[entry.number].former
                matched[place] = dataclasses.replace(entry, kept_fingerprint=record.fingerprint if is_former else None)
    return Match(state, [*map(matched.get, range(len(state.datasets))), *waiting.values()], stream.costs)


def _distance(
    record: DatasetRecord, entry: BlendEntry, own: DatasetIdentity, known: set[tuple[int, str]]
) -> int | None:
    """From 0 for the same rows, read in the same way, to 4 for new rows, which are paired to show the change."""
    if all(str(reading).startswith(LABELLED) for reading in (own.reading, record.reading)):
        return 0 if own.reading == record.reading else None
    if (entry.rows, own.fingerprint) == (record.rows, record.fingerprint):
        if entry.selection != record.selection:
            return 2
        return 0 if own.reading == record.reading else 1
    if record.fingerprint in own.former:
        return 3
    return None if (entry.rows, own.fingerprint) in known else 4


def setting_differences(state: StreamState, stream: Stream, identity: Identity) -> list[Difference]:
    now = settings(stream.config, identity)
    pairs = [Difference(name, state.settings.get(name), now.get(name)) for name in {**now, **state.settings}]
    comparable = [pair for pair in pairs if pair.name not in _OPTIONAL or None not in (pair.saved, pair.now)]
    return [pair for pair in comparable if pair.saved != pair.now] or _origin_differences(state.origin, stream)


def _origin_differences(saved: Origin | None, stream: Stream) -> list[Difference]:
    if saved is None:
        return []
    own, differences = stream.origin, []
    if stream.config.order.origin_framework and origin_record(stream) != saved:
        differences.append(Difference("origin", *(list(dataclasses.astuple(each))[:3] for each in (saved, own))))
    # A larger micro-batch may have forced a larger buffer_blocks, and then the saved lanes simply go on.
    lanes = saved.micro_batch_size
    if saved.lane_blocks not in (0, own.lane_blocks) and lanes == own.micro_batch_size:
        differences.append(Difference("buffer_blocks", saved.lane_blocks * lanes, own.lane_blocks * lanes))
    return differences


def dataset_differences(found: Match, identity: Identity) -> list[Difference]:
    names, records = ("rows", "fingerprint", "usable rows", "index", "blocks"), found.state.datasets
    differences = []
    for place, (record, entry) in enumerate(zip(records, found.entries, strict=False)):
        label = "dataset" if len(records) == 1 else f"dataset {place}"
        if entry is None:
            differences.append(Difference(label, f"{record.rows} rows", "absent (keep it, with weight 0)"))
            continue
        values = zip(names, record, dataset_record(entry, identity), strict=False)
        differences += [Difference(f"{label} {name}", saved, now) for name, saved, now in values if saved != now]
        if record.selection != entry.selection:
            shown = (digest or "none" for digest in (record.selection, entry.selection))
            differences.append(Difference(f"{label} filter, holdout or slice", *shown))
    return differences
