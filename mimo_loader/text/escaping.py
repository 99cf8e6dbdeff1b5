"""Keeps a row's own text from faking the strings that build a chat.

While the template runs, the first character of such a string is a lone surrogate, which valid text never holds.
"""

import re
from collections.abc import Iterable
from typing import Any

ESCAPED = re.compile("[\ud800-\udfff]")
_FIRST_ESCAPE = 0xD800


class Escaper:
    def __init__(self, protected: Iterable[str]) -> None:
        strings = sorted(set(protected), key=len, reverse=True)
        self._whole = re.compile("|".join(map(re.escape, strings)))
        self._first_character = re.compile(f"(?={self._whole.pattern}).", re.DOTALL)  # also where strings overlap
        self._beginnings = {string[:length] for string in strings for length in range(1, len(string))}
        self._longest = len(strings[0])
        firsts = sorted({string[0] for string in strings})
        self._escapes = {first: chr(_FIRST_ESCAPE + number) for number, first in enumerate(firsts)}
        self._unescapes = {ord(escape): first for first, escape in self._escapes.items()}

    def is_needed(self, texts: list[str]) -> bool:
        """Whether texts spell a protected string, alone or once a template has joined or trimmed them."""
        return bool(self._whole.search("".join(texts)) or self._whole.search("".join(map(str.strip, texts))))

    def escape(self, value: Any) -> Any:
        """A copy of messages, or of anything inside them."""
        if isinstance(value, str):
            return self._first_character.sub(lambda found: self._escapes[found[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        items = [self.escape(item) for item in value]
        parts = [item for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
        for part in parts[:-1]:
            part["text"] = self._escape_ending(part["text"])
        return items

    def unescape(self, text: str) -> str:
        return text.translate(self._unescapes)

    def _escape_ending(self, text: str) -> str:
        """The next part may complete a string that this one begins."""
        stop = len(text.rstrip())
        for start in range(max(0, stop - self._longest), stop):
            if self.unescape(text[start:stop]) in self._beginnings:
                text = text[:start] + self._escapes.get(text[start], text[start]) + text[start + 1 :]
        return text
