"""`ImageFamily`, with which users teach the loader a model from outside the package."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..config import LoaderConfig
from ..device import BatchDevice
from ..errors import ConfigError
from ..media import Shape
from ..sources.user_functions import import_named
from ..text.sequence import Expansion, TokenSequence
from .bare_images import BareImages, general_images
from .by_processor import in_media_dtype
from .family import AdapterFactory, Family, MediaAdapter, Playable, refusing
from .images import ImageAdapter


class ImageFamily:
    """What the loader cannot learn from a processor. Subclass it, and give the class as `LoaderConfig(family=...)`.

        class MyFamily(ImageFamily):
            def positions(self, input_ids, sizes):
                return np.arange(len(input_ids)) + 1

    Override only what you need. The tokens and the pixels are proved against the processor at start-up, and the
    positions cannot be. Threads share one instance. A size is (height, width), as the processor gets it.
    """

    marker: str | None = None  # what the chat template writes for an image, if that is not `processor.image_token`

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def expand(self, sizes: Sequence[Shape]) -> list[str]:
        """For one sample's images, the text that takes each marker's place. A ValueError makes the row a bad one."""
        raise NotImplementedError

    def positions(self, input_ids: np.ndarray, sizes: Sequence[Shape]) -> np.ndarray:
        """One sample's position ids: one for each token, or axes x tokens. The sample may have no image."""
        raise NotImplementedError

    def resize(self, pixels: np.ndarray) -> Any:
        """A worker's share of the work on one image, which is height x width x 3 in uint8. It needs `finish`."""
        raise NotImplementedError

    def finish(self, samples: list[list[Any]], device: torch.device) -> dict[str, torch.Tensor]:
        """The processor's tensors on the device, from what `resize` gave for each sample's images."""
        raise NotImplementedError


def own_family(config: LoaderConfig) -> type[ImageFamily] | None:
    given = config.family
    if given is None:
        return None
    kind = import_named(given, "family", os.getcwd(), "Class") if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, ImageFamily)):
        raise ConfigError(f"family={given!r} must be a subclass of mimo_loader.ImageFamily, or its 'module:Class'.")
    if _overrides(kind, "resize") != _overrides(kind, "finish"):
        raise ConfigError(f"{kind.__name__} has only one of resize and finish; give it both or neither.")
    if kind.marker is None and not any(_overrides(kind, name) for name in ("expand", "positions", "resize")):
        raise ConfigError(
            f"{kind.__name__} overrides none of marker, expand, positions and resize; check its spelling."
        )
    return kind


class OwnFamily(Family):
    """It takes images alone."""

    def __init__(self, processor: Any, config: LoaderConfig) -> None:
        super().__init__(processor, config)
        self._own = own = (own_family(config) or ImageFamily)(processor)
        self.gives_positions = _overrides(type(own), "positions")
        if not (own.marker or getattr(processor, "image_token", None)):
            raise ConfigError(f"The processor has no image_token; set {type(own).__name__}.marker to its image marker.")

    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {"images": [self._images]}

    def _images(self, family: Family) -> MediaAdapter:
        finishes, expands = (_overrides(type(self._own), name) for name in ("finish", "expand"))
        adapter = general_images(family, self._own.marker)
        if finishes and expands:
            self.notes.clear()  # on the general adapter's speed
        if finishes:
            adapter = _OwnPixels(self._own, adapter)
        return _OwnText(self._own, adapter) if expands else adapter

    def positions(self, sequence: TokenSequence) -> np.ndarray | None:
        if not self.gives_positions:
            return None
        positions = np.asarray(self._own.positions(sequence.ids.copy(), [span.shape[:2] for span in sequence.spans]))
        if positions.ndim not in (1, 2) or positions.shape[-1] != len(sequence.ids):
            raise ConfigError(
                f"{type(self._own).__name__}.positions gave the shape {positions.shape} for {len(sequence.ids)} "
                "tokens; give one for each token, or axes x tokens."
            )
        return positions


class _OwnAdapter(ImageAdapter):
    """The user's code for a part of the work, and `rest` for the other."""

    tuned = False

    def __init__(self, own: ImageFamily, rest: ImageAdapter) -> None:
        super().__init__(rest.family, rest.marker)
        self.own, self.rest = own, rest

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        return self.rest.view(decoded, shape)


class _OwnPixels(_OwnAdapter):
    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return self.rest.measure(shapes)

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        return self.own.resize(decoded), shape

    def join(self, samples: list[list[Any]]) -> Any:
        if isinstance(self.rest, BareImages):  # any other would do all the work that the user's code spares
            self.rest.check_sizes([[shape for _, shape in items] for items in samples])
        return [[resized for resized, _ in items] for items in samples]

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        return in_media_dtype(self.own.finish(joined, device.device), device)


class _OwnText(_OwnAdapter):
    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        with refusing(self, shapes):
            return list(map(Expansion, self.own.expand(shapes)))

    def request(self, shape: Shape) -> Any:
        return self.rest.request(shape)

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        return self.rest.encode(decoded, shape)

    def join(self, samples: list[list[Any]]) -> Any:
        return self.rest.join(samples)

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        return self.rest.finish(joined, device)


def _overrides(kind: type, name: str) -> bool:
    return getattr(kind, name) is not getattr(ImageFamily, name)
