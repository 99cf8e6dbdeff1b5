"""Digests of rows: of a file's bytes, of Arrow's values and of Python's. Media need not be in them.

States hold them, so these rules are frozen. None depends on a schema, a setting or the machine.
"""

import dataclasses
import datetime
import decimal
import enum
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from .files import File

# Frozen too: a further suffix belongs in its modality's own file.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2", ".ppm")
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv")
AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus", ".aac", ".wma", ".aiff", ".sph")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES
_TAIL = 256  # bytes that may lie behind the last row, and so are not hashed until that is known
_CHUNK = 8 << 20
_DEEPEST = 64
_TOLD_BY_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, enum.Enum, uuid.UUID)


class HashedFile(File):
    """Hashes what a scan reads, so that the digest costs no second pass."""

    def __init__(self, file: File) -> None:
        vars(self).update(vars(file))
        self._plain, self._hash, self._done = file, xxhash.xxh3_64(), 0

    def read(self, start: int, stop: int) -> bytes:
        data = self._plain.read(start, stop)
        if (end := min(start + len(data), self.size - _TAIL)) > self._done:
            self._hash_up_to(min(start, end))
            self._hash.update(memoryview(data)[self._done - start : end - start])
            self._done = end
        return data

    def digest(self, stop: int, reading: str) -> str:
        """Of the bytes before `stop`. A line's end is left out, since the last line may get one with the next row."""
        last = max(stop - 2, 0)
        if self._done > last:
            self._hash, self._done = xxhash.xxh3_64(), 0
        self._hash_up_to(last - _TAIL)
        tail = self._plain.read(self._done, stop)
        self._hash.update(tail[:-2] + tail[-2:].rstrip(b"\r\n") + b"\0" + reading.encode())
        return self._hash.hexdigest()

    def _hash_up_to(self, stop: int) -> None:
        while self._done < stop:
            data = self._plain.read(self._done, min(stop, self._done + _CHUNK))
            self._hash.update(data)
            self._done += len(data)


def digest_tables(
    tables: Iterable[Any], rows: int, labels: Mapping[str, list[str]], *, with_bytes: bool = False
) -> str:
    """Of the first `rows` rows of Arrow tables or batches. `labels` has the names of classes.

    Each leaf's values, lengths and nulls are hashed apart, so it does not matter where one table ends.
    """
    hashes: dict[tuple[str, ...], Any] = defaultdict(xxhash.xxh3_64)
    left, columns = rows, []
    for table in tables:
        columns = [field.name for field in table.schema if not _is_bytes(field.type)]
        for name, column in zip(table.schema.names, table.slice(0, left).columns, strict=True):
            for chunk in getattr(column, "chunks", [column]):
                for path, data in _streams((name,), chunk, with_bytes):
                    hashes[path].update(data)
        if (left := left - len(table)) <= 0:
            break
    streams = sorted((path, own.hexdigest()) for path, own in hashes.items())
    return xxhash.xxh3_64_hexdigest(json.dumps([rows, columns, streams, labels], sort_keys=True).encode())


def _is_bytes(kind: Any) -> bool:
    """Whether a type holds nothing else."""
    for inner in ("storage_type", "value_type"):
        if hasattr(kind, inner):
            return _is_bytes(getattr(kind, inner))
    if kind.num_fields:
        return all(_is_bytes(kind.field(number).type) for number in range(kind.num_fields))
    return "binary" in str(kind)


def _streams(path: tuple[str, ...], array: Any, with_bytes: bool) -> Iterator[tuple[tuple[str, ...], Any]]:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = array.type, pa.types
    if not len(array) or (_is_bytes(kind) and not with_bytes):
        return
    if isinstance(kind, pa.BaseExtensionType):
        yield from _streams(path, array.storage, with_bytes)
    elif types.is_dictionary(kind):
        yield from _streams(path, array.dictionary_decode(), with_bytes)
    elif types.is_map(kind):
        yield from _streams(path, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), with_bytes)
    else:
        yield (*path, "nulls"), _values(array.is_valid(), pa.uint8()) if array.null_count else b"\1" * len(array)
        if types.is_struct(kind):
            for field, child in zip(kind, array.flatten(), strict=True):
                yield from _streams((*path, "field", field.name), child, with_bytes)
        elif hasattr(kind, "value_type") and hasattr(array, "flatten"):
            yield (*path, "counts"), _values(pc.list_value_length(array), pa.int64())
            yield from _streams((*path, "item"), array.flatten(), with_bytes)
        elif array.null_count < len(array):
            yield from (((*path, name), data) for name, data in _leaf_streams(array))


def _leaf_streams(array: Any) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    kind = array.type
    if ("string" in str(kind) or "binary" in str(kind)) and not kind.num_fields:
        array = array.cast(pa.large_binary()).drop_null()
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
        yield "lengths", np.diff(offsets).astype("<i8")
        yield "text", memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    elif pa.types.is_floating(kind):
        yield "floats", _values(array, pa.float64())
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        yield "truths" if pa.types.is_boolean(kind) else "integers", _values(array, pa.int64())
    elif pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        yield str(kind), _values(array, kind)
    else:
        yield "others", "".join(f"{value!r}\n" for value in array.to_pylist()).encode()


def _values(array: Any, kind: Any) -> memoryview:
    """Those that are not null, in a type of fixed width. `to_numpy` would import pandas."""
    array, width = array.drop_null().cast(kind, safe=False), kind.bit_width // 8
    return memoryview(array.buffers()[1] or b"")[width * array.offset : width * (array.offset + len(array))]


def digest_values(rows: Iterable[Any]) -> tuple[str, str]:
    """Of rows in memory. The first leaves out the folders in media's absolute paths, which a move changes."""
    movable, folders = xxhash.xxh3_64(), xxhash.xxh3_64()

    def plain(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if value[:1] == "/" and value.lower().endswith(MEDIA_SUFFIXES):
                folders.update(ascii(value).encode())
                return value.rpartition("/")[2]
            return value
        if value is None or isinstance(value, int | float):
            return value
        if depth > _DEEPEST:
            return None
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, dict | Mapping):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        return plain(_stand_in(value, is_row=not depth), depth + 1)

    encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode
    for row in rows:
        movable.update(encode(plain(row, 0)).encode() + b"\n")
    return movable.hexdigest(), movable.hexdigest() + folders.hexdigest()


def _stand_in(value: Any, is_row: bool) -> Any:
    """For a value that JSON does not have."""
    if isinstance(value, bytes | bytearray | memoryview):
        return ["bytes", xxhash.xxh3_64_hexdigest(bytes(value))]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, _TOLD_BY_TEXT):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(digest_values([item])[1] for item in value)
    if hasattr(value, "getpixel"):  # its pixels may not be decoded yet
        return ["image", *value.size]
    if hasattr(value, "to_dict") and hasattr(value, "iloc"):  # a row of pandas
        return value.to_dict()
    if hasattr(value, "detach"):  # a tensor, whose type NumPy may not have
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return [array.shape, array.tobytes()] if array.ndim and array.dtype.kind in "biufc" else array.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Inside a row, an object is a medium, such as a decoder, whose attributes may differ from run to run.
    return vars(value) if is_row and hasattr(value, "__dict__") else type(value).__name__
