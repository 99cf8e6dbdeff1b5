"""Row -> conversation: finds a dataset's schema and its image column, and applies them."""

import difflib
import functools
import inspect
import os
import pkgutil
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..config import DatasetConfig
from ..errors import BadSample, ConfigError, DataError, suggest
from ..plugins import discover
from .conversation import Conversation, build, malformed
from .image_columns import IMAGE_COLUMNS, find_images, is_blank, named_image_columns, refuse_other_media
from .locate import PRESETS

_EXTRA_COLUMNS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
# A row with one of these means more than any schema reads: multiple choice, preferences or boxes.
_DOUBTFUL = ("choices", "options", "chosen", "rejected", "rejected_response", "objects")


class Adapter:
    def __init__(self, config: DatasetConfig, name: str, rows: Iterable[Any]) -> None:
        """`rows` are examples to detect from. No more of them are read than it takes."""
        self._prompt, self._columns = config.prompt, dict(config.columns or {})
        self._function: Callable[[Any], Any] | None = None
        self._schema: Any = None
        self._choose(config.schema)
        self._detected = config.schema is None
        known_columns = {c for schema in _schemas().values() for c in _reads(schema)} | {*_EXTRA_COLUMNS}
        self._named_images = named_image_columns(self._columns)
        self._columns = {key: column for key, column in self._columns.items() if key not in IMAGE_COLUMNS}
        for key, column in self._columns.items():
            if key not in known_columns:
                known = sorted({*known_columns, *IMAGE_COLUMNS})
                raise ConfigError(f"columns maps {key!r}, which no schema reads. {suggest(key, known)}")
            if isinstance(column, tuple):
                raise ConfigError(f"columns maps {key!r} to {column}; only 'image' may have several, so name one.")
        self._text_columns = frozenset({*known_columns, *self._columns.values()})
        # What a rank without pixels may leave unread. A user's function may need any column.
        self.image_columns = () if self._function else self._named_images or IMAGE_COLUMNS
        if self._function is None:
            self._detect(name, rows)

    def identity(self) -> list[Any]:
        """All that decides what conversation a row gives."""
        schema = self._schema.__name__.rpartition(".")[2] if self._schema else _function_identity(self._function)
        return [schema, self._detected, self._columns, self._named_images, self._prompt]

    def __call__(self, row: Any, image_count: int = 0) -> Conversation:
        """`image_count` is the sample's number of images, for when their column was left unread."""
        if self._function is not None:
            row = self._apply_function(row)
        if not isinstance(row, Mapping):
            raise malformed(f"the row is {str(row)[:60]!r}; it must be an object with named columns")
        view, guessed = self._view(row)
        schema = self._schema or _match(view, _schemas().values())
        if schema is None:
            raise ConfigError(f"The schema function returned the columns {list(row)}. {_nearest(view)}")
        refuse_other_media(row, self._text_columns, bool(view["image"]))
        if self._detected:
            _refuse_doubtful(view, schema)
        messages = schema.messages(view, self._prompt)
        if view["system"] is not None and isinstance(messages, list) and not _has_system(messages):
            messages = [{"role": "system", "content": view["system"]}, *messages]
        return build(messages, view["image"], view["tools"], image_count=image_count, guessed=bool(guessed))

    def _choose(self, schema: str | Callable[[Any], Any] | None) -> None:
        if isinstance(schema, str) and schema in PRESETS:
            self._columns = {**PRESETS[schema].get("columns", {}), **self._columns}
            schema = PRESETS[schema]["schema"]
        if callable(schema):
            self._function = schema
        elif schema in _schemas():
            self._schema = _schemas()[schema]
        elif schema is not None and ":" in schema:
            self._function = _import_function(schema)
        elif schema is not None:
            raise ConfigError(
                f"schema={schema!r} is not known. {suggest(schema, _schemas())} Or name your own function, "
                "as in 'my_module:to_chat'."
            )

    def _apply_function(self, row: Any) -> Any:
        try:
            result = self._function(row)  # type: ignore[misc]
        except DataError:
            raise
        except Exception as error:  # not skipped: it may have a cause that other ranks do not meet
            raise DataError(f"the schema function raised {error!r}; mend the function or the row") from error
        if result is None:
            raise malformed("the schema function returned None for this row")
        if isinstance(result, list):  # just the turns, so the images and the rest are still the row's
            return {**(row if isinstance(row, Mapping) else {}), "messages": result}
        return result

    def _view(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
        """The row under the names that schemas read, with `image` always a list; and a guessed image column."""
        if np.ndarray in map(type, row.values()):  # as pandas gives lists
            row = {k: v.tolist() if isinstance(v, np.ndarray) and v.dtype == object else v for k, v in row.items()}
        view = {**dict(zip(_tidy(tuple(row)), row.values(), strict=True)), **row}
        for name, spellings in _EXTRA_COLUMNS.items():
            view[name] = next((view[key] for key in spellings if key in view and not is_blank(view[key])), None)
        view |= {name: row.get(str(column)) for name, column in self._columns.items()}
        view["image"], guessed = find_images(row, self._named_images, self._text_columns)
        return view, guessed

    def _detect(self, name: str, rows: Iterable[Any]) -> None:
        seen: dict[str, Any] = {}
        mapped = [*self._columns.items(), *(("image", column) for column in self._named_images or ())]
        allowed = [s for s in _schemas().values() if self._columns.keys() - _EXTRA_COLUMNS.keys() <= _reads(s)]
        for row in (row for row in rows if isinstance(row, Mapping)):
            seen |= {key: value for key, value in row.items() if value is not None or key not in seen}
            try:
                view, guessed = self._view(row)
            except BadSample:  # its images are unclear, which is reported when its turn comes
                view, guessed = self._view({k: v for k, v in row.items() if k in self._text_columns - {"image"}})
            if self._schema is None and not self._columns:
                allowed = [schema for schema in allowed if not view.keys() & getattr(schema, "UNLESS", ())]
            schema = _match(view, [self._schema] if self._schema else allowed)
            if schema and all(column in seen for _, column in mapped if column):
                self._schema = schema
                self.image_columns += (guessed,) if guessed else ()
                return
        for key, column in mapped:
            if column and column not in seen:
                raise ConfigError(
                    f"columns maps {key!r} to {column!r}, which the rows of {name} do not have. "
                    f"{suggest(column, map(str, seen))}"
                )
        empty = [key for key, value in seen.items() if value is None]
        raise DataError(
            f"The rows of {name} have the columns {list(seen)}{f' (of which {empty} are empty)' if empty else ''}, "
            "which fit no schema that is allowed here. "
            f"{_nearest(seen)}"
        )


def _schemas() -> dict[str, Any]:
    return discover(f"{__package__}.schemas")


@functools.lru_cache(256)
def _tidy(keys: tuple[Any, ...]) -> list[str]:
    return [str(key).strip().lower() for key in keys]


def _reads(schema: Any) -> set[str]:
    return {column for columns in schema.COLUMNS for column in columns}


def _filled(view: Mapping[str, Any]) -> set[str]:
    return {key for key, value in view.items() if value is not None and not (isinstance(value, list) and not value)}


def _match(view: Mapping[str, Any], schemas: Iterable[Any]) -> Any:
    filled = _filled(view)
    fitting = [schema for schema in schemas if any(filled.issuperset(c) for c in schema.COLUMNS)]
    return min(fitting, key=lambda schema: schema.PRIORITY, default=None)


def _nearest(view: Mapping[str, Any]) -> str:
    def likeness(columns: tuple[str, ...]) -> float:
        ratios = [[difflib.SequenceMatcher(None, c, str(k)).ratio() for k in _filled(view)] for c in columns]
        return sum(max(row, default=0) for row in ratios) / len(columns)

    options = [(name, columns) for name, schema in _schemas().items() for columns in schema.COLUMNS]
    nearest = sorted(options, key=lambda option: -likeness(option[1]))[:3]
    listed = "; ".join(f"{name} ({', '.join(columns)})" for name, columns in nearest)
    return (
        f"The nearest schemas are {listed}. "
        "Map your columns, as in columns={'question': 'query'}, or pass your own function as schema."
    )


def _import_function(name: str) -> Callable[[Any], Any]:
    if os.getcwd() not in sys.path:  # as `python -m` has it, and an installed command does not
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import schema={name!r}: {error}. Write it as 'module:function'.") from error


def _refuse_doubtful(view: Mapping[str, Any], schema: Any) -> None:
    found = [column for column in _DOUBTFUL if column in view and not is_blank(view[column])]
    for column in found + ["label"] * (view.get("label") is False):
        raise malformed(
            f"the column {column!r} changes what the row means, and would go unused; pass your own function as "
            f"schema, or schema={schema.__name__.rpartition('.')[2]!r} to ignore it"
        )


def _has_system(messages: list[Any]) -> bool:
    first = messages[0] if messages and isinstance(messages[0], Mapping) else {}
    return str(first.get("role") or first.get("from")).lower() == "system"


def _function_identity(function: Any) -> list[str]:
    """Its module's source, which holds its helpers too, and whatever it has bound."""
    from datasets.fingerprint import Hasher

    try:
        source = inspect.getsource(inspect.getmodule(getattr(function, "func", function)))  # type: ignore[arg-type]
    except (OSError, TypeError):  # typed at a prompt, where the hash below covers its code
        source = ""
    try:
        return [source, Hasher.hash(function)]
    except Exception:  # it holds something that cannot be hashed, so nothing built earlier can be trusted
        return [uuid.uuid4().hex]
