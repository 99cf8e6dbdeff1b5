"""What a row may say of an item that has a length: where it starts and ends, and the frames that it is made of."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .conversation import MediaItem, malformed
from .fields import Fields, Row, is_blank
from .spelling import Spelling, kind_of

_ITEM_KEYS = ("bytes", "path", "url", "array", "sampling_rate")  # of a cell that is just an item
_RATE = ("fps", "frame_rate", "sample_fps")


@dataclass(frozen=True)
class Clip:
    source: Any  # an item as rows give them, or a list of frames
    start: float | None = None  # in seconds from the file's own start
    end: float | None = None
    rate: float | None = None  # of a list of frames, per second

    @property
    def is_frames(self) -> bool:
        return isinstance(self.source, list | tuple) or getattr(self.source, "ndim", 0) == 4


def time_columns(kind: Spelling) -> tuple[str, ...]:
    """The names that a row's columns may have, or be mapped to."""
    names = [f"{kind.noun}_start", f"{kind.noun}_end"] if kind.is_timed else []
    return (*names, *_RATE) if kind.has_frames else tuple(names)


def are_frames(items: Sequence[Any], kinds: Sequence[Spelling]) -> bool:
    found = kind_of(items[0], kinds) if items and not isinstance(items[0], list | tuple) else None
    return found is not None and found.is_default and not str(items[0]).lower().endswith(".gif")


def clip_in(fields: Fields, source: Any, kind: Spelling) -> Clip:
    """With the times that a part, or a cell that is an object, has beside its item."""
    clip = as_clip(source, fields, kind)
    start, end = (fields.take(f"{kind.noun}_{edge}", edge, f"{edge}_time") for edge in ("start", "end"))
    # Beside a file, a rate asks for other frames than the processor would take, and so is left over.
    rate = fields.take(*_RATE) if clip.is_frames else None
    return _with(clip, start=start, end=end, rate=rate)


def as_clip(source: Any, holder: Fields, kind: Spelling) -> Clip:
    if isinstance(source, Clip):
        return source
    if not isinstance(source, Mapping) or source.keys() <= {*_ITEM_KEYS}:
        return Clip(source)
    cell = Fields(source, holder.ledger, f"{kind.noun}.")
    inner = cell.take("frames", kind.noun)
    if inner is None:
        inner = {key: cell.take(key) for key in _ITEM_KEYS if key in source}
    return clip_in(cell, inner, kind)


def with_row_times(media: list[MediaItem], row: Row, kinds: Sequence[Spelling]) -> list[MediaItem]:
    """Each timed item as a `Clip`, with what the row's own columns say of it."""
    timed = {kind.name: kind for kind in kinds if kind.is_timed}
    result = []
    for item in media:
        if kind := timed.get(item.modality):
            start, end = row.take(f"{kind.noun}_start"), row.take(f"{kind.noun}_end")
            if not (is_blank(start) and is_blank(end)) and sum(other.modality == kind.name for other in media) > 1:
                raise malformed(f"the row has one start and end for several {kind.noun} clips; give each its own")
            clip = as_clip(item.source, row, kind)
            rate = row.take(*_RATE) if clip.is_frames and clip.rate is None else None
            item = MediaItem(item.modality, _with(clip, start=start, end=end, rate=rate))
        result.append(item)
    return result


def _with(clip: Clip, **given: Any) -> Clip:
    clip = dataclasses.replace(clip, **{name: _seconds(name, v) for name, v in given.items() if not is_blank(v)})
    if clip.end is not None and clip.end <= (clip.start or 0):
        raise malformed(f"a clip ends at {clip.end:g} s, and starts at {clip.start or 0:g}; mend its times")
    return clip


def _seconds(name: str, value: Any) -> float:
    try:
        number = float(value) if isinstance(value, numbers.Real | str) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e7 or (name == "rate" and number < 1e-3):
        raise malformed(f"a clip's {name} is {str(value)[:40]!r}; it must be a positive number, with times in seconds")
    return number
