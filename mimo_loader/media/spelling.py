"""How rows speak of a kind of media. Each modality in `media/` fills this in."""

import base64
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..storage.shard import Member

_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}")


class Spelling:
    name: str  # of the modality, and of the module that takes it
    noun: str  # one item: its tag is <noun>, and its parts have that type
    columns: tuple[str, ...]  # the usual names of its column, the plural first
    column_words: str  # a pattern for the words that other names of its column are made of
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]  # how its files start
    path_tag: str | None = None  # of a tag that holds a path, as in <img>a.png</img>
    other_tags: tuple[str, ...] = ()  # that place its items in a row where nothing else claims them
    # Bytes of no known kind are of this one, and its tag always counts, even in a row without its column.
    is_default = False
    is_timed = False  # whether a row may give a start and an end for an item
    has_frames = False  # whether an item may be a list of items of the default kind, with their rate

    def is_decoded(self, value: Any) -> bool:
        """Whether a value is plainly one of its items, held in memory."""
        return False


def default_kind(kinds: Iterable[Spelling]) -> Spelling:
    return next(kind for kind in kinds if kind.is_default)


def kind_of(value: Any, kinds: Sequence[Spelling]) -> Spelling | None:
    """The kind of media that a value looks like, whatever its column is called."""
    if isinstance(value, str):
        if value.startswith("data:"):
            return next((kind for kind in kinds if value.startswith(f"data:{kind.noun}")), None)
        return kind_by_name(path_in(value), kinds) if "." in value else None
    if isinstance(value, int | float | Member | None):
        return None
    if isinstance(value, list | tuple):
        return kind_of(value[0], kinds) if value and not isinstance(value[0], list | tuple) else None
    by_name = kind_by_name(path_in(value), kinds) or next((kind for kind in kinds if kind.is_decoded(value)), None)
    if by_name or not (isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)):
        return by_name
    data = value if isinstance(value, bytes) else value["bytes"]
    return kind_by_content(data, kinds) or default_kind(kinds)


def kind_by_name(lower_case: str, kinds: Sequence[Spelling]) -> Spelling | None:
    for kind in kinds:
        if lower_case.endswith(kind.suffixes):
            return kind
    return None


def is_plain(value: Any) -> bool:
    """A quick test that most metadata passes: a number or a few words, which cannot be media."""
    kind = type(value)
    return (len(value) < 64 and "." not in value and ":" not in value) if kind is str else kind in (int, float)


def kind_by_content(data: Any, kinds: Sequence[Spelling]) -> Spelling | None:
    return next((kind for kind in kinds if isinstance(data, bytes) and kind.signature.match(data)), None)


def path_in(value: Any) -> str:
    """The path or URL that a value gives, in lower case; or nothing."""
    if not isinstance(value, str):
        value = value.get("path") if isinstance(value, Mapping) else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or len(value) > 1024:
        return ""
    return value.partition("::")[0].partition("?")[0].replace("\\", "/").strip().lower()


def kind_in_base64(text: str, kinds: Sequence[Spelling]) -> Spelling | None:
    return kind_by_content(base64.b64decode(text[:64]), kinds) if _BASE64.match(text) else None


def kind_inside(value: Any, kinds: Sequence[Spelling], depth: int = 3) -> Spelling | None:
    """As `kind_of`, also for what lists and objects hold, and for text in base64."""
    if isinstance(value, str) and _BASE64.match(value):
        return kind_in_base64(value, kinds)
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    found = (kind_inside(item, kinds, depth - 1) for item in itertools.islice(inner, 8 if depth else 0))
    return kind_of(value, kinds) or next(filter(None, found), None)
