"""What is checked of chat data before its first batch, and what the first rank says then."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..batch.formats import format_of
from ..batch.routing import routes_of
from ..batch.sample import SampleReader, transformed
from ..common import spread
from ..common.generators import with_moved_generators
from ..common.hashing import digest
from ..config.derived import has_holdout
from ..errors import ConfigError, DataError, EveryRankFault
from ..index.selection import Selection
from ..layout import Layout
from ..models.checks import check_packing, check_positions
from ..models.model_config import check_decoder_only
from ..plan.history import Stream
from ..sources.dataset import Dataset
from ..sources.fingerprint import row_digest
from ..sources.user_functions import ROW, SampleSeed
from .block_reads import rereading_warnings

logger = logging.getLogger("mimo_loader")
_MOST_NAMES = 64
_ROWS, _PASSES = 8, 2


def check_model(reader: SampleReader, layout: Layout) -> None:
    format_of(reader.config).check_layout(layout)
    check_decoder_only(reader.processor.family.model_config)
    check_packing(reader.config, layout, reader.processor)
    check_positions(reader.config, layout, reader.processor)


def check_modalities(reader: SampleReader) -> None:
    """What a dataset's first row shows is refused now, and not once the model is built."""
    if reader.config.on_bad_sample == "error":
        for dataset in reader.catalog.datasets:
            # A column that was left unread may be empty, and a filter may leave that row out.
            held = dataset.adapter.first_modalities - dataset.adapter.first_unread
            lacking = sorted(held - {*reader.processor.modalities})
            if lacking and not dataset.selector.filters and dataset.slices is None:
                raise DataError(f"In {dataset.name}, {reader.unsupported(lacking[0])}.")


def announce(
    reader: SampleReader, layout: Layout, selections: Sequence[Selection | None], stream: Stream | None
) -> None:
    config, datasets = reader.config, reader.catalog.datasets
    for note in reader.processor.notes:
        logger.warning(note)
    for dataset in datasets:
        if names := [name for name in dataset.unread_names if name not in _choosing_columns(dataset)]:
            logger.warning("%s", unread_warning(dataset, names[:_MOST_NAMES]))
        if stream is None and has_holdout(config) and not dataset.config.holdout:
            logger.warning("%s has no holdout, unlike others of the blend, so it is not evaluated.", dataset.name)
    if stream is None:
        return
    media_dp = max(layout.modules[name].dp for name in routes_of(config, layout, reader.processor).values())
    for dataset, selection in zip(datasets, selections, strict=True):
        if selection:
            counts = len(selection.trained), len(selection.held_out), dataset.rows - len(selection.kept)
            logger.info("%s: %d rows to train on, %d held out and %d left out.", dataset.name, *counts)
    for message in rereading_warnings(config, datasets, stream.present, media_dp):
        warnings.warn(message, stacklevel=5)


def new_unread_names(dataset: Dataset, names: Sequence[str]) -> set[str]:
    """Those of a row's that the start has not announced."""
    return {*names} - {*dataset.unread_names, *_choosing_columns(dataset)}


def unread_warning(dataset: Dataset, names: list[str]) -> str:
    return f"Not read in {dataset.name}: {names}. If that is meant, list them in the dataset's ignore."


def _choosing_columns(dataset: Dataset) -> list[str | None]:
    """A column that chooses rows is in use."""
    return [*dataset.selector.columns, dataset.config.holdout_by]


def check_transforms(reader: SampleReader, dataset: Dataset, rows: np.ndarray | None) -> None:
    """`rows` are those that are trained on, if not all."""
    for name, function in dataset.transforms.functions.items():
        if name != ROW and name not in reader.processor.modalities:
            raise ConfigError(
                f"{function.setting} has no effect, as {reader.processor.name} takes no {name}; remove it."
            )
        if not function.takes(2):
            raise ConfigError(
                f"The {function.setting} function must take two arguments, the {name.removesuffix('s')} and a random "
                "generator; wrap it, as in `lambda item, rng: function(item)`."
            )
        for trial in _row_trials(dataset, rows) if name == ROW else _media_trials(reader, dataset, name):
            if flaw := _flaw(trial):
                raise ConfigError(
                    f"The {function.setting} function of {dataset.name} {flaw}, so ranks, workers and a resumed run "
                    "would get different samples. Take all randomness from its second argument, as in "
                    "rng.random() or rng.choice(options)."
                )


def _flaw(trial: Callable[[], str]) -> str | None:
    # Three times, so that another thread's draw is not taken for the function's.
    results, draws = zip(*(with_moved_generators(trial) for _ in range(3)), strict=True)
    if moved := set.intersection(*map(set, draws)):
        return f"draws from {min(moved)} global generator"
    return "gives different results for the same arguments" if len(set(results)) > 1 else None


def _row_trials(dataset: Dataset, rows: np.ndarray | None) -> Iterator[Callable[[], str]]:
    def trial(row: Any, seed: SampleSeed) -> str:
        try:
            result = dataset.transforms.of_row(row, seed)
        except DataError as error:
            raise DataError(f"{dataset.describe(seed.row)}: {error}.") from error.__cause__
        return row_digest(lambda _: result, 0, (), whole_paths=True)

    for place in spread(dataset.rows if rows is None else len(rows), _ROWS):
        number = place if rows is None else int(rows[place])
        try:
            row = dataset.columns_of(dataset.peek(number))
        except EveryRankFault:  # judged when its turn comes
            continue
        yield from (functools.partial(trial, row, SampleSeed(0, 0, number, turn)) for turn in range(_PASSES))


def _media_trials(reader: SampleReader, dataset: Dataset, name: str) -> Iterator[Callable[[], str]]:
    modality, adapter = reader.modalities[name], reader.processor.family.adapters[name]
    shape = adapter.examples.proof[-1][0]
    example = adapter.as_decoded(modality.example(shape, adapter.request(shape)), shape)

    def trial(seed: SampleSeed) -> str:
        try:
            return digest(transformed(modality, example, dataset.transforms.functions[name], seed, 0).tobytes())
        except DataError as error:
            raise DataError(f"On a made-up {modality.noun} for {dataset.name}, {error}.") from error.__cause__

    return (functools.partial(trial, SampleSeed(0, 0, row, 0)) for row in range(_ROWS // 2))
