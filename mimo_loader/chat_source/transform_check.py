"""Refuses at start-up a transform whose result does not follow from its arguments, since ranks would then differ."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..batch.sample import SampleReader, transformed
from ..common.generators import with_moved_generators
from ..common.hashing import digest
from ..errors import ConfigError, DataError, EveryRankFault
from ..sources.dataset import Dataset
from ..sources.fingerprint import row_digest, spread
from ..sources.transforms import ROW, SampleSeed

_ROWS, _PASSES = 8, 2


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
    shape = adapter.proof_shapes[-1][0]
    example = adapter.as_decoded(modality.example(shape, adapter.request(shape)), shape)

    def trial(seed: SampleSeed) -> str:
        try:
            return digest(transformed(modality, example, dataset.transforms.functions[name], seed, 0).tobytes())
        except DataError as error:
            raise DataError(f"On a made-up {modality.noun} for {dataset.name}, {error}.") from error.__cause__

    return (functools.partial(trial, SampleSeed(0, 0, row, 0)) for row in range(_ROWS // 2))
