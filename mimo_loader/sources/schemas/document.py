"""Plain or interleaved text for pre-training. Tags in `text`, or the gaps in OBELICS's `texts`, place its media."""

from typing import Any

from ..conversation import malformed
from ..fields import Row, as_text
from . import Document, caption

COLUMNS = [("text",), ("texts",)]
PRIORITY = 10
LAST_RESORT = True  # a row of captions that has lost its media looks the same
UNLESS = (*caption.UNLESS, "prompt", "completion", "output", "caption", "label", "summary", "target")


def messages(row: Row) -> Any:
    if row.peek("text") is None:
        return Document(_with_gaps(row))
    if row.media and not row.schema_is_named and caption.fits(row):
        return caption.messages(row)
    return Document(as_text(row.take("text"), "the text"))


def _with_gaps(row: Row) -> list[Any]:
    texts = row.take("texts")
    if not isinstance(texts, list) or (None in texts and len(row.tags) != 1):
        raise malformed(
            f"the text is {str(texts)[:60]!r}; it must be text, or a list with None at each item of one kind"
        )
    return [f"{row.tags[0]}>" if text is None else as_text(text, "a text") for text in texts]
