"""CSV with a header line, separated by commas, semicolons or tabs: an image folder's metadata."""

import codecs
import csv
import io
from collections.abc import Iterator
from typing import Any

from ...errors import BadSample, DataError
from ..cache import Cache
from ..files import File
from ..limits import MAX_ROW_BYTES, MAX_TEXT_CHARACTERS
from ..shard import RangeShard, Shard
from ..stream import open_stream
from ..unpack import as_utf8

SUFFIXES = (".csv", ".tsv")


def open_shard(file: File, cache: Cache) -> Shard:
    # The csv module has one limit for the whole process, and its default is below a long answer.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    return CsvShard(as_utf8(file, cache), cache)


class CsvShard(RangeShard):
    def __init__(self, file: File, cache: Cache) -> None:
        head = file.read(0, 1 << 16)
        self._body = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        header = ""
        for line in head[self._body :].splitlines(keepends=True):
            self._body += len(line)
            header = line.decode(errors="replace").strip("\r\n")
            if header.strip(" ,;\t") and not header.startswith("sep="):  # Excel may write that line first
                break
        self._delimiter = max(",;\t", key=header.count)
        names = next(csv.reader([header], delimiter=self._delimiter, skipinitialspace=True), [])
        self._columns = [name.strip() for name in names]
        named = [name for name in self._columns if name]
        if len(set(named)) < max(len(named), 2):
            raise DataError(
                f"The first line of {file.name} gives the columns {self._columns}. It must name two or more "
                "different columns, separated by commas, semicolons or tabs; remove any title above it."
            )
        # Only a header written as `a, b` shows that a space after a delimiter is no part of a value.
        self._spaced = self._delimiter + " " in header
        super().__init__(file, cache)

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
            raise BadSample("unreadable row", f"the row is not UTF-8 ({error}); save the file as UTF-8") from None
        needed = max(number for number, name in enumerate(self._columns) if name) + 1
        if len(cells) < needed or any(cell.strip() for cell in cells[len(self._columns) :]):
            raise BadSample(
                "unreadable row",
                f"the row has {len(cells)} cells and the header {len(self._columns)}; put quotes around any "
                f"value that holds {self._delimiter!r}",
            )
        if self._delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            raise BadSample("unreadable row", "a cell starts with a quote and runs over other rows; double its quotes")
        return {name: cell or None for name, cell in zip(self._columns, cells, strict=False) if name}

    def _reader(self, lines: Any) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True)
