"""What slots ask of each module of the model: tokens, which stand for memory, and time."""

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
_PROBED = 4096  # samples, from which a module's mean work is taken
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


class Measured(NamedTuple):
    """What some slots ask of the model. Each list has an entry for each of the workload's modules."""

    tokens: list[Work]
    padded: list[Work]  # the tokens that a rank holds, with its padding
    times: list[Work]  # of a forward pass, each in a unit of its own
    compute: np.ndarray  # the language model's tokens with their attention, without padding


class Workload:
    """Of its `modules`, those without costs are first, so that tokens end with language."""

    def __init__(self, config: LoaderConfig, costs: Costs, entries: Sequence[BlendEntry]) -> None:
        self.config, self.costs, self._entries = config, costs, entries
        given = [load.module for load in costs.loads]
        self._loads = [*(Load(name, np.ones_like) for name in costs.layout.modules if name not in given), *costs.loads]
        self.modules = [load.module for load in self._loads]
        self.pipeline = Pipeline(config, costs.layout, self.modules)

    def measure(self, slots: Slots) -> Measured:
        config, costs, ids = self.config, self.costs, slots.ids
        counts = [load.tokens(ids) for load in self._loads]
        tokens = [Work(slots.sums(own), sizes.dp) for own, sizes in zip(counts, self.pipeline.parallelism, strict=True)]
        sequences = np.maximum(1, costs.sequences(ids)) if costs.sequences else np.ones_like(ids)
        compute = slots.sums(with_attention(counts[-1], sequences))

        *others, language = tokens
        least_width = config.seq_length if config.pad_to_seq_length else 0
        if not costs.lengths:  # plain work, which has neither padding nor attention
            padded = time = language
        elif config.packing == "none":
            rows = np.maximum(1, slots.sums(sequences))  # an empty slot has filler
            widths, places = np.full_like(rows, least_width), np.repeat(np.arange(len(rows)), np.diff(slots.edges))
            np.maximum.at(widths, places, costs.longest(ids) if costs.longest else counts[-1])
            padded, time = Work(rows, language.ranks, widths), Work(rows, language.ranks, with_attention(widths))
        elif config.pad_to_seq_length:
            padded = time = Work(np.ones_like(language.costs), language.ranks, np.maximum(language.costs, least_width))
        else:
            padded, time = language, Work(compute, language.ranks)
        return Measured(tokens, [*others, padded], [*others, time], compute)

    def times(self, slots: Slots) -> list[Work]:
        return self.in_one_unit(self.measure(slots).times)

    def in_one_unit(self, works: Sequence[Work]) -> list[Work]:
        """Measured times as those of a forward pass on one stage, in a unit that suits their slots."""
        pipeline = self.pipeline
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

    @functools.cached_property
    def _probe(self) -> list[int]:
        """Each module's work on samples from all the data. It depends on no position, so a resume finds it again."""
        found = []
        for entry, share in zip(self._entries, shares_of(self._entries), strict=True):
            drawn = derive(seed_key(0), np.arange(round(share * _PROBED) if len(entry) else 0)) % max(1, len(entry))
            found.append(entry.sample_ids(drawn))
        ids = np.concatenate(found)
        starts = np.arange(len(ids))
        if self.config.packing == "full" and self.costs.lengths:
            starts = np.unique(np.cumsum(self.costs.lengths(ids)) // self.config.seq_length, return_index=True)[1]
        return [int(own.unpadded().sum()) for own in self.measure(Slots(ids, np.append(starts, len(ids)))).times]
