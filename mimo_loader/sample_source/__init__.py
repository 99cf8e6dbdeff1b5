"""Where the two halves meet. One decides which samples a rank gets, and a `SampleSource` makes them."""

import bisect
import dataclasses
import functools
import itertools
import numbers
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..config import LoaderConfig
from ..config.derived import datasets_of
from ..device import BatchDevice, map_tensors
from ..errors import ConfigError
from ..layout import Layout
from ..order.blend import Draw
from ..plan.earlier import Match
from ..plan.entries import LABELLED, BlendEntry, Costs, DatasetIdentity, Identity, even_blocks
from ..plan.history import Stream
from ..plan.state import EarlierState
from .task import BatchTask, Context, Progress, Task

# The keys that apply to any source. All others are about rows, tokens or media.
_LOADER_KEYS = (
    *("dataset", "micro_batch_size", "global_batch_size", "order", "exclude_samples"),
    *("balance", "encoder_work", "frozen_encoders", "sharded"),
    *("on_bad_sample", "max_skips", "device", "cache_dir", "workers"),
)
_DATASET_KEYS = ("weight", "weight_schedule", "repeats", "label", "version")


class SampleLocation(NamedTuple):
    dataset: str  # its label
    file: str
    row: int  # in that file, from 0


class ReadAhead:
    """Told of coming tasks in order, so that it can fetch what they will read. This one fetches nothing."""

    def fetch_for(self, task: Any) -> None:
        """The task is the newest."""

    def has_room(self) -> bool:
        """Whether it wants to hear of tasks beyond those that the workers have."""
        return False

    def release(self) -> None:
        """The oldest task is done."""

    def release_all(self) -> None:
        """No task that it knows will run."""

    def close(self) -> None:
        """The loader's workers have ended."""


class SampleSource(ABC):
    """Samples by id. `lengths` has one for each dataset of the config, and ids count through them all.

    A subclass writes `load` and `collate`, and whatever else it needs.
    """

    stages: tuple[str, ...] = ("load", "collate", "finish")  # whose seconds `stats()` gives
    dataset_counts: tuple[str, ...] = ("samples",)  # that it gives for each dataset
    is_copy = False  # in a worker, whether its files only look like the trainer's

    def __init__(self, config: LoaderConfig, lengths: Sequence[int], names: Sequence[str] = ()) -> None:
        if len(lengths) != len(datasets_of(config)):
            raise ConfigError(f"The source has the lengths {list(lengths)}; give the config a DatasetConfig for each.")
        self.config, self.lengths = config, list(lengths)
        self.given_config = config  # in which a path may stand for several of the datasets
        *self.first_ids, self.rows = itertools.accumulate(lengths, initial=0)
        named = zip(datasets_of(config), names or ["the source"] * len(lengths), strict=True)
        self.labels = distinct_labels([dataset.label or name for dataset, name in named])

    # The protocol: length, identity, measure, load and collate.

    def entries(self, evaluation: bool) -> list[BlendEntry]:
        """Each dataset's length, and the rows of it that are served."""
        blocks = (None if evaluation else even_blocks(self.config.order, rows) for rows in self.lengths)
        return [self.entry(number, block_starts=starts) for number, starts in enumerate(blocks)]

    def identity(self, earlier: EarlierState | None = None) -> Identity:
        """What a resume compares beside the lengths. `earlier` is an earlier release's state that it will meet."""
        datasets = datasets_of(self.config)
        versions = ["" if own.version is None else f"version {own.version}" for own in datasets]
        readings = [LABELLED + own.label if own.label else str(number) for number, own in enumerate(datasets)]
        return Identity(list(map(DatasetIdentity, versions, readings)))

    def measure(self, layout: Layout) -> Costs | None:
        """What each sample costs each module, for balancing."""
        if self.config.balance:
            raise ConfigError(f"balance=True needs the samples' costs; give {type(self).__name__} a `measure`.")
        return None

    def measure_anyway(self, layout: Layout, entries: Sequence[BlendEntry]) -> Costs:
        """The costs of a stream for which `measure` gave none."""
        raise ConfigError("Only the samples' costs can tell which batch is heaviest; give costs, with balance=True.")

    @abstractmethod
    def load(self, draw: Draw, modules: Sequence[str], context: Context) -> Any:
        """One sample, for those of this rank's modules that hold it. None leaves it out.

        Raise `EveryRankFault` for a bad sample only if every rank that loads it will, and else `DataError`.
        """

    @abstractmethod
    def collate(self, shares: Mapping[str, list[list[Any]]], context: Context) -> Any:
        """The batch. `shares` has the slots of each module that this rank runs, and a slot lists its samples."""

    # In the trainer's process.

    def check_layout(self, layout: Layout, rank: int) -> None:
        """Called first, to refuse what cannot work."""
        if refused := chat_settings(self.config):
            raise ConfigError(
                f"{', '.join(refused)} cannot be used with samples of your own, which need no processor and are not "
                "read as rows. Leave that out, and do it in your dataset or collate_fn."
            )

    def announce(self, layout: Layout, stream: Stream | None) -> None:  # noqa: B027
        """What the first rank logs at the start. An evaluation loader has no stream."""

    def carry_over(self, found: Match, layout: Layout) -> Match:
        """Allow for what an earlier release made of the same data."""
        return found

    def truncating(self, entry: BlendEntry) -> BlendEntry:
        """The entry for a run that an earlier release began, which cut long samples."""
        return entry

    def task(self, task: BatchTask, entries: Sequence[BlendEntry]) -> BatchTask:
        """The task of which every batch's is a copy. A subclass of it can carry more to the workers."""
        return task

    def finish(self, collated: Any, device: BatchDevice) -> Any:
        """The last step, on the trainer's device."""
        if device.device.type == "cpu":
            return map_tensors(collated, torch.Tensor.pin_memory) if device.pins else collated
        return map_tensors(collated, lambda tensor: tensor.to(device.device))

    def claims(self) -> dict[str, Any]:
        """What the guard compares among ranks, beside the state."""
        return {}

    def stats(self, counts: Counter[str]) -> dict[str, Any]:
        """Its own entries in `stats()`, from the sum of the reports' counts."""
        return {}

    def locate(self, sample_id: int) -> SampleLocation:
        number = self.number_of(sample_id)
        return SampleLocation(self.labels[number], self.labels[number], sample_id - self.first_ids[number])

    # For workers.

    def prefers_threads(self) -> bool:
        """Under kind="auto". Only a source that is known to be safe for threads may say so."""
        return False

    def checksums(self, samples: Sequence[Any], task: BatchTask) -> dict[str, tuple[int, ...]]:
        """What all ranks must find alike in a slot's samples, beside their ids."""
        return {}

    def opener(self, for_service: bool) -> Callable[[], "SampleSource"]:
        """Called in a worker of another process, it gives that worker's own source."""
        return functools.partial(_itself, self)

    def service_key(self) -> str:
        """A shared worker that has opened a source with this key uses that one."""
        return uuid.uuid4().hex

    def check_unchanged(self) -> None:  # noqa: B027
        """Called in the trainer once a worker has found that its own source `is_copy`."""

    def with_rows(self, task: Task, progress: Progress) -> Task:
        """A task for a worker process, carrying what the trainer's process has read for it."""
        return task

    def read_ahead(self) -> ReadAhead:
        return ReadAhead()

    # Not to be overridden.

    def number_of(self, sample_id: int) -> int:
        """Which dataset holds a sample."""
        return bisect.bisect_right(self.first_ids, sample_id) - 1

    def check_id(self, sample_id: object) -> int:
        if not isinstance(sample_id, numbers.Integral) or not 0 <= int(sample_id) < self.rows:
            raise ConfigError(f"There is no sample {sample_id!r}; ids are whole numbers from 0 to {self.rows - 1}.")
        return int(sample_id)

    def describe(self, sample_id: int) -> str:
        _, file, row = self.locate(sample_id)
        return f"{file}, row {row}"

    def entry(self, number: int, **more: Any) -> BlendEntry:
        own, first_id, label = datasets_of(self.config)[number], self.first_ids[number], self.labels[number]
        weights = own.weight, own.weight_schedule or {}, own.repeats
        return BlendEntry(self.lengths[number], number, first_id, label, *weights, **more)


def chat_settings(config: LoaderConfig) -> list[str]:
    """The keys that are set, and that only chat data has."""
    plain = LoaderConfig(micro_batch_size=1)
    names = _changed(config, plain, _LOADER_KEYS)
    for dataset in datasets_of(config):
        names += [f"dataset.{name}" for name in _changed(dataset, plain.dataset, _DATASET_KEYS)]
    return list(dict.fromkeys(names))


def _changed(config: Any, plain: Any, allowed: Sequence[str]) -> list[str]:
    names = (field.name for field in dataclasses.fields(config))
    return [name for name in names if name not in allowed and getattr(config, name) != getattr(plain, name)]


def distinct_labels(names: Sequence[str]) -> list[str]:
    """Datasets of one name are told apart by their place."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _itself(source: SampleSource) -> SampleSource:
    return source
