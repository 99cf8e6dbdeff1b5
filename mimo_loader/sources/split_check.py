"""Refuses a metadata file that names the media of several splits, which `datasets` would keep apart."""

import json
from typing import Any, BinaryIO

from ..errors import DataError, EveryRankFault
from ..media import modality_of
from ..storage.cache import Cache
from ..storage.rows import StoredRows
from ..storage.splits import split_named_in


def check_one_split(stored: StoredRows, cache: Cache) -> None:
    def write(out: BinaryIO) -> None:
        read, marks = stored.reader(), set()
        for number in range(stored.count):
            marks.update(_split_marks(read, number))
        out.write(json.dumps(sorted(marks)).encode())

    file: Any = stored.shards[0].file
    marks = json.loads(cache.derived(file, "splits", write).read_bytes())
    if len({*marks} - {""}) > 1 or marks in (["test"], ["validation"]):
        raise DataError(
            f"{file.name} names media of the splits {[mark for mark in marks if mark]}, and only 'train' is asked "
            "for. Give each split's folder its own metadata file, or give this file as the path to use all rows."
        )


def _split_marks(read: Any, number: int) -> list[str]:
    try:
        row = read(number)
    except EveryRankFault:  # judged when its turn comes
        return []
    cells = [cell if isinstance(cell, list) else [cell] for cell in row.values()] if isinstance(row, dict) else []
    paths = [item for cell in cells for item in cell if isinstance(item, str) and modality_of(item)]
    relative = [path.replace("\\", "/") for path in paths if not path.startswith("/") and ":" not in path]
    return [split_named_in(path, "train") or "" for path in relative]
