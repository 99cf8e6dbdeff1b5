"""Refuses a blend in which one dataset would train on rows that another holds out."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..errors import ConfigError
from ..plan.entries import BY_ROW_NUMBER
from ..sources.dataset import Dataset
from .selection import Selection


def check_blend(datasets: Sequence[Dataset], selections: Sequence[Selection | None], labels: Sequence[str]) -> None:
    """A blend may name a file twice, or its copy, to give some rows more weight."""
    if len(datasets) == 1 or not any(dataset.config.holdout for dataset in datasets):
        return
    places: dict[str, int] = {}  # by digest, of a part's first row among those of all different parts
    holders: dict[str, set[int]] = {}
    end = 0
    for number, dataset in enumerate(datasets):
        for part in dataset.parts:
            holders.setdefault(part.digest, set()).add(number)
            if part.digest not in places:
                places[part.digest], end = end, end + part.rows

    def placed(number: int, rows: np.ndarray) -> np.ndarray:
        parts = datasets[number].parts
        edges = np.cumsum([0, *(part.rows for part in parts)])
        shifts = np.array([places[part.digest] for part in parts]) - edges[:-1]
        return rows + np.repeat(shifts, np.diff(rows.searchsorted(edges)))

    for first, second in sorted({pair for own in holders.values() for pair in itertools.permutations(own, 2)}):
        holding, other = selections[first], selections[second]
        if holding and len(holding.held_out):
            trained = other.trained if other else np.arange(datasets[second].rows)
            leaked = holding.held_out[np.isin(placed(first, holding.held_out), placed(second, trained))]
            if len(leaked):
                raise ConfigError(
                    f"{len(leaked)} rows that {labels[first]} holds out would be trained on through {labels[second]}, "
                    f"which has them too; the first is {datasets[first].describe(int(leaked[0]))}. Give both the same "
                    f"holdout, holdout_seed and holdout_by, and not {BY_ROW_NUMBER!r}. If they read other columns, "
                    "name one as holdout_by."
                )
