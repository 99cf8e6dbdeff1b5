"""A user's own map-style datasets and `collate_fn` as a source."""

import contextlib
import copy
import dataclasses
import functools
import numbers
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from .common import spread
from .common.generators import generators_kept, seeded, unsafe_for_threads, with_moved_generators
from .common.hashing import digest, digest_bytes
from .config import LoaderConfig
from .config.derived import datasets_of
from .errors import ConfigError, DataError, EveryRankFault, suggest
from .layout import Layout, dp_sizes
from .order.blend import Draw
from .plan.entries import BlendEntry, Costs, Load
from .sample_source import SampleSource
from .sample_source.task import BatchTask, Checksums, Context, Progress, Report
from .workers.pool import uses_threads

_TRIED = 32  # samples of each dataset, before threads are trusted with it
_COST_BITS = 24  # that the balancer's sums have room for


class DatasetSource(SampleSource):
    """`source`, `collate_fn` and `costs` are each one for all modules, or a dict with one for each."""

    def __init__(self, config: LoaderConfig, source: Any, collate_fn: Any, costs: Any = None) -> None:
        self._is_shared = not isinstance(source, dict)
        if config.on_bad_sample == "skip" and not self._is_shared:
            raise ConfigError(
                "on_bad_sample='skip' needs one source for all modules, since a module that skipped a sample alone "
                "would mispair the others. List bad samples in exclude_samples instead."
            )
        self._given = {"source": source, "collate_fn": collate_fn, "costs": costs}
        parts = [own for own in source.values() if own is not None] if isinstance(source, dict) else [source]
        lengths = {tuple(map(len, _datasets_in(own, config))) for own in parts}
        if len(lengths) != 1:
            raise ConfigError(
                f"The modules' sources have the lengths {sorted(lengths)}; give each module a source, in which "
                "sample i belongs with sample i of the others."
            )
        super().__init__(config, lengths.pop())
        self._datasets: dict[str, list[Any]] = {}  # these two by module, for those that this rank runs
        self._collate: dict[str, Callable[[list[Any]], Any]] = {}
        self._in_threads, self._collates_other_shares = uses_threads(self), False

    def check_layout(self, layout: Layout, rank: int) -> None:
        super().check_layout(layout, rank)
        for name, given in self._given.items():
            if isinstance(given, dict) and (unknown := [key for key in given if key not in layout.modules]):
                fix = suggest(unknown[0], layout.modules)
                raise ConfigError(f"{name} has an entry for {unknown[0]!r}, which is no module of the layout. {fix}")
        for module in (role.module for role in layout.roles(rank)):
            self._datasets[module] = _datasets_in(self._of_module("source", module), self.config)
            self._collate[module] = self._of_module("collate_fn", module)
            if not callable(self._collate[module]):
                raise ConfigError(f"collate_fn is {self._collate[module]!r}; give a function of a list of samples.")
        has_other_shares = len(set(dp_sizes(layout))) > 1
        self._collates_other_shares = has_other_shares and not isinstance(self._given["collate_fn"], dict)
        if self._in_threads:
            self._check_generators()

    def measure(self, layout: Layout) -> Costs | None:
        given = self._given["costs"]
        if self.config.balance != (bool(given) if isinstance(given, dict) else given is not None):
            raise ConfigError(
                "balance=True and costs go together; give both or neither, as in costs={'images': patches, "
                "'language': tokens}, with a whole number for each sample."
            )
        if not self.config.balance:
            return None
        # In an order that no layout changes, since the balancer's result depends on it.
        modules = sorted(given if isinstance(given, dict) else layout.modules)
        costs = [self._checked_costs(module) for module in modules]
        loads = [Load(name, own.__getitem__) for name, own in zip(modules, costs, strict=True)]
        # Of 48 bits, which JSON's readers keep exact.
        return Costs(layout, loads, digest=int(digest([digest_bytes(own.data) for own in costs])[:12], 16))

    def task(self, task: BatchTask, entries: Sequence[BlendEntry]) -> BatchTask:
        return task if self._in_threads else _KeepingGenerators(**vars(task))

    def load(self, draw: Draw, modules: Sequence[str], context: Context) -> dict[str, Any]:
        """By module, and under None the seed that it was made with."""
        number, salts = self.number_of(draw.sample_id), context.task.salts
        row = draw.sample_id - self.first_ids[number]
        seed = digest(self.config.order.seed, salts[number] if salts else number, row, draw.pass_number)
        loaded: dict[Any, Any] = {None: seed}
        for module in modules:
            try:
                with seeded(seed, self._in_threads):
                    loaded[module] = _fetch(self._datasets[module][number], row)
            except Exception as error:
                if isinstance(error, DataError) and self._is_shared:  # the user's word that it is bad on every rank
                    raise EveryRankFault("bad sample", str(error)) from None
                raise DataError(f"the source raised {error!r}") from error
        return loaded

    def collate(self, shares: Mapping[str, list[list[Any]]], context: Context) -> Any:
        """A colocated rank has a batch for each module."""
        batches = {}
        for module, slots in shares.items():
            samples = [sample for slot in slots for sample in slot]
            seed, own = digest([sample[None] for sample in samples]), [sample[module] for sample in samples]
            batches[module] = self._collated(module, own, seed, self._in_threads) if own else {}
        return batches if len(batches) > 1 else batches[context.task.main_module]

    def checksums(self, samples: Sequence[Any], task: BatchTask) -> Checksums:
        """Ranks may have listed their files in different orders, which ids alone would not show."""
        if not self._is_shared:
            return {}
        outlines = (_outline([*sample.values()][-1]) for sample in samples)
        return {"contents": tuple(zlib.crc32(ascii(outline).encode()) for outline in outlines)}

    def opener(self, for_service: bool) -> Callable[[], SampleSource]:
        own = copy.copy(self)
        own._given = {}  # a worker needs neither the costs nor other modules' data
        return SampleSource.opener(own, for_service)

    def _collated(self, module: str, samples: list[Any], seed: str, in_thread: bool) -> Any:
        try:
            with seeded(seed, in_thread):
                batch, moved = with_moved_generators(functools.partial(self._collate[module], samples))
        except Exception as error:  # also StopIteration, which would end the epoch without a word
            raise DataError(f"collate_fn raised {error!r} on a batch of the module {module!r}.") from error
        if moved and self._collates_other_shares and not in_thread:
            raise ConfigError(
                f"collate_fn draws from {moved[0]} generator, and the modules' DP sizes differ, so each would treat "
                "a sample differently, as with MixUp. Draw in __getitem__. If only one module uses what is random, "
                "give each its own function, as in collate_fn={'images': plain, 'language': masking}."
            )
        return batch

    def _of_module(self, name: str, module: str) -> Any:
        given = self._given[name]
        if isinstance(given, dict) and given.get(module) is None:
            raise ConfigError(f"{name} has no entry for the module {module!r}; give one for each module.")
        return given[module] if isinstance(given, dict) else given

    def _checked_costs(self, module: str) -> np.ndarray:
        given = self._of_module("costs", module)
        by_dataset = hasattr(given, "__len__") and len(given) and np.ndim(given[0]) == 1 and len(self.lengths) > 1
        parts = [np.asarray(part) for part in (given if by_dataset else [given])]
        if [part.shape for part in parts] != [(rows,) for rows in (self.lengths if by_dataset else [self.rows])]:
            raise ConfigError(
                f"The costs of {module!r} have the shapes {[part.shape for part in parts]}, and the source has "
                f"{self.lengths} samples; give a list or an array with a whole number for each sample."
            )
        costs = np.concatenate(parts)
        if costs.dtype.kind not in "iuf" or not ((costs >= 0) & (costs < 1 << 62) & (costs == costs.round())).all():
            raise ConfigError(f"The costs of {module!r} must be whole numbers from 0; scale and round them.")
        costs = costs.astype(np.int64)
        return costs >> max(0, int(costs.max()).bit_length() - _COST_BITS)

    def _check_generators(self) -> None:
        """Threads share the global ones with the trainer. Only the draws of torch's functions can be kept apart."""
        for module, dataset in ((module, own) for module, listed in self._datasets.items() for own in listed):
            samples, used = [], set[str]()
            with generators_kept():
                with unsafe_for_threads(used):
                    for row in spread(len(dataset), _TRIED):
                        with contextlib.suppress(Exception):  # reported when its turn comes
                            samples.append(_fetch(dataset, row))
                with contextlib.suppress(DataError):
                    self._collated(module, samples, digest(0), in_thread=False)
                    with unsafe_for_threads(used):
                        self._collate[module](samples)
            if used:
                raise ConfigError(
                    f"The source or collate_fn uses {min(used)} global generator, which worker threads share, so "
                    "ranks and a resumed run would get different samples. Use WorkerConfig(kind='process')."
                )


class _KeepingGenerators(BatchTask):
    """It may run in the trainer's own thread, whose random numbers must not change."""

    def run(self, source: SampleSource, progress: Progress) -> tuple[Any, Report]:
        with generators_kept():
            return super().run(source, progress)


def _fetch(dataset: Any, row: int) -> Any:
    """By the method that a `DataLoader` would call, but alone, since each sample has a seed of its own."""
    return dataset.__getitems__([row])[0] if getattr(dataset, "__getitems__", None) else dataset[row]


def _datasets_in(source: Any, config: LoaderConfig) -> list[Any]:
    """One for each of the config's."""
    count, is_list = len(datasets_of(config)), isinstance(source, list | tuple) and len(source) > 0
    holds_datasets = is_list and (isinstance(source[0], Dataset) or hasattr(source[0], "__getitems__"))
    datasets = list(source) if holds_datasets or (is_list and isinstance(config.dataset, tuple)) else [source]
    if len(datasets) != count:
        raise ConfigError(
            f"The config has {count} datasets, and source has {len(datasets)}. For a blend, give a list of datasets "
            "as source, and a DatasetConfig(weight=...) for each as the config's dataset."
        )
    for dataset in datasets:
        is_map_style = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_map_style or isinstance(dataset, IterableDataset | str | Mapping | type):
            raise ConfigError(
                f"source is a {type(dataset).__name__}, and a rank must be able to read any sample by its number; "
                "give a map-style dataset, with __len__ and __getitem__."
            )
        if not len(dataset):
            raise DataError("The source has 0 samples, and at least 1 is needed; check that it is the right data.")
    return datasets


def _outline(value: Any) -> Any:
    """Text, whole numbers and shapes. Floats and pixels may be rounded otherwise on another node."""
    if isinstance(value, str | numbers.Integral):
        return value
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        return None
    if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iU":
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return _outline(value.tolist())
    if isinstance(value, Mapping):
        return [_outline(value[key]) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _outline(item) for item in value]
    if dataclasses.is_dataclass(value):
        return [_outline(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return tuple(value.shape) if isinstance(value, np.ndarray | torch.Tensor) else None
