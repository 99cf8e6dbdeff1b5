"""Media and their caption, which answers the row's own prompt or else the configured one."""

from typing import Any

from ...config import DatasetConfig
from ...errors import malformed
from ..placing import has_tags
from ..row import Row, as_text
from . import MEDIA, Document

_SPOKEN = ("sentence", "transcription", "transcript")  # only beside sound
COLUMNS = [(MEDIA, column) for column in ("caption", "text", *_SPOKEN)]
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
    if row.peek("caption", "text") is None and row.peek(*_SPOKEN) is not None:
        return "audio" in row.media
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
    is_spoken = "audio" in row.media and row.peek("caption") is None
    caption = as_text(row.take("caption", "text", *(_SPOKEN if is_spoken else ())), "the caption")
    prompt = row.take_filled("prompt")
    # In text-to-image data the prompt is the caption again, and no question.
    has_own = prompt is not None and str(prompt).strip() != caption.strip()
    question = as_text(prompt, "the prompt") if has_own else _configured_prompt(row, is_spoken)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": caption}]


def _configured_prompt(row: Row, is_spoken: bool) -> str:
    """The default one speaks of an image, and is reworded for other media."""
    prompt = row.take_prompt()
    if prompt != DatasetConfig.prompt or "images" in row.media:
        return prompt
    if "video" in row.media:
        return "Describe this video."
    return "Transcribe this audio." if is_spoken else f"Describe this {next(iter(row.media))}."
