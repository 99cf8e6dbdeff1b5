"""Interleaves datasets by position. A single dataset is a blend of one."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from . import dealing
from .bits import Served
from .dataset import DatasetOrder
from .permutation import seed_key

LARGEST_WINDOW = 1 << 21  # positions that are planned at once


class Draw(NamedTuple):
    """One use of a sample. Anything random about it is seeded by these two, and so is the same on every rank."""

    sample_id: int
    pass_number: int = 0  # over its own dataset, which in a blend is not the epoch


class Epoch(NamedTuple):
    number: int
    start: int
    stop: int


class Segment(NamedTuple):
    """A stretch of the stream with fixed weights, which covers the first `len(weights)` datasets."""

    start: int
    epoch: int
    epoch_start: int  # after a change of data, where an epoch of the new length would have begun
    weights: list[float]
    drawn: list[int]
    counts_idle: bool = False  # in an epoch's length, as runs do that had a weight of 0 before release 0.3.0
    length: int = 0  # of an epoch, where `repeats` set it


class Blend:
    """Without a `seed`, the datasets take turns as they did before release 0.3.0.

    With `lanes`, position p is in lane p % lanes, and each lane reads its own stretch of each dataset's order.
    """

    def __init__(
        self, datasets: Sequence[DatasetOrder], segments: Sequence[Segment], seed: int | None = None, lanes: int = 1
    ) -> None:
        self.datasets, self.segments, self.seed, self.lanes = list(datasets), list(segments), seed, lanes
        self._rule = dealing.periodic if seed is None else dealing.stratified
        self._window = min(LARGEST_WINDOW, max(epoch_length(datasets, own) for own in segments))
        self._window_draws = functools.lru_cache(2)(self._window_at)
        self._ratios = functools.cache(lambda number: dealing.integer_ratio(segments[number].weights))
        self._epoch_length = functools.cache(lambda number: epoch_length(datasets, segments[number]))

    def ids(self, positions: np.ndarray) -> np.ndarray:
        """The sample ids at ascending positions."""
        result = np.empty_like(positions)
        for number, where, drawn in self._by_dataset(positions):
            result[where] = self.datasets[number].ids(drawn)
        return result

    def draws(self, positions: np.ndarray) -> np.ndarray:
        """As `ids`, with a row for each position: the fields of its `Draw`."""
        ids, passes = np.empty_like(positions), np.empty_like(positions)
        for number, where, drawn in self._by_dataset(positions):
            ids[where], passes[where] = self.datasets[number].ids(drawn), self.datasets[number].pass_numbers(drawn)
        return np.stack([ids, passes], 1)

    def drawn(self, position: int) -> list[int]:
        """How many draws each dataset has had before a position."""
        segment, ratio = self.segment_at(position), self._ratios(self._number_at(position))
        since = dealing.draws(self._rule, self._key(segment), ratio, position - segment.start)
        drawn = [a + b for a, b in zip(segment.drawn, since, strict=True)]
        return drawn + [0] * (len(self.datasets) - len(drawn))

    def counts(self, served: Served) -> list[int]:
        """How many draws each dataset has had once these positions are served."""
        ahead = np.bincount(self._lookup(served.ahead)[0], minlength=len(self.datasets))
        return (ahead + self.drawn(served.start)).tolist()

    def served_by(self, served: Served) -> list[Served]:
        """For each dataset, the positions of its own order that have been served once these of the stream have."""
        ahead = [[np.empty(0, np.int64)] for _ in self.datasets]
        in_turn = served.start - ((served.start - self.segments[0].start) % self._window if self.lanes > 1 else 0)
        for number, _, drawn in self._by_dataset(np.append(np.arange(in_turn, served.start), served.ahead)):
            ahead[number].append(drawn)
        found = zip(self.datasets, self.drawn(in_turn), ahead, strict=True)
        return [dataset.served_by(Served.of(start, np.concatenate(own))).shortest() for dataset, start, own in found]

    def epoch_at(self, position: int) -> Epoch:
        number = self._number_at(position)
        segment, length = self.segments[number], self._epoch_length(number)
        passed = (position - segment.epoch_start) // length
        start = segment.epoch_start + passed * length
        return Epoch(segment.epoch + passed, start, start + length)

    def epoch_start(self, epoch: int) -> int:
        number = max(0, bisect.bisect_right(self.segments, epoch, key=lambda segment: segment.epoch) - 1)
        segment = self.segments[number]
        return segment.epoch_start + (epoch - segment.epoch) * self._epoch_length(number)

    def reweighted(self, position: int, weights: list[float], length: int = 0) -> "Blend":
        """The blend that takes `weights` from `position` on, with each dataset going on from its place."""
        before, epoch = self.segment_at(position), self.epoch_at(position)
        kept = [segment for segment in self.segments if segment.start <= position]
        new = Segment(position, epoch.number, epoch.start, weights, self.drawn(position), before.counts_idle, length)
        length = epoch_length(self.datasets, new)
        if (self._ratios(len(kept) - 1), epoch.stop - epoch.start) != (dealing.integer_ratio(weights), length):
            if position - epoch.start >= length:  # epochs get so short that this one is over
                new = new._replace(epoch=epoch.number + 1, epoch_start=position)
            kept = [*(segment for segment in kept if segment.start < position), new]
        return Blend(self.datasets, kept, self.seed, self.lanes)

    def _by_dataset(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each dataset's number, which of the positions it serves, and its draws there, which ascend."""
        if self.lanes == 1:
            yield from self._in_turn(positions)
            return
        numbers, draws = self._lookup(positions)
        ascending = np.lexsort((draws, numbers))
        for where in np.split(ascending, np.flatnonzero(np.diff(numbers[ascending])) + 1) if len(positions) else ():
            yield int(numbers[where[0]]), where, draws[where]

    def _lookup(self, positions: np.ndarray) -> np.ndarray:
        """Two rows: the dataset's number at each of the ascending positions, and its draw there."""
        if self.lanes == 1 or not len(positions):
            return self._dealt(positions)
        steps, pieces = positions - self.segments[0].start, []
        for window in range(steps[0] // self._window, steps[-1] // self._window + 1):
            low, high = np.searchsorted(steps, [window * self._window, (window + 1) * self._window])
            if low < high:
                pieces.append(self._window_draws(window).take(steps[low:high] - window * self._window, axis=1))
        return np.concatenate(pieces, axis=1)

    def _dealt(self, positions: np.ndarray) -> np.ndarray:
        """As `_lookup`. With lanes, the positions must be one whole window."""
        result = np.empty((2, len(positions)), np.int64)
        for number, where, drawn in self._in_turn(positions):
            if self.lanes > 1:  # draws change places only within one pass over one dataset
                dataset = self.datasets[number]
                lanes, passes = positions[where] % self.lanes, dataset.pass_numbers(drawn)
                # Every other lane runs backwards, so that neighbours need the blocks that they share at the same time.
                where = where[np.lexsort((np.where(lanes % 2, -where, where), lanes, passes))]
                drawn = drawn[np.lexsort((dataset.lanes_of(drawn), passes))]
            result[0, where], result[1, where] = number, drawn
        return result

    def _window_at(self, window: int) -> np.ndarray:
        return self._dealt(self.segments[0].start + window * self._window + np.arange(self._window))

    def _in_turn(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """As `_by_dataset`, where each dataset's draws follow one another."""
        edges = [*np.searchsorted(positions, [segment.start for segment in self.segments]), len(positions)]
        pieces = defaultdict(list)
        for number, (segment, low, high) in enumerate(zip(self.segments, edges, edges[1:], strict=False)):
            if low == high:
                continue
            places, steps = np.arange(low, high), positions[low:high] - segment.start
            key, ratio = self._key(segment), self._ratios(number)
            for dataset, where, drawn in dealing.deal(self._rule, key, ratio, places, steps):
                pieces[dataset].append((where, drawn + segment.drawn[dataset]))
        for dataset, own in pieces.items():
            where, drawn = np.concatenate(own, axis=1)
            yield dataset, where, drawn

    def _key(self, segment: Segment) -> int:
        return int(seed_key(self.seed or 0, -1, segment.start)[0]) >> 32

    def segment_at(self, position: int) -> Segment:
        return self.segments[self._number_at(position)]

    def _number_at(self, position: int) -> int:
        return max(0, bisect.bisect_right(self.segments, position, key=lambda segment: segment.start) - 1)


def epoch_length(datasets: Sequence[DatasetOrder], segment: Segment) -> int:
    """By default, the rows of the datasets that it draws from."""
    weighted = zip(datasets, segment.weights, strict=False)
    return segment.length or sum(dataset.epoch_length for dataset, weight in weighted if weight or segment.counts_idle)
