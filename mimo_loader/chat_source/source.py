"""Chat data as a source of samples."""

import dataclasses
import functools
import multiprocessing
import os
import pickle
import socket
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ..batch.collate import BatchArrays, finish
from ..batch.routing import RankInputs
from ..batch.sample import Sample, SampleReader
from ..common.hashing import digest
from ..config import LoaderConfig, WorkerConfig, datasets_of, order_kind, users_functions, uses_index
from ..config.secrets import reveal
from ..device import BatchDevice
from ..errors import WorkerError
from ..layout import Layout
from ..order.blend import Draw
from ..plan.compare import Match
from ..plan.entries import BlendEntry, Costs, DatasetIdentity, Identity
from ..plan.schedule import Stream
from ..plan.state import StreamState
from ..sample_source import ReadAhead, SampleLocation, SampleSource
from ..sample_source.task import BatchTask, Checksums, Context, Progress, Task
from ..sources.dataset import Resolution, ShardVersion
from . import earlier_runs, start_up
from .planning import Planner
from .start_up import check_transforms
from .task import BlockReaders, ChatTask

_COUNTS = ("tokens", "supervised_tokens", "media_tokens", "truncated", "dropped")


class Manifest(NamedTuple):
    config: LoaderConfig  # its processor and cache do not depend on the working directory
    rows: Any  # in memory
    resolution: Resolution
    processor: str  # the digest of its settings
    functions: list[str]  # a digest for each dataset
    host: str
    fingerprints: list[str] | None  # for workers on other hosts, whose copies of the files have other times

    @classmethod
    def of(cls, reader: SampleReader, rows: Any, *, for_other_hosts: bool = False) -> Self:
        config, catalog, processor = reader.config, reader.catalog, reader.config.processor
        if isinstance(processor, str):
            folder = os.path.join(catalog.resolution.here, os.path.expanduser(processor))
            processor = folder if os.path.isdir(folder) else processor
        cache_dir = config.cache_dir and str(catalog.cache.folder)
        return cls(
            config=dataclasses.replace(config, processor=processor, cache_dir=cache_dir),
            rows=rows,
            resolution=catalog.resolution,
            processor=reader.processor.settings,
            functions=[dataset.functions for dataset in catalog.datasets],
            host=socket.gethostname(),
            fingerprints=[dataset.fingerprint for dataset in catalog.datasets] if for_other_hosts else None,
        )

    def check(self, reader: SampleReader) -> bool:
        """Refuse a worker's reader if it could give other batches than the trainer's.

        Tells whether its files only look like the trainer's. A shared file that has since been rewritten may do that.
        """
        fingerprints, is_copy = self.fingerprints if self.host != socket.gethostname() else None, False
        for number, dataset in enumerate(reader.catalog.datasets):
            for found, wanted in zip(dataset.resolved.versions, self.resolution.datasets[number].versions, strict=True):
                may_be_a_copy = fingerprints and found._replace(mark="") == wanted._replace(mark="")
                if found != wanted and not may_be_a_copy:
                    raise _differs(f"data in {found.name}", _shown(found), _shown(wanted))
                is_copy |= found != wanted
            if dataset.functions != self.functions[number]:
                raise _differs(f"function for {dataset.name}", dataset.functions, self.functions[number])
            if fingerprints and dataset.fingerprint != fingerprints[number]:
                raise _differs(f"data in {dataset.name}", dataset.fingerprint, fingerprints[number])
        if reader.processor.settings != self.processor:
            raise _differs("processor", reader.processor.settings, self.processor)
        return is_copy

    def key(self, reader: SampleReader) -> str | None:
        """Of all that shapes a batch, so that a restarted job finds its warm workers. None if it holds objects."""
        config = self.config
        if (
            not isinstance(config.processor, str)
            or any(map(callable, users_functions(config)))
            or self.rows is not None
        ):
            return None
        shaping = dataclasses.replace(config, workers=WorkerConfig(), device="cpu")
        # Jobs with other credentials must not share what a worker has opened.
        secrets = reveal([[own.path, own.image_root, own.storage_options] for own in datasets_of(config)])
        identities = [dataset.stored_identity() for dataset in reader.catalog.datasets]
        return digest(
            repr(shaping), secrets, repr(self.resolution.datasets), self.processor, self.functions, identities
        )


def _differs(name: str, found: object, expected: object) -> WorkerError:
    return WorkerError(
        f"A worker's {name} is {found}, and the trainer's is {expected}, so their batches could differ. Data, "
        "functions and processor must stay fixed during a run, and a service's nodes need the same packages and files."
    )


def _shown(version: ShardVersion) -> str:
    return f"{version.rows} rows ({version.size:,} bytes, version {version.mark})"


class ChatSource(SampleSource):
    """`rows` are in memory, and take the place of the config's path. A worker gets the trainer's `resolution`."""

    stages = ("read", "tokenize", "decode", "resize", "collate", "finish")
    dataset_counts = ("samples", "tokens", "supervised_tokens")
    inputs: RankInputs  # in a trainer, once the layout is checked

    def __init__(self, config: LoaderConfig, rows: Any = None, resolution: Resolution | None = None) -> None:
        self.reader, self._rows = SampleReader(config, rows, resolution), rows
        self.datasets = self.reader.catalog.datasets
        super().__init__(config, [own.rows for own in self.datasets], [own.name for own in self.datasets])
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
                check_transforms(self.reader, dataset, selection and selection.trained)
        return entries

    def identity(self, saved: StreamState | None = None) -> Identity:
        config, processor = self.config, self.reader.processor
        pairs = zip(self.datasets, earlier_runs.former_fingerprints(self.datasets, saved), strict=True)
        datasets = [DatasetIdentity(own.fingerprint, own.adapter.reading, former) for own, former in pairs]
        settings: dict[str, Any] = {"use_index": uses_index(config)}
        # Only then do the lengths of samples shape the stream.
        if config.packing == "full" or config.balance or (uses_index(config) and config.on_bad_sample == "skip"):
            is_comparable = saved is None or not earlier_runs.had_other_digest(saved, self.reader)
            settings |= {"seq_length": config.seq_length, "processor": processor.behaviour if is_comparable else None}
        return Identity(datasets, settings)

    def measure(self, layout: Layout) -> Costs | None:
        return self.planner.costs(layout, self.planner.indexes) if self.planner.indexes else None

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

    def task(self, task: BatchTask, entries: Sequence[BlendEntry]) -> ChatTask:
        if self._judged is not entries:
            self.planner.judge_overlong_rows(entries)
            self._judged = entries
        is_transformed = any(dataset.transforms.functions for dataset in self.datasets)
        return ChatTask(
            rank=task.rank,
            shares=task.shares,
            salts=task.salts if is_transformed else (),
            inputs=self.inputs,
            training=bool(task.salts),
            truncating=self.planner.truncating(entries),
        )

    def finish(self, collated: BatchArrays, device: BatchDevice) -> dict[str, Any]:
        return finish(collated, self.reader, self.inputs, device)

    def claims(self) -> dict[str, Any]:
        return {
            "dataset": [dataset.fingerprint for dataset in self.datasets],
            "processor": self.reader.processor.settings,
            **{name: getattr(self.config, name) for name in ("seq_length", "packing", "reduced_jpeg")},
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
        return functools.partial(_open, Manifest.of(self.reader, self._rows, for_other_hosts=for_service))

    def service_key(self) -> str:
        return Manifest.of(self.reader, self._rows).key(self.reader) or super().service_key()

    def check_unchanged(self) -> None:
        for dataset in self.datasets:
            dataset.stored.check_unchanged()

    def with_rows(self, task: Task, progress: Progress) -> Task:
        """Blocks are read here, so that all of a rank's processes share one cache. A scan reads its own."""
        return task.with_rows(self.reader, progress) if isinstance(task, ChatTask) else task

    def read_ahead(self) -> ReadAhead:
        return BlockReaders(self.reader) if order_kind(self.config.order) == "block" else ReadAhead()


def _open(manifest: Manifest) -> ChatSource:
    source = ChatSource(manifest.config, manifest.rows, manifest.resolution)
    source.is_copy = manifest.check(source.reader)
    return source
