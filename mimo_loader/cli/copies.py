"""Finds the rows that have the same digest. The digests wait on disk, and one bucket is in memory at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

LISTED = 1000  # rows that a report names, of each kind
_BUCKETS, _BUFFERED = 64, 1 << 18
_ROW = np.dtype([("digest", "<u8"), ("id", "<i8")])


class Matches:
    """For each dataset: how many of its rows equal another row, and the first such pairs of ids."""

    def __init__(self, datasets: int) -> None:
        self._counts, self._pairs = [0] * datasets, [np.empty((0, 2), np.int64)] * datasets

    def note(self, datasets: np.ndarray, ids: np.ndarray, others: np.ndarray) -> None:
        by_id = np.argsort(ids)
        pairs = np.column_stack([ids, others])[by_id]
        for number, start, count in zip(*np.unique(datasets[by_id], True, return_counts=True), strict=True):
            own = np.concatenate([self._pairs[number], pairs[start : start + min(int(count), LISTED)]])
            self._pairs[number] = own[np.argsort(own[:, 0])[:LISTED]]
            self._counts[number] += int(count)

    def of(self, number: int) -> dict[str, Any]:
        ids, others = self._pairs[number].T.tolist()
        return {"count": self._counts[number], "sample_ids": ids, "same_as": others}


class Copies:
    """`within` has the rows that repeat an earlier row of their dataset.

    `shared` has, of the other rows, those that another dataset holds too. Both are complete after `finish`.
    """

    def __init__(self, folder: Path, first_ids: Sequence[int]) -> None:
        self._paths, self._first_ids = [folder / f"digests-{number}" for number in range(_BUCKETS)], first_ids
        self._waiting: list[np.ndarray] = []
        self._buffered = 0
        self.within, self.shared = Matches(len(first_ids)), Matches(len(first_ids))

    def add(self, digests: Mapping[int, int]) -> None:
        """By sample id. The ids ascend from call to call."""
        self._waiting.append(np.array([(digest, sample_id) for sample_id, digest in digests.items()], _ROW))
        self._buffered += len(digests)
        if self._buffered >= _BUFFERED:
            self._spill()

    def finish(self) -> None:
        self._spill()
        for path in self._paths:
            rows = self._without_copies(np.fromfile(path, _ROW))
            same = np.flatnonzero(rows["digest"][1:] == rows["digest"][:-1])
            others = np.full(len(rows), -1)
            others[same] = rows["id"][same + 1]
            others[same + 1] = rows["id"][same]
            ids = rows["id"][others >= 0]
            self.shared.note(self._datasets(ids), ids, others[others >= 0])

    def _spill(self) -> None:
        # Copies are taken out already, so that a million of one row do not fill one bucket.
        rows = self._without_copies(np.concatenate([np.empty(0, _ROW), *self._waiting]))
        self._waiting, self._buffered, buckets = [], 0, rows["digest"] % _BUCKETS
        for number, path in enumerate(self._paths):
            with path.open("ab") as out:
                out.write(rows[buckets == number].tobytes())

    def _without_copies(self, rows: np.ndarray) -> np.ndarray:
        """Sorted by digest, and then by id."""
        rows = rows[np.lexsort((rows["id"], rows["digest"]))]
        datasets, is_copy = self._datasets(rows["id"]), np.zeros(len(rows), bool)
        is_copy[1:] = (rows["digest"][1:] == rows["digest"][:-1]) & (datasets[1:] == datasets[:-1])
        firsts = rows[~is_copy]
        self.within.note(datasets[is_copy], rows["id"][is_copy], firsts["id"][np.cumsum(~is_copy)[is_copy] - 1])
        return firsts

    def _datasets(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_ids, ids, "right") - 1
