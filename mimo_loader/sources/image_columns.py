"""Which columns of a row hold its images, so that none goes unused without a word."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .conversation import IMAGE_SUFFIXES, OTHER_MEDIA_SUFFIXES, malformed, unsupported
from .shard import Unread

IMAGE_COLUMNS = ("images", "image")
_PLACE = r"s?(_?(path|file|filename|url|uri|\d+)s?)?"
_IMAGE_NAME = re.compile(f"(image|img|photo|picture){_PLACE}", re.IGNORECASE)
_OTHER_MEDIA_NAME = re.compile(f"(video|audio){_PLACE}", re.IGNORECASE)
_LABEL_NAME = re.compile(r"_*(id|uid|key|source|origin\w*)_*", re.IGNORECASE)
_OTHER_SUFFIXES = tuple(OTHER_MEDIA_SUFFIXES)


def named_image_columns(columns: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The image columns that a config's `columns` names, or None if it leaves them to be found."""
    for key in (key for key in IMAGE_COLUMNS if key in columns):
        return columns[key] if isinstance(columns[key], tuple) else (columns[key],) * bool(columns[key])
    return None


def find_images(
    row: Mapping[str, Any], named: tuple[str, ...] | None, text_columns: frozenset[Any]
) -> tuple[list[Any], str | None]:
    """A row's images, and their column if it has none of the usual names."""
    if named is not None:
        return [image for column in named for image in _listed(row.get(column))], None
    kinds = _sort_columns(tuple(row), text_columns)
    usual = [key for key in kinds.usual if _listed(row[key])]
    others = [key for key in kinds.image_named if _listed(row[key]) and not isinstance(row[key], int)]
    others += [key for key in kinds.free if _holds_image(row[key])]
    if not usual and not others:
        return [], None
    if len(usual + others) == 1:
        return _listed(row[(usual + others)[0]]), None if usual else others[0]
    # An image outranks a name for it, and a file outranks the URL that it came from.
    used = max(usual or others, key=lambda key: (_rank(row[key]), key == "images"))
    for key in usual + others:
        alike = key != used and _rank(row[key]) == _rank(row[used])
        if alike and not (_file_name(row[key]) and _file_name(row[key]) == _file_name(row[used])):
            raise malformed(
                f"the columns {used!r} and {key!r} both seem to hold images; name the right ones, as in "
                f"columns={{'image': [{used!r}, {key!r}]}}, or None to train on text alone"
            )
    return _listed(row[used]), None if usual else used


def refuse_other_media(row: Mapping[str, Any], text_columns: frozenset[Any], has_images: bool) -> None:
    kinds = _sort_columns(tuple(row), text_columns)
    found = [key for key in kinds.other_media if not is_blank(row[key])]
    if not has_images:
        found += [key for key in kinds.free if _file_name(row[key]).endswith(_OTHER_SUFFIXES)]
    if found:
        raise unsupported(f"the column {found[0]!r}")


def is_blank(value: Any) -> bool:
    """Also NaN, which is how pandas writes an empty cell."""
    return value is None or isinstance(value, float) or (isinstance(value, str | list | dict | bool) and not value)


class _Kinds(NamedTuple):
    usual: list[Any]
    image_named: list[Any]
    other_media: list[Any]
    free: list[Any]  # no schema reads them, and only their values can tell what they are


@functools.lru_cache(256)
def _sort_columns(keys: tuple[Any, ...], text_columns: frozenset[Any]) -> _Kinds:
    kinds = _Kinds([], [], [], [])
    for key in keys:
        name = str(key).strip().lower()
        if name in IMAGE_COLUMNS:
            kinds.usual.append(key)
        elif _OTHER_MEDIA_NAME.fullmatch(name):
            kinds.other_media.append(key)
        elif not (key in text_columns or name in text_columns or _LABEL_NAME.fullmatch(name)):
            (kinds.image_named if _IMAGE_NAME.fullmatch(name) else kinds.free).append(key)
    return kinds


def _listed(value: Any) -> list[Any]:
    return [image for image in (value if isinstance(value, list | tuple) else [value]) if not is_blank(image)]


def _holds_image(value: Any) -> bool:
    if isinstance(value, str):
        return ("." in value and _file_name(value).endswith(IMAGE_SUFFIXES)) or value.startswith("data:image")
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], list | tuple) and _holds_image(value[0])
    if isinstance(value, dict):
        return "bytes" in value or _file_name(value).endswith(IMAGE_SUFFIXES)
    return isinstance(value, bytes | Unread) or hasattr(value, "getpixel")


def _rank(value: Any) -> int:
    first = _listed(value)[0]
    return 2 if not isinstance(first, str) or first.startswith("data:") else 0 if "://" in first[:12] else 1


def _file_name(value: Any) -> str:
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("path") if isinstance(value, Mapping) else value
    if not isinstance(value, str) or len(value) > 1024:
        return ""
    return value.partition("?")[0].replace("\\", "/").rpartition("/")[2].strip().lower()
