"""WebDataset tar shards: consecutive files whose names agree up to the first dot are one row."""

import io
import re
import tarfile
from collections.abc import Collection, Iterator
from typing import Any

from ...errors import BadSample, DataError
from ..cache import Cache
from ..conversation import IMAGE_SUFFIXES, OTHER_MEDIA_SUFFIXES
from ..files import File
from ..limits import check_bytes
from ..shard import Block, RangeShard, Shard, Unread
from ..stream import open_stream
from .json_rows import parse_json

SUFFIXES = (".tar",)
_TEXT_SUFFIXES = (".json", ".txt", ".cls")
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)


def open_shard(file: File, cache: Cache) -> Shard:
    return TarShard(file, cache)


class TarShard(RangeShard):
    def scan(self) -> Iterator[tuple[int, int]]:
        key, start, stop, seen = None, 0, 0, set()
        stream = open_stream(self.file, 8 << 20 if self.file.remote else 1 << 13)
        try:
            archive = tarfile.TarFile(fileobj=stream)
            for member, (member_key, _) in _members(archive):
                if member_key != key:
                    if key is not None:
                        yield start, stop
                    if member_key in seen:
                        raise DataError(
                            f"In {self.name}, the files of {member_key!r} are not next to each other, so they "
                            "would not be one row. Write the tar again, with `tar --sort=name`."
                        )
                    key, start = member_key, member.offset
                    seen.add(key)
                stop = member.offset_data + -(-member.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            # tarfile takes a damaged header for the end of the archive.
            if archive.offset >= self.file.size or any(c.strip(b"\0") for c in self.file.chunks(archive.offset)):
                raise tarfile.ReadError(f"no header and no end mark at byte {archive.offset:,}")
        except (tarfile.TarError, ValueError) as error:
            raise DataError(f"{self.name} is damaged or cut short: {error}. Replace the file.") from None
        if key is not None:
            yield start, stop

    def parse(self, data: bytes) -> dict[str, Any]:
        return _row(io.BytesIO(data), len(data), images=True)

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        # Over a network, a request for each header would cost more than the bytes that it saves.
        if not omit or (self.file.remote and stop - start > 1):
            return super().read(start, stop, omit)
        ranges = self.table.ranges(start, stop)

        def row(number: int) -> dict[str, Any]:
            stream, (low, high) = open_stream(self.file), ranges[number]
            check_bytes(high - low, "the row")
            stream.seek(low)
            return _row(stream, high, images=False)

        return Block(128 * len(ranges), row)


def _members(archive: tarfile.TarFile, stop: int | None = None) -> Iterator[tuple[Any, tuple[str, str]]]:
    """Each data file, with its key and what follows the key in its name."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        folder, _, name = member.name.rpartition("/")
        stem, dot, suffix = name.partition(".")
        if stem and dot and not member.isdir():
            yield member, (f"{folder}/{stem}", suffix.lower())
        if stop is not None and archive.offset >= stop:
            return


def _row(stream: Any, stop: int, images: bool) -> dict[str, Any]:
    row: dict[str, Any] = {}
    found: dict[str, Any] = {}
    archive = tarfile.TarFile(fileobj=stream)
    for member, (_, suffix) in _members(archive, stop):
        kind = "." + suffix.rpartition(".")[2]
        if not member.isreg() or member.issparse() or suffix in found:
            raise BadSample("unreadable row", f"{member.name} is a link or stands twice; store it once, whole")
        if kind in OTHER_MEDIA_SUFFIXES:
            row[OTHER_MEDIA_SUFFIXES[kind]] = member.name
        elif kind in IMAGE_SUFFIXES or (kind not in _TEXT_SUFFIXES and _starts_as_image(stream, member)):
            stream.seek(member.offset_data)
            found[suffix] = {"bytes": stream.read(member.size), "path": member.name} if images else None
        elif kind in _TEXT_SUFFIXES:
            stream.seek(member.offset_data)
            row |= _fields(member.name, suffix, stream.read(member.size))
    if found:
        named = [row.pop(column, None) for column in ("images", "image")]
        ordered = _in_order(found, named[0] or named[1])
        row["images"] = [found[suffix] for suffix in ordered] if images else Unread()
    return row


def _starts_as_image(stream: Any, member: tarfile.TarInfo) -> bool:
    stream.seek(member.offset_data)
    return bool(_IMAGE_START.match(stream.read(min(member.size, 12))))


def _fields(name: str, suffix: str, data: bytes) -> dict[str, Any]:
    if suffix.endswith("json"):
        value = parse_json(data, name)
        if isinstance(value, dict):
            return value
        return {"conversations" if suffix == "json" else suffix.removesuffix(".json"): value}
    try:
        return {"text" if suffix == "txt" else suffix.removesuffix(".txt"): data.decode("utf-8-sig").strip()}
    except UnicodeDecodeError as error:
        raise BadSample("unreadable row", f"{name} is not UTF-8 ({error}); save it as UTF-8") from None


def _in_order(suffixes: Collection[str], named: object) -> list[str]:
    """As the row's JSON lists them, if it names them all; otherwise by name, with 2 before 10."""
    if isinstance(named, list):
        names = [str(name).lower().rpartition("/")[2] for name in named]
        listed = [name if name in suffixes else name.partition(".")[2] for name in names]
        if set(listed) == set(suffixes):
            return listed
    return sorted(suffixes, key=lambda suffix: re.sub(r"\d+", lambda number: number[0].zfill(20), suffix))
