"""A user's function as schema. It is trusted with the row, so nothing that it has dealt with is read again."""

from collections.abc import Mapping
from typing import Any

from ..errors import malformed
from ..media.files import Clip, MediaItem
from . import matching, reasoning
from .fields import tidy
from .media_columns import listed
from .user_functions import UserFunction


def apply_schema_function(function: UserFunction, values: Any) -> Any:
    result = function(values)
    if result is None:
        raise malformed("the schema function returned None for this row")
    given = values if isinstance(values, Mapping) else {}
    if isinstance(result, list):  # just the turns, so the media and the rest are still the row's
        rest = {key: value for key, value in given.items() if tidy(str(key)) not in reasoning.KEYS}
        return {**rest, "messages": result}
    return _without_what_was_merged(result, given) if isinstance(result, Mapping) else result


def made_anew(media: list[MediaItem], values: Any) -> list[int]:
    """The places of the items that the function has made in memory, and may have cut from the stored ones."""
    stored = {id(item) for value in values.values() for item in listed(value)} if isinstance(values, Mapping) else ()
    sources = (item.source.source if isinstance(item.source, Clip) else item.source for item in media)
    return [place for place, source in enumerate(sources) if id(source) not in stored and not _is_path(source)]


def _is_path(source: Any) -> bool:
    return (isinstance(source, str) and not source.startswith("data:")) or hasattr(source, "__fspath__")


def _without_what_was_merged(result: Mapping[Any, Any], given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A function that has put the context into the question may well have left the column in."""
    written = [value for key, value in result.items() if isinstance(value, str) and value is not given.get(key)]
    kept = [key for key in matching.optional_columns() & result.keys() if result[key] is given.get(key)]
    merged = {key for key in kept if isinstance(result[key], str) and any(result[key] in text for text in written)}
    return {key: value for key, value in result.items() if key not in merged}
