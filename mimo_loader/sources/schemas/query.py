"""ms-swift's query and response, after the rounds of its history."""

from typing import Any

from ..row import Row
from . import qa

COLUMNS = [("query", "response"), ("question", "response"), ("prompt", "response")]
OPTIONAL = qa.OPTIONAL
PRIORITY = 6


def messages(row: Row) -> Any:
    return qa.exchange(row, row.take("query", "question", "prompt"), row.take("response"))
