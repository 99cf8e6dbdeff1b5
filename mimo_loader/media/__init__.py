"""One file for each modality: how rows name it, and how it is measured and decoded. Nothing here knows a model.

A modality's module has `MODALITY`, an instance of its `Modality`. `containers` and `frame_times` serve video and audio.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..common.plugins import discover
from ..config import LoaderConfig
from ..errors import DataError
from .files import EncodedMedia
from .spelling import Spelling

Shape = tuple[int, ...]


class Header(Protocol):
    """What measuring finds. Beside the shape, it holds whatever decoding should not have to find again."""

    @property
    def shape(self) -> Shape: ...


class Modality(Spelling):
    """A kind of media. The methods are called only where the model's family takes it."""

    dimensions: tuple[str, ...]  # the names of the numbers in a shape

    def measure(self, item: EncodedMedia, config: LoaderConfig) -> Header:
        """Reads as little as it can. Raises `EveryRankFault` for an item that cannot be used."""
        raise NotImplementedError

    def decode(self, item: EncodedMedia, header: Any, config: LoaderConfig, request: Any) -> np.ndarray:
        """The content, as measured. Raises `DecodingRankFault` for a damaged item.

        `request` is the family's: which part of it is wanted, and in what form.
        """
        raise NotImplementedError

    def blank(self, shape: Shape, config: LoaderConfig, request: Any) -> np.ndarray:
        """What stands in for a damaged or absent item."""
        raise NotImplementedError

    def example(self, shape: Shape, request: Any) -> np.ndarray:
        """Fixed content with detail everywhere, on which a family is proved against its processor."""
        raise NotImplementedError

    def transform(self, decoded: np.ndarray, change: Callable[[Any], Any]) -> np.ndarray:
        """Apply a user's function, which must keep the shape: language ranks have counted tokens by it."""
        result = np.asarray(change(decoded.copy()))
        if result.shape != decoded.shape or result.dtype.kind != decoded.dtype.kind:
            raise DataError(
                f"the {self.noun}_transform function turned {decoded.dtype} of the shape {decoded.shape} into "
                f"{result.dtype} of {result.shape}; keep the shape and the type. To take another "
                "part of a clip, set the row's start and end in `transform`"
            )
        if not np.isfinite(result).all():
            raise DataError(f"the {self.noun}_transform function returned NaN or infinity; return finite values")
        return np.ascontiguousarray(result, decoded.dtype)

    def fetch(self, item: EncodedMedia) -> None:
        """Bring in the bytes that `decode` needs, where that can be told apart from decoding."""

    def carries(self, config: LoaderConfig) -> str | None:
        """The modality that its files may hold too, if the config asks for that."""
        return None

    def is_carrying(self, shape: Shape) -> bool:
        return False


@functools.cache
def modalities() -> dict[str, Modality]:
    """By name, with the default one first."""
    found = [module.MODALITY for module in discover(__name__).values() if hasattr(module, "MODALITY")]
    return {modality.name: modality for modality in sorted(found, key=lambda modality: not modality.is_default)}
