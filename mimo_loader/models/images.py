"""What all adapters of images share, and the one that has the processor do all the work."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..media import Shape
from ..media.jpeg import Resize
from ..text.sequence import GridPositions
from .by_processor import ByProcessor
from .family import Examples, Family, Items, MediaAdapter, Playable, Shapes


class ImageAdapter(MediaAdapter):
    modality, encoder_key = "images", "vision"
    examples = Examples(
        proof=([(37, 53), (301, 208)], [(610, 1203)]),
        fullest=(1000, 1000),
        cheapest=(4, 128),  # thin, so that it makes the fewest tiles
        extremes=((9, 9), (3000, 4000)),
    )

    def __init__(self, family: Family, marker: str | None = None) -> None:
        super().__init__(family)
        self.marker = marker or _marker(self.processor)

    def request(self, shape: Shape) -> Callable[[], Resize | None]:
        return functools.partial(self.first_resize, shape)

    def decode_fitted(self, decode: Callable[[Any], np.ndarray], shape: Shape) -> np.ndarray:
        resample = filter_of(self.processor.image_processor)
        pixels = decode(lambda: resize_with(shape, resample))
        return pixels if pixels.shape[:2] == shape[:2] else resize(pixels, shape, resample)

    def first_resize(self, shape: Shape) -> Resize | None:
        """If it is known that the model sees nothing finer. `encode` may then be given an image of that size."""
        return None

    def describe(self, shape: Shape) -> str:
        return f"an image of {shape[1]}x{shape[0]}"

    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        return {"text": texts, "images": [list(map(Image.fromarray, images)) for images in samples]}

    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in self.processor.image_processor.to_dict().items() if not k.startswith("_")}


class ProcessorImages(ImageAdapter, ByProcessor):
    def stand_in(self, shape: Shape) -> np.ndarray:
        return np.zeros((*shape, 3), np.uint8)

    def grids(self, output: Any) -> list[tuple[GridPositions, ...]]:
        if self.family.position_type is None:
            return []
        merge, grids = self.processor.image_processor.merge_size, output["image_grid_thw"].tolist()
        return [(still_grid(height // merge, width // merge),) for _, height, width in grids]

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        return self.view_tiles(self.run([[decoded]], [[shape]]).get("pixel_values"), decoded)

    def view_tiles(self, planes: Any, decoded: np.ndarray) -> list[tuple[str, np.ndarray | Playable]]:
        if planes is None or planes.ndim < 4 or planes.shape[-3] != 3:  # cut into patches, in a way that we do not know
            return [("before the processor", decoded)]
        mean, std = mean_and_std(self.processor.image_processor, planes.device)
        tiles = (planes.float().flatten(0, -4).permute(0, 2, 3, 1) * std + mean).round().clamp(0, 255).byte().numpy()
        if len(tiles) == 1:
            return [("resized", tiles[0])]
        return [(f"tile {number} of {len(tiles)}", tile) for number, tile in enumerate(tiles, 1)]


def grid_positions(times: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Along time, rows and columns, of a grid of placeholders at each of the times."""
    places = np.empty((3, len(times), rows, columns), times.dtype)
    places[0], places[1], places[2] = times[:, None, None], np.arange(rows)[:, None], np.arange(columns)
    return places.reshape(3, -1)


@functools.lru_cache(1024)
def still_grid(rows: int, columns: int) -> GridPositions:
    """An image takes up the positions of its longer side."""
    return GridPositions(0, grid_positions(np.zeros(1, np.int64), rows, columns), max(rows, columns))


def resize(pixels: np.ndarray, shape: Shape, resample: int) -> np.ndarray:
    """In uint8 and channels last, where torch is fastest. Through transformers, whose filter depends on versions."""
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    image, size = torch.from_numpy(pixels).permute(2, 0, 1), SizeDict(height=shape[0], width=shape[1])
    resized = TorchvisionBackend.resize(TorchvisionBackend, image, size, resample)
    return resized.permute(1, 2, 0).contiguous().numpy()


def filter_of(part: Any) -> int:
    """The one with which a part of the processor resizes."""
    own = getattr(part, "resample", None)
    return own if isinstance(own, int) else Image.Resampling.BICUBIC


def resize_with(shape: Shape, resample: int) -> Resize:
    return Resize(shape[0], shape[1], Image.Resampling(resample).name.lower())


def mean_and_std(image_processor: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For pixels from 0 to 255, rounded as transformers rounds them."""
    scale = 1.0 / image_processor.rescale_factor
    mean, std = (torch.tensor(v) * scale for v in (image_processor.image_mean, image_processor.image_std))
    return mean.to(device), std.to(device)


def _marker(processor: Any) -> str:
    """What the chat template writes for an image, and the processor then expands."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    # Gemma 3 writes its opening bracket, which only later versions of transformers call its image token.
    others = [getattr(processor, name, None) for name in ("image_placeholder_token", "boi_token")]
    names = [str(name) for name in (processor.image_token, *others) if name]
    if len(names) == 1 or not (processor.chat_template or processor.tokenizer.chat_template):
        return names[0]
    written = processor.apply_chat_template(question, tokenize=False)
    return next((name for name in names if name in written), names[0])
