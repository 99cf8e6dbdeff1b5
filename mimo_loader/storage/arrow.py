"""One row of an Arrow table -> the values that it would have in JSON."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import EveryRankFault
from .limits import parse_json
from .shard import Unread


class Corrected:
    """A value that releases up to 0.2.0 read as `former`, which is what their fingerprints hold."""

    former: Any


class _Text(Corrected, str):
    pass


class _Object(Corrected, dict[str, Any]):
    pass


class _Float32(float):
    def __str__(self) -> str:
        return str(np.float32(self))  # 0.1, where the same value as a double reads 0.10000000149011612


def unread_columns(schema: Any, omit: Collection[str]) -> list[str]:
    """Those of `omit` that hold bytes. A column of paths costs nothing to read."""
    return [field.name for field in schema if field.name in omit and "binary" in str(field.type)]


def features_of(schema: Any) -> dict[str, Any]:
    """What Hugging Face `datasets` has noted of each column in the schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return stored.get("info", {}).get("features") or {}


def class_labels(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names behind the numbers of each `ClassLabel` column."""
    return {name: feature["names"] for name, feature in features.items() if _type_of(feature) == "ClassLabel"}


def arrow_row(table: Any, number: int, unread: Collection[str], features: Mapping[str, Any]) -> dict[str, Any]:
    try:
        row = table.slice(number, 1).to_pylist()[0]
    except (ValueError, OverflowError) as error:  # such as a date past the year 9999
        raise EveryRankFault("unreadable row", f"the row cannot be decoded ({error}); mend or remove it") from None
    for field in table.schema:
        feature = features.get(field.name)
        value = _restore(row[field.name], field.type, feature)
        if isinstance(value, int) and _type_of(feature) == "ClassLabel":  # -1, for a row without a label
            value = None
        if isinstance(value, float) and str(field.type) == "float":
            value = _Float32(value)
        row[field.name] = str(value) if isinstance(value, _Text) else value  # a column's labels were always names
    return row | dict.fromkeys(unread, Unread())


def as_written(row: dict[str, Any], cells: Mapping[str, str], labels: Collection[str]) -> dict[str, Any]:
    """A row of a CSV file, with the text of each cell that a guess at its type has changed: 007 to 7, NA to None."""
    for name in row.keys() - labels:
        value = row[name]
        if (value is None and cells[name]) or (isinstance(value, int | float) and str(value) != cells[name]):
            row[name] = _in_place_of(value, _Text(cells[name]))
    return row


def _restore(value: Any, kind: Any, feature: Any) -> Any:
    """Arrow stores ragged JSON as text, pads structs with nulls, and gives maps as pairs and labels as numbers."""
    if isinstance(value, str):
        return parse_json(value, "a JSON column") if _is_json(kind) else value
    if isinstance(value, int) and _type_of(feature) == "ClassLabel":  # the note may outlive a column of numbers
        return _in_place_of(value, _Text(feature["names"][value])) if 0 <= value < len(feature["names"]) else value
    if isinstance(value, dict) and kind.num_fields:
        filled = (field for field in kind if value[field.name] is not None)
        struct = {f.name: _restore(value[f.name], f.type, _field_of(feature, f.name)) for f in filled}
        return _with_answer_as_text(struct, value, kind)
    if isinstance(value, list) and "string" in str(getattr(kind, "key_type", "")) and len(dict(value)) == len(value):
        return _in_place_of(value, _Object({key: _restore(item, kind.item_type, None) for key, item in value}))
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner = _item_of(feature)
        return [_restore(item, kind.value_type, inner) for item in value]
    return value


def _with_answer_as_text(struct: dict[str, Any], stored: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Where turns mix text with lists of parts, `datasets` stores both as JSON, but leaves text that is valid JSON
    unquoted. So an answer such as `1.50` or `[10, 20]`, which holds no part, is the stored text itself."""
    for role, content in (("role", "content"), ("from", "value")):
        value = struct.get(content)
        if isinstance(value, int | float | list) and struct.get(role) in ("assistant", "gpt"):
            has_parts = isinstance(value, list) and any(isinstance(part, dict) for part in value)
            is_only_a_call = value == [] and ("tool_calls" in struct or "function_call" in struct)
            if not has_parts and not is_only_a_call and _is_json(kind.field(content).type):
                struct[content] = _in_place_of(value, _Text(stored[content]))
    return struct


def _in_place_of(former: Any, value: Corrected) -> Any:
    value.former = former
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _type_of(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _item_of(feature: Any) -> Any:
    """Before `datasets` 4, a list could be noted as `[feature]`."""
    if isinstance(feature, list):
        return feature[0]
    return feature.get("feature") if _type_of(feature) else None


def _field_of(feature: Any, name: str) -> Any:
    """A `Sequence` of objects is stored as a list for each key."""
    if _type_of(feature) == "Sequence":
        return [_field_of(feature["feature"], name)]
    return feature.get(name) if isinstance(feature, dict) else None
