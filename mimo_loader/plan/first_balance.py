"""The balancing of release 0.1.0, by which its unfinished global batches are finished. It may never change."""

import functools
from collections.abc import Sequence

import numpy as np

from .balance import Loads, make_swaps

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
    modules = [Loads(cost[order], dp, micro_batch_size, capped=False) for cost, dp in work]
    stride = -(-count // _PARTNERS)
    for number in range(_ROUNDS):
        partners = np.arange(number % stride, count, stride)
        change = functools.reduce(np.add, (module.changes(np.arange(count)[:, None], partners) for module in modules))
        best, gain = change.argmin(axis=1), change.min(axis=1)
        ranked = np.argsort(gain, kind="stable")[: np.count_nonzero(gain < 0)]
        make_swaps(order, modules, np.stack([ranked, partners[best[ranked]]], 1).tolist())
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
