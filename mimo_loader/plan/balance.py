"""Rearranges a global batch so that, in each micro-batch, a module's ranks have equal work.

It starts from the stream's own order and swaps slots, in a fixed number of rounds, wherever that brings the ranks'
loads nearer to their micro-batch's mean and lifts none above the highest that the global batch had. It keeps the
best round in which no module waits longer than before. All of it is integer work, so every rank finds one plan.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config import LoaderConfig, keeps_lanes
from ..order.permutation import derive, seed_key
from .entries import Costs
from .slots import Slot

_POOLS = (20, 48)  # the fewest and the most places among which a slot looks for a partner in one round
_ROUNDS = (8, 24)
_PAIRS = 1 << 19  # that are weighed for a global batch, as far as those bounds allow
_TOTAL = 1 << 24  # to which a micro-batch's work is scaled, so that all kinds of work count alike
_NEGLIGIBLE = 200  # a wait of one part in so many ends the search
_NEVER = 1 << 58
# A sample of this many tokens costs as much in attention as in all else, in a model about 2,700 wide.
_ATTENTION_PARITY = 32_768


class Work(NamedTuple):
    """One kind of work. A micro-batch is cut into `ranks` equal parts, and takes as long as its heaviest."""

    costs: np.ndarray  # of each slot
    ranks: int


def balance(works: Sequence[Work], micro_batch_size: int, lanes: np.ndarray | None = None) -> list[int]:
    """The new order of the slots. With `lanes`, a slot moves only to places that have the same number there."""
    count = len(works[0].costs)
    loads = [_Loads(work, micro_batch_size) for work in works if work.costs.any()]
    if all(own.ranks == 1 for own in loads):
        return list(range(count))
    lanes = np.resize(0 if lanes is None else lanes, count)
    pool = min(count, _bounded(_PAIRS // (_ROUNDS[1] * count), _POOLS))
    order, before = list(range(count)), [own.time() for own in loads]
    best, least, busy = list(order), sum(before), sum(sum(own.totals) for own in loads)
    for number in range(_bounded(_PAIRS // (pool * count), _ROUNDS)):
        for a, b in _proposals(loads, _pools(lanes, pool, number), lanes):
            if sum(own.change(a, b) for own in loads) < 0:  # earlier swaps may have spoilt it
                order[a], order[b] = order[b], order[a]
                for own in loads:
                    own.swap(a, b)
        times = [own.time() for own in loads]
        if sum(times) < least and all(now <= then for now, then in zip(times, before, strict=True)):
            best, least = list(order), sum(times)
        if (least - busy) * _NEGLIGIBLE < busy:
            break
    return best


def _bounded(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])


def _pools(lanes: np.ndarray, size: int, round_number: int) -> np.ndarray:
    """The places, shuffled within their lanes and cut into rows. The last row is completed from the first."""
    noise = derive(seed_key(round_number, 0), np.arange(len(lanes)))
    return np.resize(np.lexsort((noise, lanes)), (-(-len(lanes) // size), size))


def _proposals(loads: Sequence["_Loads"], pools: np.ndarray, lanes: np.ndarray) -> list[list[int]]:
    """Each place with its best partner in its pool, the largest gain first."""
    change = functools.reduce(np.add, (own.changes(pools) for own in loads))
    if lanes.any():
        change[_pairs(np.not_equal, lanes[pools])] = _NEVER
    partners, gains = np.take_along_axis(pools, change.argmin(axis=2), 1).ravel(), change.min(axis=2).ravel()
    ranked = np.argsort(gains, kind="stable")[: np.count_nonzero(gains < 0)]
    return np.stack([pools.ravel()[ranked], partners[ranked]], 1).tolist()


def _pairs(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    return operation(values[:, :, None], values[:, None, :])


class _Loads:
    """One kind of work: its cost in each place, and its load on each rank of each micro-batch."""

    def __init__(self, work: Work, micro_batch_size: int) -> None:
        self.ranks, self.per_rank, self.size = work.ranks, micro_batch_size // work.ranks, micro_batch_size
        cost = work.costs.astype(np.int64)
        cost = cost * max(1, _TOTAL * len(cost) // (micro_batch_size * int(cost.sum())))
        self.cost: list[int] = cost.tolist()
        self.loads: list[int] = cost.reshape(-1, self.per_rank).sum(axis=1).tolist()
        self.totals: list[int] = cost.reshape(-1, self.size).sum(axis=1).tolist()
        self.peak = max(self.loads)

    def time(self) -> int:
        """That all its ranks spend on the global batch, working or waiting."""
        return self.ranks * int(np.reshape(self.loads, (-1, self.ranks)).max(axis=1).sum())

    def change(self, a: int, b: int) -> int:
        """Half of what swapping places a and b adds to ranks * sum(load^2) - total^2."""
        rank_a, rank_b = a // self.per_rank, b // self.per_rank
        if rank_a == rank_b:
            return 0
        delta, load_a, load_b = self.cost[b] - self.cost[a], self.loads[rank_a], self.loads[rank_b]
        if load_a + delta > self.peak or load_b - delta > self.peak:
            return _NEVER
        batch_a, batch_b = a // self.size, b // self.size
        excess = self.ranks * (load_a - load_b) - self.totals[batch_a] + self.totals[batch_b]
        return delta * (excess + delta * (self.ranks - (batch_a != batch_b)))

    def changes(self, pools: np.ndarray) -> np.ndarray:
        """`change` for every two places of each pool."""
        rank, batch = pools // self.per_rank, pools // self.size
        load = np.array(self.loads)[rank]
        delta = _pairs(np.subtract, -np.array(self.cost)[pools])
        result = delta * (self.ranks - _pairs(np.not_equal, batch))
        result += _pairs(np.subtract, self.ranks * load - np.array(self.totals)[batch])
        result *= delta
        too_high = delta > (self.peak - load)[:, :, None]
        result[too_high | too_high.transpose(0, 2, 1)] = _NEVER
        result[_pairs(np.equal, rank)] = 0
        return result

    def swap(self, a: int, b: int) -> None:
        delta = self.cost[b] - self.cost[a]
        self.cost[a], self.cost[b] = self.cost[b], self.cost[a]
        self.loads[a // self.per_rank] += delta
        self.loads[b // self.per_rank] -= delta
        self.totals[a // self.size] += delta
        self.totals[b // self.size] -= delta


def with_attention(tokens: np.ndarray, sequences: np.ndarray | int = 1) -> np.ndarray:
    return tokens + tokens * tokens // sequences // _ATTENTION_PARITY


class Arranger:
    def __init__(self, config: LoaderConfig, costs: Costs) -> None:
        self._config, self._costs, self._loads, self._size = config, costs, costs.loads, config.micro_batch_size
        self._is_packed = config.packing != "none"

    def order(self, slots: Sequence[Slot]) -> list[int]:
        """In which a global batch's slots are dealt out."""
        works, tokens, starts = self.works(slots)
        if self._costs.lengths:  # tokens stand for memory, and these for time
            ids = np.array([draw.sample_id for slot in slots for draw in slot])
            count = np.maximum(1, self._costs.sequences(ids)) if self._costs.sequences else 1
            works += self._language_time(np.add.reduceat(with_attention(tokens, count), starts))
        return balance(works, self._size, self._lanes())

    def works(self, slots: Sequence[Slot]) -> tuple[list[Work], np.ndarray, np.ndarray]:
        """Each module's. Also the last one's cost for each sample, and where each slot starts among those."""
        ids = np.array([draw.sample_id for slot in slots for draw in slot])
        starts = np.cumsum([0, *map(len, slots[:-1])])
        tokens = [load.tokens(ids) for load in self._loads]
        works = [Work(np.add.reduceat(own, starts), load.dp) for own, load in zip(tokens, self._loads, strict=True)]
        return works, tokens[-1], starts

    def _language_time(self, compute: np.ndarray) -> list[Work]:
        if self._is_packed:
            return [Work(compute, self._loads[-1].dp)]
        # A rank pads to its longest sample, so a micro-batch takes as long as if each slot had its own rank.
        return [] if self._config.pad_to_seq_length else [Work(compute, self._size)]

    def _lanes(self) -> np.ndarray | None:
        """A number for each stretch of the micro-batch that lies within one rank of every module."""
        if not keeps_lanes(self._config):
            return None
        return np.sum([np.arange(self._size) * load.dp // self._size for load in self._loads], axis=0)
