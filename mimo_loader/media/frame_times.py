"""When a video's frames are shown, from its packets alone, and which of them a clip shows at each step of its rate."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .container_checks import Damaged
from .containers import first_frame_time, from_first_keyframe, packets, shown_from
from .files import Clip

_SEEKABLE = ("mov", "matroska")  # frames can be found by their times; in others they are counted from the start
_REORDERING = 2  # seconds by which the order of packets may differ from that of their frames
_SLACK = 0.101  # seconds by which a frame may be off its step; models are told times in tenths
_PLAYING_RATE = Fraction(30)  # for frames that are not evenly spaced


class Timeline(NamedTuple):
    """A clip as `steps` frames at a constant rate, so that a step's number tells its time to every rank."""

    steps: int
    rate: Fraction
    first: int = 0  # the number of its first frame, among those that are listed
    changes: Sequence[int] = ()  # the step at which each later frame appears, unless each step has the next frame

    def frame_at(self, step: int) -> int:
        return self.first + (bisect.bisect_right(self.changes, step) if self.changes else step)


class FrameTimes(NamedTuple):
    times: Sequence[int]  # ascending, in ticks
    tick: Fraction
    origin: float  # of the stream's first frame, in seconds
    end: int  # of the last frame
    keyframes: Sequence[int] = ()  # their times, where they can be sought

    def timeline(self, clip: Clip, stated_rate: Fraction | None) -> Timeline | None:
        """None if nothing is shown during the clip."""
        start = clip.start or 0
        seconds = np.array([*self.times, self.end]) * float(self.tick) - self.origin - start
        end = math.inf if clip.end is None else clip.end - start
        first = int(seconds[:-1].searchsorted(-1e-6)) if start else 0
        stop = int(seconds[:-1].searchsorted(end - 1e-6))
        if count := max(stop - first, 0):
            span = ((self.times[stop] if stop < len(self.times) else self.end) - self.times[first]) * self.tick
            # Times are rounded, so the stated rate is the more exact one, unless the frames contradict it.
            fits = stated_rate and (not span or abs(span * stated_rate - count) <= 1.1)
            rate = stated_rate if stated_rate and fits else Fraction(count) / (span or 1)
            off = np.abs(seconds[first:stop] - np.arange(count) / float(rate)).max()
            if off <= _SLACK and count / rate <= end + 1:  # its last frame may stay for long after the clip
                return Timeline(count, rate, first)
        # As a player would show it: each frame stays until the next, and so may one from before the clip's start.
        first, length = max(int(seconds[:-1].searchsorted(1e-6)) - 1, 0), min(end, seconds[-1])
        if first >= stop or (length <= 1e-6 and not count):
            return None
        changes = (seconds[first + 1 : stop] * float(_PLAYING_RATE)).round().astype(int).tolist()
        steps = max(round(length * _PLAYING_RATE), changes[-1] + 1 if changes else 1)
        return Timeline(steps, _PLAYING_RATE, first, [*changes, steps])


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
    if container.format.name == "avi" and 1 < (delay := stream.codec_context.reorder_depth) < len(shown):
        # It has only times of decoding. A frame is shown that many packets later, and FFmpeg's guess assumes one.
        times = decoded[delay:] + [decoded[-1] + (decoded[-1] - decoded[-2]) * (n + 1) for n in range(delay)]
        return FrameTimes(times, tick, float(times[0] * tick), times[-1] + shown[-1].duration)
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
        if packet.is_keyframe and pts is not None:
            keyframes.append(pts)
        if not packet.is_discard:
            shown.append(_Packet(pts, dts, packet.duration or 0))
        # Not before this packet, which tells how long the clip's last frame stays.
        if end is not None and dts is not None and dts * tick > origin + end + _REORDERING:
            break
    return shown, sorted(keyframes)


def _are_distinct(stamps: list[Any]) -> bool:
    return len(set(stamps) - {None}) == len(stamps)
