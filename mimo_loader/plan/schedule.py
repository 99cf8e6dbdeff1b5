"""The micro-batches of a run, and the place among them."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..config.derived import global_batch_size, micro_batches, order_kind
from ..errors import ConfigError, StateError
from ..order.bits import Served
from ..order.blend import Blend
from ..order.dataset import GONE, DatasetOrder, Revision
from .arrange import Arranger
from .changes import DatasetRecord
from .history import History, Mark, Plan, Stream, first_orders
from .slots import Cursor, Slot
from .workload import Workload

Totals = tuple[tuple[int, ...], tuple[int, ...]]  # of each dataset: samples, and tokens


class Place(NamedTuple):
    start: Cursor  # of the current global batch
    done: int = 0  # its micro-batches that the trainer has received
    dealt: Sequence[int] = ()  # the order of its slots, once it has begun
    totals: Totals = ((), ())  # that the run has trained on


class Step(NamedTuple):
    """One micro-batch, across all DP ranks."""

    slots: list[Slot]
    after: Any  # the schedule's place once the trainer has it


class Schedule:
    """The micro-batches of training."""

    def __init__(self, stream: Stream, blend: Blend, history: History, place: Place) -> None:
        self.stream, self.config, self.entries = stream, stream.config, stream.present
        self.history, self.place, self.micro_batches = history, place, micro_batches(self.config)
        self._batch_size, self._is_single = global_batch_size(self.config), order_kind(self.config.order) == "single"
        costs = stream.costs if self.config.balance else None
        self.arranger = costs and Arranger(Workload(self.config, costs, self.entries))
        self._excluded = frozenset(self.config.exclude_samples)
        self.resumed_at: Cursor | None = None
        self.epochs_gained = 0  # by the changes that a resume has accepted
        self.records: list[DatasetRecord] = []  # of the data, for a state
        self._follow(blend)

    @classmethod
    def new(
        cls, stream: Stream, blend: Blend | None = None, start: Mark | None = None, iterations: int | None = None
    ) -> Self:
        """Of a run with no known past before `start`."""
        blend = blend or stream.new_blend(first_orders(stream))
        start, zeros = start or Mark(Cursor(0, 0)), (0,) * len(stream.entries)
        history = History.new(stream, Plan.of(stream, blend), start, iterations)
        return cls(stream, blend, history, Place(start.start, totals=(zeros, zeros)))

    def _follow(self, blend: Blend) -> None:
        costs = self.stream.costs
        self.slots = self.stream.slots(blend, costs and costs.lengths, self.config.seq_length)
        by_id = sorted(
            (entry.first_id, number) for number, entry in enumerate(self.stream.entries) if entry is not None
        )
        self._first_ids, self._numbers = np.array(by_id).T

    @property
    def consumed(self) -> int:
        return self.place.start.consumed + self.place.done * self.config.micro_batch_size

    @property
    def epoch(self) -> int:
        return self._epoch_of(self.place.start)

    @property
    def spent(self) -> bool:
        return self._ends(self.place.start)

    @property
    def salts(self) -> tuple[int, ...]:
        """The number that each of the config's datasets has in this run, which may have begun with another order."""
        return tuple(self._numbers.tolist())

    def __len__(self) -> int:
        """The micro-batches that end in the current epoch."""
        if self.spent:
            return 0
        before = self._before(self.place.start) // self.config.micro_batch_size + self.place.done
        return self.global_batches_until(self.epoch + 1) * self.micro_batches - before

    @property
    def epoch_length(self) -> int:
        """The micro-batches that end in the current epoch, with those that have passed."""
        start, blend, passed = self.place.start, self.slots.blend, 0
        first = blend.epoch_start(0 if self.spent else self.epoch)
        if start.position >= first:
            planned = self._back_to(first)
            passed = start.consumed - planned.consumed
            # The slots that an earlier plan served are estimated.
            passed += (planned.position - first) * start.consumed // max(1, start.position)
        rest = len(self) + self.place.done + self._before(start) // self.config.micro_batch_size
        return max(0, -((self._before(start) - passed) // self._batch_size)) * self.micro_batches + rest

    def epoch_span(self) -> tuple[Cursor, int]:
        """The start of the current epoch's first whole global batch under this plan, and how many there are."""
        start, blend = self.place.start, self.slots.blend
        if start.position >= (first := blend.epoch_start(self.epoch)):
            start = self._back_to(first)
        start = self.slots.advance(start, -self._before(start) % self._batch_size)
        return start, max(0, self.slots.count_until(start, blend.epoch_start(self.epoch + 1)) // self._batch_size)

    def _back_to(self, position: int) -> Cursor:
        """The cursor at a position that the run has passed, or at this plan's start if that is later."""
        start, position = self.place.start, max(position, self.slots.blend.segments[0].start)
        passed = self.slots.count_until(Cursor(0, position), start.position) + start.pack_offset
        return Cursor(start.consumed - passed, position)

    def global_batches_until(self, epoch: int) -> int:
        slots = self.slots.count_until(self.place.start, self.slots.blend.epoch_start(epoch))
        return (self._before(self.place.start) + slots) // self._batch_size

    def check_not_spent(self) -> None:
        if self.spent:
            self.resumed_at = None  # whoever calls set_epoch(0) now does mean to start over
            raise StateError(
                f"The 'single' order is spent: {self.consumed} samples are consumed and no whole batch is "
                "left. Use dataloader_type='cyclic' for more epochs, or call set_epoch(0) to start over."
            )

    def set_epoch(self, epoch: int) -> None:
        if not isinstance(epoch, int | np.integer) or epoch < 0 or (self._is_single and epoch):
            rule = "'single' order has only epoch 0; use 'cyclic'" if self._is_single else "use a whole number from 0"
            raise ConfigError(f"Cannot go to epoch {epoch!r}: {rule}.")
        if self._is_only_repeated(epoch):
            return
        if self.place.start == self.resumed_at and epoch != self.epoch:
            harm = "repeat" if epoch < self.epoch else "are passed over"
            warnings.warn(
                f"set_epoch({epoch}) leaves the restored position in epoch {self.epoch}, so samples {harm}. "
                "To go on from there, leave the call out.",
                stacklevel=3,
            )
        if epoch != self.epoch:
            self._seek(int(epoch))
        if self.place.start != self.resumed_at:
            self.resumed_at = None  # the caller counts epochs as we do

    def _seek(self, epoch: int) -> None:
        blend, stop = self.slots.blend, self.mark()
        first = blend.segments[0]
        if first.start and epoch <= first.epoch:  # this plan does not reach back, so it is a new run's on these rows
            blend = self.stream.new_blend([_restarted(self.stream, *pair) for pair in enumerate(blend.datasets)])
        position = max(blend.epoch_start(epoch), blend.segments[0].start)
        # An epoch from before a change of weights is served with today's, as a resume there would be.
        self._follow(self.stream.weighted_from(position, blend))
        start = self.slots.seek(self.place.start, position)
        self.history = self.history.turned(self.config, stop, Mark(start), Plan.of(self.stream, self.slots.blend))
        self.place = Place(start, totals=self.place.totals)

    def _is_only_repeated(self, epoch: int) -> bool:
        """Trainers restore and then set the epoch that they saved, which may be the one that has just ended.

        Their count then stays behind ours by as much, so the calls that follow must not seek either. Changed data may
        also have moved the epoch's end across the restored place.
        """
        if self.resumed_at is None:
            return False
        if self.epochs_gained:
            return 0 <= self.epoch - self.epochs_gained - epoch <= 1
        saved = self.slots.blend.epoch_at(max(0, self.resumed_at.position - 1)).number
        return 0 < self.epoch - epoch <= self._epoch_of(self.resumed_at) - saved

    def skip(self, count: int) -> None:
        if not isinstance(count, int | np.integer) or isinstance(count, bool) or count < 0:
            raise ConfigError(f"Cannot skip {count!r} global batches; give a whole number from 0.")
        if self._is_single and count * self.micro_batches > len(self):
            raise StateError(
                f"Cannot skip {count} global batches, since the 'single' order has {len(self) // self.micro_batches} "
                "left; skip fewer, or use dataloader_type='cyclic'."
            )
        if count:
            before, plan = self.mark(), self.history.plans[-1]
            start = self.slots.advance(self.place.start, int(count) * self._batch_size)
            self.place = self.place._replace(start=start, dealt=self._deal(start) if self.place.done else ())
            skipping = self.history.turned(self.config, before, before, plan, trains=False)
            self.history = skipping.turned(self.config, self.mark(), self.mark(), plan)

    def begin_iteration(self) -> None:
        """An iteration goes on from wherever the last one stopped."""

    def steps(self, place: Place | None = None) -> Iterator[Step]:
        """The micro-batches from a place on, by default the current one. Taking one does not move the place."""
        (start, done, dealt, totals), size = place or self.place, self.config.micro_batch_size
        while not self._ends(start):
            slots = self.slots.take(start, self._size_from(start))
            dealt, following = dealt or self._deal(start, slots), self.slots.advance(start, len(slots))
            for number in range(done + 1, len(slots) // size + 1):
                own = [slots[index] for index in dealt[(number - 1) * size : number * size]]
                if self._excluded:  # last, so that every other sample keeps its place
                    own = [tuple(draw for draw in slot if draw.sample_id not in self._excluded) for slot in own]
                ids = np.array([draw.sample_id for slot in own for draw in slot], np.int64)
                totals = self.counted(totals, self._numbers[np.searchsorted(self._first_ids, ids, "right") - 1], ids)
                is_last = number * size == len(slots)
                yield Step(own, Place(following, totals=totals) if is_last else Place(start, number, dealt, totals))
            start, done, dealt = following, 0, ()

    def counted(self, totals: Totals, datasets: np.ndarray, sample_ids: np.ndarray) -> Totals:
        """With these samples too, each of a dataset's number in the run. One that is gone has no tokens."""
        sums, known = np.array(totals), sample_ids != GONE
        np.add.at(sums[0], datasets, 1)
        if (costs := self.stream.costs) and costs.tokens:
            np.add.at(sums[1], datasets[known], costs.tokens(sample_ids[known]))
        return tuple(sums[0].tolist()), tuple(sums[1].tolist())

    def mark(self) -> Mark:
        start, done, dealt, _ = self.place
        received = sorted(dealt[: done * self.config.micro_batch_size])
        if not self.arranger and received == list(range(len(received))):
            start, received = self.slots.advance(start, len(received)), []
        return Mark(start, len(received), self.slots.served(start, received))

    def place_at(self, mark: Mark) -> Place | None:
        """None if today's packs and batch sizes cannot have served just the samples that the mark has."""
        start, size, count = mark.start, self.config.micro_batch_size, self._size_from(mark.start)
        received: list[int] = []
        if mark.done:
            _, positions, slots = self.slots.flat(start, count)
            received = np.unique(slots[np.isin(positions, mark.served.ahead)]).tolist()
        is_whole = len(received) == mark.done < count and not mark.done % size
        if not is_whole or self.slots.served(start, received) != mark.served:
            return None
        dealt = self._deal(start) if received else []
        if sorted(dealt[: mark.done]) != received:  # another layout has dealt them out
            rest, batch = sorted({*range(count)} - {*received}), self.slots.take(start, count)
            dealt = received + [rest[place] for place in self._deal(start, [batch[place] for place in rest])]
        return Place(self.slots.advance(start, 0), mark.done // size, dealt, self.place.totals)

    def _deal(self, start: Cursor, slots: list[Slot] | None = None) -> list[int]:
        slots = slots or self.slots.take(start, self._size_from(start))
        return self.arranger.order(slots) if self.arranger else list(range(len(slots)))

    def _before(self, start: Cursor) -> int:
        """The slots of a cursor's global batch that lie before it, as after a resume inside one."""
        leg = self.history.legs[-1]
        return (start.consumed + leg.offset) % leg.batch_size

    def _size_from(self, start: Cursor) -> int:
        return self._batch_size - self._before(start)

    def _epoch_of(self, start: Cursor) -> int:
        last = self.slots.advance(start, self._size_from(start) - 1)
        return self.slots.blend.epoch_at(last.position).number

    def _ends(self, start: Cursor) -> bool:
        return self._is_single and self._epoch_of(start) > 0

    def check_size(self) -> None:
        # Where datasets are left idle, the run's first epochs may be short, and a resumed run is past them.
        if self.epoch > 0 and all(self.slots.blend.segments[0].weights):
            found = self.slots.count_until(self.place.start, self.slots.blend.epoch_start(1))
            unit = "packs" if self.config.packing == "full" else "samples"
            raise ConfigError(
                f"An epoch has {found} {unit}, fewer than one global batch of "
                f"{self._batch_size}; add data or lower the batch size."
            )


def _restarted(stream: Stream, number: int, order: DatasetOrder) -> DatasetOrder:
    last = order.passes.revisions[-1]
    revision = Revision(last.size, 0, last.blocks, lane_blocks=last.lane_blocks)
    return DatasetOrder(stream.passes(number, [revision], order.passes), order.numbering, Served())
