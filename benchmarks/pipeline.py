"""Simulates Megatron's one-forward-one-backward schedule over an encoder and the language model's stages."""

import numpy as np

from mimo_loader.layout import routes
from mimo_loader.plan.balance import with_attention
from support import workload


def step_time(costs, micro, whole, dp_sizes, stages):
    """The mean over global batches. All stages have equal work on average, and sending takes no time."""
    each = [
        workload.loads(cost, micro, dp) for cost, dp in zip((costs[0], with_attention(costs[1])), dp_sizes, strict=True)
    ]
    encoder, language = (own.reshape(-1, whole // micro, own.shape[1]) / own.mean() for own in each)
    linked = np.zeros(dp_sizes, bool)
    linked[tuple(zip(*routes(*dp_sizes), strict=True))] = True
    return np.mean(
        [_one_step([first, *[rest] * stages], linked) for first, rest in zip(encoder, language, strict=True)]
    )


def _one_step(forwards, linked):
    """`forwards` has each stage's time by micro-batch and DP rank. A backward pass takes twice as long."""
    count, depth, ends = len(forwards[0]), len(forwards), {}
    waiting = [_passes(min(count, depth - 1 - stage), count) for stage in range(depth)]
    free = [np.zeros(own.shape[1]) for own in forwards]
    while any(waiting):
        for stage in (stage for stage in range(depth) if waiting[stage]):
            direction, number = waiting[stage][0]
            source = stage - direction
            ready = ends.get((direction, number, source)) if 0 <= source < depth else 0
            if ready is None:
                continue
            if {stage, source} == {0, 1}:  # across the bridge, a rank waits for all that share a group with it
                ready = ((linked if stage == 0 else linked.T) * ready).max(axis=1)
            free[stage] = np.maximum(free[stage], ready) + forwards[stage][number] * (1 if direction > 0 else 2)
            ends[direction, number, stage] = free[stage]
            waiting[stage].pop(0)
    return max(own.max() for own in free)


def _passes(warm_up, count):
    """(1, n) is micro-batch n's forward pass, and (-1, n) its backward pass."""
    steady = [own for n in range(warm_up, count) for own in ((1, n), (-1, n - warm_up))]
    return [*((1, n) for n in range(warm_up)), *steady, *((-1, n) for n in range(count - warm_up, count))]
