"""Any image-text processor, by asking the processor itself. Tuned families override what they can derive."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from ...errors import ConfigError, DataError, EveryRankFault, is_the_machines
from ...media import Shape
from ..device import BatchDevice
from ..family import Expansion, Family, Preparer, media_fields

LAST_RESORT = True
_RESAMPLING = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def candidates(processor: Any) -> list[type[Family]]:
    return [General] if hasattr(processor, "image_processor") and getattr(processor, "image_token", None) else []


class General(Family):
    tuned = False

    def __init__(self, processor: Any) -> None:
        super().__init__({"images": GeneralImages(processor)})


class GeneralImages(Preparer):
    argument = "images"
    encoder_key = "vision"
    proof_shapes = ([(37, 53), (301, 208)], [(610, 1203)])
    fullest_shape = (1000, 1000)
    cheapest_shape = (4, 128)  # thin, so that it makes the fewest tiles
    extreme_shapes = ((9, 9), (3000, 4000))  # states hold a digest of their tokens, so these may never change

    def __init__(self, processor: Any) -> None:
        self.processor, self.marker = processor, _marker(processor)
        self._separator = processor.tokenizer.eos_token
        self._lock = threading.Lock()  # a call of the processor changes its tokenizer's settings
        self._measured = functools.lru_cache(4096)(self._measure)

    def expand(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return self._measured(tuple(shapes))

    def join(self, samples: list[list[Any]]) -> Any:
        output = self._run([[Image.fromarray(pixels) for pixels in images] for images in samples])
        for number, images in enumerate(samples):
            expected = self.expand([pixels.shape[:2] for pixels in images]) if images else []
            if self._texts(output, number) != [expansion.text for expansion in expected]:
                raise DataError(
                    f"{type(self.processor).__name__} gives other tokens for an image than for a blank one of "
                    "its size, so language ranks cannot predict them. Turn off its content-dependent options."
                )
        return {name: value.numpy() for name, value in media_fields(output).items()}

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        tensors = {name: device.upload(array) for name, array in joined.items()}
        return {name: t.to(device.dtype) if t.is_floating_point() else t for name, t in tensors.items()}

    def as_argument(self, decoded: np.ndarray) -> Image.Image:
        return Image.fromarray(decoded)

    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in self.processor.image_processor.to_dict().items() if not k.startswith("_")}

    def view(self, decoded: np.ndarray) -> list[tuple[str, np.ndarray]]:
        planes = self._run([[Image.fromarray(decoded)]])["pixel_values"]
        if planes.ndim < 4 or planes.shape[-3] != 3:  # cut into patches, in a way that we do not know
            return [("before the processor", decoded)]
        mean, std = mean_and_std(self.processor.image_processor, planes.device)
        tiles = (planes.flatten(0, -4).permute(0, 2, 3, 1) * std + mean).round().clamp(0, 255).byte().numpy()
        if len(tiles) == 1:
            return [("resized", tiles[0])]
        return [(f"tile {number} of {len(tiles)}", tile) for number, tile in enumerate(tiles, 1)]

    def grids(self, output: Any) -> list[Shape]:
        """Each image's grid of placeholders in the processor's output, if positions need them."""
        return []

    def _measure(self, shapes: tuple[Shape, ...]) -> list[Expansion]:
        try:
            output = self._run([[Image.new("RGB", (width, height)) for height, width in shapes]])
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            if is_the_machines(error):
                raise
            raise refused_size(shapes, error) from None
        grids = iter(self.grids(output))
        return [Expansion(text, next(grids, None)) for text in self._texts(output, 0)]

    def _run(self, images: list[list[Image.Image]]) -> Any:
        if self._separator is None:
            raise ConfigError("The processor's tokenizer has no EOS token; give it one.")
        texts = [self._separator.join(["", *[self.marker] * len(sample), ""]) for sample in images]
        with self._lock:
            return self.processor(
                text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt"
            )

    def _texts(self, output: Any, row: int) -> list[str]:
        ids = output["input_ids"][row][output["attention_mask"][row].bool()].tolist()
        text = self.processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return text.split(self._separator)[1:-1]


def refused_size(shapes: Sequence[Shape], error: Exception) -> EveryRankFault:
    shown = ", ".join(f"{width}x{height}" for height, width in shapes)
    return EveryRankFault("image size", f"the processor refuses an image of {shown}: {error}; crop or remove it")


def resize(pixels: np.ndarray, shape: Shape, resample: int) -> np.ndarray:
    """In uint8 and channels last, where torch is fastest."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    resized = transforms.resize(image, list(shape), InterpolationMode(_RESAMPLING[resample]), antialias=True)
    return resized.permute(1, 2, 0).contiguous().numpy()


def mean_and_std(image_processor: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For pixels from 0 to 255, rounded as transformers rounds them."""
    scale = 1.0 / image_processor.rescale_factor
    mean, std = (torch.tensor(v) * scale for v in (image_processor.image_mean, image_processor.image_std))
    return mean.to(device), std.to(device)


def _marker(processor: Any) -> str:
    """What the chat template writes for an image, and the processor then expands."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    names = [str(processor.image_token), getattr(processor, "boi_token", None)]
    if names[1] is None or not (processor.chat_template or processor.tokenizer.chat_template):
        return str(names[0])
    # Gemma 3 writes its opening bracket, which only later versions of transformers call its image token.
    written = processor.apply_chat_template(question, tokenize=False)
    return next((name for name in names if name and name in written), str(names[0]))
