"""Digests that are the same on every machine and in every release."""

import hashlib
import json
from pathlib import Path

import xxhash


def digest(*values: object) -> str:
    """16 hex digits for JSON-like values. Bytes may stand anywhere among them."""
    text = json.dumps(values, sort_keys=True, default=_plain)
    return digest_bytes(text.encode())


def digest_bytes(data: bytes | memoryview) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def digest_file(path: Path) -> str:
    """With a hash that keeps up with the page cache, since every start checks what it has stored."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _plain(value: object) -> str:
    return digest_bytes(value) if isinstance(value, bytes) else str(value)
