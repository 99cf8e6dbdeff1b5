"""One question and its answer."""

from collections.abc import Mapping
from typing import Any

from ..conversation import as_text

COLUMNS = [("question", "answer")]
PRIORITY = 3


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    return [
        {"role": "user", "content": as_text(row.get("question"), "the question")},
        {"role": "assistant", "content": as_text(row.get("answer"), "the answer")},
    ]
