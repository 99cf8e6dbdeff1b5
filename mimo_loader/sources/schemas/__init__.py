"""Row schemas, named as their modules are.

Each module has `COLUMNS`, the sets of columns by any of which it is detected, `PRIORITY`, where the lowest
wins among those that match, and `messages(row)`, which takes what it needs from a `Row` and gives its turns
or a `Document`. It may also have:

- `OPTIONAL`, further columns that it reads;
- `UNLESS`, columns beside which it is not detected;
- `fits(row)`, to be detected only on some values;
- `is_certain(row)`, without which up to `PATIENCE` example rows are searched for a certain match first;
- `is_plausible(columns)`, which must hold for an uncertain match to stand.
"""

import difflib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ...common import discover
from ..row import Row

Schema = Any  # one of the modules
MEDIA = "a media column"  # stands in `COLUMNS` for any that holds media


class Document(NamedTuple):
    """Text, perhaps with media in it, that is learnt whole and is no chat."""

    parts: Any


def by_name() -> dict[str, Schema]:
    return discover(__name__)


def name_of(schema: Schema) -> str:
    return schema.__name__.rpartition(".")[2]


def required_columns(schema: Schema) -> set[str]:
    return {column for columns in schema.COLUMNS for column in columns} - {MEDIA}


def readable_columns(schema: Schema) -> set[str]:
    return required_columns(schema) | {*getattr(schema, "OPTIONAL", ())}


def optional_columns() -> set[str]:
    return {column for schema in by_name().values() for column in getattr(schema, "OPTIONAL", ())}


def match(row: Row, candidates: Iterable[Schema]) -> Schema | None:
    filled = {name for name in row.mapping.names if not _is_absent(row.peek(name))}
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

    best = {name: max(schema.COLUMNS, key=likeness) for name, schema in by_name().items()}
    names = sorted(best, key=lambda name: -likeness(best[name]))[:3]
    listed = "; ".join(f"{name} ({', '.join(best[name])})" for name in names)
    return (
        f"The nearest schemas are {listed}. "
        "Name one as schema, map your columns, as in columns={'question': 'query'}, or pass your own function."
    )


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)
