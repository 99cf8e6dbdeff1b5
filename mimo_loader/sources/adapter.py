"""Row -> conversation, by a dataset's schema and its media columns."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..common.hashing import digest
from ..config import DatasetConfig
from ..errors import ConfigError, DataError, EveryRankFault, malformed, suggest
from ..media.files import Clip, MediaItem
from ..media.spelling import Spelling, kind_of
from ..storage.shard import Member, Unread
from . import leftovers, matching, reasoning, tools
from .clips import read_cells, time_columns
from .conversation import DOCUMENT, Conversation, Message
from .detection import Example, detect_schema
from .exchange import AROUND_THE_QUESTION
from .fields import Ledger, Row, tidy
from .media_columns import MediaColumns
from .placing import count_inline, drop_tags, place_media
from .presets import PRESETS
from .row_limits import check_text
from .schema_function import apply_schema_function, made_anew
from .schemas import Document
from .turns import TurnReader
from .user_functions import UserFunction

_EXTRA_COLUMNS = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "reasoning": reasoning.KEYS,
}


class Adapter:
    def __init__(self, config: DatasetConfig, kinds: Sequence[Spelling], here: str) -> None:
        self._config, self._kinds, self._turns = config, kinds, TurnReader(kinds)
        self._timed = {kind.name: kind.noun for kind in kinds if kind.is_timed}
        self.first_modalities: set[str] = set()  # of the row that told its schema
        self.first_unread: set[str] = set()  # those of them whose column was left unread
        self._ignored = frozenset(config.ignore)
        preset = PRESETS.get(config.schema, {}) if isinstance(config.schema, str) else {}
        self._schema, self.function = _choose(preset.get("schema", config.schema), here)
        columns = {**preset.get("columns", {}), **(config.columns or {})}
        self._columns = _text_mapping(columns, kinds)
        required = {name for schema in matching.schemas().values() for name in matching.required_columns(schema)}
        self._media = MediaColumns(kinds, columns, {*required, *_EXTRA_COLUMNS, *self._columns.values()})
        self._keys = functools.lru_cache(256)(self._keys_by_name)
        # What a rank that does not decode a modality may leave unread. A user's function may need any column.
        self.media_columns: dict[str, tuple[Any, ...]] = {
            kind.name: self._media.named.get(kind.name) or kind.columns
            for kind in kinds
            if kind.is_default or kind.name in self._media.named
        }

    @property
    def reads_any_column(self) -> bool:
        return self.function is not None

    def identity(self) -> list[Any]:
        """All that decides what conversation a row gives, but for a user's function."""
        config = self._config
        schema = None if self.function else matching.name_of(self._schema)
        settings = [config.prompt, sorted(config.ignore), config.stray_tags]
        return [schema, config.schema is None, self._columns, self._media.named, *settings]

    @property
    def reading(self) -> str:
        """A digest that tells two entries of a blend apart, if they read the same rows in different ways."""
        config = self._config
        schema = [self.function.label, config.version] if self.function else config.schema
        return digest(schema, config.columns, config.prompt, sorted(config.ignore), config.image_root)

    def __call__(self, values: Any, counts: Mapping[str, int] | None = None) -> Conversation:
        """`counts` has the sample's number of items by modality, for when their column was left unread."""
        row, guessed, schema = self._open_for_schema(values, counts)
        turns, definitions = self._read(schema, row)
        media, passed_over = self._place_media(turns, row, guessed, counts or {})
        media = read_cells(media, row, self._kinds, made_anew(media, values) if self.function else ())
        weights = [turn.pop("weight") for turn in turns if turn["role"] == "assistant"]
        check_text([turns, definitions])
        unread = self._judge(row, values, turns, media, passed_over)
        _check_something_to_learn(turns, weights)
        name = DOCUMENT if turns[0]["role"] == DOCUMENT else matching.name_of(schema)
        return Conversation(turns, media, definitions, weights, name, unread)

    def _open_for_schema(
        self, values: Any, counts: Mapping[str, int] | None
    ) -> tuple[Row, dict[str, Any], matching.Schema]:
        """As `_open`, after any function of the user's, and with the schema that reads the row."""
        values = apply_schema_function(self.function, values) if self.function else values
        row, guessed = self._open(values)
        if counts is not None and not self.function:  # a function's media are never left unread
            row.drop_media_if_none(counts)
        schema = self._schema or matching.match(row, matching.schemas().values())
        if schema is None:
            raise ConfigError(f"The schema function returned the columns {list(values)}. {matching.nearest(values)}")
        return row, guessed, schema

    def _judge(
        self, row: Row, stored: Any, turns: list[Message], media: list[MediaItem], passed_over: list[str]
    ) -> list[str]:
        """The names of what goes unread."""
        if not (left := row.ledger.leftovers()):
            return []
        if self.function and isinstance(stored, Mapping):  # it has had its seed to read these
            seen = {str(key) for key in stored}
            left = [each for each in left if each.name not in seen or self._is_strange_media(each.value)]
        harmless = {*passed_over, *row.passed_over, *(self._columns.keys() & AROUND_THE_QUESTION)}
        if self._media.named:  # whoever names a modality's columns has said that the others are not its
            looks = ((each.name, kind_of(each.value, self._kinds)) for each in left)
            harmless |= {name for name, kind in looks if kind and kind.name in self._media.named}
        clips = [item for item in media if isinstance(item.source, Clip)]
        facts = leftovers.RowFacts(
            passed_over=harmless,
            has_media=bool(media),
            clip_noun=self._timed[clips[0].modality] if clips else None,
            has_open_end=any(item.source.start is not None and item.source.end is None for item in clips),
            has_question=not row.took_prompt and any(turn["role"] == "user" for turn in turns),
            exchange=row.exchange,
            ends_unanswered=bool(turns) and turns[-1]["role"] == "user",
        )
        return leftovers.judge(left, facts, self._kinds, row.ledger)

    def detect(self, name: str, examples: Iterable[Any]) -> list[str]:
        """Settle the schema and the media columns, from as few examples as it takes. Returns what goes unread."""
        examples, again = itertools.tee(examples)
        unread = [] if self.function else self._detect(name, examples)
        if self._config.prompt != DatasetConfig.prompt:
            self._check_prompt_is_used(name, again)
        return unread

    def _check_prompt_is_used(self, name: str, examples: Iterable[Any]) -> None:
        is_unused = False
        for values in examples:
            try:
                row, _, schema = self._open_for_schema(values, None)
                self._read(schema, row)
            except DataError:  # reported when its turn comes
                continue
            if row.took_prompt:
                return
            is_unused = True
        if is_unused:
            raise ConfigError(
                f"prompt={self._config.prompt[:200]!r} would go unused: it is the question for rows that have none, "
                f"and those of {name} have their own or are documents. Remove `prompt`, or write it into the turns "
                "with a function as schema."
            )

    def _detect(self, name: str, examples: Iterable[Any]) -> list[str]:
        mapped = [*self._columns.items(), *((kind, key) for kind, own in self._media.named.items() for key in own)]
        allowed = [self._schema] if self._schema else self._schemas_that_read(self._columns)
        found = detect_schema(
            name,
            self._opened(examples),
            allowed,
            mapped,
            self._kinds,
            is_named=self._schema is not None,
            is_mapped=bool(self._columns),
        )
        return self._settle(*found)

    def _opened(self, examples: Iterable[Any]) -> Iterator[Example]:
        for number, values in enumerate(map(_as_mapping, examples)):
            if not isinstance(values, Mapping):
                continue
            try:
                yield Example(number, values, *self._open(values))
            except EveryRankFault as fault:  # its media are unclear, which is reported when its turn comes
                row = Row(values, Ledger(self._ignored), self._keys(tuple(values)), "")
                row.media = {"unclear": []}
                yield Example(number, values, row, {}, fault)

    def _settle(self, schema: matching.Schema, row: Row, guessed: Mapping[str, Any]) -> list[str]:
        self._schema = schema
        self._learn_columns(row, guessed)
        try:
            turns, _ = self._read(schema, row)
        except EveryRankFault:  # reported when its turn comes
            return []
        typed = {part["type"] for turn in turns for part in turn["content"]}
        held = [kind for kind in self._kinds if kind.name in row.media or kind.noun in typed]
        self.first_modalities = {kind.name for kind in held}
        self.first_unread = {name for name, items in row.media.items() if items and isinstance(items[0], Unread)}
        times = {row.keys.get(name) for kind in held for name in time_columns(kind)}
        return list(dict.fromkeys(left.name for left in row.ledger.leftovers() if left.name not in times))

    def _read(self, schema: matching.Schema, row: Row) -> tuple[list[Message], list[Any] | None]:
        """The row's turns, and its tools."""
        content = schema.messages(row)
        if isinstance(content, Document):
            parts = self._turns.parts.read(content.parts, DOCUMENT, row.ledger).parts
            return [{"role": DOCUMENT, "content": parts}], None
        turns = self._with_system(self._turns.read(content, row.ledger), row)
        reasoning.add_column(turns, row)
        return turns, tools.definitions(row.take_filled(*_EXTRA_COLUMNS["tools"]))

    def _schemas_that_read(self, names: Iterable[str]) -> list[matching.Schema]:
        wanted = {*names} - _for_any_schema(self._kinds)
        return [schema for schema in matching.schemas().values() if wanted <= matching.readable_columns(schema)]

    def _learn_columns(self, row: Row, guessed: Mapping[str, Any]) -> None:
        present = self._media.empty_columns(row)
        for kind in self._kinds:
            if kind.name in present or kind.name in guessed:
                self.media_columns.setdefault(kind.name, kind.columns)
            if kind.name in guessed:
                self.media_columns[kind.name] += (guessed[kind.name],)
                self._media.learnt[guessed[kind.name]] = kind

    def _is_strange_media(self, value: Any) -> bool:
        """Media that a function has passed on, and that nothing has read."""
        return not isinstance(value, Member) and kind_of(value, self._kinds) is not None

    def _open(self, values: Any) -> tuple[Row, dict[str, Any]]:
        """The row with its media found, and the column of each modality that was only guessed."""
        values = _as_mapping(values)
        if not isinstance(values, Mapping):
            raise malformed(f"the row is {str(values)[:60]!r}; it must be an object with named columns")
        if np.ndarray in map(type, values.values()):  # as pandas gives lists
            values = {
                k: v.tolist() if isinstance(v, np.ndarray) and (v.dtype.kind in "OU" or not v.size) else v
                for k, v in values.items()
            }
        row = Row(values, Ledger(self._ignored), self._keys(tuple(values)), self._config.prompt)
        row.schema_is_named = self._config.schema is not None
        return row, self._media.find(row)

    def _keys_by_name(self, keys: tuple[Any, ...]) -> dict[str, Any]:
        names = {tidy(str(key)): key for key in keys} | {str(key).strip().lower(): key for key in keys}
        names |= {key: key for key in keys}
        for name in self._columns.keys() & _EXTRA_COLUMNS.keys():
            names = {other: key for other, key in names.items() if other not in _EXTRA_COLUMNS[name]}
        # A column that is mapped to one name is not read again as the context or the prompt that it is called.
        optional, mapped = matching.optional_columns(), self._columns.values()
        names = {name: key for name, key in names.items() if name not in optional or key not in mapped}
        return {name: key for name, key in (names | self._columns).items() if key is not None}

    def _with_system(self, turns: list[Message], row: Row) -> list[Message]:
        if turns and turns[0]["role"] == "system":  # the turn counts, and another text in the column is a leftover
            if [{"type": "text", "text": row.peek(*_EXTRA_COLUMNS["system"])}] == turns[0]["content"]:
                row.take(*_EXTRA_COLUMNS["system"])
            return turns
        system = row.take_filled(*_EXTRA_COLUMNS["system"])
        return self._turns.read([{"role": "system", "content": system}], row.ledger) + turns if system else turns

    def _place_media(
        self, turns: list[Message], row: Row, guessed: Mapping[str, Any], counts: Mapping[str, int]
    ) -> tuple[list[MediaItem], list[str]]:
        """The media in order, and the guessed columns that gave way to media inside the turns."""
        listed, passed_over = dict(row.media), []
        for kind in (kind for kind in self._kinds if kind.name in row.media):
            unread = any(isinstance(item, Unread) for item in listed[kind.name])
            inline = count_inline(turns, kind) if unread or kind.name in guessed else 0
            if inline and kind.name in guessed:
                del listed[kind.name]
                row.used.remove(guessed[kind.name])
                passed_over.append(str(guessed[kind.name]))
            elif unread:
                listed[kind.name] = [Unread()] * max(0, counts.get(kind.name, 0) - inline)
        tagged = {kind.name for kind in self._kinds if kind.is_default} | self._media.empty_columns(row)
        listed = {name: items for name, items in listed.items() if items}
        strict = self._config.stray_tags == "error"
        for kind in self._kinds if strict and self._ignored else ():
            if kind.name not in {*tagged, *listed} and not self._ignored.isdisjoint(kind.columns):
                drop_tags(turns, kind)
        return place_media(turns, listed, self._kinds, tagged if strict else (), numbered=strict), passed_over


def _choose(schema: Any, here: str) -> tuple[matching.Schema | None, UserFunction | None]:
    if schema is None:
        return None, None
    if callable(schema) or ":" in schema:
        return None, UserFunction(schema, "schema", here)
    if schema not in matching.schemas():
        raise ConfigError(
            f"schema={schema!r} is not known. {suggest(schema, matching.schemas())} Or name your own function, "
            "as in 'my_module:to_chat'."
        )
    return matching.schemas()[schema], None


def _for_any_schema(kinds: Sequence[Spelling]) -> set[str]:
    return {*_EXTRA_COLUMNS, *(name for kind in kinds for name in time_columns(kind))}


def _text_mapping(columns: Mapping[str, Any], kinds: Sequence[Spelling]) -> dict[str, Any]:
    """The entries of a config's `columns` that are not about media."""
    media = {column for kind in kinds for column in kind.columns}
    known = {name for schema in matching.schemas().values() for name in matching.readable_columns(schema)}
    known |= _for_any_schema(kinds)
    mapping = {name: column for name, column in columns.items() if name not in media}
    for name, column in mapping.items():
        if name not in known:
            raise ConfigError(f"columns maps {name!r}, which no schema reads. {suggest(name, sorted(known | media))}")
        if isinstance(column, tuple):
            raise ConfigError(f"columns maps {name!r} to {column}; only media may have several, so name one.")
    return mapping


def _as_mapping(values: Any) -> Any:
    """A row may be a bare list of turns."""
    return {"messages": values} if isinstance(values, list) and values and isinstance(values[0], Mapping) else values


def _check_something_to_learn(turns: list[Message], weights: list[float]) -> None:
    def says_something(turn: Message) -> bool:
        return "tool_calls" in turn or any(part.get("text", "").strip() for part in turn["content"])

    if turns and turns[0]["role"] == DOCUMENT:
        if not says_something(turns[0]):
            raise EveryRankFault("no answer", "the document has no text to learn from; remove it")
        return
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    learnt = (part for turn, weight in zip(answers, weights, strict=True) if weight for part in turn["content"])
    if noun := next((part["type"] for part in learnt if part["type"] != "text"), None):
        raise malformed(
            f"an answer has a part of the type {noun!r}, of which the model would learn only the empty brackets; move "
            "it to a user's or a tool's turn, or give that answer weight=0"
        )
    if not any(weight and says_something(turn) for turn, weight in zip(answers, weights, strict=True)):
        raise EveryRankFault("no answer", "the row has no assistant text to learn from; add an answer or remove it")
    if len(answers) == len(turns):
        raise malformed(
            "the row has only assistant turns, so nothing asks for its answer; add a user turn, or give text for "
            "pre-training in a column named `text`"
        )
