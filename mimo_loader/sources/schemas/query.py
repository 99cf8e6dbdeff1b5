"""ms-swift's query and response, after the rounds of its history."""

from typing import Any

from ..exchange import AROUND_THE_QUESTION, exchange
from ..fields import Row

COLUMNS = [("query", "response"), ("question", "response"), ("prompt", "response")]
OPTIONAL = AROUND_THE_QUESTION
PRIORITY = 6


def messages(row: Row) -> Any:
    return exchange(row, row.take("query", "question", "prompt"), row.take("response"))
