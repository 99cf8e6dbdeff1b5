"""A state as a typed value, and as it is stored. Only `upgrade` knows older versions.

Every state of every version has the same keys, and its lists hold no dicts. `torch.distributed.checkpoint` needs
both, because it loads only the keys that the fresh state has.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, StrictBool, StrictStr, ValidationError

from ..common.hashing import digest
from ..errors import StateError
from ..order import Origin
from ..order.blend import Segment
from .slots import Cursor, Served

VERSION = 3
Count = Annotated[int, Field(strict=True, ge=0)]
Weights = Annotated[list[Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]], Field(min_length=1)]
Hex = Annotated[StrictStr, Field(pattern="^[0-9a-f]+$")]


class DatasetRecord(NamedTuple):
    """A new entry goes last, with the default that gives the stream of a state without it."""

    rows: Count
    fingerprint: StrictStr
    usable_rows: Count
    index_digest: StrictStr | None
    blocks: StrictStr | None
    kept_index: StrictStr | None = None
    reading: StrictStr | None = None
    selection: StrictStr | None = None
    truncates: StrictBool = True


class StreamState(NamedTuple):
    epoch: int
    start: Cursor  # of the current global batch
    done: int  # its micro-batches that the trainer has received; 0 unless it is balanced
    geometry: list[int]  # by which they were dealt out, starting with the micro-batch size
    served: Served
    origin: Origin | None
    settings: dict[str, Any]
    datasets: list[DatasetRecord]
    blend: list[Segment]
    read_rows_otherwise: bool = False  # whether the release that saved it found other files or lengths for some data
    had_the_days_date: bool = False  # whether that release gave chat templates the clock

    @property
    def consumed(self) -> int:
        return self.start.consumed + (self.done and self.done * self.geometry[0])

    def to_dict(self) -> dict[str, Any]:
        served = [self.served.start, f"{self.served.mask:x}", self.served.empty_slots]
        values = {
            "version": VERSION,
            "consumed_samples": self.consumed,
            "epoch": self.epoch,
            "position": self.start.position,
            "pack_offset": self.start.pack_offset,
            "unfinished": [self.done, self.geometry, served] if self.done or self.served.mask else None,
            "origin": self.origin and list(dataclasses.astuple(self.origin)),
            "stream": self.settings,
            "datasets": list(map(list, self.datasets)),
            "blend": [[*s[:3], list(s.weights), list(s.drawn), s.counts_idle] for s in self.blend],
        }
        return {**values, "checksum": digest(values)}


class _Stored(BaseModel):
    consumed_samples: Count
    epoch: Count
    position: Count
    pack_offset: Count
    origin: tuple[StrictStr, Count, Count, Count] | None
    stream: dict[StrictStr, Any]
    datasets: list[DatasetRecord] = Field(min_length=1)
    checksum: StrictStr


class _Version2(_Stored):
    unfinished: Annotated[list[Count], Field(min_length=4)] | None
    blend: list[tuple[Count, Count, Count, Weights, list[Count]]] = Field(min_length=1)


class _Version3(_Stored):
    unfinished: tuple[Count, list[Count], tuple[Count, Hex, Count]] | None
    blend: list[tuple[Count, Count, Count, Weights, list[Count], StrictBool]] = Field(min_length=1)


Stored = TypeVar("Stored", bound=_Stored)


def upgrade(state: Any) -> StreamState:
    """From a stored state of any version. Nothing else reads one."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"The state is empty or not a loader's: {str(state)[:80]}. Pass what state_dict() returned.")
    version = state["version"]
    if type(version) is not int or not 1 <= version <= VERSION:
        raise StateError(
            f"The state has version {version!r}, and this release reads up to version {VERSION}; "
            "upgrade mimo-loader to the release that wrote it."
        )
    stored: _Version2 | _Version3
    if version == 3:
        stored = _checked(_Version3, state)
        done, geometry, (first, mask, empty_slots) = stored.unfinished or (0, [], (0, "0", 0))
        served = Served(first, int(mask, 16), empty_slots)
        blend = [Segment(*segment) for segment in stored.blend]
    else:  # version 1 is stored as version 2 is
        stored = _checked(_Version2, state)
        done, *geometry = stored.unfinished or [0]
        served = Served()
        has_idle = not all(weight for segment in stored.blend for weight in segment[3])
        blend = [Segment(*segment, counts_idle=has_idle) for segment in stored.blend]
    if done and len(geometry) < 3:
        raise _damaged("unfinished", state)
    return StreamState(
        epoch=stored.epoch,
        start=Cursor(stored.consumed_samples - (done and done * geometry[0]), stored.position, stored.pack_offset),
        done=done,
        geometry=geometry,
        served=served,
        origin=Origin(*stored.origin) if stored.origin else None,
        settings=stored.stream,
        datasets=stored.datasets,
        blend=blend,
        read_rows_otherwise=version < 3,
        had_the_days_date=version == 1,
    )


def _checked(kind: type[Stored], state: Mapping[str, Any]) -> Stored:
    try:
        stored = kind.model_validate({key: state[key] for key in kind.model_fields if key in state})
    except ValidationError as error:
        raise _damaged(error.errors()[0]["loc"][0], state) from None
    try:
        is_intact = stored.checksum == digest({key: value for key, value in state.items() if key != "checksum"})
    except (TypeError, ValueError):  # it holds something that is no JSON
        is_intact = False
    if not is_intact:
        raise StateError("The state is damaged or was edited: its checksum is wrong. Use an earlier one.")
    return stored


def _damaged(key: Any, state: Mapping[str, Any]) -> StateError:
    found = repr(state[key])[:80] if key in state else "missing"
    return StateError(f"The state is damaged or was edited: its {key!r} is {found}. Use an earlier one.")
