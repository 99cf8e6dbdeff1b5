"""Refuses a conversation that is too large, too deep or no valid Unicode, before anything renders it."""

import itertools
import re
from typing import Any

from ..errors import EveryRankFault, malformed
from ..storage.limits import MAX_NESTING, MAX_TEXT_CHARACTERS, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")


def check_text(value: Any) -> None:
    texts = _texts_in(value)
    if any(map(_SURROGATE.search, itertools.filterfalse(str.isascii, texts))):
        raise malformed("the text holds half of a surrogate pair, which is not Unicode; mend its encoding")
    if (size := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise EveryRankFault(
            "too large", f"the text has {size:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}; shorten it"
        )


def _texts_in(value: Any) -> list[str]:
    level, texts = [value], []
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                inner += item
                inner += item.values()
            elif isinstance(item, (list, tuple)):
                inner += item
        if not (level := inner):
            return texts
    raise too_deep()
