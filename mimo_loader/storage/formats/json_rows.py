"""JSON Lines, a JSON array, or objects one after another: told apart by content, not by name."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import DataError
from ..cache import Cache
from ..coco import as_caption_rows
from ..files import File
from ..json_text import parse_json
from ..limits import MAX_NESTING, MAX_ROW_BYTES
from ..shard import RangeShard, Shard
from ..unpack import as_utf8

SUFFIXES = (".json", ".jsonl", ".ndjson")
_BETWEEN = re.compile(r"[ \t\r\n,]*")


def open_shard(file: File, cache: Cache) -> Shard:
    shard = JsonShard(as_utf8(file, cache), cache)
    captions = as_caption_rows(shard, cache) if shard.rows == 1 else None
    return shard if captions is None else JsonShard(captions, cache)


class JsonShard(RangeShard):
    def parse(self, data: bytes) -> Any:
        return parse_json(data)

    def scan(self) -> Iterator[tuple[int, int]]:
        head = self.file.read(0, 1 << 16)
        body = head.removeprefix(codecs.BOM_UTF8).lstrip()
        start = len(head) - len(body)
        if body.startswith(b"[") and self._has_a_list_on_each_line(start):
            return self._lines(start)
        if body.startswith(b"["):
            return self._values(start + 1, in_array=True)
        if re.match(rb"\{[ \t]*[\r\n]", body) or (b"\r" in body and b"\n" not in body):
            return self._values(start, in_array=False)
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

    def _values(self, offset: int, in_array: bool) -> Iterator[tuple[int, int]]:
        """Latin-1 keeps a character's place equal to its byte's, so json's own scanner finds the ranges."""
        scan, text, at, row = json.JSONDecoder(strict=False).raw_decode, "", 0, 0
        while True:
            at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            whole = offset + len(text) >= self.file.size
            if in_array and text[at : at + 1] == "]":
                if any(chunk.strip() for chunk in self.file.chunks(offset + at + 1)):
                    raise self._broken(row, offset + at + 1, "more follows the closing ]")
                return
            if whole and at == len(text) and not in_array:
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
            offset, at, text = offset + at, 0, ""
            size = min(max(8 << 20, 2 * held), MAX_ROW_BYTES + 1)
            text = self.file.read(offset, offset + size).decode("latin-1")

    def _broken(self, row: int, offset: int, reason: str) -> DataError:
        return DataError(
            f"{self.name} is not valid JSON at row {row} (byte {offset:,}): {reason}. The rows after it "
            "cannot be found; mend the file."
        )
