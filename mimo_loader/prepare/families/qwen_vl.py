"""Qwen2-VL to Qwen3.5: a grid of patches for each image, and M-RoPE positions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ...media import Shape
from ..device import BatchDevice
from ..family import Expansion, Family
from ..sample import Span
from .general import GeneralImages, mean_and_std, refused_size, resize


def candidates(processor: Any) -> list[type[Family]]:
    names = [kind.__name__ for kind in type(processor).__mro__]
    return [TunedQwenVL, QwenVL] if any(n.startswith("Qwen") and "VL" in n for n in names) else []


class QwenVL(Family):
    tuned = False

    def __init__(self, processor: Any) -> None:
        super().__init__({"images": (TunedQwenImages if self.tuned else QwenImages)(processor)})
        self._processor = processor

    def likely_layer_types(self) -> list[str]:
        """Qwen3.5 shares Qwen3-VL's processor class, but has a larger vocabulary and writes tool calls in XML."""
        is_3_5 = len(self._processor.tokenizer) > 200_000 or "<function=" in str(self._processor.chat_template)
        return ["linear_attention"] if is_3_5 else []

    def positions(self, length: int, spans: Sequence[Span]) -> np.ndarray:
        """Time, row and column. Text advances all three; an image takes up its longer side."""
        positions = np.empty((3, length), np.int64)
        done = following = 0
        for span in (span for span in spans if span.grid):
            start, (rows, columns) = span.start, span.grid or ()
            positions[:, done:start] = np.arange(following, following + start - done)
            following, done = following + start - done, start + rows * columns
            positions[0, start:done] = following
            positions[1:, start:done] = _places((rows, columns)) + following
            following += max(rows, columns)
        positions[:, done:] = np.arange(following, following + length - done)
        return positions


@functools.lru_cache(256)
def _places(grid: Shape) -> np.ndarray:
    return np.indices(grid).reshape(len(grid), -1)


class TunedQwenVL(QwenVL):
    tuned = True


class QwenImages(GeneralImages):
    encoder_key = "qwen_visual"
    megatron_names: ClassVar[dict[str, str]] = {"pixel_values": "hidden_states", "image_grid_thw": "grid_thw"}

    def grids(self, output: Any) -> list[Shape]:
        merge = self.processor.image_processor.merge_size
        return [(height // merge, width // merge) for _, height, width in output["image_grid_thw"].tolist()]


class TunedQwenImages(QwenImages):
    def __init__(self, processor: Any) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        super().__init__(processor)
        self._settings = settings = processor.image_processor
        self._side = settings.patch_size * settings.merge_size  # pixels for one placeholder
        limits = settings.size["shortest_edge"], settings.size["longest_edge"]
        self._fit = functools.lru_cache(4096)(lambda size: smart_resize(*size, self._side, *limits))
        self._expansion = functools.lru_cache(1024)(lambda grid: Expansion(self.marker * math.prod(grid), grid))
        # No probe image could be large enough to meet every limit, so the processor is asked instead.
        extremes = [(9, 9), (30_000, 40_000)]
        counts = [len(expansion.text) // len(self.marker) for expansion in self.expand(extremes)]
        if counts != list(processor._get_num_multimodal_tokens(image_sizes=extremes).num_image_tokens):
            raise ValueError("it has other pixel limits than its image processor")

    def expand(self, shapes: Sequence[Shape]) -> list[Expansion]:
        try:
            grids = [(height // self._side, width // self._side) for height, width in map(self._fit, shapes)]
        except ValueError as error:
            raise refused_size(shapes, error) from None
        return list(map(self._expansion, grids))

    def resize(self, pixels: np.ndarray) -> np.ndarray:
        return resize(pixels, self._fit(pixels.shape[:2]), self._settings.resample)

    def view(self, pixels: np.ndarray) -> list[tuple[str, np.ndarray]]:
        return [("resized", self.resize(pixels))]

    def join(self, samples: list[list[np.ndarray]]) -> list[np.ndarray]:
        return [pixels for images in samples for pixels in images]

    def finish(self, joined: list[np.ndarray], device: BatchDevice) -> dict[str, torch.Tensor]:
        patch, merge = self._settings.patch_size, self._settings.merge_size
        frames = self._settings.temporal_patch_size
        grids = [(1, pixels.shape[0] // patch, pixels.shape[1] // patch) for pixels in joined]
        counts = [rows * columns for _, rows, columns in grids]
        result = device.empty((sum(counts), 3, frames, patch * patch))
        mean, std = (
            values.view(3, 1, 1).expand(3, 1, patch * patch).contiguous()
            for values in mean_and_std(self._settings, device.device)
        )
        for pixels, out in zip(joined, result.split(counts), strict=True):
            shape = (3, -1, merge, patch, pixels.shape[1] // self._side, merge, patch)
            patches = device.rearrange(pixels, shape, (1, 4, 2, 5, 0, 3)).view(-1, 3, 1, patch * patch)
            for source, destination in device.chunks(patches, out):
                destination.copy_(source.float().sub_(mean).div_(std))  # once for each frame
        return {"pixel_values": result.flatten(1), "image_grid_thw": device.upload(np.array(grids))}
