"""Frozen values that a state holds as compressed text, which is made once however often the state is asked for."""

import base64
import functools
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
        return _adapter(type(self)).dump_json(self)
