"""Finds the largest size that has few enough tokens, for a processor of which only the counts are known."""

import bisect
import functools
import math
from collections.abc import Callable

from ..media.budget import Fit

_STEPS = 32  # sizes from one to its half. They are fixed, so that searches for other budgets find their counts cached
_SMALLEST_SIDE = 16  # the longer one


def largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The last number for which something holds that stops holding as they grow; `low` if it holds for no other."""
    return low + bisect.bisect_left(range(low + 1, high + 1), True, key=lambda number: not holds(number))


def scaled_down(fit: Fit, most: float, tokens: Callable[[Fit], float]) -> Fit:
    """Where no size has so few, the largest one with the fewest. So a processor that scales back up loses no detail."""

    def at(step: int) -> Fit:
        return fit.at(*(max(1, round(side * 2 ** (-step / _STEPS))) for side in fit[:2]))

    count = functools.cache(lambda step: tokens(at(step)))
    halves = range(0, _STEPS * max(0, int(math.log2(max(fit[:2]) / _SMALLEST_SIDE))) + 1, _STEPS)
    if not any(count(step) <= most for step in halves):
        most = min(map(count, halves))
    enough = next(step for step in halves if count(step) <= most)
    return at(enough - largest(0, min(enough, _STEPS - 1), lambda back: count(enough - back) <= most))
