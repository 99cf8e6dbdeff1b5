"""Which schema a row's columns fit."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from ..common.plugins import discover
from .fields import Row
from .schemas import MEDIA

Schema = Any  # a module of `schemas`


def schemas() -> dict[str, Schema]:
    return discover(f"{__package__}.schemas")


def name_of(schema: Schema) -> str:
    return schema.__name__.rpartition(".")[2]


def required_columns(schema: Schema) -> set[str]:
    return {column for columns in schema.COLUMNS for column in columns} - {MEDIA}


def readable_columns(schema: Schema) -> set[str]:
    return required_columns(schema) | {*getattr(schema, "OPTIONAL", ())}


def optional_columns() -> set[str]:
    return {column for schema in schemas().values() for column in getattr(schema, "OPTIONAL", ())}


def match(row: Row, candidates: Iterable[Schema]) -> Schema | None:
    filled = {name for name in row.keys if not _is_absent(row.peek(name))}
    if row.media:
        filled.add(MEDIA)
    fitting = [
        schema
        for schema in candidates
        if any(map(filled.issuperset, schema.COLUMNS)) and (not hasattr(schema, "fits") or schema.fits(row))
    ]
    return min(fitting, key=lambda schema: schema.PRIORITY, default=None)


def nearest(columns: Collection[Any]) -> str:
    """Advice for columns that fit no schema."""

    def likeness(wanted: tuple[str, ...]) -> float:
        ratios = [[difflib.SequenceMatcher(None, name, str(key)).ratio() for key in columns] for name in wanted]
        return sum(max(row, default=0) for row in ratios) / len(wanted)

    best = {name: max(schema.COLUMNS, key=likeness) for name, schema in schemas().items()}
    names = sorted(best, key=lambda name: -likeness(best[name]))[:3]
    listed = "; ".join(f"{name} ({', '.join(best[name])})" for name in names)
    return (
        f"The nearest schemas are {listed}. "
        "Name one as schema, map your columns, as in columns={'question': 'query'}, or pass your own function."
    )


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)
