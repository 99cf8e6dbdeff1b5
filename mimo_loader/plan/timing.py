"""How long a step takes on Megatron's one-forward-one-backward schedule.

Each stage runs its passes in a fixed order. Megatron's sends block, so two stages that hand over a tensor both wait for
the later one. Across a bridge a rank waits for all its peers twice, for their shapes and then for their rows.
A backward pass takes twice as long as a forward pass. Sending, and the optimizer, take no time.
"""

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..config import LoaderConfig
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout, encoders

BACKWARD = 2  # times the forward pass
_FORWARD_PASS, _BACKWARD_PASS, _MEETING = range(3)
_Action = tuple[int, int, int]  # its kind, its stage, and its micro-batch or the other stage


class Stage(NamedTuple):
    module: str
    ranks: int  # 1 where its DP ranks meet at every micro-batch, as under FSDP or expert parallelism
    hosted: tuple[int, ...]  # the numbers of the modules that it runs
    following: int | None  # the stage that takes its output


class Pipeline:
    """`modules` names the model's modules. One that has no ranks of its own runs on the first language stage.

    `means` has each module's forward time on one stage for an average share, and `passes` its whole time over that.
    """

    def __init__(self, config: LoaderConfig, layout: Layout, modules: Sequence[str]) -> None:
        towers = [name for name in modules if name != LANGUAGE]
        for key in ("encoder_work", "frozen_encoders"):
            if unknown := [name for name in getattr(config, key) if name not in towers]:
                raise ConfigError(f"{key} names {unknown[0]!r}, which is no encoder of this job; it has {towers}.")
        language = layout.modules[LANGUAGE]
        self.parallelism = [layout.modules.get(name, dataclasses.replace(language, pp=1)) for name in modules]
        self.passes = [1 if name in config.frozen_encoders else 1 + BACKWARD for name in modules]
        self.means = [
            Fraction(config.encoder_work[name]) * language.size / module.size
            if name in config.encoder_work
            else Fraction(1 + BACKWARD, passes)
            for name, module, passes in zip(modules, self.parallelism, self.passes, strict=True)
        ]
        self._world_size = layout.world_size
        # Even ranks suit a plain model whether or not it is sharded.
        sharded = len(layout.modules) == language.pp == 1 if config.sharded is None else config.sharded
        self.stages = tuple(_stages(layout, modules, sharded))
        self.replicas = math.gcd(*(stage.ranks for stage in self.stages))  # that meet only when the step ends
        self.is_lockstep = len(self.stages) == self.replicas == 1  # all ranks meet at every micro-batch

    def actions(self, micro_batches: int) -> int:
        return len(_actions(self.stages, micro_batches))

    def time_without_idling(self, loads: Sequence[np.ndarray]) -> np.ndarray:
        """Of a step, if all ranks shared its work evenly."""
        each = zip(loads, self.passes, self.parallelism, strict=True)
        work = (load.mean(axis=1).sum(axis=0) * passes * module.size for load, passes, module in each)
        return functools.reduce(np.add, work) / self._world_size

    def step_time(self, loads: Sequence[np.ndarray]) -> np.ndarray:
        """`loads` has each module's forward time on one stage, by micro-batch, DP rank and any number of plans."""
        return self.replica_times(loads).max(axis=0)

    def replica_times(self, loads: Sequence[np.ndarray]) -> np.ndarray:
        """By replica and plan. Given the loads of fewer ranks, it takes them for one replica's."""
        shared = functools.cache(functools.partial(self._pass_times, loads))
        times = [shared(stage.hosted, stage.ranks == 1) for stage in self.stages]
        clocks = [np.zeros_like(forward[0]) for forward, _ in times]
        for kind, own, other in _actions(self.stages, len(loads[0])):
            if kind != _MEETING:
                clocks[own] = clocks[own] + times[own][kind][other]
            elif self.stages[own].module == self.stages[other].module:
                clocks[own] = clocks[other] = np.maximum(clocks[own], clocks[other])
            else:
                clocks[own], clocks[other] = _across_bridge(clocks[own], clocks[other])
        replicas = math.gcd(*map(len, clocks))
        return functools.reduce(np.maximum, (own.reshape(replicas, -1, own.shape[1]).max(axis=1) for own in clocks))

    def _pass_times(
        self, loads: Sequence[np.ndarray], hosted: Sequence[int], ranks_meet: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        own = [loads[number].max(axis=1, keepdims=True) if ranks_meet else loads[number] for number in hosted]
        backward = [load * (self.passes[number] - 1) for load, number in zip(own, hosted, strict=True)]
        return functools.reduce(np.add, own), functools.reduce(np.add, backward)


def _stages(layout: Layout, modules: Sequence[str], sharded: bool) -> Iterator[Stage]:
    separate, count = [] if layout.colocated else encoders(layout), 0
    first_language = sum(layout.modules[name].pp for name in separate)
    for name in (*separate, LANGUAGE):
        module = layout.modules[name]
        ranks = 1 if sharded or layout.colocated or module.ep > 1 else module.dp
        for number in range(module.pp):
            hosted = [own for own in modules if own not in separate] if count == first_language else [name]
            count += 1
            after_module = None if name == LANGUAGE else first_language
            following = count if number < module.pp - 1 else after_module
            yield Stage(name, ranks, tuple(map(modules.index, hosted)), following)


def _across_bridge(senders: np.ndarray, receivers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    destinations, sources = _peers(len(senders), len(receivers)), _peers(len(receivers), len(senders))
    for _ in ("shapes", "rows"):
        senders, receivers = _wait(senders, receivers, destinations), _wait(receivers, senders, sources)
    return senders, receivers


def _wait(clocks: np.ndarray, others: np.ndarray, peers: np.ndarray) -> np.ndarray:
    return np.maximum(clocks, np.maximum.reduce(others.take(peers, axis=0)))


@functools.lru_cache(16)
def _peers(ranks: int, others: int) -> np.ndarray:
    """A column for each rank, with the other module's ranks that hold some of its groups. The last may repeat."""
    first, last = np.arange(ranks) * others // ranks, (np.arange(1, ranks + 1) * others - 1) // ranks
    return np.minimum(first + np.arange((last - first).max() + 1)[:, None], last)


@functools.lru_cache(16)
def _actions(stages: tuple[Stage, ...], micro_batches: int) -> list[_Action]:
    """All stages', in an order in which they can happen."""
    waiting = [deque(_program(stages, number, micro_batches)) for number in range(len(stages))]
    actions = []
    while any(waiting):
        for own in waiting:
            while own and (own[0][0] != _MEETING or waiting[own[0][2]][0] == (_MEETING, own[0][2], own[0][1])):
                kind, _, other = action = own.popleft()
                actions.append(action)
                if kind == _MEETING:
                    waiting[other].popleft()
    return actions


def _program(stages: Sequence[Stage], number: int, micro_batches: int) -> Iterator[_Action]:
    """A stage runs one forward pass ahead for each stage after it."""
    ahead, following = 0, stages[number].following
    with_next = [] if following is None else [(_MEETING, number, following)]
    with_previous = [(_MEETING, number, other) for other, own in enumerate(stages) if own.following == number]
    while following is not None:
        ahead, following = ahead + 1, stages[following].following
    ahead = min(ahead, micro_batches)
    for batch in range(ahead):
        yield from (*with_previous, (_FORWARD_PASS, number, batch), *with_next)
    if ahead < micro_batches:
        yield from with_previous
    for batch in range(micro_batches):
        if batch + ahead < micro_batches:
            yield _FORWARD_PASS, number, batch + ahead
        yield from (*with_next, (_BACKWARD_PASS, number, batch), *with_previous)
