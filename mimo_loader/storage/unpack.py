"""Compressed files and UTF-16 text cannot be read by offset, so they are unpacked once into the cache.

Media inside zip archives are read in place.
"""

import bz2
import codecs
import gzip
import lzma
import threading
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import cachetools

from ..errors import DataError, MimoLoaderError, is_the_machines
from .cache import Cache
from .files import File, open_stream
from .limits import check_bytes

_CHUNK = 1 << 20
_COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_OPEN_ARCHIVES = 64  # whose directories stay in memory; none holds a descriptor


def split_suffix(name: str) -> tuple[str, str | None]:
    """A file's format suffix and its compression: `a.jsonl.gz` gives (".jsonl", "gzip")."""
    suffixes = ["." + word for word in name.lower().rpartition("/")[2].split(".")[1:]]
    compression = _COMPRESSIONS.get(suffixes[-1]) if suffixes else None
    if compression:
        suffixes = [".tar"] if suffixes[-1] == ".tgz" else suffixes[:-1]
    return suffixes[-1] if suffixes else "", compression


def unpacked(file: File, cache: Cache) -> File:
    compression = split_suffix(file.name)[1]
    if compression is None:
        return file

    def write(out: BinaryIO) -> None:
        try:
            out.writelines(_decompressed(open_stream(file, 8 << 20), compression))
        except Exception as error:  # each codec has its own kinds
            if isinstance(error, MimoLoaderError) or is_the_machines(error):
                raise
            raise DataError(f"Cannot unpack {file.name} as {compression}: {error}. Replace the file.") from error

    return cache.rewritten(file, "unpacked", write)


def as_utf8(file: File, cache: Cache) -> File:
    if file.read(0, 2) not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return file

    def write(out: BinaryIO) -> None:
        try:
            out.writelines(text.encode() for text in codecs.iterdecode(file.chunks(), "utf-16"))
        except UnicodeError as error:
            raise DataError(f"{file.name} starts as UTF-16 but is not: {error}. Save it as UTF-8.") from error

    return cache.rewritten(file, "utf8", write)


def _decompressed(stream: Any, compression: str) -> Iterator[bytes]:
    if compression in ("bz2", "xz"):
        return _all_streams(stream, bz2.BZ2Decompressor if compression == "bz2" else lzma.LZMADecompressor)
    reader: Any
    if compression == "zip":
        archive = zipfile.ZipFile(stream)
        if len(archive.namelist()) != 1:
            raise ValueError(f"it must hold one file, and holds {len(archive.namelist())}")
        reader = archive.open(archive.namelist()[0])
    elif compression == "zstd":
        import pyarrow

        reader = pyarrow.CompressedInputStream(stream, "zstd")
    else:
        reader = gzip.GzipFile(fileobj=stream, mode="rb")
    return iter(lambda: reader.read(_CHUNK), b"")


def _all_streams(stream: Any, start: Callable[[], Any]) -> Iterator[bytes]:
    """Parallel compressors write many. Python's own readers take a damaged one for the end of the file."""
    data = b""
    while data := data or stream.read(_CHUNK):
        if not (data := data.lstrip(b"\0")):  # padding between streams
            continue
        codec = start()
        yield codec.decompress(data, _CHUNK)
        while not codec.eof:
            data = stream.read(_CHUNK) if codec.needs_input else b""
            if codec.needs_input and not data:
                raise EOFError("it is cut short")
            yield codec.decompress(data, _CHUNK)
        data = codec.unused_data


class Zips:
    """The archives of one dataset. Threads may share it."""

    def __init__(self) -> None:
        opened: cachetools.LRUCache[object, zipfile.ZipFile] = cachetools.LRUCache(_OPEN_ARCHIVES)
        self._open = cachetools.cached(opened, lambda f: (f.url, f.stamp), condition=threading.Condition())(_open)

    def read(self, file: File, name: str) -> bytes | None:
        """A member's content, or None if the archive has none of that name."""
        try:
            archive = self._open(file)
            try:
                member = archive.getinfo(name)
            except KeyError:
                return None
            check_bytes(member.file_size, f"{name} in {file.name}")
            return archive.read(member)
        except (MimoLoaderError, MemoryError):
            raise
        except Exception as error:  # each codec has its own kinds
            raise DataError(f"Cannot read {name} from {file.name}: {error}. Replace the archive.") from error


def _open(file: File) -> zipfile.ZipFile:
    return zipfile.ZipFile(open_stream(file))
