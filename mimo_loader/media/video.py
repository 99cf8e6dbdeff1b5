"""Video: its frames counted from its packets, and just the wanted ones decoded, upright and one at a time."""

import bisect
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..config import LoaderConfig
from ..errors import DecodingRankFault, EveryRankFault, malformed
from ..storage.digests import VIDEO_SUFFIXES
from . import Modality, Shape
from .audio import measure_sound
from .budget import Fit
from .container_checks import Damaged
from .containers import best_stream, check_length, decode_packet, from_first_keyframe, no_content, opened
from .files import EncodedMedia
from .frame_times import FrameTimes, Timeline, list_frames
from .images import MAX_PIXELS, Orientation
from .images import MODALITY as IMAGES

_LEAST_SOUND = 0.1  # seconds; with less, a clip is silent
_NEAR = 0.05  # a rate of 23 may stand for 23.976
_STEPS_BACK = (0, 2, 30)  # seconds before a keyframe; some only begin a gradual refresh
_SKIPPABLE = ("h264", "mpeg4", "mpeg2video")  # no frame depends on their non-reference frames


class VideoShape(NamedTuple):
    """Its frames are the steps of its timeline, and so are evenly spaced."""

    frames: int
    height: int
    width: int
    rate_numerator: int
    rate_denominator: int
    has_sound: int = 0  # only where it is asked for

    @property
    def rate(self) -> float:
        return self.rate_numerator / self.rate_denominator


def rate_of(shape: Shape) -> float:
    return shape[3] / shape[4]


def sampling_of(shape: Shape) -> tuple[float, int] | None:
    """The rate to sample at and the most frames, each 0 for the processor's own. None unless the shape is fitted."""
    if len(shape) <= len(VideoShape._fields):
        return None
    most, numerator, denominator = shape[-3:]
    return numerator / (denominator or 1), most


class VideoHeader(NamedTuple):
    shape: VideoShape
    timeline: Timeline
    orientation: Orientation = Orientation()
    times: Sequence[int] = ()  # of the frames, ascending, where the container has true ones
    keyframes: Sequence[int] = ()  # their times
    stated_rate: float = 0  # the container's
    is_frames: bool = False

    def has_rate(self, fps: float) -> bool:
        """Whether a tool might say so of it. Where frames are unevenly spaced, that is their mean rate."""
        rate, changes = self.shape.rate, self.timeline.changes
        means = self.stated_rate, rate * len(changes) / self.shape.frames
        return fps >= (1 - _NEAR) * rate or any(math.isclose(fps, own, rel_tol=_NEAR) for own in means)


class FrameRequest(NamedTuple):
    indices: Sequence[int]  # ascending, from the clip's start; one may repeat
    fit: Callable[[np.ndarray], np.ndarray]  # done to each frame at once, so that no video is held at full size


class Video(Modality):
    name = noun = "video"
    columns = ("videos", "video")
    column_words = "video|movie"
    suffixes = VIDEO_SUFFIXES
    signature = re.compile(rb"RIFF....AVI |\x1aE\xdf\xa3|....ftyp(iso|mp4|avc|qt  |M4V)", re.DOTALL)
    other_tags = ("image",)  # as in LLaVA-Video
    is_timed = has_size = has_frames = True
    dimensions = VideoShape._fields

    def is_decoded(self, value: Any) -> bool:
        """As `datasets` gives it: a decoder."""
        return hasattr(value, "get_frames_at")

    def measure(self, item: EncodedMedia, config: LoaderConfig) -> VideoHeader:
        if isinstance(item.decoded, list):
            return _measure_frames(item, config)
        with opened(item, self.noun, EveryRankFault) as container:
            header, has_track = _measure_stream(item, container), bool(container.streams.audio)
        if config.use_audio_in_video and has_track:
            samples, rate = measure_sound(item, with_frames=True).shape
            header = header._replace(shape=header.shape._replace(has_sound=int(samples >= _LEAST_SOUND * rate)))
        check_length(item, self.noun, header.shape.frames / header.shape.rate)
        return header

    def decode(
        self, item: EncodedMedia, header: VideoHeader, config: LoaderConfig, request: FrameRequest
    ) -> np.ndarray:
        """The wanted frames as RGB, each as `fit` leaves it."""
        shown = list(map(header.timeline.frame_at, request.indices))
        numbers, size = sorted(set(shown)), header.shape[1:3]
        if isinstance(item.decoded, list):
            fitted = [request.fit(_still(item.decoded[number], size, config)) for number in numbers]
        else:
            with opened(item, self.noun, DecodingRankFault) as container:
                stream = best_stream(container, "video")
                frames = (_by_time if header.times else _by_count)(container, stream, header, numbers)
                fitted = [request.fit(_upright(frame, header)) for frame in frames]
                if len(fitted) < len(numbers):
                    raise Damaged(f"its frame {numbers[len(fitted)]} does not decode")
        return np.stack([fitted[bisect.bisect_left(numbers, number)] for number in shown])

    def fitted(self, shape: Shape, fit: Fit) -> Shape:
        return shape[0], fit.height, fit.width, *shape[3:], fit.limit, fit.fps_numerator, fit.fps_denominator

    def blank(self, shape: Shape, config: LoaderConfig, request: FrameRequest) -> np.ndarray:
        return np.stack([request.fit(IMAGES.blank(shape[1:3], config))] * len(request.indices))

    def example(self, shape: Shape, request: FrameRequest) -> np.ndarray:
        """The wanted frames, before `fit`."""
        return np.stack([np.roll(IMAGES.example(shape[1:3]), index, 1) for index in request.indices])

    def carries(self, config: LoaderConfig) -> str | None:
        return "audio" if config.use_audio_in_video else None

    def is_carrying(self, shape: Shape) -> bool:
        return bool(VideoShape(*shape).has_sound)


MODALITY = Video()


def _measure_stream(item: EncodedMedia, container: Any) -> VideoHeader:
    stream = best_stream(container, "video")
    frames = list_frames(container, stream, item.clip)
    stated = stream.average_rate or stream.guessed_rate
    timeline = _timeline(item, frames, stated)
    orientation = _orientation(_display_matrix(item, stream))
    size = stream.codec_context.height, stream.codec_context.width
    if not 0 < math.prod(size) <= MAX_PIXELS:
        raise Damaged(f"it claims frames of {size[1]}x{size[0]}")
    height, width = size[::-1] if orientation.transpose else size
    shape = VideoShape(timeline.steps, height, width, *_as_fraction(timeline.rate))
    times = frames.times if frames.keyframes else ()
    return VideoHeader(shape, timeline, orientation, times, frames.keyframes, float(stated or 0))


def _measure_frames(item: EncodedMedia, config: LoaderConfig) -> VideoHeader:
    frames, clip = item.decoded, item.clip
    if clip.rate is None:
        raise malformed(
            "the video is a list of frames without their rate; give it as `fps`, in the row, the part or the dataset"
        )
    rate = Fraction(*_as_fraction(clip.rate))
    timeline = _timeline(item, FrameTimes(range(len(frames)), 1 / rate, 0, len(frames)), rate)
    height, width = IMAGES.measure(frames[timeline.first], config).shape
    shape = VideoShape(timeline.steps, height, width, *_as_fraction(timeline.rate))
    return VideoHeader(shape, timeline, is_frames=True)


def _timeline(item: EncodedMedia, frames: FrameTimes, stated_rate: Fraction | None) -> Timeline:
    if (timeline := frames.timeline(item.clip, stated_rate)) is None:
        raise no_content(item, "video")
    return timeline


def _as_fraction(rate: Fraction | float) -> tuple[int, int]:
    return (
        max(min(Fraction(rate), Fraction(10_000)), Fraction(1, 100_000)).limit_denominator(100_000).as_integer_ratio()
    )


def _display_matrix(item: EncodedMedia, stream: Any) -> bytes:
    if hasattr(stream.codec_context, "coded_side_data"):
        return bytes(stream.codec_context.coded_side_data.get("display_matrix") or b"")
    with opened(item, "video", EveryRankFault) as container:  # PyAV 18 shows it only on a frame
        first = next(_all_frames(container, best_stream(container, "video")), None)
        return b"" if first is None else bytes(first.side_data.get("DISPLAYMATRIX") or b"")


def _orientation(matrix: bytes) -> Orientation:
    if not matrix:
        return Orientation()
    x_from_x, y_from_x, _, x_from_y, y_from_y = struct.unpack_from("<5i", matrix)
    if abs(y_from_x) > abs(x_from_x):
        return Orientation(True, y_from_x < 0, x_from_y < 0)
    return Orientation(False, y_from_y < 0, x_from_x < 0)


def _by_time(container: Any, stream: Any, header: VideoHeader, numbers: list[int]) -> Iterator[Any]:
    """Seeks past whole groups of frames, and within one skips the frames that nothing wanted depends on."""
    times, codec = [header.times[number] for number in numbers], stream.codec_context
    wanted, reached = set(times), None
    frames: Iterator[Any] = iter(())

    def decode_on() -> Iterator[Any]:
        for packet in container.demux(stream):
            if codec.name in _SKIPPABLE:
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from decode_packet(packet)

    for time in times:
        keyframe = header.keyframes[bisect.bisect_right(header.keyframes, time) - 1]
        for back in _STEPS_BACK:
            if back or reached is None or keyframe > reached:
                container.seek(keyframe - int(back / stream.time_base), stream=stream)
                frames = decode_on()
            frame = next((frame for frame in frames if frame.pts >= time), None)
            if frame is not None and frame.pts == time:
                break
        else:
            return
        reached = time
        yield frame


def _all_frames(container: Any, stream: Any) -> Iterator[Any]:
    return (frame for packet in from_first_keyframe(container.demux(stream)) for frame in decode_packet(packet))


def _by_count(container: Any, stream: Any, header: VideoHeader, numbers: list[int]) -> Iterator[Any]:
    wanted, last, count = set(numbers), None, 0
    for count, last in enumerate(_all_frames(container, stream), 1):
        if count - 1 in wanted:
            yield last
        if count > numbers[-1]:
            return
    if count and numbers[-1] - count < 3:  # a packet or two at the end may hold no frame, and the measure rules
        yield from (last for number in numbers if number >= count)


def _upright(frame: Any, header: VideoHeader) -> np.ndarray:
    height, width = header.shape[2:0:-1] if header.orientation.transpose else header.shape[1:3]
    # A stream may change its size. A converter with threads of its own would hang a worker that is forked later.
    return header.orientation.upright(frame.to_ndarray(format="rgb24", height=height, width=width, threads=1))


def _still(frame: EncodedMedia, size: Shape, config: LoaderConfig) -> np.ndarray:
    header = IMAGES.measure(frame, config)
    if header.shape != size:
        raise DecodingRankFault(
            "broken pixels", f"the frame {frame.name} has the size {header.shape}, and the first {size}; resize it"
        )
    return IMAGES.decode(frame, header, config)
