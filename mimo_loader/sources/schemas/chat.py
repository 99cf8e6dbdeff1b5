"""Turns in one column: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, OpenAI, TRL and Megatron-Bridge."""

from collections.abc import Mapping
from typing import Any

from ..formats.json_rows import parse_json

COLUMNS = [("messages",), ("conversations",), ("conversation",)]
PRIORITY = 0


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    turns = next((row[name] for (name,) in COLUMNS if row.get(name) is not None), None)
    return parse_json(turns, "the turns") if isinstance(turns, str) else turns
