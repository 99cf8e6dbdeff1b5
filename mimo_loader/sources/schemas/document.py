"""Plain or interleaved text for pre-training. Tags in `text`, or the gaps in OBELICS's `texts`, place its media."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from ...errors import malformed
from ...media import modalities
from ..row import Row, as_text
from . import Document, caption

COLUMNS = [("text",), ("texts",)]
PRIORITY = 10
PATIENCE = 1 << 10  # a row of captions that has lost its media looks the same
UNLESS = (*caption.UNLESS, "prompt", "completion", "output", "caption")
_TARGETS = re.compile(r"labels?|summary|target|translation|sentiment|class|file_?name|frame")


def is_certain(row: Row) -> bool:
    return bool(row.media)


def is_plausible(columns: Mapping[Any, Any]) -> bool:
    """Not beside a column that holds something to predict, or that speaks of media which were not found."""
    of_media: set[str] = set()
    for modality in modalities().values():
        of_media.update(
            modality.column_words.split("|"), modality.columns, (suffix[1:] for suffix in modality.suffixes)
        )
    names = [str(key).strip().lower() for key, value in columns.items() if not (isinstance(value, list) and not value)]
    return not any(_TARGETS.fullmatch(name) or of_media & {*name.split("_")} for name in names)


def messages(row: Row) -> Any:
    if row.peek("text") is None:
        return Document(_with_gaps(row))
    if row.media and not row.schema_is_named and caption.fits(row):
        return caption.messages(row)
    return Document(as_text(row.take("text"), "the text"))


def _with_gaps(row: Row) -> list[Any]:
    texts = row.take("texts")
    if not isinstance(texts, list) or len(row.tags) != (None in texts):
        raise malformed(
            f"the text is {str(texts)[:60]!r}; it must be text, or a list with None at each item of one kind"
        )
    parts: list[str] = []
    for before, text in itertools.pairwise([None, *texts]):
        between = "" if before is None else "\n\n"
        parts.append(f"{row.tags[0]}>" if text is None else between + as_text(text, "a text"))
    return parts
