"""Keeps credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?])\?[\w.%-]+=[^\s'\"]*")
_SECRET_NAME = re.compile("key|secret|token|password|credential|authorization", re.IGNORECASE)


def redact(text: str) -> str:
    """Without the user, password and query of any URL."""
    return _SECRET_IN_URL.sub("", text)


def scrub(error: BaseException, options: Mapping[str, Any]) -> str:
    """A library's message, also without the secrets among storage options and in the environment."""
    text = redact(str(error))
    for secret in (*_secrets(options), *_secrets(os.environ)):
        text = text.replace(secret, "...")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            yield value
