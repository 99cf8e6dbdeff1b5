"""Which columns of a row hold its media."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import malformed
from ..media.spelling import Spelling, is_plain, kind_of, path_in
from ..storage.shard import Unread
from .clips import are_frames
from .fields import Row, is_blank
from .leftovers import LABEL_NAME

_PLACE = r"s?(_?(path|file|filename|url|uri|base64|b64|\d+)s?)?"


class _Sorted(NamedTuple):
    """A row's columns, by what their names tell."""

    usual: list[tuple[Any, Spelling]]
    suggestive: list[tuple[Any, Spelling]]  # such as photo or img_path
    free: list[Any]  # no schema reads them, and only their values can tell what they are


class MediaColumns:
    """`columns` is the config's, and `text_columns` are those that schemas read."""

    def __init__(self, kinds: Sequence[Spelling], columns: Mapping[str, Any], text_columns: Collection[Any]) -> None:
        self._kinds, self._text_columns = kinds, text_columns
        self._sort = functools.lru_cache(256)(self._sort_columns)
        self.named = {kind.name: own for kind in kinds if (own := named_columns(kind, columns)) is not None}
        self.learnt: dict[Any, Spelling] = {}  # the guessed columns that may be left unread

    def find(self, row: Row) -> dict[str, Any]:
        """Fill in `row.media`. Returns the column of each modality that was found under no usual name."""
        usual, others = self._candidates(row)
        guessed = {}
        for kind in self._kinds:
            if kind.name in self.named:
                keys = [key for key in self.named[kind.name] if key in row.values]
                row.used.update(keys)
            elif kind.name in usual or kind.name in others:
                own = usual.get(kind.name, []), others.get(kind.name, [])
                keys = [_choose(row, kind, *own)]
                row.used.update(keys)
                row.passed_over.update(map(str, {*own[0], *own[1]} - {*keys}))
                if not own[0]:
                    guessed[kind.name] = keys[0]
            else:
                continue
            if items := [item for key in keys for item in listed(row.values[key])]:
                row.media[kind.name] = [items] if kind.has_frames and are_frames(items, self._kinds) else items
                row.tags.append(f"<{kind.noun}")
        return guessed

    def empty_columns(self, row: Row) -> set[str]:
        """The modalities whose usual column a row has, with or without a value."""
        return {kind.name for _, kind in self._sort(tuple(row.values)).usual}

    def _candidates(self, row: Row) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        columns, values = self._sort(tuple(row.values)), row.values
        usual: dict[str, list[Any]] = {}
        others: dict[str, list[Any]] = {}
        for key, kind in columns.usual:
            if listed(values[key]):
                usual.setdefault(kind.name, []).append(key)
            else:
                row.used.add(key)
        for key, kind in columns.suggestive:
            # A `movie` or a `voice` may well hold a plain word.
            is_word = not kind.is_default and isinstance(values[key], str) and not kind_of(values[key], [kind])
            if listed(values[key]) and not isinstance(values[key], int) and not is_word:
                others.setdefault(kind.name, []).append(key)
        by_value = [(key, self._kind_of(key, values[key])) for key in columns.free if not is_plain(values[key])]
        found = {*usual, *others, *self.named, *(kind.name for _, kind in by_value if kind)}
        for key, guess in by_value:
            # Beside other media, the name of a clip may only say where a frame came from.
            if guess and (guess.is_default or len(found) == 1):
                others.setdefault(guess.name, []).append(key)
        return usual, others

    def _kind_of(self, key: Any, value: Any) -> Spelling | None:
        return self.learnt.get(key) if isinstance(value, Unread) else kind_of(value, self._kinds)

    def _sort_columns(self, keys: tuple[Any, ...]) -> _Sorted:
        columns = _Sorted([], [], [])
        taken = {key for own in self.named.values() for key in own}
        for key in keys:
            name = str(key).strip().lower()
            usual = next((kind for kind in self._kinds if name in kind.columns), None)
            suggested = next((k for k in self._kinds if re.fullmatch(f"({k.column_words}){_PLACE}", name)), None)
            if key in taken:
                continue
            if usual:
                columns.usual.append((key, usual))
            elif key in self._text_columns or name in self._text_columns or LABEL_NAME.fullmatch(name):
                continue
            elif suggested:
                columns.suggestive.append((key, suggested))
            else:
                columns.free.append(key)
        return columns


def named_columns(kind: Spelling, columns: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The columns that a config's `columns` names for a modality, or None if it leaves them to be found."""
    for key in kind.columns:
        if key in columns:
            return columns[key] if isinstance(columns[key], tuple) else tuple(filter(None, [columns[key]]))
    return None


def listed(value: Any) -> list[Any]:
    """The items of a cell. Spreadsheets write an empty one as NaN or False."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if not (is_blank(item) or item is False or isinstance(item, float))]


def _choose(row: Row, kind: Spelling, usual: list[Any], others: list[Any]) -> Any:
    """The column to read, where the rest only give the same items in another way."""
    values = row.values
    if len(usual + others) == 1:
        return (usual + others)[0]
    used = max(usual or others, key=lambda key: (_directness(values[key]), key == kind.columns[0]))
    for key in usual + others:
        alike = key != used and (_directness(values[key]) == _directness(values[used]) or str(key)[-1].isdigit())
        same_file = _same_file(listed(values[key])[0], listed(values[used])[0])
        judged = isinstance(values[used], Unread) or isinstance(values[key], Unread)  # when the index was built
        if alike and not same_file and not judged:
            raise malformed(
                f"the columns {used!r} and {key!r} both seem to hold {kind.name}; name the right ones, as in "
                f"columns={{{kind.noun!r}: [{used!r}, {key!r}]}}, or None to train on text alone"
            )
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
