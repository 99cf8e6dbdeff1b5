"""One dataset's endless order of rows, through all the changes that its run has accepted.

A run numbers a dataset's rows once, and gives new rows the next numbers. Its orders are of these *run rows*, so they
stay valid when files come and go. `Numbering` turns them into sample ids.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ..common.packed import Packed
from . import Order
from .bits import Bits, RowSet, Served, all_below, from_flags, to_bits
from .block import BlockOrder

MakeOrder = Callable[[int, np.ndarray | None, Sequence[int]], Order]  # from a length, block starts and more salt
GONE = -1  # in place of the sample id of a row that no longer exists
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Revision(Packed):
    """The rows that a dataset serves from some draw on."""

    size: int  # of run rows
    flipped: Bits  # the rows whose absence differs from the revision before, where none beyond its size is absent
    blocks: list[int] | None  # under block order, the distance of each block's first row from the one before
    served: Served = Served()  # noqa: RUF009  the positions of the revision before that had been drawn by then
    first_pass: int = 0
    remaining: list[int] = field(default_factory=list)  # the rows that are left to each pass that was under way
    lane_blocks: int = 0  # its share of a lane's buffer, if it has one lane that its blend cuts into many


class Passes:
    """A revision's order. The passes that were under way go on with the rows that they have not had, shuffled anew."""

    def __init__(self, make: MakeOrder, revision: Revision, before: "Passes | None" = None) -> None:
        self._make, self._revision, self._before = make, revision, before
        self.revisions: list[Revision] = [*before.revisions, revision] if before else [revision]
        self.rows: RowSet = RowSet(revision.size, revision.flipped ^ (before.rows.absent if before else 0))
        self.order = self._order_of(self.rows, ())
        # Where each pass that was under way goes on, and then where the first whole one starts.
        self._edges = list(itertools.accumulate(revision.remaining, initial=revision.served.total))
        self._first_whole = revision.first_pass + len(revision.remaining)
        self._earlier: dict[int, int] = {}  # the rows that each of those had served by then
        self._under_way = functools.lru_cache(2)(self._rest_of)

    def as_of(self, revisions: int) -> "Passes":
        own = self
        while own._before and len(own.revisions) > revisions:
            own = own._before
        return own

    def start_of(self, number: int) -> int:
        """The first position of a pass."""
        if number < self._first_whole:
            return self._edges[max(0, number - self._revision.first_pass)]
        return self._edges[-1] + (number - self._first_whole) * self.order.epoch_length

    def passes(self, positions: np.ndarray) -> np.ndarray:
        whole = self._first_whole + (positions - self._edges[-1]) // (self.order.epoch_length or 1)
        if not self._revision.remaining:
            return whole
        under_way = self._revision.first_pass + np.searchsorted(self._edges, positions, "right") - 1
        return np.where(positions < self._edges[-1], under_way, whole)

    def run_rows(self, positions: np.ndarray) -> np.ndarray:
        """At ascending positions."""
        *pieces, later = np.split(positions, np.searchsorted(positions, self._edges[1:]))
        found = []
        for number, (own, start) in enumerate(zip(pieces, self._edges, strict=False), self._revision.first_pass):
            if len(own):
                rows, order = self._under_way(number)
                found.append(rows.at(order.rows(own - start)))
        if len(later):
            shift = self._first_whole * self.order.epoch_length - self._edges[-1]
            found.append(self.rows.at(self.order.rows(later + shift)))
        return found[0] if len(found) == 1 else np.concatenate(found)

    def revised(self, served: Served, rows: RowSet, blocks: list[int] | None, has_one_pass: bool) -> Revision:
        """The next revision, which has `rows`."""
        first, last = self.passes(np.append(served.start, served.ahead))[[0, -1]].tolist()
        if has_one_pass or not len(self.rows):  # new rows take up the pass that has run out
            first = last = self._revision.first_pass
        under_way = range(first, max(last + 1, self._first_whole))
        remaining = [(rows.bits & ~self._had(number, served)).bit_count() for number in under_way]
        flipped = rows.absent ^ self.rows.absent
        return Revision(rows.size, flipped, blocks, served, first, remaining, self._revision.lane_blocks)

    def _had(self, number: int, served: Served) -> int:
        """The rows that a pass has served, in this revision and those before it."""
        start, stop, ahead = self.start_of(number), self.start_of(number + 1), served.ahead
        in_turn = range(start, min(stop, served.start))
        pieces = (np.arange(at, min(at + _AT_ONCE, in_turn.stop)) for at in in_turn[::_AT_ONCE])
        flags = np.zeros(self.rows.size, bool)
        for positions in itertools.chain(pieces, [ahead[(start <= ahead) & (ahead < stop)]]):
            if len(positions):
                flags[self.run_rows(positions)] = True
        return from_flags(flags) | self._had_before(number)

    def _had_before(self, number: int) -> int:
        if not self._revision.first_pass <= number < self._first_whole:
            return 0
        waiting, own = [], self  # oldest first, since a pass may have had more revisions than Python has frames
        while own._before and number not in own._earlier and own._revision.first_pass <= number < own._first_whole:
            waiting.append((own, own._before))
            own = own._before
        for own, before in reversed(waiting):
            own._earlier[number] = before._had(number, own._revision.served)
        return self._earlier[number]

    def _rest_of(self, number: int) -> tuple[RowSet, Order]:
        rows = RowSet(self.rows.size, self.rows.absent | self._had_before(number))
        return rows, self._order_of(rows, (len(self.revisions), number))

    def _order_of(self, rows: RowSet, salt: Sequence[int]) -> Order:
        if self._revision.blocks is None:
            return self._make(len(rows), None, salt)
        starts = np.unique(rows.places_of(np.cumsum(self._revision.blocks, dtype=np.int64)))
        return self._make(len(rows), starts[starts < len(rows)], salt)


class Numbering(NamedTuple):
    """Sample ids count through the data as it stands: through these spans of run rows, each a first row and a count."""

    first_id: int
    spans: list[tuple[int, int]]

    @classmethod
    def joined(cls, first_id: int, spans: Sequence[tuple[int, int]]) -> Self:
        result: list[tuple[int, int]] = []
        for first, count in spans:
            follows = bool(result) and sum(result[-1]) == first
            result.append((result[-1][0], result.pop()[1] + count) if follows else (first, count))
        return cls(first_id, result)

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + sum(count for _, count in self.spans))

    def sample_ids(self, run_rows: np.ndarray) -> np.ndarray:
        firsts, counts, ids = self._columns()
        order = np.argsort(firsts)
        span = order[np.searchsorted(firsts[order], run_rows, "right") - 1]
        offsets = run_rows - firsts[span]
        return np.where((offsets >= 0) & (offsets < counts[span]), ids[span] + offsets, GONE)

    def run_rows(self, sample_ids: np.ndarray) -> np.ndarray:
        firsts, _, ids = self._columns()
        span = np.searchsorted(ids, sample_ids, "right") - 1
        return firsts[span] + sample_ids - ids[span]

    def bits(self, rows: np.ndarray | None) -> int:
        """The run rows of these rows of the data, or of all."""
        if rows is None:
            return sum(all_below(count) << first for first, count in self.spans)
        return to_bits(rows if len(self.spans) == 1 and not self.spans[0][0] else self.run_rows(rows + self.first_id))

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        firsts, counts = np.array(self.spans or [(0, 0)], np.int64).T
        return firsts, counts, self.first_id + counts.cumsum() - counts


class DatasetOrder:
    """A dataset's draws, counted from the run's start. They pass over the positions that were `served` out of turn."""

    def __init__(self, passes: Passes, numbering: Numbering, served: Served) -> None:
        self.passes, self.numbering, self._ahead = passes, numbering, served.ahead
        self.served = served if served.mask else Served()
        self.epoch_length = passes.order.epoch_length
        self._open_before = self._ahead - np.arange(len(self._ahead))

    def ids(self, draws: np.ndarray) -> np.ndarray:
        rows, (first_id, spans) = self.passes.run_rows(self._positions(draws)), self.numbering
        return rows + (first_id - spans[0][0]) if len(spans) == 1 else self.numbering.sample_ids(rows)

    def pass_numbers(self, draws: np.ndarray) -> np.ndarray:
        return self.passes.passes(self._positions(draws))

    def lanes_of(self, draws: np.ndarray) -> np.ndarray:
        """Within a pass, draws of one number read the same blocks."""
        order = self.passes.order
        return self._positions(draws) % (order.lanes if isinstance(order, BlockOrder) else 1)

    def served_by(self, draws: Served) -> Served:
        """The positions that have been served once these draws have."""
        start = int(self._positions(np.array([draws.start]))[0])
        return Served.of(start, np.append(self._positions(draws.ahead), self._ahead[self._ahead >= start]))

    def _positions(self, draws: np.ndarray) -> np.ndarray:
        if not len(self._ahead):
            return draws
        in_turn = draws - len(self._ahead)
        return in_turn + np.searchsorted(self._open_before, in_turn, "right")
