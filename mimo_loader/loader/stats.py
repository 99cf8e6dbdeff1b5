"""What one rank's loader has done, and its budget of skipped samples."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..batch.batch_arrays import BatchArrays, of_dataset
from ..errors import DataError

logger = logging.getLogger("mimo_loader")
_STAGES = ("read", "tokenize", "decode", "resize", "collate", "finish")
_COUNTS = ("batches", "samples", "tokens", "supervised_tokens", "media_tokens", "truncated", "dropped")
_BY_DATASET = ("samples", "tokens", "supervised_tokens")
_WARNINGS_PER_CAUSE = 10


class Totals(NamedTuple):
    """Replaced with each batch and never changed, so that the loader can go back to earlier ones."""

    counts: Counter[str]
    seconds: Counter[str]
    skips: Counter[str]


class Stats:
    def __init__(
        self, modalities: Sequence[str], labels: Sequence[str], max_skips: int, rank: int, reports: bool
    ) -> None:
        """Of the ranks that see the same bad row, only one `reports` it."""
        self._max_skips, self._rank, self._reports, self._labels = max_skips, rank, reports, labels
        by_modality = (modality + count for modality in modalities for count in ("", "_decoded", "_blank", "_tokens"))
        self._names = (*_COUNTS, *by_modality, "bytes_read", "worker_restarts")
        self.totals = Totals(Counter(), Counter(), Counter())
        self.overheads: Counter[str] = Counter()  # counts that belong to no batch
        self.waiting = 0.0

    def record(self, arrays: BatchArrays) -> None:
        counts, seconds, skips = (counter.copy() for counter in self.totals)
        if skips.total() + len(arrays.skips) > self._max_skips:
            causes = dict(skips + Counter(skip.cause for skip in arrays.skips))
            raise DataError(
                f"Rank {self._rank} has met more than max_skips={self._max_skips} bad samples: {causes}. The "
                f"last: {arrays.skips[-1].message} Find them all with `mimo-loader check`, or raise max_skips."
            )
        for cause, message in arrays.skips:
            skips[cause] += 1
            if self._reports and skips[cause] <= _WARNINGS_PER_CAUSE:
                is_last = skips[cause] == _WARNINGS_PER_CAUSE
                logger.warning("%s%s", message, " More of this kind are only counted, in stats()." if is_last else "")
        counts.update(arrays.counts, batches=1)
        seconds.update(arrays.seconds)
        self.totals = Totals(counts, seconds, skips)

    def summary(self) -> dict[str, Any]:
        counts = self.totals.counts + self.overheads
        return {
            **{name: counts[name] for name in self._names},
            "token_fill": counts["tokens"] / (counts["padded_tokens"] or 1),
            "datasets": {
                label: {name: counts[of_dataset(number, name)] for name in _BY_DATASET}
                for number, label in enumerate(self._labels)
            },
            "skips": dict(self.totals.skips),
            "seconds": {stage: float(self.totals.seconds[stage]) for stage in _STAGES},
            "waiting_seconds": self.waiting,
        }
