"""Turns in one column: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, OpenAI, TRL and Megatron-Bridge."""

from typing import Any

from ...storage.limits import parse_json
from ..row import Row

COLUMNS = [("messages",), ("conversations",), ("conversation",)]
PRIORITY = 0


def messages(row: Row) -> Any:
    turns = row.take("messages", "conversations", "conversation")
    return parse_json(turns, "the turns") if isinstance(turns, str) else turns
