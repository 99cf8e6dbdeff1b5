"""The settings that a state records of its stream, and how they differ from today's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config import LoaderConfig
from ..config.derived import order_kind, packs_in_lanes
from ..order import Origin
from .entries import Identity
from .history import Stream

# These shape the stream only through the lengths of samples. They are recorded only while they do.
OF_LENGTHS = ("processor", "seq_length")


class Difference(NamedTuple):
    name: str
    saved: object
    now: object

    def __str__(self) -> str:
        saved, now = ("none" if value == "" else value for value in self[1:])
        return f"{self.name}: saved {saved}, now {now}"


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
        **dict.fromkeys(OF_LENGTHS),
        **identity.settings,
    }


def origin_record(stream: Stream) -> Origin | None:
    """Just what its order computes on."""
    records = {
        "megatron": dataclasses.replace(stream.origin, lane_blocks=0),
        "block": dataclasses.replace(stream.origin, framework="", dp_size=0),
    }
    return records.get(order_kind(stream.config.order))


def differences(
    saved: Mapping[str, Any], origin: Origin | None, stream: Stream, identity: Identity
) -> list[Difference]:
    now = settings(stream.config, identity)
    pairs = [Difference(name, saved.get(name), now.get(name)) for name in {**now, **saved}]
    comparable = [pair for pair in pairs if pair.name not in OF_LENGTHS or None not in (pair.saved, pair.now)]
    found = [pair for pair in comparable if pair.saved != pair.now]
    has_same_order = origin is not None and saved["order"] == now["order"]
    return found + (_origin_differences(origin, stream) if origin and has_same_order else [])


def _origin_differences(saved: Origin, stream: Stream) -> list[Difference]:
    own, found = stream.origin, []
    if stream.config.order.origin_framework and origin_record(stream) != saved:
        found.append(Difference("origin", *(list(dataclasses.astuple(each))[:3] for each in (saved, own))))
    # A larger micro-batch may have forced a larger buffer_blocks, and then the saved lanes simply go on.
    lanes = saved.micro_batch_size
    if saved.lane_blocks not in (0, own.lane_blocks) and lanes == own.micro_batch_size:
        found.append(Difference("buffer_blocks", saved.lane_blocks * lanes, own.lane_blocks * lanes))
    return found
