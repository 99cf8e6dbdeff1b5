"""A dataset's fingerprint: its row count, its shards' sizes and a fixed sample of rows. Never paths or file times.

States of releases up to 0.2.0 hold it, so this rule is frozen. It looks at a row's own values, and has its own idea of
an archive's row, so that no new schema, column or modality changes an old dataset's.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..common import spread
from ..common.hashing import digest
from ..errors import EveryRankFault
from ..storage.arrow import Corrected
from ..storage.digests import IMAGE_SUFFIXES
from ..storage.shard import Members, Shard, Unread
from .archive_rows import TEXT_SUFFIXES, in_order, last_suffix, text_fields

_SAMPLED_ROWS = 16
_MOST_COLUMNS = 12  # that are tried as the omitted ones
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_NAMED_ONLY = {
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus"), "audio"),
}


def fingerprint(shards: Sequence[Shard], read: Callable[[int], Any], omitted: Collection[str]) -> str:
    """`read` gives a stored row by number. A file's size stands for the images in its `omitted` columns."""
    sizes = [[shard.rows, shard.file and shard.size] for shard in shards]
    numbers = spread(sum(shard.rows for shard in shards), _SAMPLED_ROWS)
    return digest(sizes, [row_digest(read, number, omitted) for number in numbers])


def other_fingerprints(shards: Sequence[Shard], read: Callable[[int], Any], usual: tuple[str, ...]) -> Iterator[str]:
    """Those that the same rows have with other columns omitted: none, the `usual` ones, or any that hold no text."""
    found: dict[str, None] = {}
    for number in spread(sum(shard.rows for shard in shards), _SAMPLED_ROWS):
        with contextlib.suppress(EveryRankFault):  # its digest is the same whatever is omitted
            row = read(number)
            found |= {key: None for key, value in row.items() if not _is_named(value)} if isinstance(row, dict) else {}
    columns = list(found)[:_MOST_COLUMNS]
    chosen = [*itertools.combinations(columns, 1), *itertools.combinations(columns, 2), tuple(columns)]
    for omitted in ((), usual, *((*usual, column) for column in columns), *chosen):
        yield fingerprint(shards, read, omitted)
        yield fingerprint(shards, functools.partial(_read_without, read, omitted), omitted)


def _read_without(read: Callable[[int], Any], omitted: Collection[str], number: int) -> Any:
    """As Parquet gives a row, where even an empty cell of a column of bytes is left unread."""
    row = read(number)
    return {**row, **dict.fromkeys(omitted, Unread())} if isinstance(row, dict) else row


def row_digest(read: Callable[[int], Any], number: int, omitted: Collection[str], whole_paths: bool = False) -> str:
    try:
        row = read(number)
        row = _archive_row(row, with_images=not omitted) if isinstance(row, Members) else row
    except EveryRankFault:
        return "unreadable"
    if isinstance(row, Mapping):
        row = {key: value for key, value in row.items() if key not in omitted or _is_named(value)}
    return digest(_plain(row, whole_paths, 0))


def _archive_row(members: Members, with_images: bool) -> dict[str, Any]:
    row: dict[str, Any] = {}
    images: dict[str, Any] = {}
    for member in members:
        ending = last_suffix(member)
        if member.suffix in images:
            raise EveryRankFault("unreadable row", f"{member.name} stands twice")
        if ending in _NAMED_ONLY:
            row[_NAMED_ONLY[ending]] = member.name
        elif ending in TEXT_SUFFIXES:
            row |= text_fields(member)
        elif ending in IMAGE_SUFFIXES or _IMAGE_START.match(member.read(12)):
            images[member.suffix] = {"bytes": member.read(), "path": member.name} if with_images else None
    if images:
        named = [row.pop(column, None) for column in ("images", "image")]
        row["images"] = [images[name] for name in in_order(images, named[0] or named[1])] if with_images else Unread()
    return row


def _is_named(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _plain(value: Any, whole_paths: bool, depth: int) -> Any:
    if depth > 16:
        return None
    value = value.former if isinstance(value, Corrected) else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, whole_paths, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, whole_paths, depth + 1) for item in value]
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if whole_paths or not text.startswith("/") else text.rpartition("/")[2]
    if hasattr(value, "getpixel"):  # its size, since its pixels may not be decoded yet
        return list(value.size)
    if hasattr(value, "__array__"):
        return np.asarray(value).tobytes()
    return value if isinstance(value, bytes | int | float | None) else type(value).__name__
