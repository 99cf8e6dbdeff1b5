"""Deals a stream's positions out to weighted datasets.

The datasets are halved again and again, and a **rule** tells how many of the first n steps go to the left half. So
the draws of any dataset before any step follow in log2(datasets) halvings, and stay within two or three samples of
the exact ratio.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

Steps = Any  # an int or an int64 array, for which the arithmetic is the same
Rule = Callable[[Steps, int, int, int], Steps]  # from the steps, the left half's weight, the total and a key
_CIRCLE = 1 << 32
_HALF = _CIRCLE // 2


def stratified(steps: Steps, left: int, total: int, key: int) -> Steps:
    """The lighter half's k-th draw has a random place in the k-th of equal stretches, so every step is as likely.

    The even stretches draw a point on a circle, and the odd ones take the point between their neighbours'. Folded
    onto a stretch, each point is uniform, and near enough to the one before that two draws never fall on one step.
    """
    if 2 * left > total:
        return steps - stratified(steps, total - left, total, key)
    if total > _CIRCLE:  # so that products fit in 63 bits
        left, total = Fraction(left, total).limit_denominator(_CIRCLE).as_integer_ratio()
    periods, rest = divmod(steps, total)
    stretch, passed = divmod(rest * left, total)
    stretch += periods * left
    before, after = _hash(key + (stretch >> 1)), _hash(key + (stretch + 1 >> 1))
    point = (before + (_signed(after - before) >> 1)) & (_CIRCLE - 1)
    place = abs(2 * _signed(point) + 1) >> 1
    return stretch + (place * total >> 31 < passed)


def periodic(steps: Steps, left: int, total: int, key: int) -> Steps:
    """Of runs that began before release 0.3.0. Its period can fall into step with the ranks."""
    if isinstance(steps, np.ndarray) and (int(steps.max()) + 1) * total >= 1 << 63:
        return ((steps.astype(object) * left + total // 2) // total).astype(np.int64)
    return (steps * left + total // 2) // total


def integer_ratio(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the ratio of the weights as they were written."""
    exact = list(map(_as_written, weights))
    scale = math.lcm(*{denominator for _, denominator in exact})
    scaled = [numerator * (scale // denominator) for numerator, denominator in exact]
    divisor = math.gcd(*scaled)
    return [weight // divisor for weight in scaled]


def deal(
    rule: Rule, key: int, weights: list[int], where: np.ndarray, steps: np.ndarray, first: int = 0
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each dataset: its number, `where` of the steps that it serves, and its draws before each of those."""
    if not len(steps):
        return
    if len(weights) == 1:
        yield first, where, steps
        return
    half = len(weights) // 2
    before, after = rule(steps + np.array([[0], [1]]), sum(weights[:half]), sum(weights), key)
    left = after > before
    yield from deal(rule, _hash(key + 1), weights[:half], where[left], before[left], first)
    yield from deal(rule, _hash(key + 2), weights[half:], where[~left], (steps - before)[~left], first + half)


def draws(rule: Rule, key: int, weights: list[int], steps: int) -> list[int]:
    """Each dataset's, in so many steps."""
    if len(weights) == 1 or not steps:
        return [steps] * len(weights)
    half = len(weights) // 2
    left = rule(steps, sum(weights[:half]), sum(weights), key)
    return draws(rule, _hash(key + 1), weights[:half], left) + draws(rule, _hash(key + 2), weights[half:], steps - left)


@functools.lru_cache(1 << 12)
def _as_written(weight: float) -> tuple[int, int]:
    return Fraction(str(weight)).as_integer_ratio()


def _signed(angle: Steps) -> Steps:
    return ((angle + _HALF) & (_CIRCLE - 1)) - _HALF


def _hash(x: Steps) -> Steps:
    """Of 32 bits. The constants are from Chris Wellons's hash-prospector."""
    x = x & (_CIRCLE - 1)
    x = (x ^ x >> 16) * 0x21F0AAAD & (_CIRCLE - 1)
    x = (x ^ x >> 15) * 0x735A2D97 & (_CIRCLE - 1)
    return x ^ x >> 15
