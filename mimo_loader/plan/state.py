"""A state as a typed value, and as it is stored. Only `upgrade` reads a stored one.

Every state of every version has the same keys, and its lists hold no dicts. `torch.distributed.checkpoint` needs
both, because it loads only the keys that the fresh state has.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import xxhash
from pydantic import BaseModel, Field, StrictStr, ValidationError

from ..common.hashing import digest
from ..common.packed import Packed
from ..errors import StateError
from ..order import Origin
from ..order.bits import Bits, Served
from ..order.blend import Segment
from ..order.dataset import Revision
from .changes import DatasetRecord
from .history import History, Mark
from .schedule import Totals
from .slots import Cursor

VERSION = 3
Count = Annotated[int, Field(strict=True, ge=0)]
Weights = Annotated[list[Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]], Field(min_length=1)]


@dataclasses.dataclass(frozen=True)
class _Mask(Packed):
    """Of the served positions in a window, which may have millions."""

    bits: Bits


class StreamState(NamedTuple):
    epoch: int  # of its position
    next_epoch: int  # in which the next global batch ends
    mark: Mark
    totals: Totals
    origin: Origin | None
    settings: dict[str, Any]
    datasets: list[DatasetRecord]
    revisions: list[list[Revision]]  # for each of those
    history: History

    @property
    def consumed(self) -> int:
        return self.mark.consumed

    @property
    def rules(self) -> tuple[bool, bool]:
        """Whether its blend is periodic, and whether it keeps its lanes."""
        return self.history.is_periodic, self.history.keeps_lanes

    def to_dict(self) -> dict[str, Any]:
        (start, done, served), datasets = self.mark, zip(*self.totals, self.datasets, self.revisions, strict=True)
        values = {
            "version": VERSION,
            "consumed_samples": self.consumed,
            "epoch": self.epoch,
            "position": start.position,
            "pack_offset": start.pack_offset,
            "unfinished": [done, _Mask(served.mask).packed, self.next_epoch],
            "origin": self.origin and list(dataclasses.astuple(self.origin)),
            "stream": self.settings,
            "datasets": [[*counts, own.packed, [r.packed for r in revisions]] for *counts, own, revisions in datasets],
            "blend": self.history.packed,
        }
        return {**values, "checksum": _checksum(values)}


class EarlierRecord(NamedTuple):
    rows: Count
    fingerprint: StrictStr
    usable_rows: Count
    index_digest: StrictStr | None
    blocks: StrictStr | None
    kept_index: StrictStr | None = None
    reading: StrictStr | None = None
    selection: StrictStr | None = None


class EarlierState(NamedTuple):
    """Of release 0.1.0 or 0.2.0. It names its data by samples of it, so only `earlier.adopt`, which has the data, can
    make a `StreamState` of it."""

    start: Cursor  # of the current global batch
    done: int  # its micro-batches that the trainer has received; 0 unless it is balanced
    geometry: list[int]  # by which they were dealt out, starting with the micro-batch size
    origin: Origin | None
    settings: dict[str, Any]
    datasets: list[EarlierRecord]
    blend: list[Segment]
    had_the_days_date: bool  # whether that release gave chat templates the clock

    @property
    def consumed(self) -> int:
        return self.start.consumed + (self.done and self.done * self.geometry[0])

    @property
    def rules(self) -> tuple[bool, bool]:
        return True, self.settings.get("packing") == "full in lanes"


class _Stored(BaseModel):
    consumed_samples: Count
    epoch: Count
    position: Count
    pack_offset: Count
    origin: tuple[StrictStr, Count, Count, Count] | None
    stream: dict[StrictStr, Any]
    checksum: StrictStr


class _Version2(_Stored):
    unfinished: Annotated[list[Count], Field(min_length=4)] | None
    datasets: list[EarlierRecord] = Field(min_length=1)
    blend: list[tuple[Count, Count, Count, Weights, list[Count]]] = Field(min_length=1)


class _Version3(_Stored):
    unfinished: tuple[Count, StrictStr, Count]
    datasets: list[tuple[Count, Count, StrictStr, list[StrictStr]]] = Field(min_length=1)
    blend: StrictStr


Stored = TypeVar("Stored", bound=_Stored)


def upgrade(state: Any) -> StreamState | EarlierState:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"The state is empty or not a loader's: {str(state)[:80]}. Pass what state_dict() returned.")
    version = state["version"]
    if type(version) is not int or not 1 <= version <= VERSION:
        raise StateError(
            f"The state has version {version!r}, and this release reads up to version {VERSION}; "
            "upgrade mimo-loader to the release that wrote it."
        )
    if version < 3:  # version 1 is stored as version 2 is
        return _earlier(_checked(_Version2, state), version)
    stored = _checked(_Version3, state)
    done, packed_mask, next_epoch = stored.unfinished
    start = Cursor(stored.consumed_samples - done, stored.position, stored.pack_offset)
    samples, tokens, records, revisions = zip(*stored.datasets, strict=True)
    try:
        mask = _Mask.unpack(packed_mask).bits
        return StreamState(
            epoch=stored.epoch,
            next_epoch=next_epoch,
            mark=Mark(start, done, Served(start.position, mask) if mask else Served()),
            totals=(samples, tokens),
            origin=Origin(*stored.origin) if stored.origin else None,
            settings=stored.stream,
            datasets=list(map(DatasetRecord.unpack, records)),
            revisions=[list(map(Revision.unpack, own)) for own in revisions],
            history=History.unpack(stored.blend),
        )
    except (ValueError, zlib.error):
        raise _damaged("datasets", state) from None


def _earlier(stored: _Version2, version: int) -> EarlierState:
    done, *geometry = stored.unfinished or [0]
    has_idle = not all(weight for segment in stored.blend for weight in segment[3])
    return EarlierState(
        start=Cursor(stored.consumed_samples - (done and done * geometry[0]), stored.position, stored.pack_offset),
        done=done,
        geometry=geometry,
        origin=Origin(*stored.origin) if stored.origin else None,
        settings=stored.stream,
        datasets=stored.datasets,
        blend=[Segment(*segment, counts_idle=has_idle) for segment in stored.blend],
        had_the_days_date=version == 1,
    )


def _checked(kind: type[Stored], state: Mapping[str, Any]) -> Stored:
    try:
        stored = kind.model_validate({key: state[key] for key in kind.model_fields if key in state})
    except ValidationError as error:
        raise _damaged(error.errors()[0]["loc"][0], state) from None
    values = {key: value for key, value in state.items() if key != "checksum"}
    try:
        is_intact = stored.checksum == (digest(values) if kind is _Version2 else _checksum(values))
    except (TypeError, ValueError):  # it holds something that is no JSON
        is_intact = False
    if not is_intact:
        raise StateError("The state is damaged or was edited: its checksum is wrong. Use an earlier one.")
    return stored


def _checksum(values: Mapping[str, Any]) -> str:
    """The long texts get a fast hash, since trainers ask for the state at every step."""
    texts = [values["blend"], *(text for *_, own, revisions in values["datasets"] for text in (own, *revisions))]
    short = {**values, "blend": None, "datasets": [own[:2] for own in values["datasets"]]}
    return digest(short, [xxhash.xxh3_64_hexdigest(text.encode()) for text in texts])


def _damaged(key: Any, state: Mapping[str, Any]) -> StateError:
    found = repr(state[key])[:80] if key in state else "missing"
    return StateError(f"The state is damaged or was edited: its {key!r} is {found}. Use an earlier one.")
