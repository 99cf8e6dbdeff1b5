"""One file for each modality: how rows name it, and how it is measured and decoded. Nothing here knows a model.

A modality's module has `MODALITY`, an instance of its `Modality`. `containers` and `frame_times` serve video and audio.
`modality_of` and the functions after it tell which modality a value belongs to.
"""

import base64
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..common import discover
from ..config import LoaderConfig
from ..errors import DataError
from ..storage.shard import Member
from .budget import Fit

if TYPE_CHECKING:
    from .files import EncodedMedia

Shape = tuple[int, ...]
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}")


class Header(Protocol):
    """What measuring finds. Beside the shape, it holds whatever decoding should not have to find again."""

    @property
    def shape(self) -> Shape: ...


class Modality:
    """Images, video or audio. It is measured and decoded only where the model's family takes it."""

    name: str  # also that of the module that takes it
    noun: str  # one item: its tag is <noun>, and its parts have that type
    columns: tuple[str, ...]  # the usual names of its column, the plural first
    column_words: str  # a pattern for the words that other names of its column are made of
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]  # how its files start
    dimensions: tuple[str, ...]  # the names of the numbers in a shape
    path_tag: str | None = None  # of a tag that holds a path, as in <img>a.png</img>
    other_tags: tuple[str, ...] = ()  # that place its items in a row where nothing else claims them
    is_default = False  # if so, it takes unknown bytes, and its tag counts even in a row without its column
    is_timed = False  # whether a row may give a start and an end for an item
    has_size = False  # whether its items have a height and a width, and so take budgets
    has_frames = False  # whether an item may be a list of items of the default modality, with their rate

    def is_decoded(self, value: Any) -> bool:
        """Whether a value is plainly one of its items, held in memory."""
        return False

    def measure(self, item: "EncodedMedia", config: LoaderConfig) -> Header:
        """Reads as little as it can. Raises `EveryRankFault` for an item that cannot be used."""
        raise NotImplementedError

    def decode(self, item: "EncodedMedia", header: Any, config: LoaderConfig, request: Any) -> np.ndarray:
        """The content, as measured. Raises `DecodingRankFault` for a damaged item.

        `request` is the family's: which part of it is wanted, and in what form.
        """
        raise NotImplementedError

    def size(self, shape: Shape) -> tuple[int, int]:
        return shape[self.dimensions.index("height")], shape[self.dimensions.index("width")]

    def fitted(self, shape: Shape, fit: Fit) -> Shape:
        """The shape under which its adapter takes an item that has limits."""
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

    def fetch(self, item: "EncodedMedia") -> None:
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


def default_modality() -> Modality:
    return next(iter(modalities().values()))


def modality_of(value: Any) -> Modality | None:
    """The modality that a value looks like, whatever its column is called."""
    if isinstance(value, str):
        if value.startswith("data:"):
            return next((each for each in modalities().values() if value.startswith(f"data:{each.noun}")), None)
        return modality_by_name(path_in(value)) if "." in value else None
    if isinstance(value, int | float | Member | None):
        return None
    if isinstance(value, list | tuple):
        return modality_of(value[0]) if value and not isinstance(value[0], list | tuple) else None
    in_memory = (modality for modality in modalities().values() if modality.is_decoded(value))
    found = modality_by_name(path_in(value)) or next(in_memory, None)
    if found or not (isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)):
        return found
    data = value if isinstance(value, bytes) else value["bytes"]
    return modality_by_content(data) or default_modality()


def modality_by_name(lower_case: str) -> Modality | None:
    return next((modality for modality in modalities().values() if lower_case.endswith(modality.suffixes)), None)


def modality_of_column(name: Any) -> Modality | None:
    """The one whose usual column has this name."""
    return next((modality for modality in modalities().values() if name in modality.columns), None)


def is_plain(value: Any) -> bool:
    """A quick test that most metadata passes: a number or a few words, which cannot be media."""
    if type(value) is str:
        return len(value) < 64 and "." not in value and ":" not in value
    return type(value) in (int, float)


def modality_by_content(data: Any) -> Modality | None:
    if not isinstance(data, bytes):
        return None
    return next((modality for modality in modalities().values() if modality.signature.match(data)), None)


def path_in(value: Any) -> str:
    """The path or URL that a value gives, in lower case; or nothing."""
    if not isinstance(value, str):
        value = value.get("path") if isinstance(value, Mapping) else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or len(value) > 1024:
        return ""
    return value.partition("::")[0].partition("?")[0].replace("\\", "/").strip().lower()


def modality_in_base64(text: str) -> Modality | None:
    return modality_by_content(base64.b64decode(text[:64])) if _BASE64.match(text) else None


def modality_inside(value: Any, depth: int = 3) -> Modality | None:
    """As `modality_of`, also for what lists and objects hold, and for text in base64."""
    if isinstance(value, str) and _BASE64.match(value):
        return modality_in_base64(value)
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    found = (modality_inside(item, depth - 1) for item in itertools.islice(inner, 8 if depth else 0))
    return modality_of(value) or next(filter(None, found), None)
