"""Text -> token ids, so that a row's own text cannot fake the strings that build a chat.

While the template runs, the first character of such a string is a lone surrogate, which valid text never holds. A
protected token that a row has spelt is then spelt out in ordinary tokens.
"""

import bisect
import functools
import json
import operator
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from .turn_marks import Range

ESCAPED = re.compile("[\ud800-\udfff]")
_FIRST_ESCAPE = 0xD800
_START, _STOP = operator.itemgetter(0), operator.itemgetter(1)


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


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[Range]  # each one's characters

    def covering(self, characters: Range) -> Range:
        """The tokens that overlap some characters."""
        offsets, count = self.offsets, len(self.offsets)
        while count and offsets[count - 1] == (0, 0):  # tokens that the tokenizer appends have no characters
            count -= 1
        return (
            bisect.bisect_right(offsets, characters[0], hi=count, key=_STOP),
            bisect.bisect_left(offsets, characters[1], hi=count, key=_START),
        )


def plain_copy(tokenizer: Any) -> Any:
    """Of its fast backend, since the processor turns padding and truncation on and off in its own."""
    backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    def __init__(self, backend: Any, protected: Collection[str], unescape: Callable[[str], str]) -> None:
        self._backend, self._unescape = backend, unescape
        self._protected_ids = {backend.token_to_id(token) for token in protected}
        self._spell = functools.lru_cache(1024)(self._in_ordinary_tokens)

    def tokenize(self, escaped: str, add_special_tokens: bool) -> Tokens:
        has_escapes = not escaped.isascii() and ESCAPED.search(escaped)
        text = self._unescape(escaped) if has_escapes else escaped
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        if not has_escapes:
            return Tokens(encoding.ids, encoding.offsets)
        tokens = Tokens([], [])
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            is_text = token in self._protected_ids and ESCAPED.search(escaped, start, stop)
            spelt = self._spell(text[start:stop]) if is_text else [token]
            tokens.ids.extend(spelt)
            tokens.offsets.extend([(start, stop)] * len(spelt))
        return tokens

    def _in_ordinary_tokens(self, text: str) -> list[int]:
        # After a line break, so that no tokenizer takes it for the start of a text and adds a space.
        encoding = self._without_added_tokens.encode("\n" + text, add_special_tokens=False)
        ids = [token for token, (_, stop) in zip(encoding.ids, encoding.offsets, strict=True) if stop > 1]
        if len(text) > 1 and self._protected_ids.intersection(ids):
            return [token for character in text for token in self._spell(character)]
        return ids

    @functools.cached_property
    def _without_added_tokens(self) -> Any:
        definition = {**json.loads(self._backend.to_str()), "added_tokens": []}
        return type(self._backend).from_str(json.dumps(definition))
