"""Says once which columns, keys and archive members go unused."""

import logging
from collections.abc import Sequence

from ..sources.dataset import Dataset

logger = logging.getLogger("mimo_loader")
_MOST = 64  # names for each dataset; rows with keys of their own must not flood the log


class UnreadNames:
    """Those of each dataset's first row are known from the start, and logged if `announce` is set."""

    def __init__(self, datasets: Sequence[Dataset], announce: bool) -> None:
        self._datasets = datasets
        self._met: set[tuple[int, str]] = set()
        # A column that chooses rows is in use.
        self._known = [[*dataset.selector.columns, *filter(None, [dataset.config.holdout_by])] for dataset in datasets]
        for dataset, known in zip(datasets, self._known, strict=True):
            names = [name for name in dataset.unread_names if name not in known]
            known += names
            if announce and names:
                _log(dataset, names[:_MOST])

    def record(self, met: set[tuple[int, str]]) -> None:
        """Each is a dataset's number and a name."""
        new = met - self._met
        if len(self._met) < _MOST * len(self._datasets):
            self._met |= new
        for number, name in sorted(new):
            if name not in self._known[number] and len(self._known[number]) < _MOST:
                self._known[number].append(name)
                _log(self._datasets[number], [name])


def _log(dataset: Dataset, names: list[str]) -> None:
    logger.warning("Not read in %s: %s. If that is meant, list them in the dataset's ignore.", dataset.name, names)
