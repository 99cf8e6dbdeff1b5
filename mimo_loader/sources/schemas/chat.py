"""Turns in one column: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, OpenAI, TRL and Megatron-Bridge."""

from collections.abc import Mapping
from typing import Any

from ...errors import malformed
from ...storage.limits import parse_json
from ..row import Row

COLUMNS = [("messages",), ("conversations",), ("conversation",)]
PRIORITY = 0


def messages(row: Row) -> Any:
    turns = row.take("messages", "conversations", "conversation")
    turns = parse_json(turns, "the turns") if isinstance(turns, str) else turns
    if row.turn_tags and isinstance(turns, Mapping):  # a list for each key, as Arrow may store them
        return retagged(turns, row.turn_tags)
    return [retagged(turn, row.turn_tags) for turn in turns] if row.turn_tags and isinstance(turns, list) else turns


def retagged(turn: Any, tags: Mapping[Any, str]) -> Any:
    """With our keys and roles in the place of the dataset's own."""
    if not isinstance(turn, Mapping):
        return turn
    keys = {tag: name for name, tag in tags.items() if name in ("role", "content")}
    roles = {tag: name for name, tag in tags.items() if name not in ("role", "content")}
    result = {keys.get(key, key): value for key, value in turn.items()}
    if len(result) < len(turn):
        raise malformed(f"a turn has the keys {list(turn)[:8]}, of which turn_tags makes two the same; remove one")
    for key in result.keys() & {"role", "from"}:
        own = result[key]
        result[key] = (
            [roles.get(str(each), each) for each in own] if isinstance(own, list) else roles.get(str(own), own)
        )
    return result
