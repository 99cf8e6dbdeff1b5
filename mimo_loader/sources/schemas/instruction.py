"""Alpaca and Dolly: an instruction, perhaps with an input or a context, and its output."""

from typing import Any

from ..exchange import AROUND_THE_QUESTION, exchange
from ..fields import Row

COLUMNS = [("instruction", "output"), ("instruction", "response")]
OPTIONAL = AROUND_THE_QUESTION
PRIORITY = 5


def messages(row: Row) -> Any:
    return exchange(row, row.take("instruction"), row.take("output", "response"))
