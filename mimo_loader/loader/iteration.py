"""`MimoLoader`: iteration over one rank's batches, and the position in them."""

import contextlib
import dataclasses
import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..common.hashing import digest
from ..config import LoaderConfig
from ..config.derived import global_batch_size, micro_batches
from ..device import BatchDevice
from ..errors import ConfigError, MimoLoaderError, StateError
from ..layout import LANGUAGE, Layout, check_micro_batch, dp_sizes, leads, shards_weights, share
from ..plan import resume
from ..plan.entries import Identity
from ..plan.evaluation import EvaluationSchedule
from ..plan.heaviest import heaviest
from ..plan.history import Stream
from ..plan.past import Past
from ..plan.resume import Request
from ..plan.schedule import Schedule, Step
from ..plan.state import EarlierState, upgrade
from ..sample_source import SampleLocation, SampleSource
from ..sample_source.task import BatchTask
from ..workers.feed import Feed
from . import saved_states
from .batch import Batch, finish
from .guard import Guard
from .mesh import layout_of
from .opening import open_source, training_stream
from .stats import Stats, run_totals

logger = logging.getLogger("mimo_loader")


class MimoLoader:
    """One rank's batches of a stream that all ranks share. Give every rank the same config and layout.

        with MimoLoader(config, Layout.parse(["images=dp=2", "language=dp=3"])) as loader:
            loader.restore_state(folder, iteration)
            for batch in loader:  # the rest of this epoch; `stream()` goes on through all of them
                model(**batch)
                loader.check_alignment()
            loader.save_state(folder, iteration)

    For an unsplit model, a torch `DeviceMesh` of all ranks may take the layout's place.

    `rank` is torch.distributed's unless it is given, and `role` tells its module and its place there. With
    `evaluation`, an iteration serves every row, or every held-out one, once and in order. `consumed_samples` starts
    at a bare count, for checkpoints that hold no state.

    `source` takes the place of the config's path. By itself it is chat rows in memory. With a `collate_fn` it is any
    map-style dataset, and no processor is used. Both, and the `costs` for balancing, may be dicts by module.

        MimoLoader(config, layout, source={"images": frames, "language": actions}, collate_fn=collate)
    """

    def __init__(
        self,
        config: LoaderConfig,
        layout: Layout | DeviceMesh,
        rank: int | None = None,
        *,
        source: Any = None,
        collate_fn: Any = None,
        costs: Any = None,
        evaluation: bool = False,
        consumed_samples: int = 0,
    ) -> None:
        if not isinstance(config, LoaderConfig) or not isinstance(layout, Layout | DeviceMesh):
            kinds = f"{type(config).__name__} and {type(layout).__name__}"
            raise ConfigError(
                f"MimoLoader takes a LoaderConfig and then a Layout or a DeviceMesh, and was given {kinds}."
            )
        if isinstance(layout, DeviceMesh):
            layout = layout_of(layout, dist.get_world_size() if dist.is_initialized() else layout.size())
            if config.sharded is None and not isinstance(source, SampleSource):  # which has its config already
                config = dataclasses.replace(config, sharded=shards_weights(layout))
        check_micro_batch(config.micro_batch_size, dp_sizes(layout))
        resume.check_count(consumed_samples)
        rank = _own_rank(layout, rank)
        self.layout, self.role = layout, layout.role(rank)
        self._device = BatchDevice(config.device, config.pixel_dtype, config.workers.pin_memory)
        self._source = open_source(config, source, collate_fn, costs)
        self.config = config = self._source.config  # with the datasets of any manifests
        self._source.check_layout(layout, rank)

        self._schedule: Schedule | EvaluationSchedule
        self._stream: Stream | None = None  # as the config gives it; a state may put another in effect
        if evaluation:
            self._schedule = EvaluationSchedule(self._source.entries(True), config.micro_batch_size, consumed_samples)
        else:
            self._stream = training_stream(self._source, layout)
            self._schedule = resume.start(self._stream, consumed_samples, warn=rank == 0)

        reports = (
            any(map(leads, layout.roles(rank))) if layout.colocated else self.role.reads_media and leads(self.role)
        )
        self._guard, self._stats = Guard(layout, rank, config.micro_batch_size), Stats(self._source, rank, reports)
        self._feed: Feed | None = None
        self._claims: tuple[object, dict[str, Any]] = None, {}  # with the history that they are of
        if rank == 0:
            self._announce()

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

    def describe(self, sample_id: int) -> SampleLocation:
        """A named tuple of the sample's `dataset`, its `file`, and its `row` in that file, counted from 0."""
        return self._source.locate(self._source.check_id(sample_id))

    def iterations_of(self, sample_id: int) -> list[int]:
        """The past iterations, counted from 1, that trained on a sample. It replays the order, and reads no row."""
        return Past.of(self._training_schedule()).iterations_of([self._source.check_id(sample_id)])[0]

    def heaviest_batch(self, module: str = LANGUAGE) -> Batch:
        """This rank's share of the epoch's micro-batch that gives a rank of `module` the most tokens, with padding.

        Try it before training, to see that memory suffices. It builds a missing index, and the stream does not move.
        Where the search would take too long, it gives a batch that is at least as heavy.
        """
        schedule = self._training_schedule()
        costs = schedule.stream.costs or self._source.measure_anyway(self.layout, schedule.entries)
        with contextlib.closing(self._new_feed()) as feed:
            feed.follow(self._work([Step(heaviest(schedule, costs, module).slots, None)]))
            _, (batch, _) = feed.next()
        self._device.hand_over(batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches received so far: plain JSON, the same on every rank, valid in any layout."""
        return resume.save(self._training_schedule(), self._identity).to_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, accept_changes: bool = False, restart_if_changed: bool = False
    ) -> None:
        """Continue a state's stream. Any change to the data or its order is refused, unless an option says otherwise.

        With `accept_changes`, the run goes on with changed data. With `restart_if_changed`, the data starts afresh.
        """
        self._restore(state, Request(accept_changes, restart_if_changed))

    def save_state(self, folder: saved_states.Folder, iteration: int) -> None:
        """Write the state into `folder/iter_NNNNNNN`, atomically. One rank is enough, and all may."""
        saved_states.write_state(folder, iteration, self.state_dict())

    def restore_state(
        self,
        folder: saved_states.Folder,
        iteration: int,
        *,
        accept_changes: bool = False,
        restart_if_changed: bool = False,
    ) -> None:
        """Load what `save_state` wrote, on every rank. Only iteration 0 may lack a state."""
        if iteration != 0 or 0 in saved_states.saved_iterations(folder):
            request = Request(accept_changes, restart_if_changed, iteration=iteration)
            self._restore(saved_states.read_state(folder, iteration), request)

    def check_alignment(self, group: Any = None) -> None:
        """A collective: every rank raises `AlignmentError` unless all agree since the last check.

        Call it on all ranks before each optimizer step. `group` holds them all, and is the default one unless given.
        """
        self._guard.check(self._shared_claims(), group)

    def stats(self) -> dict[str, Any]:
        """Counts, seconds by stage and skips by cause, for the batches that this rank has received.

        Its entry "run" has each dataset's samples, passes and tokens over all ranks, since the run's start.
        """
        summary = self._stats.summary()
        summary["worker_restarts"] += self._feed.pool.restarts if self._feed else 0
        if isinstance(self._schedule, Schedule):
            summary["run"] = run_totals(self._schedule)
        return summary

    def close(self) -> None:
        """Stop the workers. The position stays, and iterating again starts new ones."""
        if self._feed is not None:
            self._stats.restarts += self._feed.pool.restarts
            self._feed = None
            self._close_feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self) -> Batch:
        """Whatever interrupts this, also Ctrl-C, either the caller has the batch or nothing has moved."""
        asked, place = time.perf_counter(), self._schedule.place
        seen, counters = self._guard.seen, self._stats.counters
        try:
            step, (batch, report) = (self._feed or self._open_feed()).next()
            self._latest = step, report, seen, counters  # freeing these on return would leave time for a signal
            self._device.hand_over(batch)
            self._stats.record(report)
            self._guard.record(report.checksums)
            self._stats.waiting += time.perf_counter() - asked
            self._schedule.place = step.after
            return batch
        except BaseException:
            self._schedule.place, self._guard.seen, self._stats.counters = place, seen, counters
            self.close()  # so the next call meets the same batch
            raise

    def _restore(self, state: Mapping[str, Any], request: Request) -> None:
        saved, source = upgrade(state), self._source
        self._training_schedule()
        identity = source.identity(saved) if isinstance(saved, EarlierState) else self._identity
        carry_over = functools.partial(source.carry_over, layout=self.layout)
        with self._moving():
            stream, request = cast(Stream, self._stream), request._replace(logs=request.logs and not self.role.rank)
            self._schedule = resume.restore(stream, saved, identity, request, carry_over, source.truncating)
            self._guard.reset()

    def _new_feed(self) -> Feed:
        # Nothing that the feed holds may refer to the loader, or a dropped loader would keep its workers.
        return Feed(self._source, self.role.rank, functools.partial(finish, self._source, self._device))

    def _open_feed(self) -> Feed:
        work = self._work(self._schedule.steps())
        feed = self._new_feed()
        self._close_feed = weakref.finalize(self, feed.close)
        self._feed = feed
        feed.follow(work)
        return feed

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """Around anything that may move the schedule. What was on its way from the old place must never arrive."""
        before = self._schedule.place
        try:
            yield
            if self._feed and self._schedule.place is not before:
                self._feed.follow(self._work(self._schedule.steps()))
        except BaseException as error:
            if self._schedule.place is not before or not isinstance(error, MimoLoaderError):
                self.close()
            raise

    def _work(self, steps: Iterable[Step]) -> Iterator[tuple[Step, BatchTask]]:
        """Each with this rank's task."""
        source, task = self._source, self._task()
        places = task.places if self.config.scalable_dp else range(self.config.micro_batch_size)
        return ((step, task.with_slots({place: step.slots[place] for place in places}, source)) for step in steps)

    def _task(self) -> BatchTask:
        size, modules, rank = self.config.micro_batch_size, self.layout.modules, self.role.rank
        shares = {own.module: share(size, modules[own.module].dp, own.dp_rank) for own in self.layout.roles(rank)}
        salts = self._schedule.salts if isinstance(self._schedule, Schedule) else ()
        return self._source.task(BatchTask(rank=rank, shares=shares, salts=salts), self._schedule.entries)

    @functools.cached_property
    def _identity(self) -> Identity:
        return self._source.identity()

    def _shared_claims(self) -> dict[str, Any]:
        """What all ranks of a job must have alike, beside their samples. All but the position are short and kept."""
        history = getattr(self._schedule, "history", self._schedule)
        if self._claims[0] is not history:
            self._claims = history, {name: str(value) for name, value in self._lasting_claims().items()}
        return {"position": self.consumed_samples, **self._claims[1]}

    def _lasting_claims(self) -> dict[str, Any]:
        config, costs = self.config, self._stream and self._stream.costs
        # Without names, since nodes may have their files under other paths.
        contents = [[own.fingerprint, [part[1:] for part in own.parts]] for own in self._identity.datasets]
        claims = {
            "dataset": f"{self._source.rows} rows with the digest {digest(self._source.lengths, contents)}",
            **self._source.claims(),
            "layout": self.layout,
            "sharded weights": shards_weights(self.layout),
            "micro_batch_size": config.micro_batch_size,
            "balance": config.balance and (sorted(config.encoder_work.items()), config.frozen_encoders, config.sharded),
            "costs": costs and costs.digest,
        }
        if not isinstance(self._schedule, Schedule):
            return claims
        state = resume.save(self._schedule, self._identity)
        usable = digest([own.offered for own in state.datasets])
        return state.settings | claims | {"origin": state.origin, "usable rows": usable, "blend": state.history.digest}

    def _announce(self) -> None:
        if self.config.workers.pin_memory and not self._device.pins:
            logger.warning("pin_memory has no effect, because there is no GPU.")
        self._source.announce(self.layout, self._stream)
        if self._stream:
            config, dp = self.config, self.layout.modules[LANGUAGE].dp
            sizes = config.micro_batch_size // dp, dp, micro_batches(config), global_batch_size(config)
            logger.info("Effective batch: %d per rank x %d DP x %d accumulation steps = %d.", *sizes)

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
