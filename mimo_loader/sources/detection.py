"""Tells a dataset's schema from as few of its rows as it takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError, DataError, EveryRankFault, suggest
from ..media.spelling import Spelling
from . import leftovers, matching
from .fields import Row


class Example(NamedTuple):
    number: int
    values: Mapping[Any, Any]  # as stored
    row: Row
    guessed: dict[str, Any]  # the column of each modality that was only guessed
    unclear: EveryRankFault | None = None  # why its media could not be found


def detect_schema(
    name: str,
    examples: Iterable[Example],
    allowed: list[matching.Schema],
    mapped: list[tuple[str, Any]],
    kinds: Sequence[Spelling],
    *,
    is_named: bool,
    is_mapped: bool,
) -> tuple[matching.Schema, Row, dict[str, Any]]:
    """With the row that told it, and that row's guessed columns.

    `mapped` pairs our names with the columns that the config gives for them. The flags say whether the config names
    the schema, and whether it maps a column of text.
    """
    seen: dict[Any, Any] = {}
    unclear: list[EveryRankFault] = []
    uncertain: dict[matching.Schema, tuple[Row, dict[str, Any]]] = {}
    for number, values, row, guessed, fault in examples:
        seen |= {key: value for key, value in values.items() if value is not None or key not in seen}
        if fault:
            unclear.append(fault)
        if not is_named and not is_mapped:
            present = {own for own, key in row.keys.items() if key in row.values}
            allowed = [schema for schema in allowed if not present & {*getattr(schema, "UNLESS", ())}]
        schema = matching.match(row, allowed)
        if schema is None or not all(column in seen for _, column in mapped if column):
            continue
        if is_named or not hasattr(schema, "is_certain") or schema.is_certain(row):
            return schema, row, guessed
        uncertain.setdefault(schema, (row, guessed))
        if number >= schema.PATIENCE:
            break
    for schema in sorted(uncertain.keys() & allowed, key=lambda schema: schema.PRIORITY):
        if not hasattr(schema, "is_plausible") or schema.is_plausible(seen, kinds):
            return schema, *uncertain[schema]
    raise _undetected(name, seen, mapped, unclear)


def _undetected(name: str, seen: Mapping[Any, Any], mapped: list[tuple[str, Any]], unclear: list[Any]) -> Exception:
    for key, column in mapped:
        if column and column not in seen:
            return ConfigError(
                f"columns maps {key!r} to {column!r}, which the rows of {name} do not have. "
                f"{suggest(column, map(str, seen))}"
            )
    causes = [leftovers.preference_data(key) for key in seen if leftovers.is_preference(key)] + unclear
    if causes:
        return DataError(f"In {name}, {causes[0]}.")
    empty = [key for key, value in seen.items() if value is None]
    return DataError(
        f"The rows of {name} have the columns {list(seen)}{f' (of which {empty} are empty)' if empty else ''}, "
        f"which fit no schema that is allowed here. {matching.nearest([key for key in seen if key not in empty])}"
    )
