"""Rows of Arrow tables, which Parquet files and Hugging Face datasets both are, and rows that the user hands over."""

import json
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ..common.hashing import digest
from ..errors import ConfigError, DataError, EveryRankFault
from .files import Storage
from .limits import parse_json
from .shard import Block, Shard, Unread


def unread_columns(schema: Any, omit: Collection[str]) -> list[str]:
    """Those of `omit` that hold bytes. A column of paths costs nothing to read."""
    return [field.name for field in schema if field.name in omit and "binary" in str(field.type)]


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The names behind the numbers of each `ClassLabel` column, which `datasets` keeps in the schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {}).items()
    return {name: f["names"] for name, f in features if isinstance(f, dict) and f.get("_type") == "ClassLabel"}


def arrow_row(table: Any, number: int, unread: Collection[str], labels: Mapping[str, list[str]]) -> dict[str, Any]:
    try:
        row = table.slice(number, 1).to_pylist()[0]
    except ValueError as error:
        raise EveryRankFault("unreadable row", f"the row cannot be decoded ({error}); mend or remove it") from None
    for field in table.schema:
        row[field.name] = _restore(row[field.name], field.type)
    for column in labels.keys() & row.keys():
        row[column] = labels[column][row[column]] if row[column] in range(len(labels[column])) else None
    return row | dict.fromkeys(unread, Unread())


def _restore(value: Any, kind: Any) -> Any:
    """Undo what Arrow does to ragged JSON: it stores it as text, or pads its structs with nulls."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value, "a JSON column")
    if isinstance(value, dict) and kind.num_fields:
        return {f.name: _restore(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(item, kind.value_type) for item in value]
    return value


def open_rows(rows: Any, name: str, storage: Storage) -> Shard:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return ArrowShard(rows, name, storage)
    if isinstance(rows, dict | str | bytes) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise ConfigError(
            f"The source is a {type(rows).__name__}, but rows are fetched by number. Pass a list of rows or a "
            "datasets.Dataset: one split, and not streaming."
        )
    return SequenceShard(rows, name)


class SequenceShard(Shard):
    def __init__(self, rows: Any, name: str) -> None:
        self.name, self.rows, self._rows = name, len(rows), rows

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return Block(0, lambda number: self._fetch(start + number))

    def _fetch(self, number: int) -> Any:
        try:
            return self._rows[number]
        except Exception as error:  # the user's code: it is not tried again, and its traceback is the cause
            raise DataError(f"the source raised {error!r}; mend its __getitem__") from error


class ArrowShard(Shard):
    """Read through Arrow, because `datasets` would decode all media."""

    def __init__(self, dataset: Any, name: str, storage: Storage) -> None:
        self.name, self.rows, self._storage = name, len(dataset), storage
        self._dataset = dataset.with_format("arrow", columns=dataset.format["columns"])
        self._labels = class_labels(dataset.features.arrow_schema)
        self.version = digest(dataset._fingerprint, dataset.cache_files) if dataset.cache_files else ""

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return Block(0, lambda number: self._fetch(start + number, omit))

    def _fetch(self, number: int, omit: Collection[str]) -> dict[str, Any]:
        table = self._dataset[number]
        unread = unread_columns(table.schema, omit)
        table = table.drop_columns(unread)
        self._storage.on_read(table.nbytes)
        return arrow_row(table, 0, unread, self._labels)
