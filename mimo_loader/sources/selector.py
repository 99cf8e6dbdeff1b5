"""What a dataset's filter and holdout say of one row.

A holdout takes whole groups of rows, and a group is a hash of 64 bits. States depend on it, so its rule is frozen.
"""

import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..common.hashing import digest
from ..config import DatasetConfig
from ..errors import ConfigError, DataError, EveryRankFault, is_the_machines, malformed
from ..media.files import Clip
from ..storage.files import FileRange
from .adapter import Adapter
from .row import is_blank
from .user_functions import UserFunction, copy_of

# In place of a group: a row whose column is empty, and one that tells nothing, which is never held out.
NO_VALUE, UNREADABLE = 0, 2**64 - 1
_HASHED_AT_ONCE = 1 << 24


class Selector:
    """`columns` has those that the filter compares; a function may read any."""

    def __init__(self, config: DatasetConfig, here: str) -> None:
        self._config, given = config, config.filter
        matched = given if isinstance(given, dict) else {}
        self._matches = {column: _match(column, wanted) for column, wanted in matched.items()}
        self.function = None if given is None or isinstance(given, dict) else UserFunction(given, "filter", here)
        self.columns = tuple(matched)

    @property
    def filters(self) -> bool:
        return bool(self.function or self.columns)

    @property
    def rule(self) -> str:
        """A digest of the filter and the slice, which tells two entries of a blend apart when their file changes."""
        return digest(self.function.label if self.function else self.filter_identity(), self._config.split)

    def filter_identity(self) -> Any:
        """The key of the filter's result, or None if that may not be cached."""
        if self.function:
            return self.function.cache_key(self._config.version)
        return {column: [sorted(texts), is_wanted] for column, (texts, is_wanted) in self._matches.items()}

    def values_of(self, column: str) -> frozenset[str]:
        """Those that the filter names."""
        return self._matches[column][0]

    def keeps(self, row: Any) -> bool:
        if self.function:
            return bool(self.function(copy_of(row)))
        return all(
            texts.isdisjoint(texts_in(row, column)) != is_wanted for column, (texts, is_wanted) in self._matches.items()
        )

    def group_of(self, row: Any) -> int:
        """By its value in `holdout_by` alone, so that a group stays on its side in another dataset too."""
        value = cell(row, str(self._config.holdout_by))
        return NO_VALUE if is_blank(value) else self._keyed([_group(item) for item in _items(value)])

    def group_of_one(self, number: int) -> int:
        """Of a row without a value."""
        return self._keyed(["row", number])

    def _keyed(self, group: list[Any]) -> int:
        return int(digest(self._config.holdout_seed, group), 16)


def content_group(row: Any, adapter: Adapter) -> int:
    """By the row's first media item, or else by the texts of its turns."""
    hashed = hashlib.blake2b(digest_size=8)
    try:
        for data in _content(row, adapter):
            hashed.update(data)
    except EveryRankFault:  # judged when its turn comes
        return UNREADABLE
    return int(hashed.hexdigest(), 16)


def _content(row: Any, adapter: Adapter) -> Iterator[bytes]:
    try:
        conversation = adapter(copy_of(row) if adapter.function else row)
    except EveryRankFault:  # a bad row may be mended later, and should then be on its image's side already
        if not (listed := adapter.listed_media(copy_of(row))):
            raise
        return _bytes_of(listed[0])
    if conversation.media:
        return _bytes_of(conversation.media[0].source)
    return (part["text"].encode() + b"\0" for turn in conversation.messages for part in turn["content"])


def _bytes_of(item: Any) -> Iterator[bytes]:
    """As the row gives it: no file that it names is opened."""
    item = getattr(item, "_hf_encoded", item)  # what `datasets` has made a decoder from
    if isinstance(item, Clip):
        yield from _bytes_of(item.source)
    elif isinstance(item, list | tuple) and item:  # frames
        yield from _bytes_of(item[0])
    elif isinstance(item, Mapping) and item.get("array") is not None:  # samples, perhaps as a list
        yield np.asarray(item["array"]).tobytes()
    elif isinstance(item, Mapping):
        yield from _bytes_of(item.get("bytes") or item.get("path") or item.get("url"))
    elif isinstance(item, FileRange):
        yield from (item.read(start, start + _HASHED_AT_ONCE) for start in range(0, item.size, _HASHED_AT_ONCE))
    elif isinstance(item, bytes | bytearray | memoryview):
        yield bytes(item)
    elif isinstance(item, str | os.PathLike):
        yield os.fspath(item).strip().removeprefix("./").encode(errors="surrogatepass")
    elif hasattr(item, "__array__") or hasattr(item, "getpixel"):
        yield _pixels(item)
    elif hasattr(item, "get_all_samples") or hasattr(item, "get_frames_at"):
        raise DataError(
            f"a holdout goes by the path or bytes of a row's first media item, and a {type(item).__name__} shows "
            "neither; set holdout_by to a column, or to 'row_number'"
        )
    else:
        raise malformed(f"{str(item)[:60]!r} is no media item")


def _pixels(item: Any) -> bytes:
    try:
        return item.tobytes() if hasattr(item, "getpixel") else np.asarray(item).tobytes()
    except OSError as error:  # PIL decodes only now
        if is_the_machines(error):
            raise
        raise malformed(f"the image cannot be decoded ({error})") from None


def cell(row: Any, column: str) -> Any:
    return row.get(column) if isinstance(row, Mapping) else None


def texts_in(row: Any, column: str) -> list[str]:
    return list(map(_as_text, _items(cell(row, column))))


def _match(column: str, wanted: Any) -> tuple[frozenset[str], bool]:
    """The values as text, and whether they are those to keep."""
    is_negated = isinstance(wanted, Mapping) and list(wanted) == ["not"]
    values = _items(wanted["not"] if is_negated else wanted)
    if not all(isinstance(value, str | numbers.Real | None) for value in values):
        raise ConfigError(
            f"filter has {column}: {wanted!r}. Give a value, a list of them, or either under `not`; for anything "
            "else, give a function."
        )
    return frozenset(map(_as_text, values)), not is_negated


def _items(value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple | set | frozenset) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return (list(value) or [None]) if is_list else [value]


def _as_text(value: Any) -> str:
    """So that a value matches however a format stores it: a CSV has only text, and pandas makes 3 into 3.0."""
    if is_blank(value):
        return ""
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text


def _group(item: Any) -> Any:
    if isinstance(item, Mapping) and (item.get("bytes") or item.get("path")):  # a medium, as `datasets` stores it
        return _group(item.get("bytes") or item["path"])
    if isinstance(item, FileRange):
        return item.read(0, item.size)
    if isinstance(item, bytes | Mapping):
        return item
    return np.asarray(item).tobytes() if hasattr(item, "__array_interface__") and np.ndim(item) else _as_text(item)
