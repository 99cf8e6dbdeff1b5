"""Which column of a row is what.

The config and the columns' names settle most of that, once for each set of columns, in a `RowMapping`. Only
`find_media` looks at a row's values, since one row may leave a column empty, or hold a word where the next has a file.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..config import DatasetConfig
from ..errors import ConfigError, malformed, suggest
from ..media import Modality, default_modality, is_plain, modalities, modality_of, modality_of_column, path_in
from ..storage.shard import Unread
from . import reasoning, schemas
from .archive_rows import picks_members
from .clips import time_columns, with_frames_joined
from .item_limits import LIMIT_COLUMNS
from .leftovers import LABEL_NAME
from .row import Ledger, Row, RowMapping, listed, tidy
from .schemas import qa

# What any chat may have beside its turns, with the names that each goes by.
EXTRA_COLUMNS = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "reasoning": reasoning.KEYS,
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_PLACE = r"s?(_?(path|file|filename|url|uri|base64|b64|\d+)s?)?"


class RowMapper:
    """Of one dataset. `text` and `media` are the two parts of its `columns`: by our name, and by modality."""

    def __init__(self, config: DatasetConfig, columns: Mapping[str, Any], of_pairs: Collection[str] = ()) -> None:
        """`of_pairs` are the further columns that preference data may have."""
        self._config, self._ignored = config, frozenset(config.ignore)
        self.text, self.media = _text_columns(columns, of_pairs), _media_columns(columns)
        required = (name for schema in schemas.by_name().values() for name in schemas.required_columns(schema))
        self._never_media = {*required, *of_pairs, *EXTRA_COLUMNS, *self.text.values()}
        self.guessed: dict[Any, Modality] = {}  # of the row that told the schema; later rows may have them unread
        self._mapping_of = functools.lru_cache(256)(self._map)

    def open(self, values: Any) -> Row:
        values = as_columns(values)
        if not isinstance(values, Mapping):
            raise malformed(f"the row is {str(values)[:60]!r}; it must be an object with named columns")
        if np.ndarray in map(type, values.values()):  # as pandas gives lists
            values = {
                k: v.tolist() if isinstance(v, np.ndarray) and (v.dtype.kind in "OU" or not v.size) else v
                for k, v in values.items()
            }
        return Row(values, Ledger(self._ignored), self._mapping_of(tuple(values)), self._config)

    def _map(self, columns: tuple[Any, ...]) -> RowMapping:
        present = [key for key in columns if str(key) not in self._ignored]
        named = {name: tuple(key for key in keys if key in present) for name, keys in self.media.items()}
        taken = {key for keys in named.values() for key in keys}
        usual, suggestive, unknown = {}, {}, []
        for key in (key for key in present if key not in taken):
            name = str(key).strip().lower()
            if modality := modality_of_column(name):
                usual[key] = modality
            elif key in self._never_media or name in self._never_media or LABEL_NAME.fullmatch(name):
                continue
            elif modality := _suggested_by(name):
                suggestive[key] = modality
            else:
                unknown.append(key)
        tagged = frozenset(modality.name for modality in (default_modality(), *usual.values()))
        return RowMapping(
            names=self._names(columns),
            replaced=frozenset(self.text.keys() & qa.OPTIONAL),
            named=named,
            usual=usual,
            suggestive=suggestive,
            unknown=tuple(unknown),
            tagged=tagged,
            ignored=frozenset(found.name for found in map(modality_of_column, self._ignored) if found) - tagged,
            picks_members=picks_members(self._config),
        )

    def _names(self, columns: tuple[Any, ...]) -> dict[str, Any]:
        names = {tidy(str(key)): key for key in columns} | {str(key).strip().lower(): key for key in columns}
        names |= {key: key for key in columns}
        for name in self.text.keys() & EXTRA_COLUMNS.keys():
            names = {other: key for other, key in names.items() if other not in EXTRA_COLUMNS[name]}
        # A column that is mapped to one name is not read again as the context or the prompt that it is called.
        optional, mapped = schemas.optional_columns(), self.text.values()
        names = {name: key for name, key in names.items() if name not in optional or key not in mapped}
        return {name: key for name, key in (names | self.text).items() if key is not None}

    def find_media(self, row: Row) -> None:
        """Fill in `row.media`, from the columns that the config names, or else from one column a modality."""
        usual, others = self._candidates(row)
        for name, modality in modalities().items():
            if name in row.mapping.named:
                keys = row.mapping.named[name]
            elif name in usual or name in others:
                keys = (_choose(row, modality, usual.get(name, []), others.get(name, [])),)
                if name not in usual:
                    row.guessed[name] = keys[0]
            else:
                continue
            row.used.update(keys)
            if items := [item for key in keys for item in listed(row.values[key])]:
                row.media[name] = with_frames_joined(items, modality)

    def _candidates(self, row: Row) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """By modality, the usual columns and the other columns that hold an item in this row."""
        mapping, values = row.mapping, row.values
        usual: dict[str, list[Any]] = {}
        others: dict[str, list[Any]] = {}
        for key, modality in mapping.usual.items():
            if listed(values[key]):
                usual.setdefault(modality.name, []).append(key)
            else:
                row.used.add(key)
        for key, modality in mapping.suggestive.items():
            value = values[key]
            # A `movie` or a `voice` may well hold a plain word.
            is_word = not modality.is_default and isinstance(value, str) and modality_of(value) is not modality
            if listed(value) and not isinstance(value, int) and not is_word:
                others.setdefault(modality.name, []).append(key)
        sniffed = {key: self._sniff(key, values[key]) for key in mapping.unknown if not is_plain(values[key])}
        found = {*usual, *others, *mapping.named, *(guess.name for guess in sniffed.values() if guess)}
        for key, guess in sniffed.items():
            # Beside other media, the name of a clip may only say where a frame came from.
            if guess and (guess.is_default or len(found) == 1):
                others.setdefault(guess.name, []).append(key)
        return usual, others

    def _sniff(self, key: Any, value: Any) -> Modality | None:
        return self.guessed.get(key) if isinstance(value, Unread) else modality_of(value)


def as_columns(values: Any) -> Any:
    """A row may be a bare list of turns."""
    return {"messages": values} if isinstance(values, list) and values and isinstance(values[0], Mapping) else values


def names_for_any_schema() -> set[str]:
    times = (name for modality in modalities().values() for name in time_columns(modality))
    return {*EXTRA_COLUMNS, *LIMIT_COLUMNS, *times}


def _text_columns(columns: Mapping[str, Any], of_pairs: Collection[str]) -> dict[str, Any]:
    media = {column for modality in modalities().values() for column in modality.columns}
    known = names_for_any_schema().union(of_pairs, *map(schemas.readable_columns, schemas.by_name().values()))
    mapping = {name: column for name, column in columns.items() if name not in media}
    for name, column in mapping.items():
        if name not in known:
            raise ConfigError(f"columns maps {name!r}, which no schema reads. {suggest(name, sorted(known | media))}")
        if isinstance(column, tuple):
            raise ConfigError(f"columns maps {name!r} to {column}; only media may have several, so name one.")
    return mapping


def _media_columns(columns: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """A modality that is absent is left to be found, and one with no column is not read."""
    named = {}
    for name, modality in modalities().items():
        if given := [columns[key] for key in modality.columns if key in columns]:
            named[name] = given[0] if isinstance(given[0], tuple) else tuple(filter(None, given[:1]))
    return named


def _suggested_by(column: str) -> Modality | None:
    return next((m for m in modalities().values() if re.fullmatch(f"({m.column_words}){_PLACE}", column)), None)


def _choose(row: Row, modality: Modality, usual: list[Any], others: list[Any]) -> Any:
    """The column to read, where the rest only give the same items in another way."""
    values = row.values
    if len(usual + others) == 1:
        return (usual + others)[0]
    used = max(usual or others, key=lambda key: (_directness(values[key]), key == modality.columns[0]))
    for key in usual + others:
        alike = key != used and (_directness(values[key]) == _directness(values[used]) or str(key)[-1].isdigit())
        same_file = _same_file(listed(values[key])[0], listed(values[used])[0])
        judged = isinstance(values[used], Unread) or isinstance(values[key], Unread)  # when the index was built
        if alike and not same_file and not judged:
            raise malformed(
                f"the columns {used!r} and {key!r} both seem to hold {modality.name}; name the right ones, as in "
                f"columns={{{modality.noun!r}: [{used!r}, {key!r}]}}, or None to train on text alone"
            )
    row.passed_over.update(str(key) for key in usual + others if key != used)
    return used


def _same_file(one: Any, other: Any) -> bool:
    """Whether two items are equal, or the path of one is the end of the other's."""
    if isinstance(one, Mapping) and isinstance(other, Mapping) and one.get("bytes") and other.get("bytes"):
        return one["bytes"] == other["bytes"]
    short, long = sorted((f"/{path_in(value).removeprefix('./').lstrip('/')}" for value in (one, other)), key=len)
    return short != "/" and long.endswith(short)


def _directness(value: Any) -> int:
    """An item outranks a name for it, and a file outranks the URL that it came from."""
    first = listed(value)[0]
    if not isinstance(first, str) or first.startswith("data:"):
        return 2
    return 0 if "://" in first[:12] else 1
