"""How a model family turns images into placeholders and pixels.

This base class asks the processor itself, so it fits any. A tuned family, in `families/`, overrides it
to derive placeholders from an image's size and to keep pixels in uint8 until the last step.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from ..errors import BadSample, ConfigError, DataError
from .finish import Target

Size = tuple[int, int]  # height, width
_RESAMPLING = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Expansion(NamedTuple):
    """The text that replaces an image's marker, and its grid of placeholders if positions need one."""

    text: str
    grid: Size | None = None


class Family:
    tuned: ClassVar[bool] = False
    encoder_key: ClassVar[str] = "vision"
    megatron_names: ClassVar[dict[str, str]] = {}

    def __init__(self, processor: Any) -> None:
        self.processor, self.marker = processor, _marker(processor)
        self._separator = processor.tokenizer.eos_token
        self._lock = threading.Lock()  # a call of the processor changes its tokenizer's settings
        self._measured = functools.lru_cache(4096)(self._measure)

    def expand(self, sizes: Sequence[Size]) -> list[Expansion]:
        """One sample's expansions. Raises `BadSample` for a size that the processor refuses."""
        return self._measured(tuple(sizes)) if sizes else []

    def resize(self, pixels: np.ndarray) -> Any:
        """One image's share of the work, done by a worker."""
        return pixels

    def join(self, samples: list[list[Any]]) -> Any:
        """The resized images of a rank's samples, as they travel to the trainer."""
        output = self._run([[Image.fromarray(pixels) for pixels in images] for images in samples])
        for number, images in enumerate(samples):
            expected = [e.text for e in self.expand([pixels.shape[:2] for pixels in images])]
            if self._texts(output, number) != expected:
                raise DataError(
                    f"{type(self.processor).__name__} gives other tokens for an image than for a blank one of "
                    "its size, so language ranks cannot predict them. Turn off its content-dependent options."
                )
        return {name: value.numpy() for name, value in pixel_fields(output).items()}

    def finish(self, joined: Any, target: Target) -> dict[str, torch.Tensor]:
        """The processor's own pixel tensors, under its own names."""
        tensors = {name: target.upload(array) for name, array in joined.items()}
        return {name: t.to(target.dtype) if t.is_floating_point() else t for name, t in tensors.items()}

    def view(self, pixels: np.ndarray) -> list[np.ndarray]:
        """An image as the model sees it, for a person to look at."""
        planes = self._run([[Image.fromarray(pixels)]])["pixel_values"]
        if planes.ndim < 4 or planes.shape[-3] != 3:  # cut into patches, in a way that we do not know
            return [pixels]
        mean, std = mean_and_std(self.processor.image_processor, planes.device)
        tiles = planes.flatten(0, -4).permute(0, 2, 3, 1) * std + mean
        return list(tiles.round().clamp(0, 255).byte().numpy())

    def positions(self, length: int, images: Sequence[tuple[int, Expansion]]) -> np.ndarray:
        """Position ids, given where each image's expansion starts."""
        return np.arange(length)

    def grids(self, output: Any) -> list[Size]:
        """Each image's grid of placeholders in the processor's output, if positions need them."""
        return []

    def _measure(self, sizes: tuple[Size, ...]) -> list[Expansion]:
        try:
            output = self._run([[Image.new("RGB", (width, height)) for height, width in sizes]])
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise refused_size(sizes, error) from None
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


def _marker(processor: Any) -> str:
    """What the chat template writes for an image, and the processor then expands."""
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    names = [str(processor.image_token), getattr(processor, "boi_token", None)]
    if names[1] is None or not (processor.chat_template or processor.tokenizer.chat_template):
        return str(names[0])
    # Gemma 3 writes its opening bracket, which only later versions of transformers call its image token.
    written = processor.apply_chat_template(question, tokenize=False)
    return next((name for name in names if name and name in written), str(names[0]))


def pixel_fields(output: Any) -> dict[str, torch.Tensor]:
    """What a processor returns beside the fields that run along the text."""
    text = ("input_ids", "attention_mask")
    return {name: value for name, value in output.items() if name not in text and "token_type" not in name}


def refused_size(sizes: Sequence[Size], error: Exception) -> BadSample:
    shown = ", ".join(f"{width}x{height}" for height, width in sizes)
    return BadSample("image size", f"the processor refuses an image of {shown}: {error}; crop or remove it")


def resize(pixels: np.ndarray, size: Size, resample: int) -> np.ndarray:
    """In uint8 and channels last, where torch is fastest."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    resized = transforms.resize(image, list(size), InterpolationMode(_RESAMPLING[resample]), antialias=True)
    return resized.permute(1, 2, 0).contiguous().numpy()


def mean_and_std(image_processor: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For pixels from 0 to 255, rounded as transformers rounds them."""
    scale = 1.0 / image_processor.rescale_factor
    mean, std = (torch.tensor(v) * scale for v in (image_processor.image_mean, image_processor.image_std))
    return mean.to(device), std.to(device)
