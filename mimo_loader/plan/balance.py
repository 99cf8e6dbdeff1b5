"""Rearranges a global batch so that, in each micro-batch, a module's ranks have equal work.

It starts from the stream's own order and swaps slots, in a fixed number of rounds, wherever that brings the ranks'
loads nearer to their micro-batch's mean and lifts none above the highest that the global batch had. It keeps the
best round in which no module waits longer than before. All of it is integer work, so every rank finds one plan.
"""

import functools
from collections.abc import Iterable, Sequence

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
    loads = [_scaled(work, micro_batch_size) for work in works if work.costs.any()]
    if all(own.ranks == 1 for own in loads):
        return list(range(count))
    order, before = list(range(count)), [own.time() for own in loads]
    best, least, busy = list(order), sum(before), sum(sum(own.totals) for own in loads)
    for number in range(_bounded(_PAIRS // (_pool_size(count) * count), _ROUNDS)):
        make_swaps(order, loads, _proposals(loads, lanes, number))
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
    loads = [_scaled(work, micro_batch_size, own) for work, own in pairs if work.costs.any() and own.any()]
    for number in range(_FITTING_ROUNDS if loads else 0):
        make_swaps(order, loads, _proposals(loads, lanes, number))
    return order


def make_swaps(order: list[int], loads: Sequence["Loads"], pairs: Iterable[Sequence[int]]) -> None:
    for a, b in pairs:
        if sum(own.change(a, b) for own in loads) < 0:  # earlier swaps may have spoilt it
            order[a], order[b] = order[b], order[a]
            for own in loads:
                own.swap(a, b)


def _scaled(work: Work, micro_batch_size: int, shares: np.ndarray | None = None) -> "Loads":
    cost = work.costs.astype(np.int64)
    cost = cost * max(1, _TOTAL * len(cost) // (micro_batch_size * int(cost.sum())))
    return Loads(cost, work.ranks, micro_batch_size, shares)


def _pool_size(count: int) -> int:
    return min(count, _bounded(_PAIRS // (_ROUNDS[1] * count), _POOLS))


def _bounded(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])


def _pools(lanes: np.ndarray, size: int, round_number: int) -> np.ndarray:
    """The places, shuffled within their lanes and cut into rows. The last row is completed from the first."""
    noise = derive(seed_key(round_number, 0), np.arange(len(lanes)))
    return np.resize(np.lexsort((noise, lanes)), (-(-len(lanes) // size), size))


def _proposals(loads: Sequence["Loads"], lanes: np.ndarray | None, round_number: int) -> list[list[int]]:
    """Each place with its best partner in its pool, the largest gain first."""
    count = len(loads[0].cost)
    lanes = np.resize(0 if lanes is None else lanes, count)
    pools = _pools(lanes, _pool_size(count), round_number)
    a, b = pools[:, :, None], pools[:, None, :]
    change = functools.reduce(np.add, (own.changes(a, b) for own in loads))
    if lanes.any():
        change[lanes[a] != lanes[b]] = _NEVER
    partners, gains = np.take_along_axis(pools, change.argmin(axis=2), 1).ravel(), change.min(axis=2).ravel()
    ranked = np.argsort(gains, kind="stable")[: np.count_nonzero(gains < 0)]
    return np.stack([pools.ravel()[ranked], partners[ranked]], 1).tolist()


class Loads:
    """One kind of work: its cost in each place, and its load on each rank of each micro-batch."""

    def __init__(
        self, cost: np.ndarray, ranks: int, micro_batch_size: int, shares: np.ndarray | None = None, capped: bool = True
    ) -> None:
        """If it is `capped`, no swap may lift a load above the highest that it starts with."""
        self.ranks, self.per_rank, self.size = ranks, micro_batch_size // ranks, micro_batch_size
        self.cost: list[int] = cost.tolist()
        self.loads: list[int] = cost.reshape(-1, self.per_rank).sum(axis=1).tolist()
        self.totals: list[int] = cost.reshape(-1, self.size).sum(axis=1).tolist()
        self.peak = max(self.loads) if capped else _NEVER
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

    def changes(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """`change` for two arrays of places, which are broadcast against each other."""
        cost, places = np.array(self.cost), np.arange(len(self.cost))
        rank, batch = places // self.per_rank, places // self.size
        load = np.array(self.loads)[rank]
        excess, room = self.ranks * load - np.array(self.totals)[batch], self.peak - load
        delta = cost[b] - cost[a]
        result = delta * (self.ranks - (self.follows and batch[a] != batch[b]))
        result += excess[a] - excess[b]
        result *= delta
        result[(delta > room[a]) | (delta < -room[b])] = _NEVER
        result[rank[a] == rank[b]] = 0
        return result

    def swap(self, a: int, b: int) -> None:
        delta = self.cost[b] - self.cost[a]
        self.cost[a], self.cost[b] = self.cost[b], self.cost[a]
        self.loads[a // self.per_rank] += delta
        self.loads[b // self.per_rank] -= delta
        if self.follows:
            self.totals[a // self.size] += delta
            self.totals[b // self.size] -= delta
