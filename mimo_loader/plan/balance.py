"""Rearranges a global batch so that, in each micro-batch, a module's ranks have equal work.

It starts from the stream's own order and swaps slots, in a fixed number of rounds, wherever that brings the ranks'
loads nearer to their micro-batch's mean and lifts none above the highest that the global batch had. It keeps the
best round in which no module waits longer than before. All of it is integer work, so every rank finds one plan.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..order.permutation import derive, seed_key
from .workload import Work

_POOLS = (20, 48)  # the fewest and the most places among which a slot looks for a partner in one round
_ROUNDS, _FITTING_ROUNDS = (8, 24), 6
_PAIRS = 1 << 19  # that are weighed for a global batch, as far as those bounds allow
_TOTAL = 1 << 24  # to which a micro-batch's work is scaled, so that all kinds of work count alike
_NEGLIGIBLE = 200  # a wait of one part in so many ends the search
_NEVER = 1 << 58


def balance(works: Sequence[Work], micro_batch_size: int, lanes: np.ndarray | None = None) -> list[int]:
    """The new order of the slots. With `lanes`, a slot moves only to places that have the same number there."""
    count = len(works[0].costs)
    loads = [_Loads(work, micro_batch_size) for work in works if work.costs.any()]
    if all(own.ranks == 1 for own in loads):
        return list(range(count))
    order, before = list(range(count)), [own.time() for own in loads]
    best, least, busy = list(order), sum(before), sum(sum(own.totals) for own in loads)
    for number in range(_bounded(_PAIRS // (_pool_size(count) * count), _ROUNDS)):
        _swap(order, loads, lanes, number)
        times = [own.time() for own in loads]
        if sum(times) < least and all(now <= then for now, then in zip(times, before, strict=True)):
            best, least = list(order), sum(times)
        if (least - busy) * _NEGLIGIBLE < busy:
            break
    return best


def fit(
    works: Sequence[Work], shares: Sequence[np.ndarray], micro_batch_size: int, lanes: np.ndarray | None = None
) -> list[int]:
    """As `balance`, but towards a given share of each work in each micro-batch."""
    order, pairs = list(range(len(works[0].costs))), zip(works, shares, strict=True)
    loads = [_Loads(work, micro_batch_size, own) for work, own in pairs if work.costs.any() and own.any()]
    for number in range(_FITTING_ROUNDS if loads else 0):
        _swap(order, loads, lanes, number)
    return order


def _swap(order: list[int], loads: Sequence["_Loads"], lanes: np.ndarray | None, round_number: int) -> None:
    lanes = np.resize(0 if lanes is None else lanes, len(order))
    for a, b in _proposals(loads, _pools(lanes, _pool_size(len(order)), round_number), lanes):
        if sum(own.change(a, b) for own in loads) < 0:  # earlier swaps may have spoilt it
            order[a], order[b] = order[b], order[a]
            for own in loads:
                own.swap(a, b)


def _pool_size(count: int) -> int:
    return min(count, _bounded(_PAIRS // (_ROUNDS[1] * count), _POOLS))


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

    def __init__(self, work: Work, micro_batch_size: int, shares: np.ndarray | None = None) -> None:
        self.ranks, self.per_rank, self.size = work.ranks, micro_batch_size // work.ranks, micro_batch_size
        cost = work.costs.astype(np.int64)
        cost = cost * max(1, _TOTAL * len(cost) // (micro_batch_size * int(cost.sum())))
        self.cost: list[int] = cost.tolist()
        self.loads: list[int] = cost.reshape(-1, self.per_rank).sum(axis=1).tolist()
        self.totals: list[int] = cost.reshape(-1, self.size).sum(axis=1).tolist()
        self.peak = max(self.loads)
        self.follows = shares is None  # whether `totals`, which the ranks aim at, follow the swaps
        if shares is not None:
            total, whole = sum(self.totals), int(shares.sum())
            self.totals = [total * share // whole for share in shares.tolist()]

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
        return delta * (excess + delta * (self.ranks - (self.follows and batch_a != batch_b)))

    def changes(self, pools: np.ndarray) -> np.ndarray:
        """`change` for every two places of each pool."""
        rank, batch = pools // self.per_rank, pools // self.size
        load = np.array(self.loads)[rank]
        delta = _pairs(np.subtract, -np.array(self.cost)[pools])
        result = delta * (self.ranks - (self.follows and _pairs(np.not_equal, batch)))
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
        if self.follows:
            self.totals[a // self.size] += delta
            self.totals[b // self.size] -= delta
