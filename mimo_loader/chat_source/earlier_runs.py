"""What a run keeps of the release that it began with, which may have read its rows otherwise.

It goes on truncating, and keeps its usable rows. Where lengths have changed, the index that the release left in the
cache tells which samples the run has had.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..batch.sample import SampleReader
from ..common import spread
from ..errors import EveryRankFault, MimoLoaderError, StateError
from ..index.build import find_indexes
from ..index.store import Index
from ..layout import IMAGES, Layout
from ..plan.earlier import Match
from ..plan.entries import BlendEntry, DatasetIdentity
from ..plan.state import EarlierRecord, EarlierState
from ..sources.archive_rows import picks_members
from ..sources.dataset import Dataset
from .planning import Planner

_COMPARED_ROWS = 16


def with_fingerprints(
    identities: Sequence[DatasetIdentity], datasets: Sequence[Dataset], saved: EarlierState
) -> list[DatasetIdentity]:
    """Also with the saved ones that are missing today, and that the rows gave under another schema or columns."""
    missing = Counter((record.rows, record.fingerprint) for record in saved.datasets)
    missing -= Counter((own.rows, own.fingerprint) for own in datasets)
    return [
        identity._replace(
            fingerprint=own.fingerprint,
            former=frozenset(found for rows, found in missing if rows == own.rows and own.had_fingerprint(found)),
        )
        for identity, own in zip(identities, datasets, strict=True)
    ]


def had_other_digest(saved: EarlierState, reader: SampleReader) -> bool:
    """Whether the release that saved the state would have had another digest for the same processor."""
    may_have_ignored_size = "size" in reader.config.processor_kwargs
    template = reader.processor.builder.template
    return may_have_ignored_size or bool(template.added_thought) or (saved.had_the_days_date and template.writes_date)


def carry_over(found: Match, reader: SampleReader, planner: Planner, layout: Layout) -> Match:
    state, datasets = found.state, reader.catalog.datasets
    entries, served, records, advice = list(found.entries), list(found.entries), list(state.datasets), []
    planned_from: list[Index | None] = list(planner.indexes)
    for place, (record, entry) in enumerate(zip(state.datasets, found.entries, strict=True)):
        if entry is None:
            continue
        dataset, kept = datasets[entry.number], record.kept_index
        if (dataset.fingerprint, entry.selection) != (record.fingerprint, record.selection):
            if dataset.fingerprint != record.fingerprint and dataset.former_reading:
                advice.append(dataset.former_reading)
            continue  # it is refused
        _check_same_samples(dataset, reader)
        if planned_from:
            planned_from[entry.number] = _planned_from(state, record, entry, reader, planner.indexes[entry.number])
            if (then := _digest(record)) != (now := _digest(entry)):
                records[place] = record._replace(index_digest=str(record.index_digest).replace(then, now))
                kept = kept or then
        entries[place] = served[place] = planner.training_entry(entry.number, truncates=True)
        if kept:
            served[place] = planner.training_entry(
                entry.number, True, _usable_rows(entry.number, record, kept, reader, planner)
            )
    costs = found.costs
    if any(then is not now for then, now in zip(planned_from, planner.indexes, strict=True)):
        indexes = [index for index in planned_from if index]
        costs = planner.costs(layout, indexes) if len(indexes) == len(planned_from) else None
    return Match(state._replace(datasets=records), entries, served, costs, advice)


def _check_same_samples(dataset: Dataset, reader: SampleReader) -> None:
    """Earlier releases read an Energon folder by its tars' columns, and not by its field_map."""
    if not picks_members(dataset.config):
        return
    config = dataclasses.replace(dataset.config, schema=None, columns=None)
    try:
        then = Dataset(config, None, reader.catalog, dataset.resolved._replace(config=config))
    except MimoLoaderError:  # so the run had a schema or columns, and the user has chosen to do without them
        return
    for row in map(dataset.peek, spread(dataset.rows, _COMPARED_ROWS)):
        try:
            old, new = then.conversation(row), dataset.conversation(row)
        except EveryRankFault:  # judged when its turn comes
            continue
        if old.messages != new.messages:
            raise StateError(
                f"The field_map of {dataset.name} gives other samples than the release that saved this state read "
                f"there. To continue that run, set the dataset's schema={old.schema!r}."
            )


def _usable_rows(number: int, record: EarlierRecord, kept: str, reader: SampleReader, planner: Planner) -> np.ndarray:
    """By the index that the run began with."""
    selection, catalog = planner.selections[number], reader.catalog
    rows = selection.trained if selection else np.arange(record.rows)
    if record.usable_rows >= len(rows):
        return rows
    index = next(find_indexes(catalog.cache, kept, record.rows), None)
    if index is None:
        raise StateError(
            f"The run began with an index that has {record.usable_rows} usable rows of "
            f"{catalog.datasets[number].name}, and today's differs. It can go on only with that index (digest "
            f"{kept}), which is not in {catalog.cache.folder / 'index'}. Copy it there from the cache that the run "
            "used, or build it again with `mimo-loader index` of the release that saved the state."
        )
    return index.usable


def _planned_from(
    state: EarlierState, record: EarlierRecord, entry: BlendEntry, reader: SampleReader, today: Index
) -> Index | None:
    """Today's index if that serves as well; None if the run's own is gone."""
    is_packed = reader.config.packing == "full"
    is_served_by_todays = _digest(record) == _digest(entry) if is_packed else not state.done
    if is_served_by_todays:
        return today
    found = find_indexes(reader.catalog.cache, _digest(record), record.rows)
    if is_packed:
        return next(found, None)
    # Without packing the digest is only of the usable rows, which other data or settings may have too.
    alike = [own for own in found if own.summary.read_rows_otherwise and _has_same_images(own, today)]
    return min(alike, key=lambda own: np.abs(own.tokens.astype(np.int64) - today.tokens).sum(), default=None)


def _has_same_images(one: Index, other: Index) -> bool:
    in_both = (one.tokens > 0) & (other.tokens > 0)
    return np.array_equal(one.media[IMAGES].items[in_both], other.media[IMAGES].items[in_both])


def _digest(dataset: EarlierRecord | BlendEntry) -> str:
    """Of its index, without the pack margin that may follow."""
    return str(dataset.index_digest).split()[0]
