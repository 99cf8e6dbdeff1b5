"""Joins the opened datasets, and their indexes if the config uses them, to the schedule."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ..config import datasets_of, order_kind, uses_index
from ..errors import StateError
from ..index.build import find_index, open_index
from ..index.store import Index
from ..layout import LANGUAGE, Layout
from ..plan.evaluation import EvaluationSchedule
from ..plan.extent import Costs, Extent, Load
from ..plan.schedule import Schedule
from ..prepare.pipeline import Pipeline
from ..prepare.sample import IndexedSample
from ..prepare.shares import routes_of
from ..workers.pool import running
from .bad_rows import judge_bad_rows


class Planner:
    """`indexes` has one for each dataset, or none at all."""

    def __init__(self, pipeline: Pipeline, rank: int = 0) -> None:
        self._pipeline, self._catalog, self._config = pipeline, pipeline.catalog, pipeline.config
        count = len(self._catalog.datasets) if uses_index(self._config) else 0
        with running(pipeline, rank) as run:
            self.indexes = [open_index(pipeline, number, run) for number in range(count)]
        for dataset, index in zip(self._catalog.datasets, self.indexes, strict=False):
            judge_bad_rows(self._config, dataset, index, rank)

    def training(self, layout: Layout) -> Schedule:
        dp_sizes = [module.dp for module in layout.modules.values()]
        return Schedule(self._config, self._extents(), dp_sizes, self._costs(layout) if self.indexes else None)

    def evaluation(self, consumed: int) -> EvaluationSchedule:
        return EvaluationSchedule(self._extents(), self._config.micro_batch_size, consumed)

    def lookup(self, sample_ids: Iterable[int]) -> dict[int, IndexedSample]:
        """Empty without an index."""
        found = {}
        for sample_id in sample_ids if self.indexes else ():
            number = self._catalog.number_of(sample_id)
            found[sample_id] = self.indexes[number].lookup(sample_id - self._catalog.first_ids[number])
        return found

    def _costs(self, layout: Layout) -> Costs:
        lengths = functools.partial(self._sum, [[index.tokens] for index in self.indexes])
        routes, loads = routes_of(self._config, layout, self._pipeline.processor), []
        for module in dict.fromkeys(routes.values()):
            columns = [[a.tokens for name, a in i.media.items() if routes.get(name) == module] for i in self.indexes]
            loads.append(Load(layout.modules[module].dp, functools.partial(self._sum, columns)))
        return Costs(lengths, [*loads, Load(layout.modules[LANGUAGE].dp, lengths)])

    def _sum(self, columns_by_dataset: Sequence[Sequence[np.ndarray]], sample_ids: np.ndarray) -> np.ndarray:
        result, order = np.zeros_like(sample_ids), np.argsort(sample_ids)
        edges = np.searchsorted(sample_ids[order], [*self._catalog.first_ids, self._catalog.rows])
        for number in np.flatnonzero(np.diff(edges)).tolist():
            own = order[edges[number] : edges[number + 1]]
            for column in columns_by_dataset[number]:
                result[own] += column[sample_ids[own] - self._catalog.first_ids[number]]
        return result

    def _extents(self) -> list[Extent]:
        indexes: Sequence[Index | None] = self.indexes or [None] * len(self._catalog.datasets)
        return [self._extent(number, _usable_rows(index)) for number, index in enumerate(indexes)]

    def _extent(self, number: int, usable: np.ndarray | None) -> Extent:
        config, dataset = self._config, self._catalog.datasets[number]
        starts = dataset.stored.block_starts() if order_kind(config.order) == "block" else None
        if starts is not None and usable is not None:
            starts = np.unique(np.searchsorted(usable, starts))
            starts = starts[starts < len(usable)]
        extent = Extent(
            rows=dataset.rows,
            first_id=self._catalog.first_ids[number],
            weight=datasets_of(config)[number].weight,
            usable=usable,
            block_starts=starts,
            fingerprint=lambda: dataset.fingerprint,
            had_fingerprint=dataset.had_fingerprint,
            reading=dataset.adapter.reading,
        )
        if not self.indexes:
            return extent
        index = self.indexes[number]
        return dataclasses.replace(
            extent,
            index_digest=index.tokens_digest if config.packing == "full" else index.usable_digest,
            under_kept_index=functools.partial(self._under_kept_index, number),
        )

    def _under_kept_index(self, number: int, digest: str, usable_rows: int) -> Extent:
        """A run keeps the rows that it began with, although a later release may accept or refuse others."""
        dataset, cache, usable = self._catalog.datasets[number], self._catalog.cache, None
        if usable_rows < dataset.rows:
            kept = find_index(cache, digest, dataset.rows)
            if kept is None:
                raise StateError(
                    f"The run began with an index that has {usable_rows} usable rows of {dataset.name}, and today's "
                    f"differs. It can go on only with that index (digest {digest}), which is not in "
                    f"{cache.folder / 'index'}. Copy it there from the cache that the run used, or build it again "
                    "with `mimo-loader index` of the release that saved the state."
                )
            usable = kept.usable
        unchanged = usable_rows == len(self.indexes[number].usable)
        unchanged = unchanged and (usable is None or np.array_equal(usable, self.indexes[number].usable))
        return dataclasses.replace(self._extent(number, usable), kept_index=None if unchanged else digest)


def _usable_rows(index: Index | None) -> np.ndarray | None:
    """None stands for all."""
    return index.usable if index and index.faults else None
