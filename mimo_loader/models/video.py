"""What all adapters of video share: which frames are decoded, and how the processor is given them."""

import functools
import io
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ..errors import DataError, EveryRankFault, is_the_machines
from ..media import Shape
from ..media.budget import Fit, Limits
from ..media.containers import import_av
from ..media.video import FrameRequest, VideoShape, rate_of, sampling_of
from .by_processor import ByProcessor
from .family import Examples, Family, Items, MediaAdapter, Playable, Shapes, refusing
from .images import filter_of, resize
from .stock_processor import EDGES

FEWER_FRAMES = "give a start and an end, or lower the dataset's fps, max_frames or max_video_tokens"
_MOST_FRAME_BYTES = 4 << 30  # that the processor itself is given at once
_STRIP_FRAMES = 8
_SMALL = VideoShape(64, 64, 64, 25, 1)


class VideoAdapter(MediaAdapter):
    modality, encoder_key, token_type = "video", "vision", 2
    examples = Examples(
        proof=([VideoShape(75, 60, 90, 25, 1)], [VideoShape(40, 70, 50, 30_000, 1001)]),
        fullest=_SMALL,
        cheapest=_SMALL,
        extremes=(_SMALL,),
        proved_apart=True,
    )

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.marker = str(self.processor.video_token)
        self.video_processor = own = self.processor.video_processor
        self.sampling = {"num_frames": own.num_frames} if own.num_frames else {"fps": own.fps} if own.fps else {}
        self.most_frames: int = getattr(own, "max_frames", None) or own.num_frames or 0  # 0 if it has no limit
        self.indices = functools.lru_cache(64)(self.choose_frames)

    def request(self, shape: Shape) -> FrameRequest:
        return FrameRequest(self.indices(shape), functools.partial(self.fit, shape))

    def own_rate(self, shape: Shape) -> float:
        """The frames that the processor takes from each second, by its rate or its number, or else all."""
        return self.sampling.get("fps") or self.sampling.get("num_frames", shape[0]) * rate_of(shape) / shape[0]

    def choose_frames(self, shape: Shape) -> tuple[int, ...]:
        """The processor's choice; or evenly spaced ones, under a fitted shape's rate or if that choice has too many."""
        fps, most = sampling_of(shape) or (0, 0)
        if fps:
            count = min(max(int(shape[0] / rate_of(shape) * fps), 1), shape[0], most or self.most_frames or shape[0])
        else:
            own, count = self.sample(shape, self.video_processor, self.sampling), min(most, shape[0])
            if not 0 < most < len(own):
                return own
        return _evenly(count, shape[0])

    def sample(self, shape: Shape, sampler: Any, sampling: dict[str, Any]) -> tuple[int, ...]:
        """The frames that a video processor takes: all of them, unless it has a rate or a number."""
        if not sampling and not sampler.do_sample_frames:
            return tuple(range(shape[0]))
        count = 0 if "fps" in sampling else sampling.get("num_frames", 0)
        if shape[0] < 2 and not count:
            return (0,)
        with refusing(self, [shape], ZeroDivisionError):
            try:
                indices = sampler.sample_frames(metadata=self.metadata(shape, None), **sampling)
            except (ValueError, ZeroDivisionError):
                if shape[0] >= count:
                    raise
                return _evenly(count, shape[0])  # some processors repeat the frames of so short a clip, and some refuse
        return tuple(min(int(index), shape[0] - 1) for index in indices)

    def fit(self, shape: Shape, frame: np.ndarray) -> np.ndarray:
        """One decoded frame's share of the work."""
        return frame if frame.shape[:2] == shape[1:3] else resize(frame, shape[1:3], filter_of(self.video_processor))

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        if limits.tokens and not self._follows_size:
            limits = limits._replace(tokens=0)
        return super().sized(shape, whole, limits)

    @functools.cached_property
    def _follows_size(self) -> bool:
        """Asked once, since each count of a video may take the processor seconds."""
        return len({self.tokens(VideoShape(4, side, side, 2, 1)) for side in (64, 512)}) > 1

    def metadata(self, shape: Shape, indices: Sequence[int] | None) -> Any:
        from transformers.video_utils import VideoMetadata

        video = VideoShape(*shape[:5])
        sizes = {"height": video.height, "width": video.width, "duration": video.frames / video.rate}
        return VideoMetadata(video.frames, video.rate, frames_indices=indices and list(indices), **sizes)

    def describe(self, shape: Shape) -> str:
        return f"a video of {shape[0]} frames of {shape[2]}x{shape[1]}"

    def as_decoded(self, example: np.ndarray, shape: Shape) -> np.ndarray:
        return np.stack([self.fit(shape, frame) for frame in example])

    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        metadata = [[self.metadata(shape, self.indices(shape)) for shape in own] for own in shapes if own]
        videos = [own for own in samples if own]
        return {
            **self._own_limits,
            "text": texts,
            "videos": videos,
            "video_metadata": metadata,
            "do_sample_frames": False,
            "input_data_format": "channels_last",
        }

    def settings(self) -> dict[str, Any]:
        own = {key: value for key, value in self.video_processor.to_dict().items() if not key.startswith("_")}
        return {**own, "sampling": self.sampling}

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        shown = np.unique(np.linspace(0, len(decoded) - 1, _STRIP_FRAMES).round().astype(int))
        rate = len(decoded) / (shape[0] / rate_of(shape))
        strip = np.hstack(list(decoded[shown]))
        caption = f"{len(decoded)} frames taken, each {decoded.shape[2]} x {decoded.shape[1]}; a strip of {len(shown)}"
        return [(caption, strip), ("those frames in time", _as_mp4(decoded, rate))]

    @functools.cached_property
    def _own_limits(self) -> dict[str, Any]:
        """The tokenizer keeps the images' limits, and at a call the processor would take those for the video's."""
        kept = self.processor.tokenizer.init_kwargs.keys() & self.video_processor.valid_kwargs.__annotations__.keys()
        own = self.video_processor.to_dict()
        own |= {key: own["size"][edge] for key, edge in EDGES.items() if edge in (own.get("size") or ())}
        return {key: own[key] for key in kept & own.keys() if key == "size" or key.startswith(("min_", "max_"))}


class ProcessorVideo(VideoAdapter, ByProcessor):
    def join(self, samples: list[list[Any]]) -> Any:
        try:
            return super().join(samples)
        except (ValueError, RuntimeError) as error:
            counts = sorted({len(frames) for items in samples for frames, _ in items})
            if len(counts) < 2 or is_the_machines(error):
                raise
            raise DataError(
                f"{type(self.processor).__name__} cannot put videos of {counts} frames into one batch; give all "
                "datasets one max_frames that every video reaches, and no fps, or give each rank one video at a time."
            ) from error

    def stand_in(self, shape: Shape) -> np.ndarray:
        size = (len(self.indices(shape)), *shape[1:3], 3)
        if math.prod(size) > _MOST_FRAME_BYTES:
            raise EveryRankFault(
                "too large", f"the processor would take over 4 GiB of {self.describe(shape)} at once; {FEWER_FRAMES}"
            )
        return np.zeros(size, np.uint8)


def _evenly(count: int, frames: int) -> tuple[int, ...]:
    return tuple(number * frames // count for number in range(count))


def _as_mp4(frames: np.ndarray, rate: float) -> Playable:
    av, stored = import_av("video"), io.BytesIO()
    with av.open(stored, "w", format="mp4") as out:
        height, width = (side + side % 2 for side in frames.shape[1:3])  # H.264 needs even sides
        stream = out.add_stream("libx264", Fraction(rate).limit_denominator(1000), height=height, width=width)
        for frame in frames:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        out.mux(stream.encode(None))
    return Playable("video/mp4", stored.getvalue())
