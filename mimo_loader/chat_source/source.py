"""Chat data as a source of samples."""

import functools
import multiprocessing
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..batch.collate import BatchArrays, finish
from ..batch.routing import RankInputs
from ..batch.sample import Sample, SampleReader
from ..common.hashing import digest
from ..config import LoaderConfig
from ..config.derived import order_kind, sample_settings, users_functions, uses_index
from ..device import BatchDevice
from ..layout import Layout
from ..manifests import expand
from ..order.blend import Draw
from ..plan.earlier import Match
from ..plan.entries import BlendEntry, Costs, DatasetIdentity, Identity
from ..plan.history import Stream
from ..plan.state import EarlierState
from ..sample_source import ReadAhead, SampleLocation, SampleSource
from ..sample_source.task import BatchTask, Checksums, Context, Progress, Task
from ..sources.dataset import Resolution
from . import earlier_runs, start_up
from .block_reads import read_by_row
from .planning import Planner
from .snapshot import Snapshot
from .task import BlockReaders, ChatTask

_COUNTS = ("tokens", "supervised_tokens", "media_tokens", "truncated", "shrunk", "dropped")


class ChatSource(SampleSource):
    """`rows` are in memory, and take the place of the config's path. A worker gets the trainer's `resolution`."""

    stages = ("read", "tokenize", "decode", "resize", "collate", "finish")
    dataset_counts = ("samples", "tokens", "supervised_tokens")
    inputs: RankInputs  # in a trainer, once the layout is checked

    def __init__(self, config: LoaderConfig, rows: Any = None, resolution: Resolution | None = None) -> None:
        plain = expand(config) if rows is None and resolution is None else config
        self.reader, self._rows = SampleReader(plain, rows, resolution), rows
        self.datasets = self.reader.catalog.datasets
        super().__init__(plain, [own.rows for own in self.datasets], [own.name for own in self.datasets])
        self.given_config = config
        self._rank, self._bytes_read = 0, 0
        self._judged: Sequence[BlendEntry] = ()  # whose overlong rows have been

    @functools.cached_property
    def planner(self) -> Planner:
        return Planner(self, self.reader, self._rank)

    def entries(self, evaluation: bool, truncates: bool = False) -> list[BlendEntry]:
        if evaluation:
            return self.planner.evaluation(truncates)
        entries = self.planner.training()
        if hasattr(self, "inputs"):  # and not just to count an epoch
            for dataset, selection in zip(self.datasets, self.planner.selections, strict=True):
                start_up.check_transforms(self.reader, dataset, selection and selection.trained)
        return entries

    def identity(self, earlier: EarlierState | None = None) -> Identity:
        config, processor = self.config, self.reader.processor
        datasets = [
            DatasetIdentity(
                reading=own.adapter.reading,
                parts=own.parts,
                starts_with=own.starts_with,
                row_digests=own.row_digests,
                choosing=own.selector.rule,
                timed=own.is_timed,
            )
            for own in self.datasets
        ]
        if earlier:
            datasets = earlier_runs.with_fingerprints(datasets, self.datasets, earlier)
        settings: dict[str, Any] = {"use_index": uses_index(config)}
        # Only then do the lengths of samples shape the stream.
        if config.packing == "full" or config.balance or (uses_index(config) and config.on_bad_sample == "skip"):
            is_comparable = earlier is None or not earlier_runs.had_other_digest(earlier, self.reader)
            settings |= {"seq_length": config.seq_length, "processor": processor.behaviour if is_comparable else None}
        return Identity(datasets, settings)

    def measure(self, layout: Layout) -> Costs | None:
        return self.planner.costs(layout, self.planner.indexes) if self.planner.indexes else None

    def measure_anyway(self, layout: Layout, entries: Sequence[BlendEntry]) -> Costs:
        return self.planner.costs(layout, self.planner.open_indexes(), entries)

    def load(self, draw: Draw, modules: Sequence[str], context: Context) -> Sample | None:
        return context.task.load(self, draw, modules, context)

    def collate(self, shares: Mapping[str, list[list[Sample]]], context: Context) -> BatchArrays:
        return context.task.collate(self, shares, context)

    def check_layout(self, layout: Layout, rank: int) -> None:
        start_up.check_model(self.reader, layout)
        self.inputs, self._rank = RankInputs.of(self.config, layout, rank, self.reader.processor), rank
        start_up.check_modalities(self.reader)

    def announce(self, layout: Layout, stream: Stream | None) -> None:
        start_up.announce(self.reader, layout, self.planner.selections, stream)

    def carry_over(self, found: Match, layout: Layout) -> Match:
        return earlier_runs.carry_over(found, self.reader, self.planner, layout)

    def truncating(self, entry: BlendEntry) -> BlendEntry:
        return self.planner.training_entry(entry.number, truncates=True)

    def task(self, task: BatchTask, entries: Sequence[BlendEntry]) -> ChatTask:
        if self._judged is not entries:
            self.planner.judge_overlong_rows(entries)
            self._judged = entries
        is_transformed = any(dataset.transforms.functions for dataset in self.datasets)
        lanes = len(task.places) if self.config.scalable_dp else self.config.micro_batch_size
        return ChatTask(
            rank=task.rank,
            shares=task.shares,
            salts=task.salts if is_transformed else (),
            inputs=self.inputs,
            by_row=read_by_row(self.config, self.datasets, entries, lanes) if task.salts else frozenset(),
            training=bool(task.salts),
            truncating=self.planner.truncating(entries),
        )

    def finish(self, collated: BatchArrays, device: BatchDevice) -> dict[str, Any]:
        return finish(collated, self.reader, self.inputs, device)

    def claims(self) -> dict[str, Any]:
        return {
            "processor": self.reader.processor.settings,
            "budgets and system prompts": digest([sample_settings(own.config) for own in self.datasets]),
            **{name: getattr(self.config, name) for name in ("objective", "seq_length", "packing", "reduced_jpeg")},
        }

    def stats(self, counts: Counter[str]) -> dict[str, Any]:
        self._bytes_read += self.reader.catalog.bytes_read.take()  # for no batch, or ahead of the workers
        endings = ("", "_decoded", "_blank", "_tokens")
        by_modality = (modality + ending for modality in self.reader.processor.modalities for ending in endings)
        return {
            **{name: counts[name] for name in (*_COUNTS, *by_modality)},
            "bytes_read": counts["bytes_read"] + self._bytes_read,
            "token_fill": counts["tokens"] / (counts["padded_tokens"] or 1),
        }

    def locate(self, sample_id: int) -> SampleLocation:
        dataset, row = self.reader.catalog.locate(sample_id)
        shard, local = dataset.stored.locate(int(row))
        return SampleLocation(self.labels[self.number_of(sample_id)], shard.name, local)

    def prefers_threads(self) -> bool:
        """Processes leave the GIL to the trainer, but only forked ones need no `__main__` guard."""
        try:
            pickle.dumps(users_functions(self.config))
        except Exception:  # a function that cannot be sent may well hold a connection
            return True
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        return not can_fork or self.config.workers.start_method not in (None, "fork") or self._rows is not None

    def checksums(self, samples: Sequence[Sample], task: Any) -> Checksums:
        return task.checksums(samples)

    def opener(self, for_service: bool) -> Callable[[], "ChatSource"]:
        return functools.partial(_open, Snapshot.of(self.reader, self._rows, for_other_hosts=for_service))

    def service_key(self) -> str:
        return Snapshot.of(self.reader, self._rows).key(self.reader) or super().service_key()

    def check_unchanged(self) -> None:
        for dataset in self.datasets:
            dataset.stored.check_unchanged()

    def with_rows(self, task: Task, progress: Progress) -> Task:
        """Blocks are read here, so that all of a rank's processes share one cache. A scan reads its own."""
        return task.with_rows(self.reader, progress) if isinstance(task, ChatTask) else task

    def read_ahead(self) -> ReadAhead:
        return BlockReaders(self.reader) if order_kind(self.config.order) == "block" else ReadAhead()


def _open(snapshot: Snapshot) -> ChatSource:
    source = ChatSource(snapshot.config, snapshot.rows, snapshot.resolution)
    source.is_copy = snapshot.check(source.reader)
    return source
