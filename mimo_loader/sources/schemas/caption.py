"""An image and its caption, which answers the configured prompt."""

from collections.abc import Mapping
from typing import Any

from ..conversation import as_text, malformed

COLUMNS = [("image", "caption"), ("image", "text")]
PRIORITY = 9
UNLESS = ("question", "query", "answer", "answers", "response")  # beside these, the text is no caption


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    if not row["image"]:
        raise malformed("the row has a caption but no image; add one or remove the row")
    caption = row.get("caption") if row.get("caption") is not None else row.get("text")
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": as_text(caption, "the caption")}]
