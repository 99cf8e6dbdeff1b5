"""WebDataset tar shards: consecutive files whose names agree up to the first dot are one row."""

import collections
import io
import itertools
import posixpath
import tarfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import xxhash

from ...common.hashing import digest
from ...errors import DataError, EveryRankFault
from ..cache import Cache, KeepRanges
from ..digests import MEDIA_SUFFIXES
from ..files import File, FileRange, open_stream
from ..shard import Block, Member, Members, RangeShard

SUFFIXES = (".tar",)
_HELD_ROW_BYTES = 32 << 20  # the members of a larger row, such as a long video, are read as they are needed


class DamagedTar(DataError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.reason}. Replace the file."


class TarShard(RangeShard):
    def __init__(self, file: File, cache: Cache, excluded: tuple[str, ...] = (), kind: str = "rows") -> None:
        """`excluded` has the keys of the rows to leave out."""
        self._excluded, self.version = set(excluded), digest(excluded) if excluded else ""
        super().__init__(file, cache, kind)

    def find_rows(self, keep: KeepRanges) -> str:
        keep(self.scan(hashed := xxhash.xxh3_64()))
        return hashed.hexdigest()

    def digest_of(self, rows: int) -> str:
        collections.deque(itertools.islice(self.scan(hashed := xxhash.xxh3_64()), rows), 0)
        return hashed.hexdigest()

    def scan(self, hashed: Any = None) -> Iterator[tuple[int, int]]:
        """Whenever it yields, `hashed` has had the rows so far."""
        key, start, stop, seen, is_kept = None, 0, 0, set(), False
        stream = open_stream(self.file, 8 << 20 if self.file.remote else 1 << 13)
        try:
            archive = tarfile.TarFile(fileobj=stream)
            for member, (member_key, _) in _members(archive):
                if member_key != key:
                    if is_kept:
                        yield start, stop
                    if member_key in seen:
                        raise DataError(
                            f"In {self.name}, the files of {member_key!r} are not next to each other, so they "
                            "would not be one row. Write the tar again, with `tar --sort=name`."
                        )
                    key, start = member_key, member.offset
                    seen.add(key)
                    is_kept = not self._excluded or posixpath.normpath(f"./{key}") not in self._excluded
                if is_kept:
                    _hash_member(hashed, member, stream)
                stop = member.offset_data + -(-member.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            # tarfile takes a damaged header for the end of the archive.
            if archive.offset >= self.file.size or any(c.strip(b"\0") for c in self.file.chunks(archive.offset)):
                raise tarfile.ReadError(f"no header and no end mark at byte {archive.offset:,}")
        except (tarfile.TarError, ValueError) as error:
            raise DataError(f"{self.name} is damaged or cut short: {error}. Replace the file.") from None
        if is_kept:
            yield start, stop

    def parse(self, data: bytes) -> Members:
        return self._row(io.BytesIO(data), len(data), lambda start, size: data[start : start + size])

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        # Over a network, a request for each header would cost more than the bytes that it saves.
        ranges = self.table.ranges(start, stop)
        is_light = all(high - low <= _HELD_ROW_BYTES for low, high in ranges)
        if is_light and (not omit or (self.file.remote and stop - start > 1)):
            return self.read_ranges(ranges)
        return Block(128 * len(ranges), lambda number: self.row_at(*ranges[number]))

    def row_at(self, low: int, high: int) -> Members:
        """Only its headers are read."""
        stream = open_stream(self.file, 2048 if self.file.remote else 0)  # one request for a header and its extension
        stream.seek(low)
        return self._row(stream, high, lambda start, size: FileRange(self.file, start, size))

    def _row(self, stream: Any, stop: int, content: Callable[[int, int], bytes | FileRange]) -> Members:
        row = Members()
        try:
            archive = tarfile.TarFile(fileobj=stream)
            for member, (_, suffix) in _members(archive, stop):
                if not member.isreg() or member.issparse():
                    raise EveryRankFault("unreadable row", f"{member.name} is a link; store the file itself, whole")
                row.append(Member(member.name, suffix, content(member.offset_data, member.size)))
            if archive.offset != stop:  # it was whole when the rows were found
                raise tarfile.ReadError("a header's checksum fails" if archive.offset < stop else "a file is cut")
        except tarfile.TarError as error:
            raise DamagedTar(self.name, str(error)) from None
        return row


def _hash_member(hashed: Any, member: tarfile.TarInfo, stream: Any) -> None:
    """Frozen, as all in `digests`. Times and owners are left out, and so is the content of media."""
    name = member.name.removeprefix("./")
    hashed.update(f"{name}\0{member.size}\0".encode(errors="surrogateescape"))
    if member.isreg() and not name.lower().endswith(MEDIA_SUFFIXES):
        stream.seek(member.offset_data)
        left = member.size
        while left and (data := stream.read(min(left, 8 << 20))):
            hashed.update(data)
            left -= len(data)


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


open_shard = TarShard
