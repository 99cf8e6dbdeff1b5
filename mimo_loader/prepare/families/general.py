"""Any multimodal processor, by asking the processor itself. Tuned families override what they can derive."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...media import Shape
from ..by_processor import ByProcessor
from ..clip_preparers import GeneralAudio, GeneralVideo
from ..family import Family, Playable, Preparer

LAST_RESORT = True


def candidates(processor: Any) -> list[type[Family]]:
    if _takes(processor, "image_processor", "image_token"):
        return [General]
    return [GeneralAudioOnly] if _takes(processor, "feature_extractor", "audio_token") else []


def is_a(processor: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(processor).__mro__)


def _takes(processor: Any, part: str, token: str) -> bool:
    return getattr(processor, part, None) is not None and bool(getattr(processor, token, None))


class General(Family):
    tuned = False

    def first(self) -> tuple[str, Preparer]:
        return "images", GeneralImages(self.processor)

    def offers(self) -> list[tuple[str, Callable[[], Preparer]]]:
        offers: list[tuple[str, Callable[[], Preparer]]] = []
        if _takes(self.processor, "video_processor", "video_token"):
            offers.append(("video", lambda: GeneralVideo(self.processor)))
        if _takes(self.processor, "feature_extractor", "audio_token"):
            offers.append(("audio", lambda: GeneralAudio(self.processor, self.config)))
        return offers


class GeneralAudioOnly(Family):
    tuned = False

    def first(self) -> tuple[str, Preparer]:
        return "audio", GeneralAudio(self.processor, self.config)


class GeneralImages(ByProcessor):
    argument = "images"
    encoder_key = "vision"
    proof_shapes = ([(37, 53), (301, 208)], [(610, 1203)])
    fullest_shape = (1000, 1000)
    cheapest_shape = (4, 128)  # thin, so that it makes the fewest tiles
    extreme_shapes = ((9, 9), (3000, 4000))  # states hold a digest of their tokens, so these may never change

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, _marker(processor))

    def stand_in(self, shape: Shape) -> np.ndarray:
        return np.zeros((*shape, 3), np.uint8)

    def describe(self, shape: Shape) -> str:
        return f"an image of {shape[1]}x{shape[0]}"

    def as_arguments(self, samples: list[list[np.ndarray]], shapes: Sequence[Sequence[Shape]]) -> dict[str, Any]:
        return {"images": [list(map(Image.fromarray, images)) for images in samples]}

    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in self.processor.image_processor.to_dict().items() if not k.startswith("_")}

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        planes = self.run([[decoded]], [[shape]])["pixel_values"]
        if planes.ndim < 4 or planes.shape[-3] != 3:  # cut into patches, in a way that we do not know
            return [("before the processor", decoded)]
        mean, std = mean_and_std(self.processor.image_processor, planes.device)
        tiles = (planes.flatten(0, -4).permute(0, 2, 3, 1) * std + mean).round().clamp(0, 255).byte().numpy()
        if len(tiles) == 1:
            return [("resized", tiles[0])]
        return [(f"tile {number} of {len(tiles)}", tile) for number, tile in enumerate(tiles, 1)]


def resize(pixels: np.ndarray, shape: Shape, resample: int) -> np.ndarray:
    """In uint8 and channels last, where torch is fastest. Through transformers, whose filter depends on versions."""
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    image, size = torch.from_numpy(pixels).permute(2, 0, 1), SizeDict(height=shape[0], width=shape[1])
    resized = TorchvisionBackend.resize(TorchvisionBackend, image, size, resample)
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
