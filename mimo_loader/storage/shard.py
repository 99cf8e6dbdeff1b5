"""What every storage format provides: rows by number, one at a time or a block at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ..common import patched
from .cache import Cache, KeepRanges, RowTable
from .digests import HashedFile
from .files import File, FileRange
from .limits import MAX_ROW_BYTES, check_bytes

_BLOCK_BYTES = 32 << 20
_BLOCK_ROWS = 256


class Unread:
    """Stands in a row for a column of media that was left unread."""


class Member(NamedTuple):
    """One file of an archive. A row of an archive is `Members`."""

    name: str
    suffix: str  # all that follows the first dot, in lower case
    content: bytes | FileRange

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    def read(self, limit: int = MAX_ROW_BYTES) -> bytes:
        return self.content[:limit] if isinstance(self.content, bytes) else self.content.read(0, limit)


class Members(list[Member]):
    """The files of an archive that make one row."""

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(member.content, bytes) for member in self)


class Block(NamedTuple):
    """Consecutive rows in memory. `row` counts from the block's first, and parses only that one."""

    size: int
    row: Callable[[int], Any]


class Shard(ABC):
    name: str
    rows: int
    digest: str  # of its rows
    file: File | None = None
    size = 0  # of that file, once unpacked
    # Without a file: of the content, or empty if there is no cheap one. With one: of how it is read, if not as usual.
    version = ""
    whole_blocks = False  # whether fetching one row costs its whole block

    @abstractmethod
    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        """Rows `start` to `stop`. The columns in `omit` hold media, and may be given as `Unread()`."""

    @abstractmethod
    def digest_of(self, rows: int) -> str:
        """The digest that it would have if it ended after that many rows."""

    def starts_with(self, rows: int, digest: str) -> bool:
        """Whether its first rows are those that had `digest`, which may be of another kind than its own."""
        return self.digest_of(rows) == digest

    @property
    def key(self) -> str:
        """For what is derived from it on this machine. Unlike the digest, it also changes when its media may have."""
        return self.version

    def block_starts(self) -> Sequence[int]:
        """The format's own blocks. They shape the block order, so this rule may never change."""
        fitting = _BLOCK_BYTES * self.rows // max(self.size, 1) if self.file else _BLOCK_ROWS
        return range(0, self.rows, max(1, min(_BLOCK_ROWS, fitting)))

    def stored_bytes(self) -> int:
        """About how much memory all of its blocks take."""
        return self.size


class RangeShard(Shard):
    """A format whose rows are byte ranges of one file. Subclasses find the ranges and parse one."""

    file: File

    def __init__(self, file: File, cache: Cache, kind: str = "rows") -> None:
        self.file, self.name, self.size = file, file.name, file.size
        self.table = RowTable(cache, file, f"{kind}-{self.version}" if self.version else kind, self.find_rows)
        self.rows, self.digest = self.table.rows, self.table.digest

    def find_rows(self, keep: KeepRanges) -> str:
        """Hands their ranges to `keep`, and gives their digest."""
        hashed, starts, stop = HashedFile(self.file), [], 0
        with patched(self, "file", hashed):
            rows = self.scan()
            while ranges := list(itertools.islice(rows, 1024)):
                keep(ranges)
                starts.append(ranges[0][0])
                stop = ranges[-1][1]
        return hashed.digest(stop, self.reading(min(starts, default=0), stop))

    def digest_of(self, rows: int) -> str:
        start, stop = self.table.ranges(0, 1)[0][0], self.table.ranges(rows - 1, rows)[0][1]
        return HashedFile(self.file).digest(stop, self.reading(start, stop))

    def reading(self, start: int, stop: int) -> str:
        """What shapes the rows from `start` to `stop` besides their bytes. Later rows may have a say in it."""
        return str(start)

    @abstractmethod
    def scan(self) -> Any:
        """Yield each row's (start, stop)."""

    @abstractmethod
    def parse(self, data: bytes) -> Any: ...

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return self.read_ranges(self.table.ranges(start, stop))

    def read_ranges(self, ranges: list[tuple[int, int]]) -> Block:
        first = ranges[0][0]
        # An oversized row must not be read along with its neighbours.
        together = all(high - low <= MAX_ROW_BYTES for low, high in ranges)
        data = self.file.read(first, ranges[-1][1]) if together else b""

        def row(number: int) -> Any:
            low, high = ranges[number]
            check_bytes(high - low, "the row")
            return self.parse(data[low - first : high - first] if together else self.file.read(low, high))

        return Block(len(data) + 128 * len(ranges), row)
