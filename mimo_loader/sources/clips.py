"""What a row may say of an item beside its name or bytes: where it starts and ends, and the rate of its frames."""

import dataclasses
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import EveryRankFault, malformed
from ..media import Modality, default_modality, modalities, modality_of
from ..media.files import Clip, EncodedMedia, MediaItem
from .conversation import Conversation
from .row import PART, Fields, Ledger, Row, is_blank

_ITEM_KEYS = frozenset(("bytes", "path", "url", "array", "sampling_rate"))  # of a cell that is just an item
_RATE = ("fps", "frame_rate", "sample_fps")
_NO_VALUE = ("", "nan", "na", "n/a", "<na>", "nat", "none", "null")  # as tables write an empty cell
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # 1,500 could be either number
_SAME_LENGTH = 0.1  # seconds; encoders pad a little


def time_columns(modality: Modality) -> tuple[str, ...]:
    """The names that a row's columns may have, or be mapped to."""
    noun = modality.noun
    names = [f"{noun}_start", f"{noun}_end", "offset", *_durations(modality)] if modality.is_timed else []
    return (*names, *_RATE) if modality.has_frames else tuple(names)


def with_frames_joined(items: list[Any], modality: Modality) -> list[Any]:
    """Images in a video's column are the frames of one clip."""
    first = modality_of(items) if modality.has_frames else None
    are_frames = first is not None and first.is_default and not str(items[0]).lower().endswith(".gif")
    return [items] if are_frames else items


def clip_in(fields: Fields, source: Any, modality: Modality) -> Clip:
    """With the times that a part, or a cell that is an object, has beside its item."""
    starts, ends = ((f"{modality.noun}_{edge}", edge, f"{edge}_time") for edge in ("start", "end"))
    clip = _as_clip(source, fields.ledger, modality)
    clip = _with_times(clip, fields, [*starts, *_offset(fields)], ends, _durations(modality))
    return _with_rate(clip, fields, modality)


def read_cells(media: list[MediaItem], row: Row, cut: Collection[int]) -> list[MediaItem]:
    """Each timed item as a `Clip`, with what its cell and the row's columns say of it.

    `cut` has the places of the items that a user's function has made, to which a stored `offset` does not apply.
    """
    by_name, result = modalities(), []
    timed = [item.modality for item in media if by_name[item.modality].is_timed]
    for place, item in enumerate(media):
        modality = by_name[item.modality]
        if not modality.is_timed:
            _open_cell(item.source, row.ledger, modality)
            result.append(item)
            continue
        starts, ends = [f"{modality.noun}_start"], [f"{modality.noun}_end"]
        if timed.count(modality.name) > 1 and not all(is_missing(row.peek(name)) for name in starts + ends):
            raise malformed(f"the row has one start and end for several {modality.noun} clips; give each its own")
        durations = [f"{modality.noun}_duration"] * (timed.count(modality.name) == 1)
        if len(timed) == 1 and place not in cut:  # these two names do not say which clip they mean
            starts, durations = starts + _offset(row), [*durations, "duration"]
        clip = _with_times(_as_clip(item.source, row.ledger, modality), row, starts, ends, durations)
        for frame in clip.source if isinstance(clip.source, list | tuple) else ():
            _open_cell(frame, row.ledger, default_modality())
        result.append(item._replace(source=_with_rate(clip, row, modality)))
    return result


def is_missing(value: Any) -> bool:
    return is_blank(value) or str(value)[:40].strip().lower() in _NO_VALUE


def _durations(modality: Modality) -> tuple[str, str]:
    return f"{modality.noun}_duration", "duration"


def _offset(fields: Fields) -> list[str]:
    """With a duration it is a start, as in NeMo's manifests. Alone it may be an end, as after an `onset`."""
    is_start = not is_missing(fields.peek("duration")) or as_number(fields.peek("offset")) == 0
    return ["offset"] if is_start else []


def _open_cell(source: Any, ledger: Ledger, modality: Modality) -> None:
    """So that its other keys are judged."""
    if isinstance(source, Mapping) and not _ITEM_KEYS.issuperset(source):
        Fields(source, ledger, f"{modality.noun}.").used.update(_ITEM_KEYS)


def _as_clip(source: Any, ledger: Ledger, modality: Modality) -> Clip:
    if isinstance(source, Clip):
        return source
    if not isinstance(source, Mapping) or _ITEM_KEYS.issuperset(source):
        return Clip(source)
    cell = Fields(source, ledger, f"{modality.noun}.")
    is_count = isinstance(cell.peek("frames"), int)
    inner = cell.take(modality.noun) if is_count else cell.take("frames", modality.noun)
    if inner is None:
        inner = {key: cell.take(key) for key in source if key in _ITEM_KEYS}
    return clip_in(cell, inner, modality)


def _with_times(
    clip: Clip, fields: Fields, starts: Sequence[str], ends: Sequence[str], durations: Sequence[str]
) -> Clip:
    """A time that the clip has already stays, and another one for it is left over."""
    start, end = _time(fields, starts, clip.start), _time(fields, ends, clip.end)
    # A duration without a start only describes the file.
    if start is not None and end is None and (duration := _time(fields, durations, None)) is not None:
        end = start + duration
    if end is not None and end <= (start or 0):
        raise malformed(f"a clip ends at {end:g} s, and starts at {start or 0:g}; mend its times")
    return clip if (start, end) == (clip.start, clip.end) else dataclasses.replace(clip, start=start, end=end)


def _time(fields: Fields, names: Sequence[str], known: float | None) -> float | None:
    for name in names:
        if is_missing(value := fields.peek(name)):
            fields.take(name)
            continue
        if not 0 <= (seconds := _seconds(value)) < 1e7:
            raise malformed(
                f"a clip's {name} is {str(value)[:40]!r}; give seconds from 0 or a time such as 00:01:02.5, or add "
                f"{fields.name_of(name)!r} to the dataset's ignore"
            )
        if known in (None, seconds):
            fields.take(name)
            known = seconds
    return known


def _seconds(value: Any) -> float:
    """NaN for what is no time. A `timedelta` and a `time` print as a clock does."""
    if clock := _CLOCK.fullmatch(str(value).strip()):
        hours, minutes, seconds = clock.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
    return as_number(value)


def as_number(value: Any) -> float:
    text = str(value).strip()
    try:
        return float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        return math.nan


def is_rate(number: float) -> bool:
    return 1e-3 <= number < 1e7


def _with_rate(clip: Clip, fields: Fields, modality: Modality) -> Clip:
    """Only storage knows whether a name is a folder of frames, so a rate goes along with any name."""
    name = next((name for name in _RATE if not is_missing(fields.peek(name))), None) if modality.has_frames else None
    path = clip.source.get("path") if isinstance(clip.source, Mapping) else clip.source
    if name is None or clip.rate is not None or not (clip.is_frames or isinstance(path, str | os.PathLike)):
        return clip
    rate, in_part = as_number(fields.peek(name)), fields.prefix == PART
    if not is_rate(rate):
        if clip.is_frames:
            raise malformed(f"a clip's rate is {str(fields.peek(name))[:40]!r}; it must be a positive number")
        return clip
    if clip.is_frames or in_part or modality_of(path) is not modality:
        fields.take(name)
    return dataclasses.replace(clip, rate=rate, rate_key=fields.name_of(name) if in_part and name != "fps" else None)


def without_listed_tracks(conversation: Conversation, carried: Mapping[str, str]) -> Conversation:
    """`carried` maps a modality to the one that its files bring along. A sound that is a whole turn stays."""
    if conversation.rejected:
        conversation = dataclasses.replace(conversation, rejected=without_listed_tracks(conversation.rejected, carried))
    media = conversation.media
    carriers = [item for item in media if item.modality in carried]
    doubled = [any(carried[c.modality] == item.modality and _is_track(item, c) for c in carriers) for item in media]
    if not any(doubled):
        return conversation
    items, messages, kept = zip(media, doubled, strict=True), [], []
    for message in conversation.messages:
        own = [(part, *((None, False) if part["type"] == "text" else next(items))) for part in message["content"]]
        own = [entry for entry in own if not entry[2]] or own
        messages.append({**message, "content": [part for part, _, _ in own]})
        kept += [item for _, item, _ in own if item]
    return dataclasses.replace(conversation, messages=messages, media=kept)


def check_not_extracted(track: EncodedMedia, seconds: float, listed: EncodedMedia, listed_seconds: float) -> None:
    """A sound with a video's name and length, as 4.mp3 beside 4.mp4, may be its track or be meant to replace it."""
    (stem, suffix), (other_stem, other_suffix) = (os.path.splitext(os.path.basename(i.name)) for i in (track, listed))
    if stem == other_stem and suffix != other_suffix and abs(seconds - listed_seconds) <= _SAME_LENGTH:
        raise EveryRankFault(
            "audio count",
            f"{listed.name} has the name and the length of the sound in {track.name}, which use_audio_in_video plays "
            "already; to hear it once, add the audio's column to the dataset's ignore, or turn use_audio_in_video off",
        )


def _is_track(sound: MediaItem, video: MediaItem) -> bool:
    """The same file, unless the row asks for another stretch of it."""
    times = sound.source.start or 0, sound.source.end
    same_times = times in ((0, None), (video.source.start or 0, video.source.end))
    return same_times and _is_same_file(_file(sound.source.source), _file(video.source.source))


def _file(source: Any) -> Any:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, str | os.PathLike):
        return os.path.normpath(os.fspath(source).strip().removeprefix("file://"))
    return source


def _is_same_file(one: Any, other: Any) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        short, long = sorted((one, other), key=len)
        return short == long or (long.startswith("/") and long.endswith(f"/{short}"))
    return one is other or (isinstance(one, bytes) and isinstance(other, bytes) and one == other)
