"""What a dataset's filter and holdout say of one row."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..common.hashing import digest
from ..config import DatasetConfig
from ..errors import ConfigError
from ..storage.files import FileRange
from .row import is_blank
from .user_functions import UserFunction, copy_of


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

    def holds_out(self, row: Any, number: int) -> bool:
        """By its value alone, so that a group stays on its side in another dataset too. States depend on this rule."""
        value = cell(row, str(self._config.holdout_by))
        group = ["row", number] if is_blank(value) else [_group(item) for item in _items(value)]
        return int(digest(self._config.holdout_seed, group), 16) < (self._config.holdout or 0) * 2**64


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
