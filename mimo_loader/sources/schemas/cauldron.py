"""the_cauldron and FineVision: `texts` holds {user, assistant} pairs, and every pair is kept."""

from collections.abc import Mapping
from typing import Any

from ..conversation import malformed

COLUMNS = [("texts",)]
PRIORITY = 2


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    pairs = row.get("texts")
    if not isinstance(pairs, list) or not all(isinstance(pair, Mapping) for pair in pairs):
        raise malformed(f"texts is {str(pairs)[:60]!r}; it must be a list of {{user, assistant}} objects")
    return [{"role": role, "content": pair.get(role)} for pair in pairs for role in ("user", "assistant")]
