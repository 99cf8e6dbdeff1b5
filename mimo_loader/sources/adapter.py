"""Row -> conversation: finds a dataset's schema and its image column, and applies them."""

import contextlib
import difflib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..config import DatasetConfig
from ..errors import ConfigError, DataError, suggest
from ..plugins import discover
from .conversation import IMAGE_SUFFIXES, OTHER_MEDIA_SUFFIXES, Conversation, build, malformed, unsupported
from .locate import PRESETS
from .shard import Unread

_IMAGE_COLUMNS = ("images", "image")
_EXTRA_COLUMNS = ("system", "tools")
_OTHER_MEDIA_COLUMN = re.compile(r"(video|audio)s?(_(path|file|url|name)s?)?", re.IGNORECASE)
_LABEL_COLUMN = re.compile(r"_*(id|uid|key|source|origin\w*|url)_*", re.IGNORECASE)


class Adapter:
    def __init__(self, config: DatasetConfig, name: str, rows: Iterable[Any]) -> None:
        """`rows` are examples to detect from. No more of them are read than it takes."""
        self._prompt, self._columns = config.prompt, dict(config.columns or {})
        self._function: Callable[[Any], Any] | None = None
        self._schema: Any = None
        self._choose(config.schema)
        known = {column for schema in _schemas().values() for columns in schema.COLUMNS for column in columns}
        known = known | {*_IMAGE_COLUMNS, *_EXTRA_COLUMNS}
        for key in sorted(self._columns.keys() - known):
            raise ConfigError(f"columns maps {key!r}, which no schema reads. {suggest(key, sorted(known))}")
        if "images" in self._columns:
            self._columns["image"] = self._columns.pop("images")
        if self._function is None:
            self._detect(name, rows)

    @property
    def image_columns(self) -> tuple[str, ...]:
        """The columns that a rank without pixels may leave unread. A user's function may need any."""
        if self._function is not None:
            return ()
        return tuple(filter(None, [self._columns["image"]])) if "image" in self._columns else _IMAGE_COLUMNS

    def identity(self) -> list[Any]:
        """All that decides what conversation a row gives."""
        code = None
        if self._function is not None:
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or built in
                code = inspect.getsource(self._function)
        return [self._schema and self._schema.__name__.rpartition(".")[2], code, self._columns, self._prompt]

    def __call__(self, row: Any, image_count: int = 0) -> Conversation:
        """`image_count` is the sample's number of images, for when their column was left unread."""
        if self._function is not None:
            row = self._apply_function(row)
        if not isinstance(row, Mapping):
            raise malformed(f"the row is {str(row)[:60]!r}; it must be an object with named columns")
        view = self._view(row)
        schema = self._schema or _match(view)
        if schema is None:
            raise ConfigError(f"The schema function returned the columns {list(row)}. {_nearest(view)}")
        _refuse_other_media(row)
        messages = schema.messages(view, self._prompt)
        if view.get("system") and isinstance(messages, list) and not _has_system(messages):
            messages = [{"role": "system", "content": view["system"]}, *messages]
        images = view["image"]
        if images and isinstance(images[0], Unread):
            images = images[:1] * max(0, image_count - _inline_images(messages))
        conversation = build(messages, images, view.get("tools"))
        if not conversation.images and "image" not in self._columns:
            for column in _image_like(row):
                raise malformed(
                    f"the column {column!r} seems to hold an image that would go unused; set "
                    f"columns={{'image': {column!r}}}, or columns={{'image': None}} to train on text alone"
                )
        return conversation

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
        return {"messages": result} if isinstance(result, list) else result

    def _view(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row under the names that schemas read, with `image` always a list."""
        view = {str(key).strip().lower(): value for key, value in row.items()} | dict(row)
        view |= {name: row.get(column) if column else None for name, column in self._columns.items()}
        found = (view.get(name) for name in (("image",) if "image" in self._columns else _IMAGE_COLUMNS))
        lists = ([*value] if isinstance(value, list | tuple) else [value] for value in found)
        present = ([image for image in images if not _is_blank(image)] for images in lists)
        view["image"] = next((images for images in present if images), [])
        return view

    def _detect(self, name: str, rows: Iterable[Any]) -> None:
        seen: dict[str, Any] = {}
        for row in rows:
            if not isinstance(row, Mapping):
                continue
            seen |= {key: value for key, value in row.items() if value is not None or key not in seen}
            if "image" not in self._columns and not any(str(key).lower() in _IMAGE_COLUMNS for key in seen):
                candidates = _image_like(row)
                if len(candidates) == 1 and not _inline_images(list(row.values())):
                    self._columns["image"] = candidates[0]
            mapped = {name for name, column in self._columns.items() if column}
            chosen = [s for s in _schemas().values() if mapped - {"image", *_EXTRA_COLUMNS} <= _reads(s)]
            schema = _match(self._view(row), [self._schema] if self._schema else chosen)
            if schema and all(self._columns[name] in seen for name in mapped):
                self._schema = schema
                return
        for key, column in self._columns.items():
            if column and column not in seen:
                raise ConfigError(
                    f"columns maps {key!r} to {column!r}, which the rows of {name} do not have. "
                    f"{suggest(column, map(str, seen))}"
                )
        raise DataError(
            f"The rows of {name} have the columns {list(seen)}, which fit no schema that is allowed here. "
            f"{_nearest(self._view(seen))}"
        )


def _schemas() -> dict[str, Any]:
    return discover(f"{__package__}.schemas")


def _reads(schema: Any) -> set[str]:
    return {column for columns in schema.COLUMNS for column in columns}


def _filled(view: Mapping[str, Any]) -> set[str]:
    return {key for key, value in view.items() if value is not None and (key != "image" or value)}


def _match(view: Mapping[str, Any], among: Iterable[Any] | None = None) -> Any:
    schemas, filled = _schemas().values() if among is None else among, _filled(view)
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


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value) or (isinstance(value, float))


def _has_system(messages: list[Any]) -> bool:
    first = messages[0] if messages and isinstance(messages[0], Mapping) else {}
    return str(first.get("role") or first.get("from")).lower() == "system"


def _inline_images(value: Any, depth: int = 0) -> int:
    """The image parts that carry their own image."""
    if isinstance(value, Mapping):
        if "image" in str(value.get("type")):
            return any(value.get(key) is not None for key in ("image", "image_url", "url", "path"))
        value = list(value.values())
    return sum(_inline_images(item, depth + 1) for item in value) if isinstance(value, list) and depth < 5 else 0


def _file_name(value: Any) -> str:
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("path") if isinstance(value, Mapping) else value
    return value.strip().lower() if isinstance(value, str) and len(value) < 1024 else ""


def _image_like(row: Mapping[str, Any]) -> list[str]:
    def is_image(value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else value
        embedded = isinstance(first, bytes) or (isinstance(first, Mapping) and "bytes" in first)
        return embedded or hasattr(first, "getpixel") or _file_name(value).endswith(IMAGE_SUFFIXES)

    text_columns = {column for schema in _schemas().values() for column in _reads(schema)} | {"images"}
    return [
        key
        for key, value in row.items()
        if str(key).lower() not in text_columns and not _LABEL_COLUMN.fullmatch(str(key)) and is_image(value)
    ]


def _refuse_other_media(row: Mapping[str, Any]) -> None:
    for key, value in row.items():
        named = _OTHER_MEDIA_COLUMN.fullmatch(str(key)) and not _is_blank(value)
        if named or (key == "file_name" and _file_name(value).endswith(tuple(OTHER_MEDIA_SUFFIXES))):
            raise unsupported(f"the column {key!r}")
