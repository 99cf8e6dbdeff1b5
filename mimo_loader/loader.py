"""What the trainer holds: iteration, state, and the last step of each batch."""

import functools
import logging
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch.distributed as dist

from . import checkpoint
from .batch_task import BatchTask, Made
from .config import LoaderConfig
from .dataset_plan import DatasetPlan
from .errors import ConfigError, StateError
from .guard import Guard
from .layout import LANGUAGE, Layout, check_micro_batch, share
from .maker import Maker
from .plan import state as states
from .plan.schedule import Step
from .prepare.collate import Needs
from .prepare.finish import Target, tensors_in
from .stats import Stats
from .workers.feed import Feed

logger = logging.getLogger("mimo_loader")


class Batch(dict[str, Any]):
    """The keyword arguments of the model's `forward`. The counts are this rank's, without filler."""

    sample_ids: list[int]
    num_tokens: int
    num_supervised_tokens: int
    num_images: int
    _slot_placeholders: list[int]


class MimoLoader:
    """One rank's batches of a stream that all ranks share. Use it in a `with` block, or `close()` it."""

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
        _check_fit(config, layout)
        self.config, self.layout, self.role = config, layout, layout.role(_own_rank(layout, rank))
        self._evaluation, self._needs = evaluation, Needs.of(config, layout, self.role)
        self._target = Target(config.device, config.pixel_dtype, config.workers.pin_memory)
        self._maker = Maker(config, source)
        self._processor = self._maker.processor
        self._plan = DatasetPlan(self._maker, self.role.rank)
        dp_sizes = [layout.modules[name].dp for name in (layout._media_module, LANGUAGE, *layout.modules)]
        self._schedule = self._plan.schedule(dp_sizes, evaluation)
        states.start_at(self._schedule, consumed_samples, warn=self.role.rank == 0)
        self._guard = Guard(layout, self.role)
        self._stats = Stats(config.max_skips, self.role.rank, self.role.reads_media and not self.role.tp_rank)
        self._feed: Feed | None = None
        if self.role.rank == 0:
            self._report_start()

    def __len__(self) -> int:
        """The micro-batches that a new iteration would yield."""
        return len(self._schedule)

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the current epoch; under evaluation, one whole pass."""
        self._schedule.check_not_spent()
        if self._evaluation and self._schedule.place.done:
            self._schedule.restart()
            self._follow_schedule()
        return self._rest_of_epoch()

    def stream(self) -> Iterator[Batch]:
        """Batches from the current position on, across the ends of epochs."""
        self._schedule.check_not_spent()
        return (self._next() for _ in iter(lambda: self._schedule.spent, True))

    @property
    def consumed_samples(self) -> int:
        """The slots (samples, or packs) in the batches received so far, over all DP ranks."""
        return self._schedule.consumed

    @property
    def epoch(self) -> int:
        return self._schedule.epoch

    def set_epoch(self, epoch: int) -> None:
        """Never needed: does nothing for the current epoch, and seeks to any other."""
        before = self._schedule.place
        self._schedule.set_epoch(epoch)
        if self._schedule.place != before:
            self._follow_schedule()

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, the same on every rank, valid under any other layout."""
        self._refuse_if_evaluating()
        return states.save(self._schedule, lambda: self._processor.behaviour)

    def load_state_dict(self, state: Mapping[str, Any], *, restart_if_changed: bool = False) -> None:
        """Continue a state's stream. Another stream's state is refused, or else starts the data afresh."""
        self._restore(state, restart_if_changed)

    def save_state(self, folder: checkpoint.Folder, iteration: int) -> None:
        """Write the state into `folder/iter_NNNNNNN`, atomically. One rank is enough, and all may."""
        checkpoint.write_state(folder, iteration, self.state_dict())

    def restore_state(self, folder: checkpoint.Folder, iteration: int, *, restart_if_changed: bool = False) -> None:
        """Load what `save_state` wrote. Only iteration 0 may lack a state."""
        if iteration != 0 or 0 in checkpoint.saved_iterations(folder):
            self._restore(checkpoint.read_state(folder, iteration), restart_if_changed)

    def check_alignment(self, group: Any = None) -> None:
        """A collective: every rank raises `AlignmentError` unless all agree since the last check."""
        self._guard.check(self._shared_claims(), group)

    def stats(self) -> dict[str, Any]:
        """Counts, seconds by stage and skips by cause, for the batches that this rank has received."""
        self._stats.counts["bytes_read"] += self._maker.take_bytes_read()
        summary = self._stats.summary()
        summary["worker_restarts"] += self._feed.pool.restarts if self._feed else 0
        return summary

    def close(self) -> None:
        """Stop the workers. The position stays, and iterating again starts new ones."""
        if self._feed is not None:
            self._stats.counts["worker_restarts"] += self._feed.pool.restarts
            self._feed = None
            self._close_feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rest_of_epoch(self) -> Iterator[Batch]:
        epoch = self.epoch
        try:
            while not self._schedule.spent and self.epoch == epoch:
                yield self._next()
        finally:
            if not self.config.workers.persistent_workers:
                self.close()

    def _next(self) -> Batch:
        asked = time.perf_counter()
        try:
            step, (batch, made) = (self._feed or self._open_feed()).next()
            self._stats.record(made)
        except BaseException:
            self.close()  # the position has not moved, so a new iteration meets the same batch
            raise
        self._target.hand_over(batch)
        self._guard.record(made.marks)
        self._schedule.place = step.after
        self._stats.waiting += time.perf_counter() - asked
        return batch

    def _open_feed(self) -> Feed:
        # Nothing that the feed holds may refer to the loader, or a dropped loader would keep its workers.
        finish = functools.partial(_finish, self._maker, self._needs, self._target)
        self._feed = Feed(self._maker, self.role.rank, finish)
        self._close_feed = weakref.finalize(self, self._feed.close)
        self._follow_schedule()
        return self._feed

    def _follow_schedule(self) -> None:
        if self._feed is not None:
            config, plan, needs, rank = self.config, self._plan, self._needs, self.role.rank
            own = share(config.micro_batch_size, self.layout.modules[self.role.module].dp, self.role.dp_rank)
            training = not self._evaluation

            def work(step: Step) -> tuple[Step, BatchTask]:
                slots = step.slots[own.start : own.stop] if config.scalable_dp else step.slots
                indexed = plan.lookup(sample_id for slot in slots for sample_id in slot)
                keep = range(len(own)) if config.scalable_dp else own
                return step, BatchTask(slots, keep, needs, rank, training, indexed)

            self._feed.follow(map(work, self._schedule.steps()))

    def _restore(self, state: Mapping[str, Any], restart_if_changed: bool, consumed: int | None = None) -> None:
        self._refuse_if_evaluating()
        states.restore(
            self._schedule,
            state,
            lambda: self._processor.behaviour,
            restart_if_changed=restart_if_changed,
            consumed=consumed,
        )
        self._guard.reset()
        self._follow_schedule()

    def _shared_claims(self) -> dict[str, Any]:
        config = self.config
        claims = {
            "position": self.consumed_samples,
            "dataset": [dataset.fingerprint for dataset in self._maker.datasets],
            "processor": self._processor.settings,
            "layout": self.layout,
            **{name: getattr(config, name) for name in ("micro_batch_size", "seq_length", "packing", "balance")},
        }
        if not self._evaluation:
            state = self.state_dict()
            claims = state["stream"] | claims | {name: state[name] for name in ("origin", "datasets", "blend")}
        return claims

    def _refuse_if_evaluating(self) -> None:
        if self._evaluation:
            raise StateError("An evaluation loader has no state, since every pass is the same; leave it out.")

    def _report_start(self) -> None:
        config, dp = self.config, self.layout.modules[LANGUAGE].dp
        for note in self._processor.notes:
            logger.warning(note)
        if config.workers.pin_memory and not self._target.pins:
            logger.warning("pin_memory has no effect, because there is no GPU.")
        if not self._evaluation:
            sizes = (config.micro_batch_size // dp, dp, self._schedule.micro_batches, config._global_batch_size)
            logger.info("Effective batch: %d per rank x %d DP x %d accumulation steps = %d.", *sizes)
            for message in self._plan.rereading(self._schedule):
                warnings.warn(message, stacklevel=3)


def _finish(maker: Maker, needs: Needs, target: Target, made: Made) -> tuple[tuple[Batch, Made], int]:
    def upload(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: upload(item) for name, item in value.items()}
        return target.upload(value) if isinstance(value, np.ndarray) else value

    began, family = time.perf_counter(), maker.processor.family
    with target.side_stream():
        batch = Batch(upload(made.fields))
        pixels = {} if made.pixels is None else family.finish(made.pixels, target)
    if maker.config.batch_format == "transformers":
        batch.update(pixels)
    elif pixels:
        inputs = {family.megatron_names.get(name, name): tensor for name, tensor in pixels.items()}
        batch["modality_inputs"] = {needs.modality: {maker.config.encoder_key or family.encoder_key: inputs}}
    batch.sample_ids = [sample_id for mark in made.marks for sample_id in mark.sample_ids]
    batch._slot_placeholders = [sum(mark.placeholders) for mark in made.marks]
    batch.num_tokens, batch.num_images = made.counts["tokens"], made.counts["images"]
    batch.num_supervised_tokens = made.counts["supervised_tokens"]
    made.fields, made.pixels = {}, None
    made.seconds["finish"] = time.perf_counter() - began  # type: ignore[assignment]
    return (batch, made), max(1, sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(batch)))


def _check_fit(config: LoaderConfig, layout: Layout) -> None:
    if not isinstance(config, LoaderConfig) or not isinstance(layout, Layout):
        kinds = f"{type(config).__name__} and {type(layout).__name__}"
        raise ConfigError(f"MimoLoader takes a LoaderConfig and then a Layout, and was given {kinds}.")
    check_micro_batch(config.micro_batch_size, (module.dp for module in layout.modules.values()))
    if layout._media_module not in layout.modules:
        raise ConfigError(f"The encoders are {layout._encoders}; name the one that takes the images 'images'.")
    if config.batch_format == "transformers" and (layout._encoders or layout.modules[LANGUAGE].pp > 1):
        raise ConfigError(
            f"batch_format='transformers' feeds an unsplit model, but the layout is {layout}; use "
            "Layout.data_parallel(n), or batch_format='megatron'."
        )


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
