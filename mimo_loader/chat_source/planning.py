"""Joins the opened datasets, and their indexes if the config uses them, to the plan."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..batch.routing import routes_of
from ..batch.sample import IndexedSample, SampleReader
from ..config import LoaderConfig
from ..config.derived import has_holdout, order_kind, uses_index
from ..errors import TOO_LONG, DataError
from ..index.build import find_indexes, open_index
from ..index.leaks import check_blend
from ..index.selection import rows_digest, select_all
from ..index.store import Index
from ..layout import LANGUAGE, Layout
from ..plan.entries import BlendEntry, Costs, Load
from ..sample_source import SampleSource
from ..sources.dataset import Dataset
from ..workers.pool import RunTasks, running

logger = logging.getLogger("mimo_loader")
_WITH_MARGIN = " with pack_margin "


class Verdict(NamedTuple):
    refusal: str = ""
    warning: str = ""

    def apply(self, rank: int) -> None:
        if self.refusal:
            raise DataError(f"{self.refusal} (Found by rank {rank}.)")
        if self.warning and rank == 0:
            logger.warning("%s", self.warning)


def judge_bad_rows(config: LoaderConfig, dataset: Dataset, index: Index, overlong: str) -> Verdict:
    """`overlong` is the choice that is in effect."""
    faults, examples = Counter(index.summary.faults), dict(index.summary.examples)
    rows, usable = faults.total() + len(index.usable), len(index.usable)
    if overlong != "truncate" and len(index.overlong):
        faults[TOO_LONG] += len(index.overlong)
        examples[TOO_LONG] = index.summary.first_overlong
        usable -= len(index.overlong)
    dropped = faults.pop(TOO_LONG, 0) if overlong == "drop" and usable else 0
    if not faults:
        warning = f"{dropped} of the {rows} rows of {dataset.name} are too long, and dropped."
        return Verdict(warning=warning if dropped else "")
    found = f"{faults.total()} of the {rows} rows of {dataset.name} are bad {dict(faults)}"
    found += f", beside {dropped} that are too long" if dropped else ""
    example = f"The first: {examples[next(iter(faults))]}"
    mend = "`mimo-loader check` names them. Mend them and run `mimo-loader index --rebuild`"
    if not usable:
        return Verdict(f"{found}. {example} {mend}.")
    if config.on_bad_sample == "error":
        return Verdict(f"{found}. {example} {mend}, or set on_bad_sample='skip'.")
    if faults.total() > config.max_skips:
        return Verdict(f"{found}, over max_skips={config.max_skips}. {example} {mend}, or raise max_skips.")
    return Verdict(warning=f"{found}, and are left out of the stream. {example}")


class Planner:
    """`selections` has an entry for each dataset. `indexes` has one for each too, or none at all."""

    def __init__(self, source: SampleSource, reader: SampleReader, rank: int, opens_indexes: bool = True) -> None:
        self._source, self._reader, self._catalog, self._config = source, reader, reader.catalog, reader.config
        self._rank = rank
        with running(source, rank) as run:
            self.selections = select_all(reader, run)
            self.indexes = self._open_indexes(run) if opens_indexes and uses_index(self._config) else []
        for number in range(len(self.indexes)):
            # A state may yet say that this run truncates, so overlong rows are judged before the first batch.
            verdict = self._verdict(number, truncates=True)
            if verdict.refusal or not self._may_truncate(number):
                verdict.apply(rank)

    def open_indexes(self) -> list[Index]:
        """Those that are missing are built."""
        with running(self._source, self._rank) as run:
            return self._open_indexes(run)

    def _open_indexes(self, run: RunTasks) -> list[Index]:
        return [open_index(self._reader, number, run, own) for number, own in enumerate(self.selections)]

    def judge_overlong_rows(self, entries: Sequence[BlendEntry]) -> None:
        for entry in entries if self.indexes else ():
            if self._may_truncate(entry.number):
                self._verdict(entry.number, entry.truncates).apply(self._rank)

    def truncating(self, entries: Sequence[BlendEntry]) -> frozenset[int]:
        """The numbers of the datasets whose overlong samples are cut."""
        return frozenset(own.number for own in entries if self._overlong(own.number, own.truncates) == "truncate")

    def training(self) -> list[BlendEntry]:
        check_blend(self._catalog.datasets, self.selections, self._source.labels)
        return _some([self.training_entry(number) for number in range(len(self.selections))])

    def training_entry(self, number: int, truncates: bool = False, usable: np.ndarray | None = None) -> BlendEntry:
        """`usable` takes the place of the index's rows."""
        selection, own = self.selections[number], self._catalog.datasets[number].config
        entry = self._entry(number, selection and selection.trained, truncates, usable)
        if self._config.blend_by == "tokens" and len(entry):
            tokens = self.indexes[number].tokens[slice(None) if entry.usable is None else entry.usable]
            entry = dataclasses.replace(entry, row_tokens=int(tokens.sum(dtype=np.int64)) / len(entry))
        if not (selection and own.holdout):
            return entry
        rule = f"{own.holdout} with seed {own.holdout_seed} by {own.holdout_by}"
        return dataclasses.replace(entry, held_out=selection.held_out, holdout=rule)

    def evaluation(self, truncates: bool) -> list[BlendEntry]:
        """Where any dataset has a holdout, the others' rows are training data too, and are not served."""
        rows: list[np.ndarray | None]
        if has_holdout(self._config):
            excluded = np.array(self._config.exclude_samples, int)
            pairs = zip(self.selections, self._catalog.first_ids, strict=True)
            rows = [np.setdiff1d(own.held_out, excluded - first) if own else excluded[:0] for own, first in pairs]
        else:
            rows = [selection and selection.kept for selection in self.selections]
        return _some([self._entry(number, own, truncates) for number, own in enumerate(rows)])

    def lookup(self, sample_ids: Iterable[int]) -> dict[int, IndexedSample]:
        """Empty without an index."""
        found = {}
        if self.indexes:
            for sample_id in sample_ids:
                number = self._catalog.number_of(sample_id)
                found[sample_id] = self.indexes[number].lookup(sample_id - self._catalog.first_ids[number])
        return found

    def costs(self, layout: Layout, indexes: Sequence[Index], entries: Sequence[BlendEntry] = ()) -> Costs:
        """Give `entries` if they were made without these indexes, and so still hold the overlong rows."""
        lengths = functools.partial(self._sum, [[index.tokens] for index in indexes])
        routes, loads = routes_of(self._config, layout, self._reader.processor), []
        for module in dict.fromkeys(routes.values()):
            columns = [[a.tokens for name, a in i.media.items() if routes.get(name) == module] for i in indexes]
            name = next(iter(routes)) if module == LANGUAGE else module
            loads.append(Load(name, functools.partial(self._sum, columns)))
        margins = np.array([dataset.config.pack_margin for dataset in self._catalog.datasets])

        def with_margins(sample_ids: np.ndarray) -> np.ndarray:
            numbers = np.searchsorted(self._catalog.first_ids, sample_ids, "right") - 1
            return (lengths(sample_ids) + margins[numbers]).clip(max=self._config.seq_length)

        loads.append(Load(LANGUAGE, lengths))
        kept_free = with_margins if margins.any() else lengths
        sequences = functools.partial(self._sum, [[index.sequences] for index in indexes])
        longest = functools.partial(self._sum, [[index.longest] for index in indexes])
        uncut = [own for own in entries if own.number not in self.truncating([own])]
        passed_over = [row + own.first_id for own in uncut for row in indexes[own.number].overlong.tolist()]
        return Costs(layout, loads, kept_free, None, lengths, sequences, longest, passed_over, self._recall)

    def _recall(self, index_digest: str, rows: int, seq_length: int) -> np.ndarray | None:
        digest, _, margin = index_digest.partition(_WITH_MARGIN)
        index = next(find_indexes(self._catalog.cache, digest, rows), None)
        return np.minimum(index.tokens.astype(np.int64) + int(margin or 0), seq_length) if index else None

    def _sum(self, columns_by_dataset: Sequence[Sequence[np.ndarray]], sample_ids: np.ndarray) -> np.ndarray:
        result, order = np.zeros_like(sample_ids), np.argsort(sample_ids)
        edges = np.searchsorted(sample_ids[order], [*self._catalog.first_ids, self._catalog.rows])
        for number in np.flatnonzero(np.diff(edges)).tolist():
            own = order[edges[number] : edges[number + 1]]
            for column in columns_by_dataset[number]:
                result[own] += column[sample_ids[own] - self._catalog.first_ids[number]]
        return result

    def _overlong(self, number: int, truncates: bool) -> str:
        """The choice that is in effect."""
        choice = self._catalog.datasets[number].config.overlong
        return "truncate" if truncates and choice == "error" else choice

    def _may_truncate(self, number: int) -> bool:
        """Whether a state would decide what becomes of some of its rows."""
        return self._catalog.datasets[number].config.overlong == "error" and len(self.indexes[number].overlong) > 0

    def _verdict(self, number: int, truncates: bool) -> Verdict:
        dataset, index = self._catalog.datasets[number], self.indexes[number]
        return judge_bad_rows(self._config, dataset, index, self._overlong(number, truncates))

    def _entry(
        self, number: int, rows: np.ndarray | None, truncates: bool, usable: np.ndarray | None = None
    ) -> BlendEntry:
        """`rows` are the dataset's selected ones, or None for all. `usable` takes the place of the index's."""
        config, dataset = self._config, self._catalog.datasets[number]
        selection = rows_digest(rows) if rows is not None and len(rows) < dataset.rows else None
        index_digest = None
        if self.indexes:
            index, margin = self.indexes[number], dataset.config.pack_margin
            lengths = index.summary.tokens_digest + (f"{_WITH_MARGIN}{margin}" if margin else "")
            index_digest = lengths if config.packing == "full" else index.summary.usable_digest
            usable = index.usable if usable is None else usable
            is_cut = self._overlong(number, truncates) == "truncate"
            if len(index.overlong) and not is_cut and not self._verdict(number, truncates).refusal:
                usable = np.setdiff1d(usable, index.overlong, assume_unique=True)
            if len(usable) < dataset.rows:
                rows = usable if rows is None else np.intersect1d(rows, usable, assume_unique=True)
        starts = dataset.stored.block_starts() if order_kind(config.order) == "block" else None
        return self._source.entry(
            number,
            usable=rows,
            block_starts=starts,
            index_digest=index_digest,
            selection=selection,
            truncates=truncates,
        )


def _some(entries: list[BlendEntry]) -> list[BlendEntry]:
    if not any(map(len, entries)):
        raise DataError("All the rows that the filter and the holdout leave are bad; see `mimo-loader check`.")
    return entries
