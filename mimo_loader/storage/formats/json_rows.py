"""JSON Lines, a JSON array, objects one after another, or one object of rows by id: told apart by content.

COCO's captions and the columns that pandas writes have rows that are no stretches of the file. They are rewritten
once, as JSON Lines.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ...errors import DataError, EveryRankFault
from ..cache import Cache
from ..files import File
from ..limits import MAX_NESTING, MAX_ROW_BYTES, MAX_VALUES, check_bytes, check_values, parse_json
from ..shard import RangeShard, Shard
from ..unpack import as_utf8

SUFFIXES = (".json", ".jsonl", ".ndjson")
_BETWEEN = re.compile(r"[ \t\r\n,]*")
_BETWEEN_IN_OBJECT = re.compile(r"[ \t\r\n,:]*")
_SCANNER = json.JSONDecoder(strict=False, object_pairs_hook=lambda pairs: None)  # which keeps no object
_KEYED_START = re.compile(rb'\{\s*"[^"]*"\s*:\s*\{')
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,3}")
_MOST_COLUMNS = 64  # an object with more members than this, all of them objects, is no row
# A key like these is a column of the file's only row, and no id.
_COLUMN = re.compile(
    rb'"(question|answer|prompt|completion|query|response|instruction|input|output|caption|text|message|conversation'
    rb'|image|video|audio|meta|metadata|info)s?"',
    re.IGNORECASE,
)
# {"question": {"0": ..., as DataFrame.to_json() begins
_COLUMNS_START = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')


class _NotJson(DataError):
    pass


def open_shard(file: File, cache: Cache) -> Shard:
    file = as_utf8(file, cache)
    body = _body(file)[1]
    if _KEYED_START.match(body) and not _COLUMNS_START.match(body) and (keyed := KeyedShard(file, cache, "keyed")).rows:
        return keyed
    shard = JsonShard(file, cache)
    lines = _as_json_lines(shard, cache) if shard.rows == 1 else None
    return shard if lines is None else JsonShard(lines, cache)


def _body(file: File) -> tuple[int, bytes]:
    """Where the first value starts, and its first bytes."""
    head = file.read(0, 1 << 16)
    body = head.removeprefix(codecs.BOM_UTF8).lstrip()
    return len(head) - len(body), body


class JsonShard(RangeShard):
    def parse(self, data: bytes) -> Any:
        return parse_json(data)

    def scan(self) -> Iterator[tuple[int, int]]:
        start, body = _body(self.file)
        if body.startswith(b"[") and self._has_a_list_on_each_line(start):
            return self._lines(start)
        if body.startswith(b"["):
            return self._values(start + 1, closing="]")
        if re.match(rb"\{[ \t]*[\r\n]", body) or (b"\r" in body and b"\n" not in body):
            return self._values(start)
        return self._lines(start)

    def _has_a_list_on_each_line(self, start: int) -> bool:
        """Inside one array, a list that ends a line would be followed by a comma."""
        first, _, rest = self.file.read(start, start + (8 << 20)).partition(b"\n")
        return first.rstrip().endswith(b"]") and rest.lstrip().startswith(b"[") and b'"' in first

    def _lines(self, start: int) -> Iterator[tuple[int, int]]:
        offset, filled = start, False
        for chunk in self.file.chunks(start):
            data = np.frombuffer(chunk, np.uint8)
            ends = np.flatnonzero(data == ord("\n"))
            # For each line, and for the unfinished one at the end: is there more than white space?
            content = np.logical_or.reduceat(np.append(data > ord(" "), False), np.append(0, ends + 1))
            for end, has_content in zip((ends + offset).tolist(), content.tolist(), strict=False):
                if filled or has_content:
                    yield start, end
                start, filled = end + 1, False
            offset, filled = offset + len(chunk), filled or bool(content[-1])
        if filled:
            yield start, offset

    def _values(self, offset: int, closing: str | None = None) -> Iterator[tuple[int, int]]:
        """Latin-1 keeps a character's place equal to its byte's, so json's own scanner finds the ranges."""
        scan, text, at, row = _SCANNER.raw_decode, "", 0, 0
        between = _BETWEEN_IN_OBJECT if closing == "}" else _BETWEEN
        while True:
            at = between.match(text, at).end()  # type: ignore[union-attr]
            whole = offset + len(text) >= self.file.size
            if text[at : at + 1] == closing:
                if any(chunk.strip() for chunk in self.file.chunks(offset + at + 1)):
                    raise self._broken(row, offset + at + 1, f"more follows the closing {closing}")
                return
            if whole and at == len(text) and not closing:
                return
            try:
                end = scan(text, at)[1]
            except RecursionError:
                raise self._broken(row, offset + at, f"it is nested over {MAX_NESTING} deep") from None
            except ValueError as error:
                cut_short = getattr(error, "pos", 0) >= len(text) - 16 or "Unterminated" in str(error)
                if whole or not cut_short:
                    reason = "the file ends too early" if cut_short else getattr(error, "msg", str(error))
                    raise self._broken(row, offset + getattr(error, "pos", at), reason) from None
                end = None
            if end is not None and (whole or end < len(text)):
                yield offset + at, offset + end
                at, row = end, row + 1
                continue
            held = len(text) - at
            if held > MAX_ROW_BYTES:
                raise self._broken(row, offset + at, f"it is over the limit of {MAX_ROW_BYTES:,} bytes")
            try:  # a file that is one object may be a table
                check_values(text[at:], "it", MAX_VALUES if closing else 2 * MAX_VALUES)
            except EveryRankFault as fault:
                raise DataError(f"{self.name}, row {row}: {fault}.") from None
            offset, at, text = offset + at, 0, ""
            size = min(max(8 << 20, 2 * held), MAX_ROW_BYTES + 1)
            text = self.file.read(offset, offset + size).decode("latin-1")

    def _broken(self, row: int, offset: int, reason: str) -> DataError:
        return _NotJson(
            f"{self.name} is not valid JSON at row {row} (byte {offset:,}): {reason}. The rows after it "
            "cannot be found; mend the file."
        )


class KeyedShard(JsonShard):
    """{"id": {row}, ...}, where each key becomes its row's `id` or `file_name`. Any other file has no rows."""

    def scan(self) -> Iterator[tuple[int, int]]:
        values = self._values(_body(self.file)[0] + 1, closing="}")
        members = ((key[0], value[1]) for key, value in zip(values, values, strict=False))
        try:
            first = list(itertools.islice(members, _MOST_COLUMNS))
        except _NotJson:  # such as a second line; read as JSON Lines, it either loads or names its fault
            return
        heads = [self.file.read(start, min(stop, start + 4096)) for start, stop in first]
        if all(_KEYED_START.match(b"{" + head) and not _COLUMN.match(head) for head in heads):
            yield from itertools.chain(first, members)

    def parse(self, data: bytes) -> Any:
        ((key, row),) = parse_json(b"{%s}" % data).items()
        if not isinstance(row, dict) or key == str(row.get("id")):
            return row
        if _FILE_NAME.fullmatch(key) and "file_name" not in row:  # an id is never taken for the row's image
            return {"file_name": key, **row}
        return {"key" if "id" in row else "id": key, **row}


def _as_json_lines(shard: RangeShard, cache: Cache) -> File | None:
    """Of a shard whose only row is such an object, or None if it is something else."""
    ((start, stop),) = shard.table.ranges(0, 1)
    in_columns = _COLUMNS_START.match(shard.file.read(start, start + 4096))
    if not in_columns and not any(b'"annotations"' in chunk for chunk in shard.file.chunks(start)):
        return None

    def write(out: BinaryIO) -> None:
        try:
            check_bytes(stop - start, "it")
            content = parse_json(shard.file.read(start, stop), "it", most_values=4 * MAX_VALUES)
        except EveryRankFault as fault:
            raise DataError(f"{shard.name} is one JSON object, which must be read whole, and {fault}.") from None
        rows = _from_columns(content) if in_columns else _captions(content, shard.name)
        out.writelines(json.dumps(row).encode() + b"\n" for row in rows)

    rows = cache.rewritten(shard.file, "columns" if in_columns else "coco", write)
    return rows if rows.size else None


def _from_columns(content: dict[str, Any]) -> Iterator[dict[str, Any]]:
    first = next(iter(content.values()))
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in content.values()):
        yield from ({name: column[label] for name, column in content.items()} for label in first)


def _captions(content: Any, name: str) -> Iterator[dict[str, Any]]:
    lists = [content.get(key) for key in ("images", "annotations")] if isinstance(content, dict) else [None]
    if not all(items and isinstance(items, list) and isinstance(items[0], dict) for items in lists):
        return
    try:
        names = {entry["id"]: entry["file_name"] for entry in content["images"]}
        for entry in content["annotations"]:
            yield {"file_name": names[entry["image_id"]], "caption": entry["caption"]}
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{name} looks like a COCO file, but lacks the key or id {error}. Only captions are read: each "
            "annotation needs a caption, and an image_id that an entry with a file_name has."
        ) from None
