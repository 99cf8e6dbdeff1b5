"""Frozen values that a state holds as compressed text, which is made once however often the state is asked for."""

import base64
import dataclasses
import functools
import json
import zlib
from typing import Any, Self

from pydantic import TypeAdapter

from .hashing import digest_bytes

_adapter: Any = functools.cache(TypeAdapter)


class Packed:
    """For frozen dataclasses."""

    @functools.cached_property
    def packed(self) -> str:
        return base64.b64encode(zlib.compress(self._json())).decode()

    @functools.cached_property
    def digest(self) -> str:
        """Unlike `packed`, it does not depend on a machine's zlib."""
        return digest_bytes(self._json())

    @classmethod
    def unpack(cls, packed: str) -> Self:
        return _adapter(cls).validate_json(zlib.decompress(base64.b64decode(packed)))

    def _json(self) -> bytes:
        return json.dumps(_plain(self), separators=(",", ":")).encode()


def _plain(value: Any) -> Any:
    """Not by pydantic, whose older versions ignore a serializer inside a named tuple."""
    if isinstance(value, int):
        return hex(value) if value.bit_length() > 64 else value  # a set of bits
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Packed):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}  # type: ignore[arg-type]
    return value
