"""A dataset's transforms, and the random numbers that make them the same on every rank, worker and layout."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..common.hashing import digest
from ..config import DatasetConfig
from ..errors import DataError
from ..media import modalities
from .user_functions import UserFunction

ROW = "row"


class SampleSeed(NamedTuple):
    """All that is random about one use of a sample."""

    seed: int
    dataset: int  # its place in the blend as the run began, which a resume keeps
    row: int
    pass_number: int

    def generator(self, *purpose: object) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(int(digest(*self, *purpose), 16)))


class Transforms:
    """`functions` has that of the row under `ROW`, and each other under its modality's name."""

    def __init__(self, config: DatasetConfig, here: str) -> None:
        settings = {ROW: "transform", **{name: f"{modality.noun}_transform" for name, modality in modalities().items()}}
        self.functions = {
            name: UserFunction(given, setting, here)
            for name, setting in settings.items()
            if (given := getattr(config, setting, None)) is not None
        }
        self.changes_rows = ROW in self.functions

    def of_row(self, row: Any, seed: SampleSeed) -> Any:
        if not self.changes_rows:
            return row
        result = self.functions[ROW](copy_of(row), seed.generator(ROW))
        if not isinstance(result, Mapping | list) and type(result) is not type(row):
            raise DataError(
                f"the transform function returned {str(result)[:60]}; return the row. To leave rows out, use filter"
            )
        return result


def copy_of(value: Any) -> Any:
    """The function may change its row in place, and the stored one must serve the next epoch too. Media are shared."""
    if isinstance(value, Mapping):
        return {key: copy_of(item) for key, item in value.items()}
    return list(map(copy_of, value)) if type(value) is list else value
