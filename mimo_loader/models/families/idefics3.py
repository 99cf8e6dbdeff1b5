"""Idefics3 and SmolVLM: square tiles of each image, and then the whole image as one. A frame is one tile."""

import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...device import BatchDevice
from ...media import Shape
from ...media.budget import Fit, Limits
from ...media.jpeg import Resize
from ...media.video import VideoShape, rate_of, sampling_of
from ...text.sequence import Expansion
from ..bare_call import BareCall
from ..bare_images import general_images
from ..family import AdapterFactory, Family, MediaAdapter, Playable, is_a
from ..images import ImageAdapter, ProcessorImages, mean_and_std, resize, resize_with
from ..video import ProcessorVideo, VideoAdapter

_TWO_FRAMES = VideoShape(2, 64, 64, 2, 1)


def family_for(processor: Any) -> type[Family] | None:
    return Idefics3 if is_a(processor, "Idefics3Processor", "SmolVLMProcessor") else None


class Idefics3(Family):
    why_untuned = "this model's needs backend='torchvision' in processor_kwargs"

    def offers(self) -> dict[str, list[AdapterFactory]]:
        images: dict[str, list[AdapterFactory]] = {"images": [TunedIdefics3Images, general_images]}
        return {**images, "video": [_video]} if is_a(self.processor, "SmolVLMProcessor") else images


def _video(family: Family) -> MediaAdapter:
    """The tuned one hands its frames to the tuned adapter of images."""
    return SmolVLMVideo(family) if family.tuned else ProcessorVideo(family)


class TunedIdefics3Images(ImageAdapter):
    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self._settings, self._stock = self.processor.image_processor, ProcessorImages(family)
        self._tile = self._settings.max_image_size["longest_edge"]
        self._by_grid: dict[Shape, Expansion] = {}

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        """An image's text depends only on its grid of tiles, so the processor is asked once for each grid."""
        plans = [self._plan(shape) for shape in shapes]
        for (fitted, grid), shape in zip(plans, shapes, strict=True):
            if grid not in self._by_grid:
                self._by_grid[grid] = self._stock.measure([fitted])[0] if len(shape) == 2 else self._of_grid(*grid)
        return [self._by_grid[grid] for _, grid in plans]

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        """The size takes the place of the processor's first resize, as if that had a lower `longest_edge`."""
        asked = limits.resized(*shape)
        usual = self._plan(asked)[0]
        sizes = [limits.scaled(*asked if limits.resized_height else usual), usual]
        size = min(sizes, key=math.prod)
        for tiles in range(math.ceil(max(size) / self._tile) - 1, 0, -1):
            if limits.tokens and self.count((*size, 1)) > limits.tokens:
                size = _with_longest_edge(asked, tiles * self._tile)
        return whole if size == self._plan(shape)[0] else Fit(size[0], size[1], limit=1)

    def first_resize(self, shape: Shape) -> Resize:
        return resize_with(self._plan(shape)[0], self._settings.resample)

    def encode(self, pixels: np.ndarray, shape: Shape) -> list[np.ndarray]:
        """The image in whole tiles, if it is split, and then as one tile."""
        fitted, (rows, columns) = self._plan(shape)
        tile, resample = self._tile, self._settings.resample
        tiled = resize(resize(pixels, fitted, resample), (rows * tile, columns * tile), resample)
        return [tiled] if rows * columns == 1 else [tiled, resize(tiled, (tile, tile), resample)]

    def view(self, pixels: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        *split, whole = self.encode(pixels, shape)
        tiles = [
            (f"tile in row {row}, column {column}", tile)
            for sheet in split
            for row, strip in enumerate(np.split(sheet, sheet.shape[0] // self._tile), 1)
            for column, tile in enumerate(np.split(strip, sheet.shape[1] // self._tile, axis=1), 1)
        ]
        return [*tiles, ("the whole image", whole)]

    def join(self, samples: list[list[list[np.ndarray]]]) -> list[list[np.ndarray]]:
        return [[sheet for sheets in images for sheet in sheets] for images in samples]

    def finish(self, joined: list[list[np.ndarray]], device: BatchDevice) -> dict[str, torch.Tensor]:
        tile = self._tile
        counts = [sum(sheet.size for sheet in sheets) // (3 * tile * tile) for sheets in joined]
        result = device.empty((len(joined), max(counts), 3, tile, tile))
        mean, std = (values.view(3, 1, 1) for values in mean_and_std(self._settings, device.device))
        for sheets, count, row in zip(joined, counts, result, strict=True):
            cut = (device.rearrange(s, (3, -1, tile, s.shape[1] // tile, tile), (1, 3, 0, 2)) for s in sheets)
            tiles = (piece for grid in cut for piece in grid.flatten(0, 1))
            for source, destination in zip(tiles, row, strict=False):
                torch.div(source.float().sub_(mean), std, out=destination)
            row[count:] = 0
        real = device.upload((np.arange(max(counts)) < np.array(counts)[:, None]).astype(np.int64))
        # A tile is all real or all padding, so its mask needs no memory of its own.
        return {"pixel_values": result, "pixel_attention_mask": real[..., None, None].expand(-1, -1, tile, tile)}

    def _of_grid(self, rows: int, columns: int) -> Expansion:
        """Of a grid that the processor would scale up."""
        shape = rows * self._tile, columns * self._tile
        output = BareCall(self.processor).on_blanks(self._stock.prompt(1), [shape], do_resize=False)
        return Expansion(self._stock.split(output.texts[0])[0])

    def _plan(self, shape: Shape) -> tuple[Shape, Shape]:
        """The size after the first resize, which a fitted shape has already, and the rows and columns of tiles."""
        size = shape[:2]
        if self._settings.do_resize and len(shape) == 2:
            size = _with_longest_edge(size, self._settings.size["longest_edge"])
        if not self._settings.do_image_splitting:
            return size, (1, 1)
        (height, width), tile = size, self._tile
        along = math.ceil(max(size) / tile)
        short = along * tile / (width / height) if width >= height else along * tile * (width / height)
        across = max(1, math.ceil(int(short) / tile))
        return size, (across, along) if width >= height else (along, across)


def _with_longest_edge(size: Shape, edge: int) -> Shape:
    from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

    return get_resize_output_image_size(np.empty((0, *size)), edge)


class SmolVLMVideo(VideoAdapter):
    """The model takes frames as it takes tiles, under the same placeholder and the same names."""

    host, needs_host, token_type = "images", True, 1
    examples = VideoAdapter.examples._replace(fullest=_TWO_FRAMES, cheapest=_TWO_FRAMES)

    def __init__(self, family: Family) -> None:
        from transformers.models.smolvlm import processing_smolvlm

        super().__init__(family)
        self._words, self._images, own = processing_smolvlm, family.adapters["images"], self.video_processor
        self.chat_template = processing_smolvlm.DEFAULT_CHAT_TEMPLATE
        self._tile = own.max_image_size["longest_edge"]
        if self._tile != self.processor.image_processor.max_image_size["longest_edge"]:
            raise ValueError("its frames and its tiles of images differ in max_image_size")
        if own.fps and own.num_frames:
            self.sampling = {"fps": own.fps, "num_frames": own.num_frames}
        elif self.sampling:
            raise ValueError("it needs both fps and num_frames")

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        from num2words import num2words

        stock, words, expansions = self.processor, self._words, []
        frame = f"{stock.global_image_token}{stock.image_token * stock.image_seq_len}".join(
            [stock.fake_image_token] * 2
        )
        for shape in shapes:
            indices, rate = self.indices(shape), rate_of(shape)
            length = datetime.timedelta(seconds=int(shape[0] / rate))
            text = words.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(indices)), video_duration=length)
            for index in indices:
                minutes, seconds = divmod(int(index / rate), 60)
                text += words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02}:{seconds:02}") + frame
            expansions.append(Expansion(text + words.DEFAULT_MEDIA_OUTTRO))
        return expansions

    def choose_frames(self, shape: Shape) -> tuple[int, ...]:
        if not (self.sampling and (asked := sampling_of(shape))):
            return super().choose_frames(shape)
        own = {name: value or self.sampling[name] for name, value in zip(("fps", "num_frames"), asked, strict=True)}
        return self.sample(shape, self.video_processor, own)

    def fit(self, shape: Shape, frame: np.ndarray) -> np.ndarray:
        from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

        own, frame = self.video_processor, super().fit(shape, frame)
        size = get_resize_output_image_size(torch.empty(0, *shape[1:3]), own.size["longest_edge"])
        return resize(resize(frame, size, own.resample), (self._tile, self._tile), own.resample)

    def encode(self, decoded: np.ndarray, shape: Shape) -> list[np.ndarray]:
        return list(decoded)

    def join(self, samples: list[list[Any]]) -> Any:
        return self._images.join(samples)

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        return self._images.finish(joined, device)
