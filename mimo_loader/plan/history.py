"""All that a run's order follows from, now and at each point of its past.

A **plan** says which sample stands at each position. A **leg** is a stretch of the run that followed one plan with one
global batch size. A run has one of each until it skips, seeks, or resumes with a change.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..common.packed import Packed
from ..config import LoaderConfig
from ..config.derived import global_batch_size, keeps_lanes, order_kind, packs_in_lanes
from ..order import Origin, make_order
from ..order.bits import RowSet, Served, all_below
from ..order.blend import Blend, Segment
from ..order.block import blocks_per_lane, share_of_buffer
from ..order.dataset import DatasetOrder, Numbering, Passes, Revision
from .entries import BlendEntry, Costs, shares_of
from .packs import LanePackSlots, PackSlots
from .slots import Cursor, SampleSlots, TokenCounts


class Stream(NamedTuple):
    """All that a run's micro-batches follow from, but for its past."""

    config: LoaderConfig
    entries: Sequence[BlendEntry | None]  # in the order in which they joined the run; None for one that has gone
    costs: Costs | None
    origin: Origin
    is_periodic: bool = False  # whether its datasets take turns as they did before release 0.3.0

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

    @property
    def present(self) -> list[BlendEntry]:
        return [entry for entry in self.entries if entry is not None]

    @property
    def packs(self) -> bool:
        return self.config.packing == "full"

    @property
    def blends_in_lanes(self) -> bool:
        return order_kind(self.config.order) == "block" and len(self.entries) > 1 and not self.is_periodic

    def as_begun(self, is_periodic: bool, kept_lanes: bool) -> Self:
        """With a saved run's rules in place of a new run's."""
        config = self.config
        if config.order.keep_lanes is None and not kept_lanes:
            config = dataclasses.replace(config, order=dataclasses.replace(config.order, keep_lanes=False))
        return self._replace(config=config, is_periodic=is_periodic)

    def passes(self, number: int, revisions: Sequence[Revision], before: Passes | None = None) -> Passes:
        """The order of a dataset's last revision."""
        origin, own_blocks = self.origin, revisions[-1].lane_blocks
        if own_blocks or packs_in_lanes(self.config):  # then the blend or the packs are cut into lanes
            origin = dataclasses.replace(origin, micro_batch_size=1, lane_blocks=own_blocks or origin.lane_blocks)
        make = functools.partial(make_order, self.config.order, origin, number)
        for revision in revisions[:-1]:
            before = Passes(make, revision, before)
        return Passes(make, revisions[-1], before)

    def blend(self, orders: Sequence[DatasetOrder], segments: Sequence[Segment]) -> Blend:
        lanes = self.origin.micro_batch_size if self.blends_in_lanes and len(segments[0].weights) > 1 else 1
        return Blend(orders, segments, None if self.is_periodic else self.config.order.seed, lanes)

    def slots(self, blend: Blend, lengths: TokenCounts | None, capacity: int) -> SampleSlots:
        if not (self.packs and lengths):
            return SampleSlots(blend)
        if packs_in_lanes(self.config):
            return LanePackSlots(blend, lengths, capacity, self.config.pack_window, self.origin.micro_batch_size)
        return PackSlots(blend, lengths, capacity, self.config.pack_window)

    def weights(self, position: int, orders: Sequence[DatasetOrder]) -> tuple[list[float], int]:
        """Also an epoch's length, if `repeats` set that."""
        pairs = zip(self.entries, orders, strict=True)
        weights = [0.0 if entry is None else entry.weight_at(position, len(own.passes.rows)) for entry, own in pairs]
        return weights, int(sum(weights)) if any(entry.repeats is not None for entry in self.present) else 0

    def weighted_from(self, position: int, blend: Blend) -> Blend:
        """The blend with the weights that the config gives from a position on, and all their later changes."""
        later = {start for entry in self.present for start in entry.weight_schedule if start > position}
        for start in [position, *sorted(later)]:
            blend = blend.reweighted(start, *self.weights(start, blend.datasets))
        return blend

    def new_blend(self, orders: Sequence[DatasetOrder]) -> Blend:
        weights, length = self.weights(0, orders)
        return self.weighted_from(0, self.blend(orders, [Segment(0, 0, 0, weights, [0] * len(orders), length=length)]))


class View(NamedTuple):
    """One dataset under a plan."""

    revisions: int  # how many of its revisions there were
    numbering: Numbering
    served: Served  # the positions of its order that earlier plans served out of turn
    lengths: str | None  # the digest of its index, under full packing


class Plan(NamedTuple):
    views: list[View]
    segments: list[Segment]
    seq_length: int  # under full packing

    @classmethod
    def of(cls, stream: Stream, blend: Blend) -> Self:
        lengths = [entry.index_digest if entry is not None and stream.packs else None for entry in stream.entries]
        pairs = zip(blend.datasets, lengths, strict=True)
        views = [View(len(own.passes.revisions), own.numbering, own.served, digest) for own, digest in pairs]
        return cls(views, blend.segments, stream.config.seq_length if stream.packs else 0)

    @property
    def start(self) -> int:
        return self.segments[0].start


class Mark(NamedTuple):
    """A place in a plan, which does not depend on the layout."""

    start: Cursor  # of a global batch, or of what is left of one
    done: int = 0  # its slots that the trainer has received; 0 unless balancing has taken them out of turn
    served: Served = Served()  # the positions of those and of its window's earlier packs, if there are any

    @property
    def consumed(self) -> int:
        return self.start.consumed + self.done

    @property
    def positions(self) -> Served:
        return self.served._replace(start=self.start.position)


class Leg(NamedTuple):
    plan: int
    batch_size: int
    offset: int  # from `consumed` to the count of slots that this batch size divides into iterations
    excluded: int  # which of the history's lists of exclude_samples
    trains: bool  # and does not skip
    start: Mark
    stop: Mark | None = None  # the last leg has none

    def iterations(self, consumed: int) -> int:
        """That are complete at a count of slots."""
        return (consumed + self.offset) // self.batch_size


@dataclass(frozen=True)
class History(Packed):
    plans: list[Plan]
    legs: list[Leg]  # the first need not start at the run's start, which is then unknown
    exclusions: list[tuple[int, ...]]
    is_periodic: bool  # as its stream is
    keeps_lanes: bool

    @classmethod
    def new(cls, stream: Stream, plan: Plan, start: Mark, iterations: int | None = None) -> Self:
        """`iterations` are complete at `start`. By default, all had today's size."""
        size = global_batch_size(stream.config)
        offset = (start.start.consumed // size if iterations is None else iterations) * size - start.start.consumed
        leg = Leg(0, size, offset, 0, True, start)
        return cls([plan], [leg], [stream.config.exclude_samples], stream.is_periodic, keeps_lanes(stream.config))

    def turned(self, config: LoaderConfig, stop: Mark, start: Mark, plan: Plan, trains: bool = True) -> Self:
        """The run leaves its leg at `stop`, and goes on at `start`."""
        *plans, current = self.plans
        *legs, last = self.legs
        # New weights begin behind all that has been served, unless a seek has gone back.
        is_furthest = all(
            own.stop.start.position <= stop.start.position for own in legs if own.stop and own.plan == len(plans)
        )
        is_alike = plan._replace(segments=current.segments) == current and plan.start == current.start
        if plan != current and not (start == stop and is_furthest and is_alike):
            plans.append(current)
        size, offset = global_batch_size(config), last.offset
        if size != last.batch_size or start.consumed != stop.consumed:
            offset = last.iterations(stop.consumed) * size - start.start.consumed
        exclusions = self.exclusions + [config.exclude_samples] * (config.exclude_samples != self.exclusions[-1])
        leg = _aligned(Leg(len(plans), size, offset, len(exclusions) - 1, trains, start), config)
        if start == stop and leg._replace(start=last.start) == last:
            leg = last
        elif stop.consumed != last.start.consumed:
            legs.append(last._replace(stop=stop))
        return type(self)([*plans, plan], [*legs, leg], exclusions, self.is_periodic, keeps_lanes(config))


def _aligned(leg: Leg, config: LoaderConfig) -> Leg:
    """An unfinished iteration starts again if today's micro-batches cannot finish it."""
    done = (leg.start.start.consumed + leg.offset) % leg.batch_size
    return leg._replace(offset=leg.offset - done) if done % config.micro_batch_size else leg


def rows_of(entry: BlendEntry | None, numbering: Numbering, size: int) -> RowSet:
    """The run rows that an entry offers."""
    if entry is not None and len(entry) == size:
        return RowSet(size)
    return RowSet(size, all_below(size) ^ (0 if entry is None else numbering.bits(entry.usable)))


def blocks_of(entry: BlendEntry | None, numbering: Numbering) -> list[int] | None:
    if entry is None or entry.block_starts is None:
        return None
    starts = np.union1d(numbering.run_rows(entry.block_starts + entry.first_id), [own[0] for own in numbering.spans])
    return np.diff(starts, prepend=0).tolist()


def first_orders(stream: Stream, first: int = 0) -> list[DatasetOrder]:
    """Of the datasets from that number on, which join the run. Those of a blend share each lane's buffer."""
    entries, orders = stream.present, []
    joining = list(zip(entries, shares_of(entries), strict=True))[len(entries) - len(stream.entries[first:]) :]
    for number, (entry, share) in enumerate(joining, first):
        numbering = Numbering(entry.first_id, [(0, entry.rows)])
        absent, blocks = rows_of(entry, numbering, entry.rows).absent, blocks_of(entry, numbering)
        lane_blocks = share_of_buffer(stream.origin.lane_blocks, share) if stream.blends_in_lanes else 0
        revision = Revision(entry.rows, absent, blocks, lane_blocks=lane_blocks)
        orders.append(DatasetOrder(stream.passes(number, [revision]), numbering, Served()))
    return orders
