"""CSV with a header line, separated by commas, semicolons or tabs, perhaps below a title or comments."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from ...errors import DataError, EveryRankFault
from ..cache import Cache
from ..files import File, open_stream
from ..limits import MAX_ROW_BYTES, MAX_TEXT_CHARACTERS, check_values
from ..shard import RangeShard, Shard
from ..unpack import as_utf8

SUFFIXES = (".csv", ".tsv")
_HEAD_LINES = 100
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*")
_MAY_BE_QUOTED = re.compile(r"[,;]|^ | $")  # some spreadsheets also quote cells for these
_DOUBLED = re.compile(r'"[^"]*(""[^"]*)+"')  # a cell with quotes in it, as a CSV writer spells it
_COMMENT = re.compile(r"(#|//)[^,;\t]")  # a lone # heads a column of row numbers


def open_shard(file: File, cache: Cache, quoted: bool | None = None) -> Shard:
    # The csv module has one limit for the whole process, and its default is below a long answer.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    return CsvShard(as_utf8(file, cache), cache, quoted)


class CsvShard(RangeShard):
    def __init__(self, file: File, cache: Cache, quoted: bool | None) -> None:
        """`quoted` tells whether quotes enclose cells or are text. Between tabs either is usual, so the file tells."""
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
        self.file, self._quoted = file, True
        if quoted is None and self._delimiter == "\t" and not header.startswith('"'):
            quoted = cache.remembered("quoting", [file.key, file.stamp], self._is_quoted)
        self._quoted = quoted is not False
        self.version = "" if self._quoted else "literal"
        super().__init__(file, cache)

    def scan(self) -> Iterator[tuple[int, int]]:
        start = self._body
        try:
            for cells, lines in self._records():
                values, stop = [cell.strip() for cell in cells], start + sum(map(len, lines))
                if any(values) and values != self._columns:  # joined files repeat their header
                    yield start, stop
                start = stop
        except csv.Error as error:
            raise DataError(
                f"{self.name} is not valid CSV from byte {start:,} on: {error}. Look for an unpaired quote."
            ) from None

    def reading(self, start: int, stop: int) -> str:
        step = 1 << 20
        chunks = (self.file.read(at, min(at + step, stop)) for at in range(start, stop, step))
        has_literal_quotes = not self._quoted and any(b'"' in chunk for chunk in chunks)
        return f"{start} literal" if has_literal_quotes else str(start)

    def _records(self) -> Iterator[tuple[list[str], list[str]]]:
        """Each one's cells and lines. Latin-1 keeps a line's length equal to its bytes'."""
        stream, held = open_stream(self.file, 8 << 20), []
        stream.seek(self._body)
        text = io.TextIOWrapper(stream, "latin-1", newline="")

        def lines() -> Iterator[str]:
            while line := text.readline(MAX_ROW_BYTES):
                try:
                    check_values(line, "a line", marks=self._delimiter)
                except EveryRankFault as fault:
                    raise DataError(f"In {self.file.name}, {fault}.") from None
                held.append(line)
                yield line

        for cells in self._reader(lines()):
            yield cells, held
            held = []

    def _is_quoted(self) -> bool:
        """Whether a CSV writer could have written the file. Its quotes are valid, and stand only where they must."""
        needed = spare = broken = False
        reasons: set[frozenset[str]] = set()  # that a cell could have for its quotes
        unquoted: set[str] = set()  # those of them that other cells have too
        try:
            for cells, lines in self._records():
                record = "".join(lines)
                if '"' not in record:
                    unquoted.update(mark for mark in ",;" if mark in record)
                    continue
                are_rows = all(line.count("\t") == len(self._columns) - 1 for line in lines if line.strip())
                if broken := are_rows and any("\t" in cell for cell in cells):  # a quote has swallowed other cells
                    break
                spelt = {cell: '"' + cell.replace('"', '""') + '"' for cell in cells}
                enclosed = {cell for cell in cells if spelt[cell] in record}
                plain = [cell for cell in cells if cell not in enclosed and re.search('[A-Za-z"]', cell)]
                needed |= any(re.search('["\t\r\n]', cell) for cell in enclosed)
                spare |= any('"' in cell for cell in plain)
                if plain:  # or else the writer may quote all text
                    reasons.update(frozenset(_MAY_BE_QUOTED.findall(cell)) for cell in enclosed if cell)
        except csv.Error:
            broken = True
        if broken and (needed or self._has_doubled_quotes()):
            raise DataError(
                f"Some cells of {self.file.name} are quoted as in CSV, and in another the quotes are unpaired or are "
                "text. Mend that one, or set the dataset's quoted=False if all its quotes are text."
            )
        return needed or not (spare or broken or any(own <= unquoted for own in reasons))

    def _has_doubled_quotes(self) -> bool:
        """Also past a broken quote, where the CSV reader stops."""
        lines = io.TextIOWrapper(open_stream(self.file, 8 << 20), "latin-1")
        quoted = (line for line in iter(lambda: lines.readline(MAX_ROW_BYTES), "") if '""' in line)
        return any(_DOUBLED.fullmatch(cell) for line in quoted for cell in line.rstrip("\n").split("\t"))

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
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True, quoting=quoting)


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
