"""The rows that a dataset's slices, filter and holdout leave for training and for evaluation.

Each list of rows is made once, and kept in the cache as little-endian int64. One that is absent is made again.
"""

import dataclasses
import difflib
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow

from ..batch.sample import SampleReader
from ..common.generators import with_moved_generators
from ..common.hashing import digest, digest_bytes
from ..errors import ConfigError, DataError, EveryRankFault, suggest
from ..order.permutation import permute, seed_key
from ..sample_source.task import Progress
from ..sources.dataset import Dataset
from ..sources.selector import Selector, texts_in
from ..sources.user_functions import HOW_TO_CACHE
from ..workers.pool import RunTasks
from .scan import chunks

logger = logging.getLogger("mimo_loader")
_VERSION = 1
_PERMUTED_AT_ONCE = 1 << 20
_EXAMPLES = 100  # values of a column, of fewer characters than that
Question = Literal["filter", "holdout_by"]


class Selection(NamedTuple):
    """Row numbers, ascending."""

    kept: np.ndarray  # both of the others
    trained: np.ndarray
    held_out: np.ndarray


class Answers(NamedTuple):
    is_so: list[bool]
    values: dict[Any, set[str]]  # by column; of the filter's, those that it names and a few more


@dataclass(frozen=True)
class SelectTask:
    """Asks of some rows of one dataset whether the filter keeps them, or whether their group is held out."""

    sample_ids: Sequence[int]
    question: Question

    def only(self, sample_id: int) -> "SelectTask":
        return dataclasses.replace(self, sample_ids=[sample_id])

    def run(self, source: Any, progress: Progress) -> Answers:
        catalog = source.reader.catalog
        dataset, answers = catalog.locate(self.sample_ids[0])[0], Answers([], {})
        selector, named, filters = dataset.selector, _columns(dataset, self.question), self.question == "filter"
        unneeded = () if filters and selector.function else {*dataset.unneeded_columns(())} - {*named}
        read = dataset.stored.reader(sorted(unneeded))
        for sample_id in self.sample_ids:
            progress(sample_id)
            number = catalog.locate(sample_id)[1]
            try:
                row = dataset.columns_of(read(number))
            except EveryRankFault:  # it stays in, to be judged like any bad row
                answers.is_so.append(filters)
                continue
            try:
                keeps = selector.keeps if answers.is_so else functools.partial(_keeps_without_chance, selector)
                answers.is_so.append(keeps(row) if filters else selector.holds_out(row, number))
            except DataError as error:
                raise DataError(f"{dataset.describe(number)}: {error}.") from error.__cause__
            if named and isinstance(row, dict):
                for column in row:
                    values = answers.values.setdefault(column, set())
                    if filters and column in named:
                        _note_values(values, selector, row, column)
        return answers


def _note_values(values: set[str], selector: Selector, row: dict[str, Any], column: str) -> None:
    """Those that the filter asks for, and some others for a message."""
    for text in texts_in(row, column):
        if text in selector.values_of(column) or (len(values) < _EXAMPLES and len(text) < _EXAMPLES):
            values.add(text)


def _keeps_without_chance(selector: Selector, row: Any) -> bool:
    answer, moved = with_moved_generators(functools.partial(selector.keeps, row))
    if moved and selector.function:
        raise ConfigError(
            f"The filter function draws from {moved[0]} global generator, so nodes would keep different rows. Decide "
            "by the row alone; for a random share, use holdout."
        )
    return answer


def select_all(reader: SampleReader, run: RunTasks) -> list[Selection | None]:
    return [select_rows(reader, number, run) for number in range(len(reader.catalog.datasets))]


def select_rows(reader: SampleReader, number: int, run: RunTasks, *, rebuild: bool = False) -> Selection | None:
    """Of the reader's dataset `number`; or None if all its rows are trained on."""
    dataset = reader.catalog.datasets[number]
    config, selector = dataset.config, dataset.selector
    if dataset.slices is None and not selector.filters and config.holdout is None:
        return None
    is_stored = all(shard.file or shard.version for shard in dataset.stored.shards)
    key = [
        _VERSION,
        is_stored and dataset.versions(),
        dataset.rows,
        config.ignore,
        dataset.slices,
        selector.filter_identity(),
    ]
    scan = functools.partial(_scan, reader, number, run)

    def cached(make: Callable[[], np.ndarray], *more: Any) -> np.ndarray:
        if not is_stored:  # nothing tells whether rows in memory are those of an earlier start
            return make().astype("<i8")

        def write(out: BinaryIO) -> None:
            out.write(make().astype("<i8").data)

        path = reader.catalog.cache.kept("selection", digest(key, more), write, anew=rebuild)
        with pyarrow.memory_map(str(path)) as file:  # which holds no descriptor. A node's ranks share its pages
            return np.frombuffer(file.read_buffer(), "<i8")

    def kept_rows() -> np.ndarray:
        if dataset.slices == []:
            raise ConfigError(
                f"split={config.split!r} takes none of the {dataset.rows} rows of {dataset.name}; widen it."
            )
        rows = np.concatenate([np.arange(*span) for span in dataset.slices or [(0, dataset.rows)]])
        return scan(rows, "filter") if selector.filters else rows

    def held_out_rows() -> np.ndarray:
        rows = scan(kept, "holdout_by") if config.holdout_by else _share_of(kept, dataset)
        if not 0 < len(rows) < len(kept):
            by = f" by {config.holdout_by!r}" if config.holdout_by else ""
            raise ConfigError(
                f"holdout={config.holdout}{by} holds out {len(rows)} of the {len(kept)} rows of {dataset.name}, and "
                "both sides need some; choose another share, holdout_seed or column."
            )
        return rows

    if is_stored and selector.filter_identity() is None:
        logger.warning("The filter function of %s reads every row at each start. %s", dataset.name, HOW_TO_CACHE)
        kept = kept_rows().astype("<i8")
    else:
        kept = cached(kept_rows)
    if config.holdout is None:
        return Selection(kept, kept, kept[:0])
    holdout = rows_digest(kept), config.holdout, config.holdout_by, config.holdout_seed
    held_out = cached(held_out_rows, holdout)
    return Selection(kept, cached(lambda: np.setdiff1d(kept, held_out, True), holdout, "trained"), held_out)


def rows_digest(rows: np.ndarray) -> str:
    return digest_bytes(rows.data)


def _share_of(kept: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Drawn among all stored rows, so that another filter moves none across. States depend on this rule."""
    count, key = round(dataset.rows * (dataset.config.holdout or 0)), seed_key(dataset.config.holdout_seed, -1)
    pieces = np.split(kept, range(_PERMUTED_AT_ONCE, len(kept), _PERMUTED_AT_ONCE))
    return np.concatenate([rows[permute(rows, dataset.rows, key) < count] for rows in pieces])


def _scan(reader: SampleReader, number: int, run: RunTasks, rows: np.ndarray, question: Question) -> np.ndarray:
    """Those of the rows for which the answer is yes."""
    dataset, first_id = reader.catalog.datasets[number], reader.catalog.first_ids[number]
    pieces = [rows[own.start : own.stop] for own in chunks(0, len(rows))]
    found, examples = [], dict[Any, set[str]]()
    title = "Filtering" if question == "filter" else "Grouping"
    tasks = (SelectTask((piece + first_id).tolist(), question) for piece in pieces)
    for piece, answers in zip(pieces, run(tasks, title, len(rows)), strict=True):
        found.append(piece[answers.is_so])
        for column, values in itertools.islice(answers.values.items(), 1024):
            seen = examples.setdefault(column, set())
            seen |= values if len(seen) < _EXAMPLES else values & dataset.selector.values_of(column)
    for column in _columns(dataset, question):
        if column not in examples:
            raise ConfigError(
                f"{question} names the column {column!r}, which no row of {dataset.name} has. "
                f"{suggest(column, map(str, examples))}"
            )
    if question == "filter":
        for column in dataset.selector.columns:
            _check_values(dataset, column, examples[column])
    if question == "filter" and not any(map(len, found)):
        shown = [f"{name!r} has values such as {sorted(examples[name])[:8]}." for name in dataset.selector.columns]
        hint = " ".join(shown) or "It must return true for those to keep."
        raise ConfigError(f"The filter keeps none of the {len(rows)} rows of {dataset.name}. {hint}")
    return np.concatenate(found)


def _check_values(dataset: Dataset, column: str, seen: set[str]) -> None:
    """A misspelt value under `not` would leave in the very rows that it is meant for."""
    named = dataset.selector.values_of(column)
    others, absent = {text.lower(): text for text in seen - named}, sorted(named - seen - {""})
    for value in absent:
        near = difflib.get_close_matches(value.lower(), others, 1, 0.8)
        if near and not any(map(str.isdigit, value)):
            raise ConfigError(
                f"The filter names {value!r}, which no row of {dataset.name} has in {column!r}. Did you mean "
                f"{others[near[0]]!r}? If not, take it out of the filter."
            )
    if absent:
        message = "The filter names %s, which no row of %s has in %r. That has values such as %s."
        logger.warning(message, absent[:8], dataset.name, column, sorted(seen)[:8])


def _columns(dataset: Dataset, question: Question) -> Sequence[str]:
    return dataset.selector.columns if question == "filter" else [str(dataset.config.holdout_by)]
