"""TRL's `prompt` and `completion`, each either text or a list of turns."""

from collections.abc import Mapping
from typing import Any

COLUMNS = [("prompt", "completion")]
PRIORITY = 1


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    before, after = (
        value if isinstance(value, list) else [{"role": role, "content": value}]
        for role, value in (("user", row.get("prompt")), ("assistant", row.get("completion")))
    )
    # As in TRL, earlier answers inside the prompt are context, and carry no loss.
    return [{**turn, "weight": 0} if isinstance(turn, Mapping) else turn for turn in before] + after
