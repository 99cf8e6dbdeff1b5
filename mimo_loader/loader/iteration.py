"""`MimoLoader`: iteration over one rank's batches, and the position in them."""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch.distributed as dist

from ..batch.batch_task import BatchTask
from ..batch.pipeline import Pipeline
from ..batch.shares import Holding
from ..batch.transform_check import check_transforms
from ..config import LoaderConfig
from ..device import BatchDevice
from ..errors import ConfigError, MimoLoaderError, StateError
from ..layout import Layout, leads
from ..models.model_config import check_decoder_only
from ..models.packed_models import check_packing
from ..models.position_schemes import check_positions
from ..plan import state as states
from ..plan.evaluation import EvaluationSchedule
from ..plan.extent import Extent
from ..plan.schedule import Schedule, Step
from ..plan.state_format import parsed
from ..sources.catalog import Whereabouts
from ..workers.feed import Feed
from . import saved_states
from .batch import Batch, finish
from .claims import shared_claims
from .guard import Claim, Guard
from .planning import Planner
from .start_up import check_fit, check_modalities, report_start
from .stats import Stats
from .unread import UnreadNames
from .upgrade import Upgrade


class MimoLoader:
    """One rank's batches of a stream that all ranks share. Give every rank the same config and layout.

        with MimoLoader(config, Layout.parse(["images=dp=2", "language=dp=3"])) as loader:
            loader.restore_state(folder, iteration)
            for batch in loader:  # the rest of this epoch; `stream()` goes on through all of them
                model(**batch)
                loader.check_alignment()
            loader.save_state(folder, iteration)

    `rank` is torch.distributed's unless it is given, and `role` tells its module and its place there. `source` is
    rows in memory, which take the place of the config's dataset. With `evaluation`, an iteration serves every row,
    or every held-out one, once and in order. `consumed_samples` starts at a bare count, for checkpoints that hold
    no state.
    """

    def __init__(
        self,
        config: LoaderConfig,
        layout: Layout,
        rank: int | None = None,
        *,
        source: Any = None,
        evaluation: bool = False,
        consumed_samples: int = 0,
    ) -> None:
        check_fit(config, layout)
        states.check_count(consumed_samples)
        self.config, self.layout, self.role = config, layout, layout.role(_own_rank(layout, rank))
        self._device = BatchDevice(config.device, config.pixel_dtype, config.workers.pin_memory)
        self._pipeline = Pipeline(config, source)
        modalities, is_first = self._pipeline.processor.modalities, self.role.rank == 0
        check_decoder_only(self._pipeline.processor.family.model_config)
        check_packing(config, layout, self._pipeline.processor)
        check_positions(config, self._pipeline.processor)
        self._holding = Holding.of(config, layout, self.role.rank, self._pipeline.processor)
        check_modalities(self._pipeline)
        self._planner = Planner(self._pipeline, self.role.rank)
        self._schedule: Schedule | EvaluationSchedule
        if evaluation:
            self._schedule = self._planner.evaluation(consumed_samples)
        else:
            self._schedule = self._planner.training(layout)
            states.start_at(self._schedule, consumed_samples, warn=is_first)
            for dataset, selection in zip(self._pipeline.catalog.datasets, self._planner.selections, strict=True):
                check_transforms(self._pipeline, dataset, selection and selection.trained)

        if layout.colocated:
            reports = any(map(leads, layout.roles(self.role.rank)))
        else:
            reports = bool(self._holding.decodes) and self.role.tp_rank == 0
        self._guard = Guard(layout, self.role.rank, config.micro_batch_size)
        self._stats = Stats(modalities, self._pipeline.catalog.labels, config.max_skips, self.role.rank, reports)
        self._unread = UnreadNames(self._pipeline.catalog.datasets, is_first) if reports or is_first else None
        self._feed: Feed | None = None
        self._judged: Sequence[Extent] = ()  # whose overlong rows have been
        if is_first:
            schedule = self._schedule if isinstance(self._schedule, Schedule) else None
            report_start(self._pipeline, layout, self._device, self._planner, schedule)

    def __len__(self) -> int:
        """The micro-batches that a new iteration would yield."""
        return len(self._schedule)

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the current epoch; under evaluation, one whole pass."""
        self._schedule.check_not_spent()
        with self._moving():
            self._schedule.begin_iteration()
        epoch, persistent = self.epoch, self.config.workers.persistent_workers
        return _Batches(
            self._next, lambda: self._schedule.spent or self.epoch != epoch, None if persistent else self.close
        )

    def stream(self) -> Iterator[Batch]:
        """Batches from the current position on, across the ends of epochs."""
        self._schedule.check_not_spent()
        return _Batches(self._next, lambda: self._schedule.spent, None)

    @property
    def consumed_samples(self) -> int:
        """The slots (samples, or packs) in the batches received so far, over all DP ranks."""
        return self._schedule.consumed

    @property
    def epoch(self) -> int:
        """The epoch that the next global batch ends in, from 0. It moves on by itself."""
        return self._schedule.epoch

    @property
    def epoch_length(self) -> int:
        """The micro-batches of the whole current epoch. `len(loader)` counts only those that are left."""
        return self._schedule.epoch_length

    def set_epoch(self, epoch: int) -> None:
        """Never needed. It seeks to an epoch's start, unless that is the current one or a restored state's."""
        with self._moving():
            self._schedule.set_epoch(epoch)

    def skip(self, global_batches: int) -> None:
        """Pass over global batches without reading them. They count as consumed. Call it on every rank."""
        with self._moving():
            self._schedule.skip(global_batches)

    def describe(self, sample_id: int) -> Whereabouts:
        """A named tuple of the sample's `dataset`, its `file`, and its `row` in that file, counted from 0."""
        return self._pipeline.catalog.whereabouts(sample_id)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches received so far: plain JSON, the same on every rank, valid in any layout."""
        return states.save(self._training_schedule(), lambda: self._pipeline.processor.behaviour)

    def load_state_dict(self, state: Mapping[str, Any], *, restart_if_changed: bool = False) -> None:
        """Continue a state's stream. Another stream's state is refused, or else starts the data afresh."""
        restore(self, state, restart_if_changed=restart_if_changed)

    def save_state(self, folder: saved_states.Folder, iteration: int) -> None:
        """Write the state into `folder/iter_NNNNNNN`, atomically. One rank is enough, and all may."""
        saved_states.write_state(folder, iteration, self.state_dict())

    def restore_state(self, folder: saved_states.Folder, iteration: int, *, restart_if_changed: bool = False) -> None:
        """Load what `save_state` wrote, on every rank. Only iteration 0 may lack a state."""
        if iteration != 0 or 0 in saved_states.saved_iterations(folder):
            restore(self, saved_states.read_state(folder, iteration), restart_if_changed=restart_if_changed)

    def check_alignment(self, group: Any = None) -> None:
        """A collective: every rank raises `AlignmentError` unless all agree since the last check.

        Call it on all ranks before each optimizer step. `group` holds them all, and is the default one unless given.
        """
        self._guard.check(self._shared_claims(), group)

    def stats(self) -> dict[str, Any]:
        """Counts, seconds by stage and skips by cause, for the batches that this rank has received."""
        self._stats.overheads["bytes_read"] += self._pipeline.catalog.bytes_read.take()
        summary = self._stats.summary()
        summary["worker_restarts"] += self._feed.pool.restarts if self._feed else 0
        return summary

    def close(self) -> None:
        """Stop the workers. The position stays, and iterating again starts new ones."""
        if self._feed is not None:
            self._stats.overheads["worker_restarts"] += self._feed.pool.restarts
            self._feed = None
            self._close_feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self) -> Batch:
        """Whatever interrupts this, also Ctrl-C, either the caller has the batch or nothing has moved."""
        asked, place = time.perf_counter(), self._schedule.place
        seen, totals = self._guard.seen, self._stats.totals
        try:
            step, (batch, arrays) = (self._feed or self._open_feed()).next()
            self._latest = step, arrays, seen, totals  # freeing these on return would leave time for a signal
            self._device.hand_over(batch)
            if self._unread:
                self._unread.record(arrays.unread)
            self._stats.record(arrays)
            self._guard.record(arrays.checksums)
            self._stats.waiting += time.perf_counter() - asked
            self._schedule.place = step.after
            return batch
        except BaseException:
            self._schedule.place, self._guard.seen, self._stats.totals = place, seen, totals
            self.close()  # so the next call meets the same batch
            raise

    def _open_feed(self) -> Feed:
        if self._judged is not self._schedule.extents:
            self._planner.judge_overlong_rows(self._schedule.extents)
            self._judged = self._schedule.extents
        # Nothing that the feed holds may refer to the loader, or a dropped loader would keep its workers.
        feed = Feed(
            self._pipeline, self.role.rank, functools.partial(finish, self._pipeline, self._holding, self._device)
        )
        self._close_feed = weakref.finalize(self, feed.close)
        self._feed = feed
        self._follow_schedule()
        return feed

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """Around anything that may move the schedule. What was on its way from the old place must never arrive."""
        before = self._schedule.place
        try:
            yield
            if self._schedule.place is not before:
                self._follow_schedule()
        except BaseException as error:
            if not isinstance(error, MimoLoaderError):  # those are raised before anything has moved
                self.close()
            raise

    def _follow_schedule(self) -> None:
        if self._feed is None:
            return
        planner, holding, training = self._planner, self._holding, isinstance(self._schedule, Schedule)
        places = holding.places if self.config.scalable_dp else range(self.config.micro_batch_size)

        is_transformed = any(dataset.transforms.functions for dataset in self._pipeline.catalog.datasets)
        salts, truncating = self._schedule.salts if is_transformed else (), planner.truncating(self._schedule.extents)

        def work(step: Step) -> tuple[Step, BatchTask]:
            slots = {place: step.slots[place] for place in places}
            indexed = planner.lookup(draw.sample_id for slot in slots.values() for draw in slot)
            return step, BatchTask(slots, holding, training, indexed, salts, truncating)

        self._feed.follow(map(work, self._schedule.steps()))

    def _shared_claims(self) -> dict[str, Any]:
        state = self.state_dict() if isinstance(self._schedule, Schedule) else None
        return shared_claims(self._pipeline, self.layout, self.consumed_samples, state)

    def _training_schedule(self) -> Schedule:
        if not isinstance(self._schedule, Schedule):
            raise StateError("An evaluation loader has no state, since every pass is the same; leave it out.")
        return self._schedule


class _Batches(Iterator[Batch]):
    """No generator, because an exception would end one, and its next call would look like the end of the epoch."""

    def __init__(
        self, take: Callable[[], Batch], is_over: Callable[[], bool], on_end: Callable[[], None] | None
    ) -> None:
        self._take, self._is_over, self._ended = take, is_over, False
        self._on_end = weakref.finalize(self, on_end) if on_end else None

    def __next__(self) -> Batch:
        if self._ended or self._is_over():
            self.close()
            raise StopIteration
        return self._take()

    def close(self) -> None:
        self._ended = True
        if self._on_end:
            self._on_end()


# The functions below are for this project's own commands and trainers, and so are no methods of the public class.


def restore(
    loader: MimoLoader,
    state: Mapping[str, Any],
    *,
    restart_if_changed: bool = False,
    consumed: int | None = None,
    remedy: str = states.RESTART,
) -> None:
    """Move the loader to a state, or on from it to `consumed` slots."""
    saved = parsed(state)
    upgrade = Upgrade(saved, loader._pipeline, loader._planner, loader.layout)
    with loader._moving():
        states.restore(
            loader._training_schedule(),
            saved,
            upgrade.behaviour,
            upgrade=upgrade,
            restart_if_changed=restart_if_changed,
            consumed=consumed,
            remedy=upgrade.remedy(remedy),
        )
        loader._guard.reset()


def truncate_like(training: MimoLoader, evaluation: MimoLoader) -> None:
    """Call it after a restore, and before a pass: a run that goes on truncating does so in evaluation too."""
    if any(own.truncates for own in training._schedule.extents) and not evaluation._schedule.extents[0].truncates:
        evaluation.close()
        evaluation._schedule = evaluation._planner.evaluation(evaluation.consumed_samples, truncates=True)


def coming_work(loader: MimoLoader) -> tuple[Pipeline, BatchTask]:
    """The next global batch of all ranks, as one task."""
    schedule = loader._training_schedule()
    schedule.check_not_spent()
    steps = itertools.islice(schedule.steps(), schedule.micro_batches)
    slots = dict(enumerate(slot for step in steps for slot in step.slots))
    truncating = loader._planner.truncating(schedule.extents)
    return loader._pipeline, BatchTask(slots, loader._holding, salts=schedule.salts, truncating=truncating)


def files_of(loader: MimoLoader) -> set[str]:
    """Those that hold its rows."""
    return {path for dataset in loader._pipeline.catalog.datasets for path in dataset.resolved.location.files}


def claims_of(loader: MimoLoader) -> list[Claim]:
    """What `check_alignment` would compare, for ranks that are played in one process."""
    return list(loader._guard.claims(loader._shared_claims()))


def _own_rank(layout: Layout, rank: int | None) -> int:
    if rank is not None:
        return rank
    launched = dist.get_world_size() if dist.is_initialized() else 1
    if launched != layout.world_size:
        raise ConfigError(
            f"The layout has {layout.world_size} ranks, and torch.distributed has {launched}. Launch "
            f"{layout.world_size} ranks and initialise it before making the loader, or pass rank=."
        )
    return dist.get_rank() if launched > 1 else 0
