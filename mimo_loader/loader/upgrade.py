"""What a run keeps of the release that it began with, which may have read its rows otherwise.

It goes on truncating, and keeps its usable rows. Where lengths have changed, the index that the release left in the
cache tells which samples the run has had.
"""

import dataclasses

import numpy as np

from ..batch.pipeline import Pipeline
from ..errors import StateError
from ..index.build import find_indexes
from ..index.store import REVISION, Index
from ..layout import IMAGES, Layout
from ..plan.extent import Extent
from ..plan.state import Match
from ..plan.state_format import VERSION, DatasetRecord, StreamState
from .planning import Planner


class Upgrade:
    def __init__(self, state: StreamState, pipeline: Pipeline, planner: Planner, layout: Layout) -> None:
        self._state, self._pipeline, self._planner, self._layout = state, pipeline, planner, layout
        self._catalog, self._is_older = pipeline.catalog, state.version < VERSION

    def behaviour(self) -> str | None:
        """The processor's digest, or None where the release that saved the state would have had another."""
        processor = self._pipeline.processor
        had_the_days_date = self._state.version == 1 and processor.builder.template.writes_date
        may_have_ignored_size = self._is_older and "size" in self._pipeline.config.processor_kwargs
        return None if had_the_days_date or may_have_ignored_size else processor.behaviour

    def remedy(self, usual: str) -> str:
        """For a refusal. It adds how to get back the rows that the release found."""
        saved = {record.fingerprint for record in self._state.datasets}
        changed = [own for own in self._catalog.datasets if self._is_older and own.former_reading]
        return ". ".join([usual, *(own.former_reading for own in changed if own.fingerprint not in saved)])

    def __call__(self, match: Match) -> Match:
        extents, records = list(match.extents), list(match.records)
        planned_from: list[Index | None] = list(self._planner.indexes)
        for place, (record, extent) in enumerate(zip(match.records, match.extents, strict=False)):
            if extent is None or (extent.fingerprint(), extent.selection) != (record.fingerprint, record.selection):
                continue  # which is refused
            number, kept = self._catalog.number_of(extent.first_id), record.kept_index
            if self._is_older and planned_from:
                planned_from[number] = self._planned_from(number, record, extent)
                if (then := _digest(record)) != (now := _digest(extent)):
                    records[place] = record._replace(index_digest=str(record.index_digest).replace(then, now))
                    kept = kept or then
            if kept or record.truncates:
                extents[place] = dataclasses.replace(self._extent(number, record, kept), fingerprint=extent.fingerprint)
        if all(then is now for then, now in zip(planned_from, self._planner.indexes, strict=True)):
            return Match(extents, records, match.costs)
        found = [index for index in planned_from if index]
        costs = self._planner.costs(self._layout, found) if len(found) == len(planned_from) else None
        return Match(extents, records, costs)

    def _extent(self, number: int, record: DatasetRecord, kept: str | None) -> Extent:
        selection = self._planner.selections[number]
        rows = selection.trained if selection else None
        todays = self._planner.extent(number, rows, record.truncates)
        if not kept:
            return todays
        usable = np.arange(record.rows) if rows is None else rows
        if record.usable_rows < len(usable):
            index = next(find_indexes(self._catalog.cache, kept, record.rows), None)
            if index is None:
                raise StateError(
                    f"The run began with an index that has {record.usable_rows} usable rows of "
                    f"{self._catalog.datasets[number].name}, and today's differs. It can go on only with that index "
                    f"(digest {kept}), which is not in {self._catalog.cache.folder / 'index'}. Copy it there from the "
                    "cache that the run used, or build it again with `mimo-loader index` of the release that saved "
                    "the state."
                )
            usable = index.usable
        own = self._planner.extent(number, rows, record.truncates, usable)
        is_same = len(own) == len(todays) and (len(own) == own.rows or np.array_equal(own.usable, todays.usable))  # type: ignore[arg-type]
        return todays if is_same else dataclasses.replace(own, kept_index=kept)

    def _planned_from(self, number: int, record: DatasetRecord, extent: Extent) -> Index | None:
        """Today's index if that serves as well; None if the run's own is gone."""
        today, is_packed = self._planner.indexes[number], self._pipeline.config.packing == "full"
        if _digest(record) == _digest(extent) if is_packed else not self._state.done:
            return today
        found = find_indexes(self._catalog.cache, _digest(record), record.rows)
        if is_packed:
            return next(found, None)
        # Without packing the digest is only of the usable rows, which other data or settings may have too.
        alike = [own for own in found if own.revision < REVISION and _has_same_images(own, today)]
        return min(alike, key=lambda own: np.abs(own.tokens.astype(np.int64) - today.tokens).sum(), default=None)


def _has_same_images(one: Index, other: Index) -> bool:
    in_both = (one.tokens > 0) & (other.tokens > 0)
    return np.array_equal(one.media[IMAGES].items[in_both], other.media[IMAGES].items[in_both])


def _digest(dataset: DatasetRecord | Extent) -> str:
    """Of its index, without the pack margin that may follow."""
    return str(dataset.index_digest).split()[0]
