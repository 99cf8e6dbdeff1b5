"""Media and their caption, which answers the row's own prompt or else the configured one."""

from typing import Any

from ..conversation import malformed
from ..fields import Row, as_text
from ..placing import has_tags
from . import MEDIA, Document

COLUMNS = [(MEDIA, "caption"), (MEDIA, "text")]
OPTIONAL = ("prompt",)
PRIORITY = 9
UNLESS = ("question", "query", "instruction", "answer", "answers", "response")  # beside these, the text is no caption
PATIENCE = 8


def is_certain(row: Row) -> bool:
    """A column that was left unread may be empty, and then the text may be one of a set of documents."""
    return not row.has_unread_media or row.peek("caption", "prompt") is not None


def fits(row: Row) -> bool:
    """A text with tags for its media is a document, unless a prompt asks for it."""
    text = row.peek("text")
    return (
        row.schema_is_named
        or row.peek("caption", "prompt") is not None
        or not (isinstance(text, str) and has_tags(text, row.tags))
    )


def messages(row: Row) -> Any:
    if not row.media:
        raise malformed(
            "the row has a caption but no media; add some, remove the row, or set schema='document' to learn plain text"
        )
    if not fits(row):
        return Document(row.take("text"))
    caption, prompt = as_text(row.take("caption", "text"), "the caption"), row.take_filled("prompt")
    # In text-to-image data the prompt is the caption again, and no question.
    question = row.prompt if prompt is None or str(prompt).strip() == caption.strip() else as_text(prompt, "the prompt")
    return [{"role": "user", "content": question}, {"role": "assistant", "content": caption}]
