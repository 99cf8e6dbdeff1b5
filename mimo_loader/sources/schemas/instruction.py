"""Alpaca and Dolly: an instruction, perhaps with an input or a context, and its output."""

from typing import Any

from ..row import Row
from . import qa

COLUMNS = [("instruction", "output"), ("instruction", "response")]
OPTIONAL = qa.OPTIONAL
PRIORITY = 5


def messages(row: Row) -> Any:
    return qa.exchange(row, row.take("instruction"), row.take("output", "response"))
