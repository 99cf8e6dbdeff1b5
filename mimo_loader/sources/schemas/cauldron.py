"""the_cauldron and FineVision: `texts` holds {user, assistant} pairs, and every pair is kept."""

from collections.abc import Mapping
from typing import Any

from ...errors import malformed
from ..row import Row

COLUMNS = [("texts",)]
PRIORITY = 2


def fits(row: Row) -> bool:
    texts = row.peek("texts")
    return not (isinstance(texts, list) and all(isinstance(text, str | None) for text in texts))


def messages(row: Row) -> Any:
    pairs = row.take("texts")
    if not isinstance(pairs, list) or not all(isinstance(pair, Mapping) for pair in pairs):
        raise malformed(f"texts is {str(pairs)[:60]!r}; it must be a list of {{user, assistant}} objects")
    return pairs
