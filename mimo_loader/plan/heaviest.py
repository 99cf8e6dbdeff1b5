"""Finds the micro-batch of an epoch that gives one rank of a module the most tokens, padding included."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config.derived import global_batch_size
from ..errors import ConfigError
from ..order.blend import Draw
from .entries import Costs
from .schedule import Place, Schedule
from .slots import Cursor, Slot
from .workload import Slots, Work, Workload

_LONGEST_EPOCH = 1 << 23  # samples that are searched
_MOST_BALANCED = 1 << 14  # slots that are arranged
_CHUNK = 1 << 16


class Heaviest(NamedTuple):
    slots: list[Slot]
    tokens: int
    iteration: int | None  # that has it, counted from 1; None for a stand-in that is at least as heavy


def heaviest(schedule: Schedule, costs: Costs, module: str) -> Heaviest:
    return _Search(schedule, costs, module).result()


class _Search:
    def __init__(self, schedule: Schedule, costs: Costs, module: str) -> None:
        known = [load.module for load in costs.loads]
        if module not in known:
            raise ConfigError(f"The costs of {module!r} are not known; ask for one of {known}.")
        self._schedule, self._config = schedule, schedule.config
        self._workload = Workload(self._config, costs, schedule.entries)
        self._module = self._workload.modules.index(module)
        self._size, self._batch_size = self._config.micro_batch_size, global_batch_size(self._config)
        self._left_out = np.union1d(self._config.exclude_samples, costs.passed_over).astype(np.int64)

    def result(self) -> Heaviest:
        """Balancing raises no peak, so only the global batches whose own order is heavier need to be arranged."""
        schedule, blend = self._schedule, self._schedule.slots.blend
        schedule.check_not_spent()
        if blend.epoch_start(schedule.epoch + 1) - blend.epoch_start(schedule.epoch) > _LONGEST_EPOCH:
            return self._weighed(self._made_up(), None)
        first, count = schedule.epoch_span()
        peaks, best = self._peaks(first, count), self._of_global_batch(schedule.place)
        for tried, number in enumerate(np.argsort(-peaks, kind="stable").tolist()):
            if peaks[number] <= best.tokens:
                break
            start = schedule.slots.advance(first, number * self._batch_size)
            if tried * self._batch_size > _MOST_BALANCED:
                slots = schedule.slots.take(start, self._batch_size)
                shares = (slots[low : low + self._size] for low in range(0, len(slots), self._size))
                plain = max((self._weighed(own, None) for own in shares), key=_tokens)
                if plain.tokens == peaks[number]:
                    return plain
            best = max(best, self._of_global_batch(Place(start, totals=schedule.place.totals)), key=_tokens)
        return best

    def _peaks(self, start: Cursor, count: int) -> np.ndarray:
        """Of so many global batches, in the stream's own order."""
        found, step = [np.zeros(0, np.int64)], max(1, _CHUNK // self._batch_size)
        for done in range(0, count, step):
            length = min(step, count - done) * self._batch_size
            ids, _, slots = self._schedule.slots.flat(start, length)
            # The balancer arranges excluded samples too.
            kept = np.isin(ids, [] if self._schedule.arranger else self._left_out, invert=True)
            work = self._work(Slots(ids[kept], np.searchsorted(slots[kept], np.arange(length + 1))))
            found.append(work.loads(self._size).reshape(length // self._batch_size, -1).max(axis=1))
            start = self._schedule.slots.advance(start, length)
        return np.concatenate(found)

    def _of_global_batch(self, place: Place) -> Heaviest:
        iteration, found = self._schedule.history.legs[-1].iterations(place.start.consumed) + 1, []
        for step in self._schedule.steps(place):
            found.append(self._weighed(step.slots, iteration))
            if not step.after.done:
                break
        return max(found, key=_tokens)

    def _weighed(self, slots: Sequence[Slot], iteration: int | None) -> Heaviest:
        gone = set(np.intersect1d(Slots.of(slots).ids, self._left_out).tolist())
        kept = [tuple(draw for draw in slot if draw.sample_id not in gone) for slot in slots]
        return Heaviest(kept, int(self._work(Slots.of(kept)).loads(self._size).max()), iteration)

    def _work(self, slots: Slots) -> Work:
        return self._workload.measure(slots).padded[self._module]

    def _made_up(self) -> list[Slot]:
        """The data's heaviest sample in every slot, or in a pack as often as the heaviest pack could need."""
        pieces = (own for entry in self._schedule.entries for own in entry.all_ids())
        kept = (own[np.isin(own, self._left_out, invert=True)] for own in pieces)
        ids = np.concatenate([self._extremes(own) for own in kept if len(own)])
        most, widest, densest = (Draw(own) for own in self._extremes(ids).tolist())
        slots: list[Slot] = [(most,)] * self._size
        if self._config.packing == "full":
            pack = (densest,) * int(self._copies(np.array([densest.sample_id]))[0])
            return max(slots, [pack] * self._size, key=lambda own: self._weighed(own, None).tokens)
        if widest != most:  # it has fewer sequences, but pads those of the others
            slots[0] = (most, widest)
        return slots

    def _extremes(self, ids: np.ndarray) -> np.ndarray:
        """The samples with the highest cost, the widest row, and the highest cost for their room in a pack."""
        measured = self._workload.measure(Slots(ids, np.arange(len(ids) + 1)))
        costs, _, widths = measured.padded[self._module]
        widths = costs if widths is None else widths
        most, widest = np.lexsort((widths, costs))[-1], np.lexsort((costs, widths))[-1]
        if self._config.packing != "full":
            return ids[[most, widest, most]]
        tokens, lengths = measured.tokens[self._module].costs, self._lengths(ids)
        # Of the densest, the one that overfills a pack least, and with the fewest copies.
        densest = np.lexsort((lengths, -lengths * self._copies(ids), (tokens << 30) // lengths))[-1]
        return ids[[most, widest, densest]]

    def _copies(self, ids: np.ndarray) -> np.ndarray:
        return -(-self._config.seq_length // self._lengths(ids))

    def _lengths(self, ids: np.ndarray) -> np.ndarray:
        costs = self._workload.costs
        return (costs.lengths or costs.loads[-1].tokens)(ids)


def _tokens(own: Heaviest) -> int:
    return own.tokens
