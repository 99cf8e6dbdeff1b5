"""When a video's frames are shown, from its packets alone."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..sources.clips import Clip
from .containers import Damaged, first_frame_time, from_first_keyframe, packets, shown_from

_SEEKABLE = ("mov", "matroska")  # frames can be found by their times; in others they are counted from the start
_REORDERING = 2  # seconds by which the order of packets may differ from that of their frames


class FrameTimes(NamedTuple):
    times: Sequence[int]  # ascending, in ticks
    tick: Fraction
    origin: float  # of the stream's first frame, in seconds
    end: int  # of the last frame
    keyframes: Sequence[int] = ()  # their times, where they can be sought

    def seconds(self, number: int) -> float:
        return self.times[number] * self.tick - self.origin

    def span(self, first: int, stop: int) -> Fraction:
        return ((self.times[stop] if stop < len(self.times) else self.end) - self.times[first]) * self.tick


class _Packet(NamedTuple):
    pts: Any
    dts: Any
    duration: int


def list_frames(container: Any, stream: Any, clip: Clip) -> FrameTimes:
    """At least those of the clip."""
    tick, seeks = stream.time_base, container.format.name.startswith(_SEEKABLE)
    if seeks and clip.start:
        origin = first_frame_time(container, stream)
        for back in (_REORDERING, clip.start + _REORDERING):  # a seek may land after its target
            container.seek(int((origin + clip.start - back) / tick), stream=stream)
            shown, keyframes = _read(container, stream, clip.end, origin)
            if keyframes and keyframes[0] * tick <= origin + clip.start:
                break
    else:
        shown, keyframes = _read(container, stream, clip.end, None)
        origin = shown_from(stream, keyframes[0] if keyframes else None) * float(tick)
    if not shown:
        return FrameTimes((), tick, 0, 0)

    times, decoded = [packet.pts for packet in shown], [packet.dts for packet in shown]
    # Where stamps start again, as in joined files, they do not order the frames.
    is_one_run = all(a <= b for a, b in itertools.pairwise(time for time in decoded if time is not None))
    if _are_distinct(times) and is_one_run:
        last = max(shown)
        return FrameTimes(sorted(times), tick, origin, last.pts + last.duration, keyframes if seeks else ())
    if seeks and clip.start:
        raise Damaged("its frames have no times of their own")
    if _are_distinct(decoded) and is_one_run:
        return FrameTimes(decoded, tick, float(decoded[0] * tick), decoded[-1] + shown[-1].duration)
    if rate := stream.average_rate or stream.guessed_rate:
        return FrameTimes(range(len(shown)), 1 / rate, 0, len(shown))
    raise Damaged("its frames have neither times nor a rate")


def _read(container: Any, stream: Any, end: float | None, origin: float | None) -> tuple[list[_Packet], list[int]]:
    shown, keyframes, tick = [], [], float(stream.time_base)
    for packet in from_first_keyframe(packets(container, stream)):
        pts, dts = packet.pts, packet.dts
        if origin is None:
            origin = shown_from(stream, pts) * tick
        if end is not None and dts is not None and dts * tick > origin + end + _REORDERING:
            break
        if packet.is_keyframe and pts is not None:
            keyframes.append(pts)
        if not packet.is_discard:
            shown.append(_Packet(pts, dts, packet.duration or 0))
    return shown, sorted(keyframes)


def _are_distinct(stamps: list[Any]) -> bool:
    return len(set(stamps) - {None}) == len(stamps)
