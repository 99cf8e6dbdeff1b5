"""The micro-batches of a run or of an evaluation, and the place among them."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..config import LoaderConfig, global_batch_size, micro_batches, order_kind, packs_in_lanes
from ..errors import ConfigError, StateError
from ..order import Origin, make_order
from ..order.blend import Blend, DatasetOrder, Draw, Segment
from ..order.block import blocks_per_lane
from .balance import Arranger
from .entries import BlendEntry, Costs
from .packs import LanePackSlots, PackSlots
from .slots import Cursor, SampleSlots, Served, Slot


class Place(NamedTuple):
    start: Cursor  # of the current global batch
    done: int = 0  # its micro-batches that the trainer has received


class Step(NamedTuple):
    """One micro-batch, across all DP ranks."""

    slots: list[Slot]
    after: Any  # the schedule's place once the trainer has it


class Stream(NamedTuple):
    """All that a run's micro-batches follow from, but for its past."""

    config: LoaderConfig
    entries: Sequence[BlendEntry]  # in the order that the run began with
    costs: Costs | None
    origin: Origin

    @classmethod
    def of(
        cls, config: LoaderConfig, entries: Sequence[BlendEntry], dp_sizes: Sequence[int], costs: Costs | None = None
    ) -> Self:
        """Of a new run. `dp_sizes` are those of all modules."""
        origin = Origin(
            config.order.origin_framework or "megatron-bridge-scalable",
            config.order.origin_dp_size or math.lcm(*dp_sizes),
            config.order.origin_micro_batch_size or config.micro_batch_size,
            blocks_per_lane(config.order.buffer_blocks, config.micro_batch_size),
        )
        return cls(config, entries, costs, origin)


def weighted_from(position: int, blend: Blend, entries: Sequence[BlendEntry]) -> Blend:
    """The blend with the weights that the config gives from a position on, and all their later changes."""
    marks = {mark for entry in entries for mark in entry.weight_schedule if mark > position}
    for mark in [position, *sorted(marks)]:
        blend = blend.reweighted(mark, [entry.weight_at(mark) for entry in entries])
    return blend


class Schedule:
    """The micro-batches of training. A resumed one is given the run's past."""

    def __init__(
        self,
        stream: Stream,
        segments: Sequence[Segment] = (),
        served: Served | None = None,
        resumed_at: Place | None = None,
        first_rule_at: Cursor | None = None,  # the global batch that release 0.1.0 left unfinished
    ) -> None:
        self.stream, self.config, self.entries = stream, stream.config, stream.entries
        self.micro_batches = micro_batches(self.config)
        self.arranger = Arranger(self.config, stream.costs) if stream.costs and self.config.balance else None
        self.slots = self._make_slots(self._make_blend(segments), served or Served())
        self.place = resumed_at or Place(Cursor(0, 0))
        self.first_rule_at, self._resumed_at = first_rule_at, resumed_at
        self._excluded = frozenset(self.config.exclude_samples)

    def _make_blend(self, segments: Sequence[Segment]) -> Blend:
        origin = self.stream.origin
        if packs_in_lanes(self.config):  # then the packs are cut into lanes, and not the samples
            origin = dataclasses.replace(origin, micro_batch_size=1)
        orders = [
            DatasetOrder(make_order(self.config.order, len(e), origin, salt, e.block_starts), e.first_id, e.usable)
            for salt, e in enumerate(self.entries)
        ]
        if segments:
            return Blend(orders, segments)
        first = Segment(0, 0, 0, [entry.weight_at(0) for entry in self.entries], [0] * len(orders))
        return weighted_from(0, Blend(orders, [first]), self.entries)

    def _make_slots(self, blend: Blend, served: Served) -> SampleSlots:
        lengths = self.stream.costs and self.stream.costs.lengths
        if not lengths or self.config.packing != "full":
            return SampleSlots(blend, served)
        packing = served, lengths, self.config.seq_length, self.config.pack_window
        if packs_in_lanes(self.config):
            return LanePackSlots(blend, *packing, self.stream.origin.micro_batch_size)
        return PackSlots(blend, *packing)

    @property
    def consumed(self) -> int:
        return self.place.start.consumed + self.place.done * self.config.micro_batch_size

    @property
    def epoch(self) -> int:
        return self._epoch_of(self.place.start)

    @property
    def spent(self) -> bool:
        return self._ends(self.place.start)

    def __len__(self) -> int:
        """The micro-batches that end in the current epoch."""
        if self.spent:
            return 0
        return self.global_batches_until(self.epoch + 1) * self.micro_batches - self.place.done

    @property
    def epoch_length(self) -> int:
        """The micro-batches that end in the current epoch, with those that have passed."""
        start, first = self.place.start, self.slots.blend.epoch_start(0 if self.spent else self.epoch)
        passed = 0
        if start.position >= first:
            passed = self.slots.count_until(Cursor(0, first), start.position) + start.pack_offset
        return -(-passed // global_batch_size(self.config)) * self.micro_batches + len(self) + self.place.done

    def global_batches_until(self, epoch: int) -> int:
        slots = self.slots.count_until(self.place.start, self.slots.blend.epoch_start(epoch))
        return slots // global_batch_size(self.config)

    def check_not_spent(self) -> None:
        if self.spent:
            self._resumed_at = None  # whoever calls set_epoch(0) now does mean to start over
            raise StateError(
                f"The 'single' order is spent: {self.consumed} samples are consumed and no whole batch is "
                "left. Use dataloader_type='cyclic' for more epochs, or call set_epoch(0) to start over."
            )

    def set_epoch(self, epoch: int) -> None:
        single = order_kind(self.config.order) == "single"
        if not isinstance(epoch, int | np.integer) or epoch < 0 or (single and epoch):
            rule = "'single' order has only epoch 0; use 'cyclic'" if single else "use a whole number from 0"
            raise ConfigError(f"Cannot go to epoch {epoch!r}: {rule}.")
        if self._is_only_repeated(epoch):
            return
        if self.place == self._resumed_at and epoch != self.epoch:
            harm = "repeat" if epoch < self.epoch else "are passed over"
            warnings.warn(
                f"set_epoch({epoch}) leaves the restored position in epoch {self.epoch}, so samples {harm}. "
                "To go on from there, leave the call out.",
                stacklevel=3,
            )
        if epoch != self.epoch:
            start = self.slots.blend.epoch_start(int(epoch))
            # An epoch from before a change of weights is served with today's, as a resume there would be.
            self.slots = self._make_slots(weighted_from(start, self.slots.blend, self.entries), Served())
            self.place = Place(self.slots.seek(self.place.start, start))
        if self.place != self._resumed_at:
            self._resumed_at = None  # the caller counts epochs as we do

    def _is_only_repeated(self, epoch: int) -> bool:
        """Trainers restore and then set the epoch that they saved, which may be the one that has just ended.

        Their count then stays behind ours by as much, so the calls that follow must not seek either.
        """
        if self._resumed_at is None:
            return False
        saved = self.slots.blend.epoch_at(max(0, self._resumed_at.start.position - 1)).number
        return 0 < self.epoch - epoch <= self._epoch_of(self._resumed_at.start) - saved

    @property
    def salts(self) -> tuple[int, ...]:
        """The number that each of the config's datasets has in this run, which may have begun with another order."""
        return tuple(sorted(range(len(self.entries)), key=lambda salt: self.entries[salt].number))

    def skip(self, count: int) -> None:
        if not isinstance(count, int | np.integer) or isinstance(count, bool) or count < 0:
            raise ConfigError(f"Cannot skip {count!r} global batches; give a whole number from 0.")
        if order_kind(self.config.order) == "single" and count * self.micro_batches > len(self):
            raise StateError(
                f"Cannot skip {count} global batches, since the 'single' order has {len(self) // self.micro_batches} "
                "left; skip fewer, or use dataloader_type='cyclic'."
            )
        if count:
            start = self.slots.advance(self.place.start, int(count) * global_batch_size(self.config))
            self.place = Place(start, self.place.done)

    def begin_iteration(self) -> None:
        """An iteration goes on from wherever the last one stopped."""

    def steps(self) -> Iterator[Step]:
        """The micro-batches from the current place on. Taking one does not move the place."""
        (start, done), size = self.place, self.config.micro_batch_size
        while not self._ends(start):
            slots = self.slots.take(start, global_batch_size(self.config))
            if self.arranger:
                slots = self.arranger.arranged(slots, by_first_rule=start == self.first_rule_at)
            if self._excluded:  # last, so that every other sample keeps its place
                slots = [tuple(draw for draw in slot if draw.sample_id not in self._excluded) for slot in slots]
            following = self.slots.advance(start, len(slots))
            for number in range(done + 1, self.micro_batches + 1):
                after = Place(start, number) if number < self.micro_batches else Place(following)
                yield Step(slots[(number - 1) * size : number * size], after)
            start, done = following, 0

    def _epoch_of(self, start: Cursor) -> int:
        last = self.slots.advance(start, global_batch_size(self.config) - 1)
        return self.slots.blend.epoch_at(last.position).number

    def _ends(self, start: Cursor) -> bool:
        return order_kind(self.config.order) == "single" and self._epoch_of(start) > 0

    def check_size(self) -> None:
        # Where datasets are left idle, the run's first epochs may be short, and a resumed run is past them.
        if self.epoch > 0 and all(self.slots.blend.segments[0].weights):
            found = self.slots.count_until(self.place.start, self.slots.blend.epoch_start(1))
            unit = "packs" if self.config.packing == "full" else "samples"
            raise ConfigError(
                f"An epoch has {found} {unit}, fewer than one global batch of "
                f"{global_batch_size(self.config)}; add data or lower the batch size."
            )


class PassPlace(NamedTuple):
    passes: int  # that are complete
    done: int  # micro-batches of the current pass that the trainer has received


class EvaluationSchedule:
    """It answers what a loader asks of a `Schedule`. An epoch is a pass, and there is no last one."""

    spent = False

    def __init__(self, entries: Sequence[BlendEntry], micro_batch_size: int, consumed: int = 0) -> None:
        """It starts at the micro-batch in which `consumed` slots, counted over all passes, end."""
        self.entries, self._size = entries, micro_batch_size
        self._micro_batches = -(-sum(map(len, entries)) // micro_batch_size)
        self.place = PassPlace(*divmod(consumed // micro_batch_size, self._micro_batches))

    @property
    def consumed(self) -> int:
        return (self.place.passes * self._micro_batches + self.place.done) * self._size

    @property
    def epoch(self) -> int:
        return self.place.passes

    def __len__(self) -> int:
        return self._micro_batches

    @property
    def epoch_length(self) -> int:
        return self._micro_batches

    def check_not_spent(self) -> None:
        """It never is."""

    def set_epoch(self, epoch: int) -> None:
        """Every pass is the same."""

    def skip(self, count: int) -> None:
        raise StateError("An evaluation loader serves every row, so it cannot skip; leave the call out.")

    def begin_iteration(self) -> None:
        """An iteration is a whole pass, so one that was broken off is not taken up again."""
        if self.place.done:
            self.place = PassPlace(0, 0)

    def steps(self) -> Iterator[Step]:
        """The micro-batches from the current place on. Taking one does not move the place."""
        passes, done = self.place
        while True:
            rest = itertools.islice(self._sample_ids(), done * self._size, None)
            for number in range(done + 1, self._micro_batches + 1):
                slots: list[Slot] = [(Draw(sample_id),) for sample_id in itertools.islice(rest, self._size)]
                filler: list[Slot] = [() for _ in range(self._size - len(slots))]
                after = PassPlace(passes, number) if number < self._micro_batches else PassPlace(passes + 1, 0)
                yield Step(slots + filler, after)
            passes, done = passes + 1, 0

    def _sample_ids(self) -> Iterator[int]:
        for entry in self.entries:
            for row in range(entry.rows) if entry.usable is None else entry.usable:
                yield entry.first_id + int(row)
