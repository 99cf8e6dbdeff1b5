"""What slots ask of each part of the model: tokens, which stand for memory, and time."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from ..config import LoaderConfig
from ..order.permutation import derive, seed_key
from .entries import BlendEntry, Costs, Load, shares_of
from .slots import Slot
from .timing import Pipeline

# A sample of this many tokens costs as much in attention as in all else, in a model about 2,700 wide.
_ATTENTION_PARITY = 32_768
_PROBED = 4096  # samples, from which a part's mean work is taken
_TIME_BITS = 30  # so that no step's time overflows 32 bits


class Work(NamedTuple):
    """One kind of work, by slot. A micro-batch is cut into `ranks` equal shares.

    A share's load is the sum of its costs. Where it is padded, those count rows, each as wide as the share's widest.
    """

    costs: np.ndarray
    ranks: int
    widths: np.ndarray | None = None

    def take(self, places: np.ndarray) -> Self:
        return self._replace(costs=self.costs[places], widths=None if self.widths is None else self.widths[places])

    def loads(self, micro_batch_size: int) -> np.ndarray:
        """By micro-batch and rank."""
        shape = -1, self.ranks, micro_batch_size // self.ranks
        sums = self.costs.reshape(shape).sum(axis=2)
        return sums if self.widths is None else sums * self.widths.reshape(shape).max(axis=2)

    def unpadded(self) -> np.ndarray:
        return self.costs if self.widths is None else self.costs * self.widths


class Slots(NamedTuple):
    ids: np.ndarray  # of their samples
    edges: np.ndarray  # where each slot starts among those, and where the last one ends

    @classmethod
    def of(cls, slots: Sequence[Slot]) -> Self:
        ids = np.array([draw.sample_id for slot in slots for draw in slot], np.int64)
        return cls(ids, np.cumsum([0, *map(len, slots)]))

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.diff(np.append(0, np.cumsum(values))[self.edges])


def with_attention(tokens: np.ndarray, sequences: np.ndarray | int = 1) -> np.ndarray:
    return tokens + tokens * tokens // sequences // _ATTENTION_PARITY


class Workload:
    """Its lists have an entry for each of `parts`. Those without costs are first, so that tokens end with language."""

    def __init__(self, config: LoaderConfig, costs: Costs, entries: Sequence[BlendEntry]) -> None:
        self.config, self.costs, self._entries = config, costs, entries
        given = [load.module for load in costs.loads]
        self._loads = [*(Load(name, np.ones_like) for name in costs.layout.modules if name not in given), *costs.loads]
        self.parts = [load.module for load in self._loads]
        self.pipeline = Pipeline(config, costs.layout, self.parts)

    def tokens(self, slots: Slots) -> list[Work]:
        modules = self.pipeline.modules
        return [Work(slots.sums(own.tokens(slots.ids)), m.dp) for own, m in zip(self._loads, modules, strict=True)]

    def padded(self, slots: Slots) -> list[Work]:
        """The tokens that a rank holds, with its padding."""
        works, config, costs = self.tokens(slots), self.config, self.costs
        if costs.lengths and (config.packing == "none" or config.pad_to_seq_length):
            if config.packing == "none":
                rows = np.maximum(1, slots.sums(self._sequences(slots.ids)))  # an empty slot has filler
                widths = np.zeros_like(rows)
                places = np.repeat(np.arange(len(rows)), np.diff(slots.edges))
                np.maximum.at(widths, places, (costs.longest or self._loads[-1].tokens)(slots.ids))
            else:
                rows, widths = np.ones_like(works[-1].costs), works[-1].costs
            works[-1] = Work(rows, works[-1].ranks, np.maximum(widths, config.pad_to_seq_length * config.seq_length))
        return works

    def compute(self, slots: Slots) -> np.ndarray:
        """The language model's tokens with their attention."""
        return slots.sums(with_attention(self._loads[-1].tokens(slots.ids), self._sequences(slots.ids)))

    def times(self, slots: Slots) -> list[Work]:
        """Of a forward pass on one stage, in a unit that suits these slots."""
        works, pipeline = self._unscaled_times(slots), self.pipeline
        # These slots count too, in case they hold a modality that the probe has missed.
        sums = [max(1, probed + int(own.unpadded().sum())) for probed, own in zip(self._probe, works, strict=True)]
        units = [mean * Fraction(own.ranks, n) for mean, own, n in zip(pipeline.means, works, sums, strict=True)]
        most = [max(1, int(own._replace(ranks=1).loads(len(own.costs))[0, 0])) for own in works]
        in_turn = len(pipeline.stages) * sum(n * u * m for n, u, m in zip(pipeline.passes, units, most, strict=True))
        factors = [int(unit * 4**_TIME_BITS / in_turn) for unit in units]
        return [
            own._replace(costs=own.costs * factor >> _TIME_BITS)
            if own.widths is None
            else own._replace(widths=own.widths * factor >> _TIME_BITS)
            for own, factor in zip(works, factors, strict=True)
        ]

    def step_ratio(self, slots: Slots) -> float:
        """The simulated time of a global batch in this order, over its time with no idling or padding."""
        times, size = self.times(slots), self.config.micro_batch_size
        least = self.pipeline.time_without_idling([Work(own.unpadded(), own.ranks).loads(size) for own in times])
        return float(self.pipeline.step_time([own.loads(size)[..., None] for own in times])[0] / least)

    def _unscaled_times(self, slots: Slots) -> list[Work]:
        *others, last = self.padded(slots)
        if last.widths is not None:
            last = last._replace(widths=with_attention(last.widths) if self.config.packing == "none" else last.widths)
        elif self.costs.lengths:
            last = last._replace(costs=self.compute(slots))
        return [*others, last]

    def _sequences(self, ids: np.ndarray) -> np.ndarray:
        return np.maximum(1, self.costs.sequences(ids)) if self.costs.sequences else np.ones_like(ids)

    @functools.cached_property
    def _probe(self) -> list[int]:
        """Each part's work on samples from all the data. It depends on no position, so a resume finds it again."""
        found = []
        for entry, share in zip(self._entries, shares_of(self._entries), strict=True):
            drawn = derive(seed_key(0), np.arange(round(share * _PROBED) if len(entry) else 0)) % max(1, len(entry))
            found.append(entry.first_id + (drawn if entry.usable is None else entry.usable[drawn]).astype(np.int64))
        ids = np.concatenate(found)
        starts = np.arange(len(ids))
        if self.config.packing == "full" and self.costs.lengths:
            starts = np.unique(np.cumsum(self.costs.lengths(ids)) // self.config.seq_length, return_index=True)[1]
        return [int(own.unpadded().sum()) for own in self._unscaled_times(Slots(ids, np.append(starts, len(ids))))]
