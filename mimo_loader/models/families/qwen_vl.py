"""Qwen2-VL to Qwen3.5: a grid of patches for each image or pair of frames, and positions along three axes."""

import copy
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ...device import BatchDevice
from ...errors import EveryRankFault
from ...media import Shape
from ...media.budget import EVERY_FRAME, Fit, Limits
from ...media.jpeg import Resize
from ...media.video import MODALITY as VIDEO
from ...media.video import VideoShape, rate_of, sampling_of
from ...text.sequence import Expansion, GridPositions, TokenSequence
from ..bare_images import general_images
from ..family import AdapterFactory, Family, Items, MediaAdapter, Playable, Shapes, is_a, refusing
from ..images import ImageAdapter, grid_positions, mean_and_std, resize, resize_with, still_grid
from ..video import FEWER_FRAMES, VideoAdapter

_MOST_TOKENS = 1 << 21  # of a video, so that no longer one is spelt out only to be cut
_TOKENS_PER_SECOND = 2  # in every published Qwen2.5-VL, for a processor with no config.json beside it
_CONTEXT_TOKENS = 128_000  # of which qwen-vl-utils gives a video nine tenths at most
_FOUR_FRAMES = VideoShape(4, 64, 64, 2, 1)


def family_for(processor: Any) -> type[Family] | None:
    names = [kind.__name__ for kind in type(processor).__mro__]
    return QwenVL if any(n.startswith("Qwen") and "VL" in n for n in names) else None


class QwenVL(Family):
    position_type: ClassVar[type | None] = np.int64
    position_models: ClassVar[tuple[str, ...]] = (
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        *("qwen4", "qwen4_exp", "qwen4_moe", "cosmos3_omni"),
    )

    def offers(self) -> dict[str, list[AdapterFactory]]:
        video: list[AdapterFactory] = [Qwen2Video]
        if is_a(self.processor, "Qwen3VLProcessor"):
            video = [functools.partial(Qwen3Video, bracketed=bracketed) for bracketed in (True, False)]
        return {"images": [TunedQwenImages, _untuned_images], "video": video}

    def overrules_positions(self, sequences: Sequence[TokenSequence]) -> bool:
        """Older versions start the text after a video within the video's time, and 5.6 rounds a grid's seconds."""
        has_video = any(span.modality == "video" for sequence in sequences for span in sequence.spans)
        return has_video and self.model_config.get("model_type") in ("qwen2_vl", "qwen2_5_vl")

    def likely_layer_types(self) -> list[str]:
        """Qwen3.5 shares Qwen3-VL's processor class, but has a larger vocabulary and writes tool calls in XML."""
        is_3_5 = len(self.processor.tokenizer) > 200_000 or "<function=" in str(self.processor.chat_template)
        return ["linear_attention"] if is_3_5 else []


def _untuned_images(family: Family) -> MediaAdapter:
    adapter = general_images(family)
    adapter.encoder_key, adapter.megatron_names = TunedQwenImages.encoder_key, TunedQwenImages.megatron_names
    return adapter


class Frames(NamedTuple):
    """An image or a video, resized."""

    pixels: np.ndarray  # frames x height x width x 3
    seconds: float = 0  # between two grids


class TunedQwenImages(ImageAdapter):
    encoder_key = "qwen_visual"
    megatron_names: Mapping[str, str | None] = {"pixel_values": "hidden_states", "image_grid_thw": "grid_thw"}

    def __init__(self, family: Family) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        super().__init__(family)
        self._settings = settings = self.processor.image_processor
        self._side = settings.patch_size * settings.merge_size  # pixels for one placeholder
        self._limits = settings.size["shortest_edge"], settings.size["longest_edge"]
        self._resize = lambda height, width, *limits: smart_resize(height, width, self._side, *limits)
        self._fit = functools.lru_cache(4096)(self._final_size)
        self._expansion = functools.lru_cache(1024)(
            lambda grid: Expansion(self.marker * math.prod(grid), (still_grid(*grid),))
        )
        # No probe image could be large enough to meet every limit, so the processor is asked instead.
        extremes = [(9, 9), (30_000, 40_000)]
        counts = [math.prod(self._fit(shape)) // settings.patch_size**2 for shape in extremes]
        if counts != [settings.get_number_of_image_patches(*shape, {}) for shape in extremes]:
            raise ValueError("it has other pixel limits than its image processor")

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        with refusing(self, shapes):
            grids = [(height // self._side, width // self._side) for height, width in map(self._fit, shapes)]
        return list(map(self._expansion, grids))

    def count(self, shape: Shape) -> int:
        return math.prod(self._fit(shape)) // self._side**2 if len(shape) > 2 else super().count(shape)

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        with refusing(self, [limits.resized(*shape)]):
            return _sized(whole, limits, self._limits, self._side, self._resize)._replace(limit=1)

    def first_resize(self, shape: Shape) -> Resize:
        return resize_with(self._fit(shape), self._settings.resample)

    def encode(self, pixels: np.ndarray, shape: Shape) -> Frames:
        return Frames(resize(pixels, self._fit(shape), self._settings.resample)[None])

    def view(self, pixels: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        return [("resized", self.encode(pixels, shape).pixels[0])]

    def finish(self, joined: list[Frames], device: BatchDevice) -> dict[str, torch.Tensor]:
        return dict(zip(("pixel_values", "image_grid_thw"), _patches(joined, self._settings, device), strict=True))

    def grid_fields(self, shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
        patch = self._settings.patch_size
        grids = [(1, height // patch, width // patch) for height, width in map(self._fit, shapes)]
        return {"image_grid_thw": np.array(grids)}

    def _final_size(self, shape: Shape) -> Shape:
        """A fitted shape has it already."""
        return shape[:2] if len(shape) > 2 else self._resize(*shape, *self._limits)


class QwenVideo(VideoAdapter):
    """Each pair of frames is one grid of patches."""

    encoder_key = "qwen_visual"
    megatron_names: Mapping[str, str | None] = {
        "pixel_values_videos": "hidden_states",
        "video_grid_thw": "grid_thw",
        **dict.fromkeys(("second_per_grid_ts", "video_second_per_grid")),
    }
    examples = VideoAdapter.examples._replace(
        proof=([VideoShape(7, 60, 90, 5, 1), VideoShape(4, 70, 50, 30_000, 1001)],),
        fullest=_FOUR_FRAMES,
        cheapest=_FOUR_FRAMES,
    )
    usual_rate: ClassVar[float] = 2.0  # as in qwen-vl-utils; the checkpoints before Qwen3-VL state none
    limits_all_frames: ClassVar[bool] = False  # whether `limits` count their pixels together

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        own = self.video_processor
        self.sampling = self.sampling or {"fps": self.usual_rate}
        self.side, self.depth = own.patch_size * own.merge_size, own.temporal_patch_size
        self.limits = own.size["shortest_edge"], own.size["longest_edge"]
        self.seconds_name = "second_per_grid_ts" if is_a(self.processor, "Qwen2_5_VLProcessor") else None
        self._size = functools.lru_cache(1024)(self._fitted_size)
        images = self.processor.image_processor
        alike = ("patch_size", "merge_size", "temporal_patch_size", "rescale_factor")
        same = all(getattr(own, name) == getattr(images, name) for name in alike) and all(
            list(getattr(own, name)) == list(getattr(images, name)) for name in ("image_mean", "image_std")
        )
        self.host = "images" if same and family.tuned else None

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return list(map(self.measure_one, shapes))

    @abstractmethod
    def measure_one(self, shape: Shape) -> Expansion: ...

    @abstractmethod
    def fitted_size(self, frames: int, height: int, width: int, least: int, most: int) -> Shape: ...

    def count(self, shape: Shape) -> int:
        return math.prod(self.grid(shape))

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        frames = len(self.indices(VIDEO.fitted(shape, whole)))
        resize, counted = functools.partial(self.fitted_size, frames), frames if self.limits_all_frames else 1
        with refusing(self, [shape]):
            return _sized(whole, limits, self.limits, self.side, resize, -(-frames // self.depth), counted)

    def sampler(self, shape: Shape) -> tuple[Any, dict[str, Any]]:
        """The video processor and its options, under a fitted shape's rate and most frames."""
        fps, most = sampling_of(shape) or (0, 0)
        if not fps and (not most or most > self.sampling.get("num_frames", most)):
            return self.video_processor, self.sampling
        own = copy.copy(self.video_processor)
        own.num_frames, own.max_frames = None, most or own.max_frames
        return own, {"fps": fps or self.sampling.get("fps", EVERY_FRAME)}

    def grid(self, shape: Shape) -> tuple[int, int, int]:
        """Of its placeholders."""
        height, width = self._size(shape)
        grid = -(-len(self.indices(shape)) // self.depth), height // self.side, width // self.side
        if math.prod(grid) > _MOST_TOKENS:
            raise EveryRankFault(
                "too long",
                f"{self.describe(shape)} has {math.prod(grid):,} tokens, and the limit is {_MOST_TOKENS:,}; "
                f"{FEWER_FRAMES}",
            )
        return grid

    def seconds(self, shape: Shape) -> float:
        """Between two grids."""
        return self.depth / (len(self.indices(shape)) / shape[0] * rate_of(shape))

    def fit(self, shape: Shape, frame: np.ndarray) -> np.ndarray:
        return resize(frame, self._size(shape), self.video_processor.resample)

    def encode(self, decoded: np.ndarray, shape: Shape) -> Frames:
        return Frames(decoded, self.seconds(shape))

    def finish(self, joined: list[Frames], device: BatchDevice) -> dict[str, torch.Tensor]:
        patches, grids = _patches(joined, self.video_processor, device)
        tensors = {"pixel_values_videos": patches, "video_grid_thw": grids}
        if self.seconds_name:
            tensors[self.seconds_name] = device.upload(np.array([item.seconds for item in joined], np.float32))
        return tensors

    def grid_fields(self, shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
        merge = self.video_processor.merge_size
        fields = {"video_grid_thw": np.array(list(map(self.grid, shapes))) * (1, merge, merge)}
        if self.seconds_name:
            fields[self.seconds_name] = np.array(list(map(self.seconds, shapes)), np.float32)
        return fields

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "limits": self.limits, "with_sound": self.family.config.use_audio_in_video}

    def _fitted_size(self, shape: Shape) -> Shape:
        if sampling_of(shape):  # a fitted shape has its final size
            return shape[1:3]
        with refusing(self, [shape]):
            return self.fitted_size(len(self.indices(shape)), shape[1], shape[2], *self.limits)


class Qwen2Video(QwenVideo):
    """Qwen2-VL and Qwen2.5-VL: one run of placeholders, whose time advances with each grid."""

    def measure_one(self, shape: Shape) -> Expansion:
        grids, rows, columns = self.grid(shape)
        steps = np.float32(self._tokens_per_second) * np.float32(self.seconds(shape)) if self.seconds_name else 1
        times = (np.arange(grids, dtype=np.float32) * steps).astype(np.int64)
        positions = GridPositions(0, grid_positions(times, rows, columns), max(int(times[-1]) + 1, rows, columns))
        return Expansion(self.marker * (grids * rows * columns), (positions,))

    def fitted_size(self, frames: int, height: int, width: int, least: int, most: int) -> Shape:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        own = self.video_processor
        if getattr(own, "cap_pixels_per_frame", None) is not False:
            in_all = int(getattr(own, "max_video_tokens", _CONTEXT_TOKENS) * self.side**2 * 0.9)
            most = min(most, max(in_all * self.depth // frames, int(least * 1.05)))
        return smart_resize(height, width, self.side, least, most)

    def choose_frames(self, shape: Shape) -> tuple[int, ...]:
        """A clip with no frame to spare keeps them all, where the processor would drop an odd one or refuse it."""
        frames, (own, sampling) = shape[0], self.sampler(shape)
        if frames <= (own.max_frames if rate_of(shape) <= sampling.get("fps", 0) else sampling.get("num_frames", 0)):
            return tuple(range(frames))
        indices = self.sample(shape, own, sampling) if own.max_frames >= self.depth else (0,)
        return indices[: len(indices) // self.depth * self.depth] or indices  # its rounding may add one past the end

    @functools.cached_property
    def _tokens_per_second(self) -> float:
        from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

        vision = self.family.model_config.get("vision_config")
        if not vision:
            return _TOKENS_PER_SECOND
        return vision.get("tokens_per_second", Qwen2_5_VLVisionConfig().tokens_per_second)


class Qwen3Video(QwenVideo):
    """Qwen3-VL and Qwen3.5: each grid stands by itself, like an image, after its time in words."""

    limits_all_frames = True

    def __init__(self, family: Family, bracketed: bool) -> None:
        """If the template writes brackets around the placeholder, the grids take their place too."""
        super().__init__(family)
        self._placeholder = self.marker
        self._brackets = (self.processor.vision_start_token, self.processor.vision_end_token)
        if bracketed:
            self.marker = self._placeholder.join(self._brackets)

    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        """Some versions of the processor would leave those brackets around the whole video."""
        texts = [text.replace(self._placeholder.join(self._brackets), self._placeholder) for text in texts]
        return super().as_arguments(texts, samples, shapes)

    def measure_one(self, shape: Shape) -> Expansion:
        (grids, rows, columns), indices, rate = self.grid(shape), self.indices(shape), rate_of(shape)
        pairs = zip(indices[:: self.depth], indices[self.depth - 1 :: self.depth], strict=True)
        frame = (self._placeholder * (rows * columns)).join(self._brackets)
        text = "".join(f"<{(first / rate + last / rate) / 2:.1f} seconds>{frame}" for first, last in pairs)
        return Expansion(text, tuple(still_grid(rows, columns)._replace(start=run) for run in range(grids)))

    def fitted_size(self, frames: int, height: int, width: int, least: int, most: int) -> Shape:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        if getattr(self.video_processor, "cap_pixels_per_frame", None):
            most = frames * max(
                min(self.video_processor.max_video_tokens * self.side**2, most // frames), int(least * 1.05)
            )
        return smart_resize(frames, height, width, self.depth, self.side, least, most)

    def choose_frames(self, shape: Shape) -> tuple[int, ...]:
        """In whole pairs, since each version of the processor shares its pixels among an odd count differently."""
        indices = self.sample(shape, *self.sampler(shape))
        return indices + indices[-1:] * (-len(indices) % self.depth)


def _sized(
    whole: Fit, limits: Limits, usual: Shape, side: int, resize: Callable[..., Shape], grids: int = 1, frames: int = 1
) -> Fit:
    """What the processor's `resize` gives under these limits instead of its `usual` ones, which span `frames`."""
    most = limits.tokens * side**2 * frames // grids if limits.tokens else usual[1]
    most = max(min(most, limits.max_pixels * frames or most), 1)
    least = limits.min_pixels * frames or (side**2 * frames if limits.resized_height else usual[0])
    asked = limits.resized(*whole[:2])
    size, room = resize(*asked, min(least, most), most), max(most // frames // side**2, 1)
    if (limits.tokens or limits.max_pixels) and math.prod(size) > room * side**2:
        # It has rounded up: a thin side to one token, or a small item past its least pixels.
        scale = math.sqrt(room / math.prod(asked))
        size = tuple(min(max(int(own * scale), 1), room) * side for own in asked)
    return whole.at(*size)


def _patches(joined: list[Frames], settings: Any, device: BatchDevice) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each patch, and each item's grid. A last grid that lacks frames repeats its last one."""
    patch, merge, depth = settings.patch_size, settings.merge_size, settings.temporal_patch_size
    grids = [(-(-len(f) // depth), f.shape[1] // patch, f.shape[2] // patch) for f, _ in joined]
    counts = list(map(math.prod, grids))
    result = device.empty((sum(counts), 3, depth, patch * patch))
    mean, std = (
        v.view(3, 1, 1).expand(3, 1, patch * patch).contiguous() for v in mean_and_std(settings, device.device)
    )
    for (frames, _), (steps, _, _), out in zip(joined, grids, result.split(counts), strict=True):
        shape = (3, -1, merge, patch, frames.shape[2] // (patch * merge), merge, patch)
        by_step = out.view(steps, -1, 3, depth, patch * patch)
        for number, pixels in enumerate(frames):
            step, place = divmod(number, depth)
            own = by_step[step, :, :, place : None if number == len(frames) - 1 else place + 1]
            patches = device.rearrange(pixels, shape, (1, 4, 2, 5, 0, 3)).view(-1, 3, 1, patch * patch)
            for source, destination in device.chunks(patches, own):
                destination.copy_(source.float().sub_(mean).div_(std))
    return result.flatten(1), device.upload(np.array(grids))
