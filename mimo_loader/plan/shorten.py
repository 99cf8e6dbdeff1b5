"""Searches for the order of a global batch's slots that gives the shortest simulated step.

Each round simulates many random swaps at once, and makes the best. Replicas of the pipeline meet only when the step
ends, so each pair of them tries swaps of its own in the same round.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..order.permutation import derive, seed_key
from .timing import Pipeline
from .workload import Work

_TRIALS, _FEWEST_TRIALS = 512, 32  # in a round: in all, and for each team of replicas
_WHOLE_SHARES = 5  # every so many rounds swap two of a replica's micro-batches, and not two slots
_SLOWEST_WEIGHT = 16  # of a team's slower replica in its score
_PATIENCE = 15  # rounds without a gain
_BUNDLES = 12  # of similar slots, that stand for a micro-batch
_NEVER = 1 << 62
# A round costs about so many nanoseconds: once, for each action of the schedule, and for each of its numbers.
_ROUND_COST, _ACTION_COST, _NUMBER_COST = 400_000, 1_000, 1


class Limit(NamedTuple):
    work: Work
    peak: int  # that no rank's load may pass


def shorten(
    pipeline: Pipeline,
    times: Sequence[Work],
    order: np.ndarray,
    size: int,
    effort: int,
    limits: Sequence[Limit] = (),
    lanes: np.ndarray | None = None,
) -> np.ndarray:
    """An order that is no slower. `size` is the micro-batch's, and `effort` about the nanoseconds to spend."""
    order, replicas = order.copy(), math.gcd(pipeline.replicas, *(work.ranks for work in times))
    team_size = 1 if lanes is not None else min(2, replicas)
    count, micro_batches = replicas // team_size, len(order) // size
    trials, teams = max(_FEWEST_TRIALS, _TRIALS // count), np.arange(count)
    numbers = trials * max(work.ranks for work in times)
    cost = _ROUND_COST + pipeline.actions(micro_batches) * (_ACTION_COST + numbers * _NUMBER_COST)
    now = pipeline.replica_times([work.take(order).loads(size)[..., None] for work in times])[:, 0]
    best, least, last_gain = order.copy(), now.max(), 0
    for number in range(min(effort // cost, len(order))):
        noise = (derive(seed_key(number), np.arange(replicas + 2 * count * trials)) >> 1).astype(np.int64)
        members = np.argsort(noise[:replicas], kind="stable")[: count * team_size].reshape(count, team_size)
        span = 1 if number % _WHOLE_SHARES else size // replicas
        swaps = _swaps(noise[replicas:].reshape(2, count, trials), members, micro_batches, replicas, size, span, lanes)

        loads = [_trial_loads(work.take(order), size, swaps, span) for work in times]
        ends = pipeline.replica_times(loads)[members].astype(np.int64)
        scores = ends.sum(axis=1) + _SLOWEST_WEIGHT * ends.max(axis=1)
        for work, peak in limits if span == 1 else ():
            scores[(_after_swaps(work.take(order), size, swaps) > peak).any(axis=0)] = _NEVER
        chosen = scores.argmin(axis=1)
        now[members], (a, b), runs = ends[teams, :, chosen], swaps[:, teams, chosen], order.reshape(-1, span)
        runs[a], runs[b] = runs[b], runs[a]

        if now.max() < least:
            best, least = order.copy(), now.max()
        if chosen.any():
            last_gain = number
        elif number - last_gain >= _PATIENCE:
            break
    return best


def _swaps(
    noise: np.ndarray,
    members: np.ndarray,
    micro_batches: int,
    replicas: int,
    size: int,
    span: int,
    lanes: np.ndarray | None,
) -> np.ndarray:
    """Two runs of `span` slots for each team and trial. A team's first trial changes nothing."""
    width = size // replicas // span
    noise, batch = np.divmod(noise, micro_batches)
    noise, member = np.divmod(noise, members.shape[1])
    places = members[np.arange(len(members))[:, None], member] * width + noise % width
    if lanes is not None and span == 1:
        start, stop = (np.searchsorted(lanes, lanes[places[0]], side) for side in ("left", "right"))
        places[1] = start + noise[1] % (stop - start)
    swaps = batch * (size // span) + places
    swaps[1, :, 0] = swaps[0, :, 0]
    return swaps


def _trial_loads(work: Work, size: int, swaps: np.ndarray, span: int) -> np.ndarray:
    """By micro-batch, rank and trial."""
    loads, trials, per_rank = work.loads(size), swaps.shape[2], size // work.ranks
    result = loads.astype(np.int32).repeat(trials)
    if span == 1:
        result[swaps // per_rank * trials + np.arange(trials)] = _after_swaps(work, size, swaps)
    else:
        runs = loads.reshape(-1, span // per_rank)
        result.reshape(*runs.shape, trials)[swaps, :, np.arange(trials)] = runs[swaps[::-1]]
    return result.reshape(*loads.shape, trials)


def _after_swaps(work: Work, size: int, swaps: np.ndarray) -> np.ndarray:
    """The loads of the two shares that each swap of slots touches."""
    per_rank = size // work.ranks
    shares = swaps // per_rank
    coming = np.where(shares[0] == shares[1], swaps, swaps[::-1])
    sums = work.costs.reshape(-1, per_rank).sum(axis=1)[shares] - work.costs[swaps] + work.costs[coming]
    if work.widths is None:
        return sums
    ranked = np.sort(work.widths.reshape(-1, per_rank), axis=1)
    widest, second = ranked[:, -1][shares], ranked[:, -2][shares] if per_rank > 1 else 0
    staying = np.where(work.widths[swaps] == widest, second, widest)
    widths = np.maximum(staying, work.widths[coming])
    return sums * widths


def best_shares(pipeline: Pipeline, times: Sequence[Work], size: int, effort: int) -> list[np.ndarray]:
    """How much of each module's work each micro-batch should have, if its ranks could share that evenly.

    It searches a small model of the global batch, in which one swap moves as much as many swaps of slots do.
    """
    costs = [work.unpadded() for work in times]
    ranked, bundles, micro_batches = np.argsort(sum(costs), kind="stable"), min(size, _BUNDLES), len(costs[0]) // size
    edges = np.arange(micro_batches * bundles + 1) * size // bundles
    small = [
        Work(np.add.reduceat(own[ranked], edges[:-1]) // np.diff(edges) * (size // bundles) // work.ranks, 1)
        for own, work in zip(costs, times, strict=True)
    ]
    dealt = np.arange(micro_batches * bundles).reshape(bundles, micro_batches)
    dealt[1::2] = dealt[1::2, ::-1]  # back and forth, which makes even micro-batches
    order = shorten(pipeline, small, dealt.T.ravel(), bundles, effort)
    return [work.take(order).loads(bundles)[:, 0] for work in small]


def heaviest_in_the_middle(pipeline: Pipeline, times: Sequence[Work], order: np.ndarray, size: int) -> np.ndarray:
    """Each replica's micro-batches, rising and then falling. Stages wait least where neighbours are alike."""
    shape = len(order) // size, pipeline.replicas, -1
    weights = sum(work.take(order).loads(size).reshape(shape).max(axis=2) for work in times)
    ranked = np.argsort(weights, axis=0, kind="stable")
    places = np.concatenate([ranked[1::2], ranked[::2][::-1]])
    return np.take_along_axis(order.reshape(shape), places[:, :, None], axis=0).ravel()
