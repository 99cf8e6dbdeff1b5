"""Chooses the order in which a global batch's slots are dealt out to micro-batches and ranks."""

from collections.abc import Sequence

import numpy as np

from ..config.derived import keeps_lanes
from .balance import balance, fit
from .shorten import Limit, best_shares, heaviest_in_the_middle, shorten
from .slots import Slot
from .workload import Measured, Slots, Work, Workload

_EFFORT, _EFFORT_PER_SLOT = 24_000_000, 33_000  # about the nanoseconds that a search may take


class Arranger:
    def __init__(self, workload: Workload) -> None:
        self.workload, self._config, self._size = workload, workload.config, workload.config.micro_batch_size
        self._lanes: np.ndarray | None = None
        if keeps_lanes(self._config):  # a number for each stretch that lies within one rank of every module
            self._lanes = sum(np.arange(self._size) * own.dp // self._size for own in workload.pipeline.parallelism)  # type: ignore[assignment]

    def order(self, batch: Sequence[Slot]) -> list[int]:
        """Its simulated step is no slower than that of the stream's own order, and no rank's peak load is higher."""
        pipeline, size, measured = self.workload.pipeline, self._size, self.workload.measure(Slots.of(batch))
        tokens, times = measured.tokens, self.workload.in_one_unit(measured.times)
        held = [*tokens, *(work for work in measured.padded if work.widths is not None)]
        limits = [Limit(work, int(work.loads(size).max())) for work in held]
        effort = _EFFORT + _EFFORT_PER_SLOT * len(batch)

        def is_within_limits(order: np.ndarray) -> bool:
            return all(work.take(order).loads(size).max() <= peak for work, peak in limits)

        def step_time(order: np.ndarray) -> int:
            return pipeline.step_time([work.take(order).loads(size)[..., None] for work in times])[0]

        even = np.array(self._evened(measured))
        starts = [even, np.arange(len(batch))]
        if not pipeline.is_lockstep:
            shaped = fit(tokens, best_shares(pipeline, times, size, effort // 4), size, self._lanes)
            starts += [np.array(shaped), heaviest_in_the_middle(pipeline, times, even, size)]
        start = min(filter(is_within_limits, starts), key=step_time)
        if pipeline.is_lockstep and start is even:
            return even.tolist()
        return shorten(pipeline, times, start, size, effort, limits, self._lanes).tolist()

    def evened(self, batch: Sequence[Slot]) -> list[int]:
        """So that a module's ranks have equal work in each micro-batch. Release 0.2.0's states rely on this rule."""
        return self._evened(self.workload.measure(Slots.of(batch)))

    def given_work(self, batch: Sequence[Slot]) -> list[Work]:
        """Of the modules whose costs the source knows."""
        return self.workload.measure(Slots.of(batch)).tokens[-len(self.workload.costs.loads) :]

    def _evened(self, measured: Measured) -> list[int]:
        costs, is_packed = self.workload.costs, self._config.packing != "none"
        works = measured.tokens[-len(costs.loads) :]
        if costs.lengths and (is_packed or not self._config.pad_to_seq_length):
            # A rank pads to its longest sample, so a micro-batch takes as long as if each slot had its own rank.
            works.append(Work(measured.compute, works[-1].ranks if is_packed else self._size))
        return balance(works, self._size, self._lanes)
