"""Tells a dataset's schema from as few of its rows as it takes."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ConfigError, DataError, EveryRankFault, suggest
from . import leftovers, schemas
from .columns import RowMapper, as_columns, names_for_any_schema
from .row import Row
from .schemas import Schema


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
        f"which fit no schema that is allowed here. {schemas.nearest([key for key in seen if key not in empty])}"
    )
