"""Where a video brings its own sound along, a row that lists that sound again must not have it heard twice."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ..errors import EveryRankFault
from ..media.files import EncodedMedia, MediaItem
from .conversation import Conversation

_SAME_LENGTH = 0.1  # seconds; encoders pad a little


def without_listed_tracks(conversation: Conversation, carried: Mapping[str, str]) -> Conversation:
    """`carried` maps a modality to the one that its files bring along. A sound that is a whole turn stays."""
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
