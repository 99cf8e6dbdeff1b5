"""Replays a run's history: which samples each iteration had, and how many each dataset has given."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ..errors import StateError
from ..order.bits import Served
from ..order.blend import Draw
from ..order.dataset import GONE, DatasetOrder, Numbering, Passes
from .history import History, Leg, Mark, Plan, Stream
from .schedule import Schedule, Totals
from .slots import Cursor, SampleSlots, TokenCounts

_AT_ONCE = 1 << 16


class PastDraw(NamedTuple):
    draw: Draw  # with today's sample id, which is GONE if the row is
    dataset: int  # its number in the run
    run_row: int
    row: int  # the number that it had in its dataset then
    is_excluded: bool


class Past:
    """`passes` and `today` have each dataset's last revision, and today's sample ids. The run stands at `stop`."""

    def __init__(
        self, stream: Stream, history: History, passes: Sequence[Passes], today: Sequence[Numbering], stop: Mark
    ) -> None:
        self._stream, self._plans, self._passes, self._today = stream, history.plans, passes, today
        self._legs = [leg._replace(stop=leg.stop or stop) for leg in history.legs]
        self._exclusions = history.exclusions
        self._slots = functools.lru_cache(1)(self._make_slots)
        self.unknown = self._legs[0].iterations(self._legs[0].start.consumed)  # the iterations before its first leg

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        passes, today = zip(*((own.passes, own.numbering) for own in schedule.slots.blend.datasets), strict=True)
        return cls(schedule.stream, schedule.history, passes, today, schedule.mark())

    def reach_back(self, start: Cursor, iterations: int) -> bool:
        """Take the unknown iterations from an earlier place on to be like the first known one, if that adds up."""
        first = self._legs[0]
        offset, count = iterations * first.batch_size - start.consumed, first.start.start.consumed - start.consumed
        if offset != first.offset or self._slots(first.plan).advance(start, count) != first.start.start:
            return False
        self._legs.insert(0, first._replace(start=Mark(start), stop=first.start))
        return True

    def iterations_of(self, sample_ids: Sequence[int]) -> list[list[int]]:
        if self.unknown:
            warnings.warn(
                f"Iterations 1 to {self.unknown} are left out: the state has no record of them, as after a resume from "
                "an earlier release or a bare count, or after restart_if_changed.",
                stacklevel=3,
            )
        found: list[list[int]] = [[] for _ in sample_ids]
        for leg in (leg for leg in self._legs if leg.trains):
            then = translated(np.array(sample_ids), self._today, self._numberings(leg))
            then[np.isin(then, self._exclusions[leg.excluded])] = GONE
            for ids, consumed in self._received(leg) if (then != GONE).any() else ():
                for own, sample_id in zip(found, then, strict=True):
                    own += (leg.iterations(consumed[ids == sample_id]) + 1).tolist()  # type: ignore[attr-defined]
        return found

    def has_trained(self, iteration: int) -> bool:
        """Whether the history has it, and did not skip it."""
        for leg in self._legs:
            before, last = (leg.iterations(mark.start.consumed) for mark in (leg.start, leg.stop or leg.start))
            if leg.trains and before < iteration <= last:
                return True
        return False

    def slots_of(self, iteration: int) -> list[list[PastDraw]]:
        """In the stream's order. For an iteration that was skipped, those that it passed over."""
        found = []
        for leg in self._legs:
            start, stop = self._span(leg)
            low = max(start.consumed, (iteration - 1) * leg.batch_size - leg.offset)
            if (count := min(stop, iteration * leg.batch_size - leg.offset) - low) > 0:
                slots = self._slots(leg.plan)
                cursor = slots.advance(start, low - start.consumed)
                _, positions, numbers = slots.flat(cursor, count)
                taken = slots.take(cursor, count)
                received = np.unique(numbers[_within(leg, positions)]).tolist()
                found += [[self._draw(leg, draw) for draw in taken[number]] for number in received]
        return found

    def advanced(self, consumed: int) -> tuple[Mark, list[tuple[np.ndarray, np.ndarray]]]:
        """Where the run stood at a count of slots beyond its stop. Also the datasets and today's ids on the way."""
        leg = self._legs[-1]
        stop, slots = leg.stop or leg.start, self._slots(leg.plan)
        check_not_past(stop.start.consumed, consumed)
        start = slots.advance(stop.start, consumed - stop.start.consumed)
        mark = Mark(start, 0, slots.served(start, ()))
        between = []
        for ids, _ in self._received(leg._replace(start=stop, stop=mark)):
            trained = ids[~np.isin(ids, self._exclusions[leg.excluded])]
            for number, then in enumerate(self._numberings(leg)):
                own = trained[(then.ids.start <= trained) & (trained < then.ids.stop)]
                between.append((np.full(len(own), number), self._today[number].sample_ids(then.run_rows(own))))
        return mark, between

    def _received(self, leg: Leg) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sample ids as they were then, each with the count of slots before its own."""
        slots, (cursor, stop) = self._slots(leg.plan), self._span(leg)
        while (count := min(_AT_ONCE, stop - cursor.consumed)) > 0:
            ids, positions, numbers = slots.flat(cursor, count)
            own = _within(leg, positions)
            yield ids[own], cursor.consumed + numbers[own]
            cursor = slots.advance(cursor, count)

    def _span(self, leg: Leg) -> tuple[Cursor, int]:
        """The slots among which a leg has served, as a cursor and a count at which they end."""
        stop = leg.stop or leg.start
        end = (leg.iterations(stop.start.consumed) + 1) * leg.batch_size - leg.offset if stop.done else stop.consumed
        return min(leg.start.start, stop.start), end

    def _draw(self, leg: Leg, draw: Draw) -> PastDraw:
        number, then = next(pair for pair in enumerate(self._numberings(leg)) if draw.sample_id in pair[1].ids)
        run_row = then.run_rows(np.array([draw.sample_id]))
        today = draw._replace(sample_id=self._today[number].sample_ids(run_row).item())
        return PastDraw(
            today,
            number,
            run_row.item(),
            draw.sample_id - then.first_id,
            draw.sample_id in self._exclusions[leg.excluded],
        )

    def _numberings(self, leg: Leg) -> list[Numbering]:
        return [view.numbering for view in self._plans[leg.plan].views]

    def _make_slots(self, number: int) -> SampleSlots:
        plan = self._plans[number]
        pairs = zip(self._passes, plan.views, strict=False)
        orders = [DatasetOrder(own.as_of(view.revisions), view.numbering, view.served) for own, view in pairs]
        return self._stream.slots(self._stream.blend(orders, plan.segments), self._lengths(plan), plan.seq_length)

    def _lengths(self, plan: Plan) -> TokenCounts | None:
        costs, entries = self._stream.costs, self._stream.entries
        if not (self._stream.packs and costs):
            return None
        views = [(view, entry) for view, entry in zip(plan.views, entries, strict=False) if view.lengths]
        is_todays = all(e and (e.first_id, e.index_digest) == (v.numbering.first_id, v.lengths) for v, e in views)
        if is_todays and plan.seq_length == self._stream.config.seq_length:
            return costs.lengths
        columns = []
        for view in sorted((view for view, _ in views), key=lambda view: view.numbering.first_id):
            column = costs.recall and costs.recall(str(view.lengths), len(view.numbering.ids), plan.seq_length)
            if column is None:
                raise StateError(
                    f"The run's earlier packs were planned from an index (digest {view.lengths}) that is not in the "
                    "cache, so they cannot be replayed. Copy the folder `index` from the cache that the run used."
                )
            columns.append(column)
        return np.concatenate(columns).__getitem__


def _within(leg: Leg, positions: np.ndarray) -> np.ndarray:
    def has(served: Served) -> np.ndarray:
        return (positions < served.start) | np.isin(positions, served.ahead)

    return has((leg.stop or leg.start).positions) & ~has(leg.start.positions)


def translated(sample_ids: np.ndarray, source: Sequence[Numbering], target: Sequence[Numbering]) -> np.ndarray:
    """The ids that the same rows have in other data of the run, or GONE."""
    result = np.full(len(sample_ids), GONE)
    for then, now in zip(source, target, strict=False):
        own = (then.ids.start <= sample_ids) & (sample_ids < then.ids.stop)
        result[own] = now.sample_ids(then.run_rows(sample_ids[own]))
    return result


def check_not_past(saved: int, consumed: int) -> None:
    if consumed < saved:
        raise StateError(
            f"The state is at {saved} samples, past the checkpoint's {consumed}, so it belongs to another run. "
            "Restore the loader states that were saved with this checkpoint."
        )


def totals_at(schedule: Schedule, mark: Mark) -> Totals:
    """Of a run that has no record, but has never changed its rows: as if it had trained on every draw before a mark."""
    blend, count = schedule.slots.blend, schedule.stream.costs and schedule.stream.costs.tokens

    def tokens(order: DatasetOrder, draws: range | np.ndarray) -> int:
        pieces = (np.asarray(draws[at : at + _AT_ONCE]) for at in range(0, len(draws), _AT_ONCE))
        return sum(int(count(order.ids(piece)).sum()) for piece in pieces) if count else 0

    served, sums = blend.served_by(mark.positions), []
    for order, own in zip(blend.datasets, served, strict=True):
        # Megatron's order leaves other rows out of each pass.
        whole = own.start // order.epoch_length if order.epoch_length == len(order.passes.rows) else 0
        in_whole = whole and whole * tokens(order, range(order.epoch_length))
        sums.append(in_whole + tokens(order, range(whole * order.epoch_length, own.start)) + tokens(order, own.ahead))
    return tuple(own.total for own in served), tuple(sums)


def passes_at(schedule: Schedule, mark: Mark) -> list[float]:
    """Over each dataset, with the share of the current one."""
    blend, found = schedule.slots.blend, []
    for order, count in zip(blend.datasets, blend.counts(mark.positions), strict=True):
        number = int(order.passes.passes(np.array([count]))[0])
        found.append(number + 1 - (order.passes.start_of(number + 1) - count) / (order.epoch_length or 1))
    return found
