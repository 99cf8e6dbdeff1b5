"""Row -> conversation. `Adapter.__call__` has the steps, and `detect_schema` tells a dataset's schema."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..common.hashing import digest
from ..config import DatasetConfig
from ..config.derived import sample_settings
from ..errors import ConfigError, DataError, EveryRankFault, malformed, suggest
from ..media import modalities, modality_of
from ..media.files import Clip, MediaItem
from ..storage.locate import local_path
from ..storage.shard import Unread
from . import leftovers, preference, reasoning, schemas
from .clips import read_cells, time_columns
from .columns import RowMapper, as_columns, names_for_any_schema
from .conversation import DOCUMENT, Conversation, check_something_to_learn, check_text
from .item_limits import LIMIT_COLUMNS, with_row_limits
from .placing import part_types, place_media
from .row import Leftover, Row, listed, tidy
from .schemas import Schema
from .turns import read_chat, template_options
from .user_functions import UserFunction

PRESETS: dict[str, dict[str, Any]] = {
    "cord_v2": {"path": "naver-clova-ix/cord-v2", "schema": "cord_v2"},
    "medpix": {"path": "mmoukouba/MedPix-VQA", "schema": "qa", "columns": {"image": "image_id"}},
    "raven": {"path": "HuggingFaceM4/the_cauldron", "subset": "raven", "schema": "cauldron"},
    "rdr": {"path": "quintend/rdr-items", "schema": "caption"},
}


class Adapter:
    """Of one dataset. Call `detect` once, before any row is read."""

    def __init__(self, config: DatasetConfig, here: str, has_pairs: bool = False) -> None:
        self._config, self.has_pairs = config, has_pairs
        preset = PRESETS.get(config.schema, {}) if isinstance(config.schema, str) else {}
        self._schema, self.function = _choose(preset.get("schema", config.schema), here, has_pairs)
        columns = {**preset.get("columns", {}), **(config.columns or {})}
        self._mapper = RowMapper(config, columns, preference.OWN_COLUMNS if has_pairs else ())
        self.first_modalities: set[str] = set()  # of the row that told its schema
        self.first_unread: set[str] = set()  # those of them whose column was left unread
        # What a rank that does not decode a modality may leave unread. A user's function may need any column.
        self.media_columns: dict[str, tuple[Any, ...]] = {
            name: self._mapper.media.get(name) or modality.columns
            for name, modality in modalities().items()
            if modality.is_default or self._mapper.media.get(name)
        }

    def __call__(self, stored: Any, counts: Mapping[str, int] | None = None) -> Conversation:
        """`counts` has the sample's number of items by modality, for when their column was left unread."""
        row, schema = self._open(stored, counts)  # which column is what

        conversation = self._chat(schema.messages(row), row, stored, counts)
        if self.has_pairs:
            preference.join(conversation, self._chat(preference.rejected(row), row, stored, counts))

        left = row.ledger.leftovers()
        conversation.unread = leftovers.judge(_not_given(left, stored) if self.function else left, row, conversation)
        for side in conversation.sides:
            check_something_to_learn(side.messages, side.weights, may_be_empty=side is conversation.rejected)
        conversation.schema = DOCUMENT if conversation.is_document else schemas.name_of(schema)
        return conversation

    def _chat(self, content: Any, row: Row, stored: Any, counts: Mapping[str, int] | None) -> Conversation:
        turns, tools = read_chat(content, row)
        weights = [turn.pop("weight") for turn in turns if turn["role"] == "assistant"]
        if self._config.learn == "last":
            last = max((number for number, weight in enumerate(weights) if weight), default=0)
            weights = [0] * last + weights[last:]

        media = place_media(turns, row, counts or {}, strict=self._config.stray_tags == "error")
        media = read_cells(media, row, _made_anew(media, stored) if self.function else ())

        options = (
            {} if isinstance(content, schemas.Document) else self._config.chat_template_kwargs | template_options(row)
        )
        check_text([turns, tools, self._config.system, options])
        return Conversation(turns, with_row_limits(media, row), tools, weights, options)

    def with_system(self, conversation: Conversation) -> Conversation:
        """With the dataset's system prompt. It is no part of the row, so a holdout is drawn without it."""
        for side in conversation.sides if self._config.system is not None else ():
            if not any(turn["role"] in ("system", DOCUMENT) for turn in side.messages):
                side.messages.insert(0, {"role": "system", "content": [{"type": "text", "text": self._config.system}]})
        return conversation

    def listed_media(self, stored: Any) -> list[Any]:
        """The items in a row's columns, whatever is wrong with its turns."""
        return [item for items in self._open(stored, None)[0].media.values() for item in items]

    def _open(self, stored: Any, counts: Mapping[str, int] | None) -> tuple[Row, Schema]:
        """The row with its media found, and the schema that reads it."""
        values = _apply(self.function, stored) if self.function else stored
        row = self._mapper.open(values)
        self._mapper.find_media(row)
        if counts is not None and not self.function:  # a function's media are never left unread
            row.drop_media_if_none(counts)
        schema = self._schema or schemas.match(row, schemas.by_name().values())  # a function may mix schemas
        if self.has_pairs and not schemas.match(row, [preference]):
            raise _no_pair([key for key, value in row.values.items() if value is not None])
        if schema is None:
            raise ConfigError(f"The schema function returned the columns {list(values)}. {schemas.nearest(values)}")
        return row, schema

    def detect(self, name: str, examples: Iterable[Any]) -> list[str]:
        """Settle the schema and the media columns, from as few examples as it takes. Returns what goes unread."""
        examples, again = itertools.tee(examples)
        unread = [] if self.function else self._settle(*detect_schema(name, examples, self._mapper, self._schema))
        if self._config.prompt != DatasetConfig.prompt:
            self._check_prompt_is_used(name, again)
        return unread

    def _settle(self, schema: Schema, row: Row) -> list[str]:
        self._schema = schema
        for name, modality in modalities().items():
            if name in row.mapping.tagged or name in row.guessed:
                self.media_columns.setdefault(name, modality.columns)
            if name in row.guessed:
                self.media_columns[name] += (row.guessed[name],)
                self._mapper.guessed[row.guessed[name]] = modality
        try:
            typed = part_types(read_chat(schema.messages(row), row)[0])
            if self.has_pairs:
                typed |= part_types(read_chat(preference.rejected(row), row)[0])
            template_options(row)
        except EveryRankFault:  # reported when its turn comes
            return []
        held = [modality for name, modality in modalities().items() if name in row.media or modality.noun in typed]
        self.first_modalities = {modality.name for modality in held}
        self.first_unread = {name for name, items in row.media.items() if items and isinstance(items[0], Unread)}
        times = (name for modality in held for name in time_columns(modality))
        read_later = {row.mapping.names.get(name) for name in (*times, *LIMIT_COLUMNS)}
        return list(dict.fromkeys(left.name for left in row.ledger.leftovers() if left.name not in read_later))

    def _check_prompt_is_used(self, name: str, examples: Iterable[Any]) -> None:
        is_unused = False
        for values in examples:
            try:
                row, schema = self._open(values, None)
                read_chat(schema.messages(row), row)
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

    def identity(self) -> list[Any]:
        """All that decides what conversation a row gives and how large its media are, but for a user's function."""
        config = self._config
        schema = None if self.function and not self.has_pairs else schemas.name_of(self._schema)
        settings = [config.prompt, sorted(config.ignore), config.stray_tags, *sample_settings(config).items()]
        return [schema, config.schema is None, self._mapper.text, self._mapper.media, *settings]

    @functools.cached_property
    def reading(self) -> str:
        """A digest that tells two entries of a blend apart, if they read the same rows in different ways."""
        config = self._config
        schema = [self.function.label, config.version] if self.function else config.schema
        settings = sample_settings(config).items()
        return digest(schema, config.columns, config.prompt, sorted(config.ignore), config.image_root, *settings)


def _choose(schema: Any, here: str, has_pairs: bool) -> tuple[Schema | None, UserFunction | None]:
    usual = preference if has_pairs else None
    if schema is None or (has_pairs and schema == "preference"):
        return usual, None
    if callable(schema) or ":" in schema:
        return usual, UserFunction(schema, "schema", here)
    if schema == "preference":
        raise ConfigError("A dataset has schema='preference', and so holds pairs; set objective='preference'.")
    if has_pairs:
        raise ConfigError(
            f"A dataset has schema={schema!r}, which gives one answer, and objective='preference' needs two. Leave "
            "out the schema, or that dataset."
        )
    if schema not in schemas.by_name():
        raise ConfigError(
            f"schema={schema!r} is not known. {suggest(schema, schemas.by_name())} Or name your own function, "
            "as in 'my_module:to_chat'."
        )
    return schemas.by_name()[schema], None


def _apply(function: UserFunction, values: Any) -> Any:
    """A schema function is trusted with the row, so nothing that it has dealt with is read again."""
    result = function(values)
    if result is None:
        raise malformed("the schema function returned None for this row")
    given = values if isinstance(values, Mapping) else {}
    if isinstance(result, list):  # just the turns, so the media and the rest are still the row's
        rest = {key: value for key, value in given.items() if tidy(str(key)) not in reasoning.KEYS}
        return {**rest, "messages": result}
    return _without_what_was_merged(result, given) if isinstance(result, Mapping) else result


def _without_what_was_merged(result: Mapping[Any, Any], given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A function that has put the context into the question may well have left the column in."""
    written = [value for key, value in result.items() if isinstance(value, str) and value is not given.get(key)]
    kept = [key for key in schemas.optional_columns() & result.keys() if result[key] is given.get(key)]
    merged = {key for key in kept if isinstance(result[key], str) and any(result[key] in text for text in written)}
    return {key: value for key, value in result.items() if key not in merged}


def _made_anew(media: list[MediaItem], values: Any) -> list[int]:
    """The places of the items that the function has made in memory, and may have cut from the stored ones."""
    stored = {id(item) for value in values.values() for item in listed(value)} if isinstance(values, Mapping) else ()
    sources = (item.source.source if isinstance(item.source, Clip) else item.source for item in media)
    return [place for place, source in enumerate(sources) if id(source) not in stored and not _is_path(source)]


def _is_path(source: Any) -> bool:
    return (isinstance(source, str) and not source.startswith("data:")) or hasattr(source, "__fspath__")


def _not_given(left: list[Leftover], stored: Any) -> list[Leftover]:
    """Without the columns that the function was given. Media that it has passed on, and that nothing has read, stay."""
    given = {str(key) for key in stored} if isinstance(stored, Mapping) else ()
    return [each for each in left if each.name not in given or modality_of(each.value)]


def detect_schema(name: str, examples: Iterable[Any], mapper: RowMapper, named: Schema | None) -> tuple[Schema, Row]:
    """With the row that told it. `named` is the schema that the config gives, which some row must fit too."""
    wanted = mapper.text.keys() - names_for_any_schema()
    allowed = [named] if named else [s for s in schemas.by_name().values() if wanted <= schemas.readable_columns(s)]
    mapped = [*mapper.text.items(), *((modality, key) for modality, keys in mapper.media.items() for key in keys)]
    seen: dict[Any, Any] = {}
    unclear: list[EveryRankFault] = []
    uncertain: dict[Schema, Row] = {}
    for number, values in enumerate(map(as_columns, examples)):
        if not isinstance(values, Mapping):
            continue
        seen |= {key: value for key, value in values.items() if value is not None or key not in seen}
        try:
            mapper.find_media(row := mapper.open(values))
        except EveryRankFault as fault:  # its media are unclear, which is reported when its turn comes
            unclear.append(fault)
            row = mapper.open(values)
            row.media = {"unclear": []}
        if not named and not mapper.text:
            present = {own for own, key in row.mapping.names.items() if key in row.values}
            allowed = [schema for schema in allowed if not present & {*getattr(schema, "UNLESS", ())}]
        schema = schemas.match(row, allowed)
        if schema is None or not all(column in seen for _, column in mapped if column):
            continue
        if named or not hasattr(schema, "is_certain") or schema.is_certain(row):
            return schema, row
        uncertain.setdefault(schema, row)
        if number >= schema.PATIENCE:
            break
    for schema in sorted(uncertain.keys() & allowed, key=lambda schema: schema.PRIORITY):
        if not hasattr(schema, "is_plausible") or schema.is_plausible(seen):
            return schema, uncertain[schema]
    raise _undetected(name, seen, mapped, unclear, named is preference)


def _no_pair(columns: list[Any]) -> EveryRankFault:
    if "kto_tag" in columns or {"label", "completion"} <= {*columns}:
        return leftovers.preference_data("kto_tag" if "kto_tag" in columns else "label")
    return malformed(
        f"the columns {columns} hold no pair, which objective='preference' needs; give `chosen` and `rejected`, or a "
        "`rejected_response` beside a chat, or map others, as in columns={'chosen': 'better', 'rejected': 'worse'}"
    )


def _undetected(
    name: str, seen: Mapping[Any, Any], mapped: list[tuple[str, Any]], unclear: list[Any], wants_pairs: bool
) -> Exception:
    for key, column in mapped:
        if column and column not in seen:
            return ConfigError(
                f"columns maps {key!r} to {column!r}, which the rows of {name} do not have. "
                f"{suggest(column, map(str, seen))}"
            )
    causes = [leftovers.preference_data(key) for key in seen if leftovers.is_preference(key)] + unclear
    empty = [key for key, value in seen.items() if value is None]
    if causes or wants_pairs:
        return DataError(f"In {name}, {_no_pair([k for k in seen if k not in empty]) if wants_pairs else causes[0]}.")
    no_answer = " A prompt alone, as for online RL, has no answer to learn or to score." * ("prompt" in seen)
    return DataError(
        f"The rows of {name} have the columns {list(seen)}{f' (of which {empty} are empty)' if empty else ''}, "
        f"which fit no schema that is allowed here.{no_answer} {schemas.nearest([k for k in seen if k not in empty])}"
    )


def with_preset(config: DatasetConfig) -> DatasetConfig:
    """The preset's values wherever the config gives none. With a `path`, that is a local copy."""
    if config.name is None:
        return config
    if config.name not in PRESETS:
        raise ConfigError(f"name={config.name!r} is not a preset. {suggest(config.name, PRESETS)} Or set path.")
    unset = {key: value for key, value in PRESETS[config.name].items() if getattr(config, key) is None}
    folder = local_path(config.path) if config.path and os.path.exists(local_path(config.path)) else None
    if folder and not os.path.isdir(f"{folder}/{unset.get('subset')}"):  # the copy holds just that subset
        unset.pop("subset", None)
    return dataclasses.replace(config, **unset)
