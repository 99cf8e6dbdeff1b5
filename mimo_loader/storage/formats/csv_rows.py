"""CSV with a header line, separated by commas, semicolons or tabs, perhaps below a title or comments."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from ...errors import DataError, EveryRankFault
from ..cache import Cache
from ..files import File
from ..limits import MAX_ROW_BYTES, MAX_TEXT_CHARACTERS
from ..shard import RangeShard, Shard
from ..stream import open_stream
from ..unpack import as_utf8

SUFFIXES = (".csv", ".tsv")
_HEAD_LINES = 100
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"(#|//)[^,;\t]")  # a lone # heads a column of row numbers


def open_shard(file: File, cache: Cache) -> Shard:
    # The csv module has one limit for the whole process, and its default is below a long answer.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    return CsvShard(as_utf8(file, cache), cache)


class CsvShard(RangeShard):
    def __init__(self, file: File, cache: Cache) -> None:
        head = file.read(0, 1 << 16)
        body = head.removeprefix(codecs.BOM_UTF8)
        raw_lines = body.splitlines(keepends=True)[:_HEAD_LINES]
        lines = [line.decode(errors="replace").strip("\r\n") for line in raw_lines] or [""]
        number = _header_line(lines)
        header, self._body = lines[number], len(head) - len(body) + sum(map(len, raw_lines[: number + 1]))
        self._delimiter = _delimiter(header)
        self._columns = _cells(header)
        named = [name for name in self._columns if name]
        if len(set(named)) < max(len(named), 2):
            raise DataError(
                f"The first line of {file.name} gives the columns {self._columns}. It must name two or more "
                "different columns, separated by commas, semicolons or tabs."
            )
        # Only a header written as `a, b` shows that a space after a delimiter is no part of a value.
        self._spaced = self._delimiter + " " in header
        # Offsets that were found with a title taken for the header must not be used.
        titled = any(map(_has_content, lines[:number]))
        super().__init__(file, cache, "titled-rows" if titled else "rows")

    def scan(self) -> Iterator[tuple[int, int]]:
        stream = open_stream(self.file, 8 << 20)
        stream.seek(self._body)
        text, start = io.TextIOWrapper(stream, "latin-1", newline=""), self._body
        stop = start

        def lines() -> Iterator[str]:
            nonlocal stop
            while line := text.readline(MAX_ROW_BYTES):
                stop += len(line)
                yield line

        try:
            for cells in self._reader(lines()):
                values = [cell.strip() for cell in cells]
                if any(values) and values != self._columns:  # joined files repeat their header
                    yield start, stop
                start = stop
        except csv.Error as error:
            raise DataError(
                f"{self.name} is not valid CSV from byte {start:,} on: {error}. Look for an unpaired quote."
            ) from None

    def parse(self, data: bytes) -> dict[str, Any]:
        try:
            cells = next(self._reader(io.StringIO(data.decode(), newline=None)))
        except UnicodeDecodeError as error:
            raise EveryRankFault("unreadable row", f"the row is not UTF-8 ({error}); save the file as UTF-8") from None
        needed = max(number for number, name in enumerate(self._columns) if name) + 1
        if len(cells) < needed or any(cell.strip() for cell in cells[len(self._columns) :]):
            raise EveryRankFault(
                "unreadable row",
                f"the row has {len(cells)} cells and the header {len(self._columns)}; put quotes around any "
                f"value that holds {self._delimiter!r}",
            )
        if self._delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            raise EveryRankFault(
                "unreadable row", "a cell starts with a quote and runs over other rows; double its quotes"
            )
        return {name: cell or None for name, cell in zip(self._columns, cells, strict=False) if name}

    def _reader(self, lines: Any) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True)


def _header_line(lines: list[str]) -> int:
    """The first line with content, unless it is a title or comment above a header of plain names."""
    filled = [number for number, line in enumerate(lines) if _has_content(line)] or [0]
    plain = next((number for number in filled if _is_plain_header(lines[number])), None)
    if plain is None:
        return filled[0]
    width = _width(lines[plain])

    def is_title(line: str) -> bool:
        return bool(_COMMENT.match(line)) or sum(map(bool, _cells(line))) < 2 or _width(line) < width

    return plain if all(is_title(lines[number]) for number in filled if number < plain) else filled[0]


def _width(line: str) -> int:
    """Up to its last filled cell. No row is wider than its header, so only a narrower line can be a title."""
    return max((number for number, cell in enumerate(_cells(line), 1) if cell), default=0)


def _has_content(line: str) -> bool:
    return bool(line.strip(" ,;\t")) and not line.startswith("sep=")  # Excel may write that line first


def _is_plain_header(line: str) -> bool:
    names = [cell for cell in _cells(line) if cell]
    return len(names) > 1 and all(map(_PLAIN_NAME.fullmatch, names))


def _delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=_delimiter(line), skipinitialspace=True), [])]
