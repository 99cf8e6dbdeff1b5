"""Joins the opened datasets, and their indexes if the config uses them, to the schedule."""

import functools
import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np

from .errors import DataError
from .index.build import open_index
from .index.store import Index
from .maker import Indexed, Maker
from .plan.schedule import Costs, EvaluationSchedule, Extent, Schedule
from .sources.dataset import Dataset

logger = logging.getLogger("mimo_loader")
_TOLERABLE_READS = 3  # times over a source in an epoch


class DatasetPlan:
    def __init__(self, maker: Maker, rank: int = 0) -> None:
        self._maker, self._config = maker, maker.config
        count = len(maker.datasets) if self._config._indexed else 0
        self.indexes = [open_index(maker, number, rank) for number in range(count)]
        for dataset, index in zip(maker.datasets, self.indexes, strict=False):
            self._judge_faults(dataset, index, rank)

    def schedule(self, dp_sizes: Sequence[int], evaluation: bool = False) -> Schedule:
        extents = [self._extent(number) for number in range(len(self._maker.datasets))]
        if evaluation:
            return EvaluationSchedule(self._config, extents, dp_sizes)
        columns = (functools.partial(self._column, name) for name in ("tokens", "media_tokens"))
        return Schedule(self._config, extents, dp_sizes, Costs(*columns) if self.indexes else None)

    def lookup(self, sample_ids: Iterable[int]) -> dict[int, Indexed] | None:
        if not self.indexes:
            return None
        index_of = dict(zip(self._maker.datasets, self.indexes, strict=True))
        places = {sample_id: self._maker.locate(sample_id) for sample_id in sample_ids}
        return {sample_id: index_of[dataset].lookup(row) for sample_id, (dataset, row) in places.items()}

    def rereading(self, schedule: Schedule) -> Iterable[str]:
        """A warning for each dataset that the media module would read many times over in an epoch."""
        config, dp = self._config, schedule.dp_sizes[0]
        cache, kind = config.workers.block_cache_bytes, config.order._kind
        for dataset in (dataset for dataset in self._maker.datasets if dataset.cached and kind != "single"):
            stored = sum(shard.stored_bytes() for shard in dataset.shards)
            blocks = dataset.stored_blocks
            # Blocks that one rank draws from at a time, and ranks that draw from each block.
            live, readers, fix = blocks, dp, "set shuffle='block'"
            if kind == "block":
                lanes = schedule.origin.micro_batch_size
                mixed = config.balance or config.packing == "full" or len(self._maker.datasets) > 1
                readers = dp if mixed or lanes != config.micro_batch_size or not config.scalable_dp else 1
                # Packs draw on all of their window, and reading ahead reaches into the next one.
                windows = 2 * config.pack_window * blocks // dataset.rows if config.packing == "full" else 0
                live = min(blocks, lanes * schedule.origin.lane_blocks * readers // dp + windows)
                visits = len(dataset.block_starts()) / blocks  # order blocks within one stored block
                readers = max(readers, round(visits * max(0, 1 - cache / stored)))
                fix = "keep samples in their lanes (no block_size, balance, full packing or blend)"
            needed = math.ceil(live * stored / blocks)
            if needed > cache:
                more = f"raise WorkerConfig's block_cache_bytes to {needed * 3 // 2:,}"
                fix = f"{more} or lower buffer_blocks" if kind == "block" else f"{fix}, or {more}"
            times = max(readers, dataset.rows / blocks * (1 - cache / needed))
            if times > _TOLERABLE_READS and (needed > cache or stored > cache):
                yield f"These settings read {dataset.name} about {times:,.0f} times over in each epoch; {fix}."

    def _extent(self, number: int) -> Extent:
        config, dataset = self._config, self._maker.datasets[number]
        index = self.indexes[number] if self.indexes else None
        usable = index.usable if index and index.faults else None
        starts = dataset.block_starts() if config.order._kind == "block" else None
        if starts is not None and usable is not None:
            starts = np.unique(np.searchsorted(usable, starts))
            starts = starts[starts < len(usable)]
        return Extent(
            rows=dataset.rows,
            first_id=self._maker.first_ids[number],
            weight=config._datasets[number].weight,
            usable=usable,
            block_starts=starts,
            fingerprint=lambda: dataset.fingerprint,
            index_digest=(index.tokens_digest if config.packing == "full" else index.usable_digest) if index else None,
        )

    def _column(self, name: str, sample_ids: np.ndarray) -> np.ndarray:
        result = np.empty_like(sample_ids)
        for first_id, index in zip(self._maker.first_ids, self.indexes, strict=True):
            own = (sample_ids >= first_id) & (sample_ids < first_id + len(index.records))
            result[own] = index.records[name][sample_ids[own] - first_id]
        return result

    def _judge_faults(self, dataset: Dataset, index: Index, rank: int) -> None:
        bad, config = sum(index.faults.values()), self._config
        if not bad:
            return
        found = f"{bad} of the {dataset.rows} rows of {dataset.name} are bad {index.faults}"
        example = f"The first (rank {rank}): {next(iter(index.examples.values()))}"
        mend = "Mend them and run `mimo-loader index --rebuild`"
        if bad == dataset.rows:
            raise DataError(f"{found}. {example} {mend}.")
        if config.on_bad_sample == "error":
            raise DataError(f"{found}. {example} {mend}, or set on_bad_sample='skip'.")
        if bad > config.max_skips:
            raise DataError(f"{found}, over max_skips={config.max_skips}. {example} {mend}, or raise max_skips.")
        if rank == 0:
            logger.warning("%s, and are left out of the stream. %s", found, example)
