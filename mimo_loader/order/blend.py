"""Interleaves datasets by position. A single dataset is a blend of one.

The datasets are halved again and again, and each halving deals positions out as a line-drawing
algorithm deals out steps. So the draws of any dataset before any position follow in log2(datasets)
steps, and stay within that many samples of the exact ratio.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .bits import Served
from .dataset import DatasetOrder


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


class Blend:
    def __init__(self, datasets: Sequence[DatasetOrder], segments: Sequence[Segment]) -> None:
        self.datasets, self.segments = list(datasets), list(segments)
        self._ratios = functools.cache(lambda number: _whole(segments[number].weights))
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
        """Each dataset's draws before a position."""
        segment = self.segment_at(position)
        since = _draws(_whole(segment.weights), position - segment.start)
        drawn = [a + b for a, b in zip(segment.drawn, since, strict=True)]
        return drawn + [0] * (len(self.datasets) - len(drawn))

    def served_by(self, served: Served) -> list[Served]:
        """For each dataset, the positions of its own order that have been served once these of the stream have."""
        ahead = [[np.empty(0, np.int64)] for _ in self.datasets]
        for number, _, drawn in self._by_dataset(served.ahead):
            ahead[number].append(drawn)
        found = zip(self.datasets, self.drawn(served.start), ahead, strict=True)
        return [dataset.served_by(Served.of(start, np.concatenate(own))) for dataset, start, own in found]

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

    def reweighted(self, position: int, weights: list[float]) -> "Blend":
        """The blend that takes `weights` from `position` on, with each dataset going on from its place."""
        before = self.segment_at(position)
        kept = [segment for segment in self.segments if segment.start <= position]
        if _whole(before.weights) == _whole(weights):
            return Blend(self.datasets, kept)
        epoch = self.epoch_at(position)
        new = Segment(position, epoch.number, epoch.start, weights, self.drawn(position), before.counts_idle)
        if position - epoch.start >= epoch_length(self.datasets, new):  # epochs get so short that this one is over
            new = new._replace(epoch=epoch.number + 1, epoch_start=position)
        return Blend(self.datasets, [*(segment for segment in kept if segment.start < position), new])

    def _by_dataset(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each dataset's number, which of the positions it serves, and how many draws it has had before each."""
        edges = [*np.searchsorted(positions, [segment.start for segment in self.segments]), len(positions)]
        for number, (segment, low, high) in enumerate(zip(self.segments, edges, edges[1:], strict=False)):
            if low == high:
                continue
            steps = positions[low:high] - segment.start
            for dataset, where, drawn in _deal(self._ratios(number), 0, np.arange(low, high), steps):
                yield dataset, where, drawn + segment.drawn[dataset]

    def segment_at(self, position: int) -> Segment:
        return self.segments[self._number_at(position)]

    def _number_at(self, position: int) -> int:
        return max(0, bisect.bisect_right(self.segments, position, key=lambda segment: segment.start) - 1)


def epoch_length(datasets: Sequence[DatasetOrder], segment: Segment) -> int:
    """The rows of the datasets that it draws from."""
    weighted = zip(datasets, segment.weights, strict=False)
    return sum(dataset.epoch_length for dataset, weight in weighted if weight or segment.counts_idle)


def _whole(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the ratio of the weights as they were written."""
    exact = {weight: Fraction(str(weight)) for weight in set(weights)}
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    divisor = math.gcd(*(int(weight * scale) for weight in exact.values()))
    whole = {given: int(weight * scale) // divisor for given, weight in exact.items()}
    return [whole[weight] for weight in weights]


def _left_share(weights: list[int], steps: "np.ndarray | int") -> "np.ndarray | int":
    total = sum(weights) or 1
    return (steps * sum(weights[: len(weights) // 2]) + total // 2) // total


def _deal(
    weights: list[int], first: int, where: np.ndarray, steps: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each dataset: which of the steps it serves, and how many draws it has had before each."""
    if not len(steps):
        return
    if len(weights) == 1:
        yield first, where, steps
        return
    half, may_overflow = len(weights) // 2, (int(steps[-1]) + 2) * sum(weights) >= 1 << 63
    exact = steps.astype(object) if may_overflow else steps
    before, after = (np.asarray(_left_share(weights, s), np.int64) for s in (exact, exact + 1))
    left = after > before
    yield from _deal(weights[:half], first, where[left], before[left])
    yield from _deal(weights[half:], first + half, where[~left], (steps - before)[~left])


def _draws(weights: list[int], steps: int) -> list[int]:
    if len(weights) == 1:
        return [steps]
    left, half = int(_left_share(weights, steps)), len(weights) // 2
    return _draws(weights[:half], left) + _draws(weights[half:], steps - left)
