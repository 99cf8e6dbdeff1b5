"""The rows that a dataset's slices, filter and holdout leave for training and for evaluation.

Each list of rows is joined once from the parts' results, and kept in the cache as little-endian int64. One that is
absent is joined again.
"""

import dataclasses
import difflib
import functools
import itertools
import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow
import xxhash

from ..batch.sample import SampleReader
from ..common.generators import with_moved_generators
from ..common.hashing import digest, digest_bytes
from ..errors import ConfigError, DataError, EveryRankFault, suggest
from ..sample_source.task import Progress
from ..sources.dataset import Dataset
from ..sources.selector import UNREADABLE, Selector, content_group, texts_in
from ..sources.user_functions import HOW_TO_CACHE
from ..workers.pool import RunTasks
from . import holdout
from .chunks import Chunk, ChunkResult, Scanner, joined

logger = logging.getLogger("mimo_loader")
_VERSION = 2
_EXAMPLES = 100  # values of a column, of fewer characters than that
_MOST_COLUMNS = 1024
Question = Literal["filter", "holdout_by", "holdout"]
Examples = dict[str, set[str]]  # by column; of the filter's, the values that it names and a few more


class Selection(NamedTuple):
    """Row numbers, ascending."""

    kept: np.ndarray  # both of the others
    trained: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class SelectTask:
    """Asks of some rows of one dataset whether the filter keeps them, or to which group of a holdout they belong."""

    question: Question
    sample_ids: range
    kept: frozenset[int] | None  # the ids to ask of, if not all

    def only(self, sample_id: int) -> "SelectTask":
        return dataclasses.replace(self, sample_ids=range(sample_id, sample_id + 1))

    def run(self, source: Any, progress: Progress) -> ChunkResult:
        """A uint64 for each row, and the `Examples` as a line of JSON."""
        dataset, first = source.reader.catalog.locate(self.sample_ids.start)
        selector, named, filters = dataset.selector, _columns(dataset, self.question), self.question == "filter"
        unneeded = {*dataset.unneeded_columns(())} - {*named} if named else ()
        read, answers, examples = dataset.stored.reader(sorted(unneeded)), list[int](), Examples()
        for number, sample_id in enumerate(self.sample_ids, first):
            if self.kept is not None and sample_id not in self.kept:
                continue
            progress(sample_id)
            try:
                row = dataset.columns_of(read(number))
            except EveryRankFault:  # it stays in, to be judged like any bad row
                answers.append(True if filters else UNREADABLE)
                continue
            try:
                if filters:
                    answers.append(selector.keeps(row) if answers else _keeps_deterministically(selector, row))
                else:
                    answers.append(selector.group_of(row) if named else content_group(row, dataset.adapter))
            except DataError as error:
                raise DataError(f"{dataset.describe(number)}: {error}.") from error.__cause__
            for column in row if named and isinstance(row, dict) else ():
                values = examples.setdefault(str(column), set())
                if filters and column in named:
                    _note_values(values, texts_in(row, column), selector.values_of(column))
        noted = dict(itertools.islice(examples.items(), _MOST_COLUMNS))
        return np.array(answers, "<u8").tobytes(), json.dumps(noted, default=sorted).encode() + b"\n"


def _note_values(values: set[str], texts: Sequence[str], named: Collection[str]) -> None:
    """Those that the filter asks for, and some others for a message."""
    for text in texts:
        if text in named or (len(values) < _EXAMPLES and len(text) < _EXAMPLES):
            values.add(text)


def _keeps_deterministically(selector: Selector, row: Any) -> bool:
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
    if dataset.slices is None and not dataset.selector.filters and dataset.config.holdout is None:
        return None
    return _Selecting(Scanner(reader.catalog, number, run, rebuild)).selection()


def rows_digest(rows: np.ndarray) -> str:
    """States hold it."""
    return digest_bytes(rows.data)


def rows_key(rows: np.ndarray) -> str:
    """For the cache, with a hash that a warm start does not feel."""
    return xxhash.xxh3_128_hexdigest(rows.data)


class _Selecting:
    """`settings` are all that a result depends on but the rows, or None if that is not known."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._dataset = scanner, scanner.dataset
        # Nothing tells whether rows in memory are those of an earlier start.
        is_stored = all(shard.file or shard.version for shard in self._dataset.stored.shards)
        self._part_keys = self._dataset.part_keys if is_stored else []
        self._key = digest(self._part_keys)

    def selection(self) -> Selection:
        dataset, config = self._dataset, self._dataset.config
        settings = self._settings(dataset.selector.filter_identity(), "filter")
        kept = self._cached(functools.partial(self._kept, settings), settings, dataset.slices)
        if config.holdout is None:
            return Selection(kept, kept, kept[:0])
        settings = self._settings(holdout.identity(dataset), "schema")
        key = rows_key(kept), config.holdout, config.holdout_seed
        held_out = self._cached(functools.partial(self._held_out, kept, settings), settings, key)
        trained = self._cached(lambda: np.setdiff1d(kept, held_out, True), settings, key, "trained")
        return Selection(kept, trained, held_out)

    def _settings(self, identity: Any, function: str) -> Any:
        if self._part_keys and identity is None:
            message = "The %s function of %s reads every row at each start. %s"
            logger.warning(message, function, self._dataset.name, HOW_TO_CACHE)
        is_known = self._part_keys and identity is not None
        return [_VERSION, sorted(self._dataset.config.ignore), identity] if is_known else None

    def _cached(self, make: Callable[[], np.ndarray], settings: Any, *more: Any) -> np.ndarray:
        if settings is None:
            return make().astype("<i8")

        def write(out: BinaryIO) -> None:
            out.write(make().astype("<i8").data)

        scanner = self._scanner
        path = scanner.cache.kept("selection", digest(self._key, settings, more), write, anew=scanner.rebuild)
        with pyarrow.memory_map(str(path)) as file:  # which holds no descriptor. A node's ranks share its pages
            return np.frombuffer(file.read_buffer(), "<i8")

    def _kept(self, settings: Any) -> np.ndarray:
        dataset = self._dataset
        if dataset.slices == []:
            raise ConfigError(
                f"split={dataset.config.split!r} takes none of the {dataset.rows} rows of {dataset.name}; widen it."
            )
        rows = np.concatenate([np.arange(*span) for span in dataset.slices or [(0, dataset.rows)]])
        if not dataset.selector.filters:
            return rows
        answers, examples = self._ask("filter", rows, settings)
        for column in dataset.selector.columns:
            _check_values(dataset, column, examples[column])
        if not answers.any():
            shown = [f"{name!r} has values such as {sorted(examples[name])[:8]}." for name in dataset.selector.columns]
            hint = " ".join(shown) or "It must return true for those to keep."
            raise ConfigError(f"The filter keeps none of the {len(rows)} rows of {dataset.name}. {hint}")
        return rows[answers > 0]

    def _held_out(self, kept: np.ndarray, settings: Any) -> np.ndarray:
        question: Question = "holdout_by" if self._dataset.config.holdout_by else "holdout"
        return holdout.held_out_rows(self._dataset, kept, lambda: self._ask(question, kept, settings)[0])

    def _ask(self, question: Question, rows: np.ndarray, settings: Any) -> tuple[np.ndarray, Examples]:
        """An answer for each of the rows."""
        dataset, title = self._dataset, "Filtering" if question == "filter" else "Grouping"

        def task(chunk: Chunk) -> SelectTask:
            return SelectTask(question, chunk.sample_ids, chunk.kept)

        # A named pool's workers outlive jobs, and may have imported the function with an older blocklist.
        inline = question == "filter" and bool(dataset.selector.function and self._scanner.config.workers.pool)
        results = self._scanner.scan(title, rows, task, settings, self._part_keys, inline=inline)
        found, examples = [], Examples()
        for answers, notes in joined(results):
            found.append(np.frombuffer(answers, "<u8"))
            for line in dict.fromkeys(notes.splitlines()):
                for column, texts in json.loads(line).items():
                    values = examples.setdefault(column, set())
                    if texts:
                        _note_values(values, texts, dataset.selector.values_of(column))
        for column in _columns(dataset, question):
            if column not in examples:
                raise ConfigError(
                    f"{question} names the column {column!r}, which no row of {dataset.name} has. "
                    f"{suggest(column, examples)}"
                )
        return np.concatenate(found), examples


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
    """Those that answer it. Empty if that takes the whole row."""
    if question == "filter":
        return dataset.selector.columns
    return [str(dataset.config.holdout_by)] if question == "holdout_by" else []
