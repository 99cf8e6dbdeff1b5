"""A row as it is read: which column is what, and which keys have been used, so that none is lost in silence."""

import functools
import math
import numbers
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..config import DatasetConfig
from ..errors import malformed
from ..media import Modality, modalities
from ..storage.shard import Unread

# What stands before a key's name, unless it is a column. A media cell's keys have its noun, as in `image.crop`.
TURN, PART, TOOL_CALL, MEMBER = "turn.", "part.", "tool_call.", "member."


@dataclass(frozen=True)
class RowMapping:
    """Which column is what, as far as the config and the columns' names tell. Rows with the same columns share one."""

    names: Mapping[str, Any]  # the column that schemas read under each name
    replaced: frozenset[str]  # names such as `context`, for which the config gives another column or none
    named: Mapping[str, tuple[Any, ...]]  # by modality, the columns that the config gives
    usual: Mapping[Any, Modality]  # columns such as `image`
    suggestive: Mapping[Any, Modality]  # columns such as `photo` or `img_path`
    unknown: tuple[Any, ...]  # no schema reads them, and only a row's values can tell whether they hold media
    tagged: frozenset[str]  # the modalities whose tags count even in a row that has no item
    ignored: frozenset[str]  # the other modalities whose usual column is in `ignore`, so that their tags are dropped
    picks_members: bool  # whether the config names the members of a tar's row that hold its media


class Leftover(NamedTuple):
    """A key that is filled and has not been read."""

    prefix: str
    key: str
    value: Any

    @property
    def name(self) -> str:
        """As `ignore` spells it."""
        return self.prefix + self.key


class Ledger:
    """All the mappings of one row. A key that is `ignored` is as if it were not there."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.ignored = ignored
        self.opened: list[Fields] = []

    def leftovers(self) -> list[Leftover]:
        return [
            Leftover(fields.prefix, str(key), value)
            for fields in self.opened
            for key, value in fields.values.items()
            if key not in fields.used and not (is_blank(value) or isinstance(value, Unread))
        ]


class Fields:
    """A row, a turn or a part, whose keys are ticked off as they are read."""

    def __init__(self, values: Mapping[Any, Any], ledger: Ledger, prefix: str) -> None:
        if ledger.ignored:
            values = {key: value for key, value in values.items() if f"{prefix}{key}" not in ledger.ignored}
        self.values, self.ledger, self.prefix = values, ledger, prefix
        self.used: set[Any] = set()
        ledger.opened.append(self)

    def key_of(self, *names: str) -> Any:
        """The key of the first of these names that has a value, or None."""
        for name in names:
            if self.values.get(name) is not None:
                return name
        return None

    def name_of(self, name: str) -> str:
        """As `ignore` spells it."""
        return f"{self.prefix}{self.key_of(name)}"

    def peek(self, *names: str) -> Any:
        """As `take`, for a value that is only looked at."""
        return self.values.get(self.key_of(*names))

    def take(self, *names: str) -> Any:
        """The value of the first of these names that has one, or None."""
        key = self.key_of(*names)
        if key is None:
            return None
        self.used.add(key)
        return self.values[key]


class Row(Fields):
    """A row, under the names that schemas read."""

    def __init__(self, values: Mapping[Any, Any], ledger: Ledger, mapping: RowMapping, config: DatasetConfig) -> None:
        super().__init__(values, ledger, "")
        self.mapping, self._prompt, self.turn_tags = mapping, config.prompt, config.turn_tags
        self.schema_is_named = config.schema is not None
        self.took_prompt = False
        self.exchange: tuple[str, str] | None = None  # its question and answer, if they stand in columns
        self.media: dict[str, list[Any]] = {}  # the items in its columns, by modality
        self.guessed: dict[str, Any] = {}  # the column of each modality that was found under no usual name
        self.passed_over: set[str] = set()  # columns that only give its media again, such as a file's URL

    @property
    def tags(self) -> list[str]:
        """The starts of the tags that would place its media."""
        return [f"<{modalities()[name].noun}" for name, items in self.media.items() if items]

    @property
    def has_unread_media(self) -> bool:
        return any(isinstance(items[0], Unread) for items in self.media.values() if items)

    def drop_media_if_none(self, counts: Mapping[str, int]) -> None:
        """A column that was left unread may be empty, which only the index knows."""
        for name, items in list(self.media.items()):
            if not counts.get(name) and isinstance(items[0], Unread):
                del self.media[name]

    def key_of(self, *names: str) -> Any:
        columns = self.mapping.names
        for name in names:
            if name in columns and self.values.get(columns[name]) is not None:
                return columns[name]
        return None

    def take_prompt(self) -> str:
        """The dataset's question, for a row that has none."""
        self.took_prompt = True
        return self._prompt

    def take_filled(self, *names: str) -> Any:
        """As `take`, for a column that may be empty."""
        for name in names:
            if name in self.mapping.names and not is_blank(self.peek(name)):
                return self.take(name)
        return None


@functools.lru_cache(1024)
def tidy(key: str) -> str:
    """`Audio Start`, `audio-start` and `audioStart` are all `audio_start`."""
    return re.sub(r"[\s.()\[\]-]+|(?<=[a-z])(?=[A-Z])", "_", key.strip(" \t)]")).lower()


def is_blank(value: Any) -> bool:
    """Also NaN, which is how pandas writes an empty cell."""
    if isinstance(value, (str, list, dict)):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and math.isfinite(value)):
        return str(value)
    hint = ". If this row has other columns than the first, put it in another dataset" if value is None else ""
    raise malformed(f"{what} is {str(value)[:60]}; it must be text or a number{hint}")


def listed(value: Any) -> list[Any]:
    """The items of a cell. Spreadsheets write an empty one as NaN or False."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if not (is_blank(item) or item is False or isinstance(item, float))]
