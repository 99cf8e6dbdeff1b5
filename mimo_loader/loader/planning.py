"""Joins the opened datasets, and their indexes if the config uses them, to the schedule."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ..config import has_holdout, order_kind, uses_index
from ..errors import ConfigError, DataError, StateError
from ..index.build import find_index, open_index
from ..index.selection import rows_digest, select_all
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
    """`selections` has an entry for each dataset. `indexes` has one for each too, or none at all."""

    def __init__(self, pipeline: Pipeline, rank: int = 0) -> None:
        self._pipeline, self._catalog, self._config = pipeline, pipeline.catalog, pipeline.config
        count = len(self._catalog.datasets) if uses_index(self._config) else 0
        with running(pipeline, rank) as run:
            self.selections = select_all(pipeline, run)
            self.indexes = [open_index(pipeline, number, run, self.selections[number]) for number in range(count)]
        for dataset, index in zip(self._catalog.datasets, self.indexes, strict=False):
            judge_bad_rows(self._config, dataset, index, rank)

    def training(self, layout: Layout) -> Schedule:
        for sample_id in self._config.exclude_samples:
            self._catalog.check_id(sample_id)
        self._check_holdouts()
        dp_sizes = [module.dp for module in layout.modules.values()]
        extents = self._extents([selection and selection.trained for selection in self.selections])
        return Schedule(self._config, extents, dp_sizes, self._costs(layout) if self.indexes else None)

    def evaluation(self, consumed: int) -> EvaluationSchedule:
        """Where any dataset has a holdout, the others' rows are training data too, and are not served."""
        if has_holdout(self._config):
            rows = [selection.held_out if selection else np.empty(0, np.int64) for selection in self.selections]
            return EvaluationSchedule(self._extents(rows), self._config.micro_batch_size, consumed)
        extents = self._extents([selection and selection.kept for selection in self.selections])
        return EvaluationSchedule(extents, self._config.micro_batch_size, consumed)

    def lookup(self, sample_ids: Iterable[int]) -> dict[int, IndexedSample]:
        """Empty without an index."""
        found = {}
        if self.indexes:
            for sample_id in sample_ids:
                number = self._catalog.number_of(sample_id)
                found[sample_id] = self.indexes[number].lookup(sample_id - self._catalog.first_ids[number])
        return found

    def _check_holdouts(self) -> None:
        """A blend may name the same files twice, to give some of their rows more weight."""
        if not has_holdout(self._config):
            return
        by_files: dict[tuple[object, ...], list[int]] = {}
        for number, dataset in enumerate(self._catalog.datasets):
            by_files.setdefault(tuple(dataset.resolved.versions), []).append(number)
        for first, second in (pair for own in by_files.values() for pair in itertools.permutations(own, 2)):
            holding, other = self.selections[first], self.selections[second]
            if holding and len(holding.held_out) and (not other or np.isin(holding.held_out, other.trained).any()):
                raise ConfigError(
                    f"Rows that {self._catalog.labels[first]} holds out would be trained on through "
                    f"{self._catalog.labels[second]}, which has the same files; give both the same holdout, "
                    "holdout_by and holdout_seed."
                )

    def _costs(self, layout: Layout) -> Costs:
        lengths = functools.partial(self._sum, [[index.tokens] for index in self.indexes])
        routes, loads = routes_of(self._config, layout, self._pipeline.processor), []
        for module in dict.fromkeys(routes.values()):
            columns = [[a.tokens for name, a in i.media.items() if routes.get(name) == module] for i in self.indexes]
            loads.append(Load(layout.modules[module].dp, functools.partial(self._sum, columns)))
        margins = np.array([dataset.config.pack_margin for dataset in self._catalog.datasets])

        def with_margins(sample_ids: np.ndarray) -> np.ndarray:
            numbers = np.searchsorted(self._catalog.first_ids, sample_ids, "right") - 1
            return np.minimum(lengths(sample_ids) + margins[numbers], self._config.seq_length)

        return Costs(with_margins if margins.any() else lengths, [*loads, Load(layout.modules[LANGUAGE].dp, lengths)])

    def _sum(self, columns_by_dataset: Sequence[Sequence[np.ndarray]], sample_ids: np.ndarray) -> np.ndarray:
        result, order = np.zeros_like(sample_ids), np.argsort(sample_ids)
        edges = np.searchsorted(sample_ids[order], [*self._catalog.first_ids, self._catalog.rows])
        for number in np.flatnonzero(np.diff(edges)).tolist():
            own = order[edges[number] : edges[number + 1]]
            for column in columns_by_dataset[number]:
                result[own] += column[sample_ids[own] - self._catalog.first_ids[number]]
        return result

    def _extents(self, chosen: Sequence[np.ndarray | None]) -> list[Extent]:
        """`chosen` has each dataset's selected rows, or None for all."""
        extents = []
        for number, rows in enumerate(chosen):
            usable = rows
            if self.indexes and (index := self.indexes[number]).faults:
                usable = index.usable if rows is None else np.intersect1d(rows, index.usable, assume_unique=True)
            extent = self._extent(number, usable)
            if rows is not None and len(rows) < extent.rows:
                extent = dataclasses.replace(extent, selection=rows_digest(rows), under_kept_index=None)
            extents.append(extent)
        if not any(map(len, extents)):
            raise DataError("All the rows that the filter and the holdout leave are bad; see `mimo-loader check`.")
        return extents

    def _extent(self, number: int, usable: np.ndarray | None) -> Extent:
        config, dataset = self._config, self._catalog.datasets[number]
        starts = dataset.stored.block_starts() if order_kind(config.order) == "block" else None
        if starts is not None and usable is not None:
            starts = np.unique(np.searchsorted(usable, starts))
            starts = starts[starts < len(usable)]
        extent = Extent(
            rows=dataset.rows,
            first_id=self._catalog.first_ids[number],
            weight=dataset.config.weight,
            weight_schedule=dataset.config.weight_schedule or {},
            usable=usable,
            block_starts=starts,
            fingerprint=lambda: dataset.fingerprint,
            had_fingerprint=dataset.had_fingerprint,
            reading=dataset.adapter.reading,
        )
        if not self.indexes:
            return extent
        index, margin = self.indexes[number], dataset.config.pack_margin
        lengths = f"{index.tokens_digest} with pack_margin {margin}" if margin else index.tokens_digest
        return dataclasses.replace(
            extent,
            index_digest=lengths if config.packing == "full" else index.usable_digest,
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
