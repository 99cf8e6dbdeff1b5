"""The balancing of release 0.1.0, by which its unfinished global batches are finished. It may never change."""

import functools
from collections.abc import Sequence

import numpy as np

_ROUNDS = 14
_PARTNERS = 128  # swap partners that a round weighs for each slot
_MEAN_COST = 1 << 10


def first_balance(costs: Sequence[np.ndarray], dp_sizes: Sequence[int], micro_batch_size: int) -> list[int]:
    """The new order of the slots. `costs` and `dp_sizes` have an entry for each kind of work."""
    count = len(costs[0])
    work = [(cost.astype(np.int64), dp) for cost, dp in zip(costs, dp_sizes, strict=True)]
    work = [(cost * (_MEAN_COST * count) // cost.sum(), dp) for cost, dp in work if dp > 1 and cost.any()]
    if not work:
        return list(range(count))
    order = _deal(np.sum([cost for cost, _ in work], axis=0), int(np.lcm.reduce(dp_sizes)), micro_batch_size)
    modules = [_Loads(cost[order], dp, micro_batch_size) for cost, dp in work]
    stride = -(-count // _PARTNERS)
    for number in range(_ROUNDS):
        partners = np.arange(number % stride, count, stride)
        change = functools.reduce(np.add, (module.changes(partners) for module in modules))
        best, gain = change.argmin(axis=1), change.min(axis=1)
        for a in np.argsort(gain, kind="stable")[: np.count_nonzero(gain < 0)].tolist():
            b = int(partners[best[a]])
            if sum(module.change(a, b) for module in modules) < 0:  # earlier swaps may have spoilt it
                order[a], order[b] = order[b], order[a]
                for module in modules:
                    module.swap(a, b)
    return _in_stream_order(order, micro_batch_size)


def _deal(cost: np.ndarray, grid: int, micro_batch_size: int) -> list[int]:
    """By falling cost, back and forth over the groups of one micro-batch after another."""
    rows = np.argsort(-cost, kind="stable").reshape(-1, micro_batch_size // grid, grid)
    rows[:, 1::2] = rows[:, 1::2, ::-1].copy()
    return rows.transpose(0, 2, 1).ravel().tolist()


def _in_stream_order(order: list[int], size: int) -> list[int]:
    """Keep the heaviest micro-batch from always coming first."""
    micro_batches = sorted(order[start : start + size] for start in range(0, len(order), size))
    return [slot for micro_batch in micro_batches for slot in micro_batch]


class _Loads:
    """One module's cost in each place, and its load on each rank of each micro-batch."""

    def __init__(self, cost: np.ndarray, dp: int, micro_batch_size: int) -> None:
        self.dp, self.per_rank, self.size = dp, micro_batch_size // dp, micro_batch_size
        self.cost: list[int] = cost.tolist()
        self.loads: list[int] = cost.reshape(-1, self.per_rank).sum(axis=1).tolist()
        self.totals: list[int] = cost.reshape(-1, self.size).sum(axis=1).tolist()

    def change(self, a: int, b: int) -> int:
        """Half of what swapping places a and b adds to dp * sum(load^2) - total^2."""
        rank_a, rank_b, batch_a, batch_b = (a // self.per_rank, b // self.per_rank, a // self.size, b // self.size)
        if rank_a == rank_b:
            return 0
        delta = self.cost[b] - self.cost[a]
        excess = self.dp * (self.loads[rank_a] - self.loads[rank_b]) - self.totals[batch_a] + self.totals[batch_b]
        return delta * (excess + delta * (self.dp - (batch_a != batch_b)))

    def changes(self, partners: np.ndarray) -> np.ndarray:
        """`change` for every place and each of the partners."""
        cost, places = np.array(self.cost), np.arange(len(self.cost))
        rank, batch = places // self.per_rank, places // self.size
        excess = self.dp * np.array(self.loads)[rank] - np.array(self.totals)[batch]
        delta = cost[partners] - cost[:, None]
        result = delta * (self.dp - (batch[:, None] != batch[partners]))
        result += excess[:, None] - excess[partners]
        result *= delta
        result[rank[:, None] == rank[partners]] = 0
        return result

    def swap(self, a: int, b: int) -> None:
        delta = self.cost[b] - self.cost[a]
        self.cost[a], self.cost[b] = self.cost[b], self.cost[a]
        for place, gained in ((a, delta), (b, -delta)):
            self.loads[place // self.per_rank] += gained
            self.totals[place // self.size] += gained
