"""TRL's `prompt` and `completion`, each either text or a list of turns."""

from collections.abc import Mapping
from typing import Any

from ..leftovers import preference_data
from ..row import Row

COLUMNS = [("prompt", "completion")]
PRIORITY = 1


def messages(row: Row) -> Any:
    if str(row.peek("label")) == "0":  # KTO's false, as some formats store it
        raise preference_data("label")
    before, after = (
        value if isinstance(value, list) else [{"role": role, "content": value}]
        for role, value in (("user", row.take("prompt")), ("assistant", row.take("completion")))
    )
    # As in TRL, earlier answers inside the prompt are context, and carry no loss.
    return [{**turn, "weight": 0} if isinstance(turn, Mapping) else turn for turn in before] + after
