"""TRL's `prompt` and `completion`, each either text or a list of turns."""

from collections.abc import Mapping
from typing import Any

COLUMNS = [("prompt", "completion")]
PRIORITY = 1


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    turns: list[Any] = []
    for role, value in (("user", row.get("prompt")), ("assistant", row.get("completion"))):
        turns += value if isinstance(value, list) else [{"role": role, "content": value}]
    return turns
