"""Rows of Arrow tables, which Parquet files and Hugging Face datasets both are."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import EveryRankFault
from .json_text import parse_json
from .shard import Unread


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
