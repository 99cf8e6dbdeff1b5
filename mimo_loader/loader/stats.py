"""What one rank's loader has done, and its budget of skipped samples."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..errors import DataError
from ..prepare.batch_arrays import BatchArrays

logger = logging.getLogger("mimo_loader")
_STAGES = ("read", "tokenize", "decode", "resize", "collate", "finish")
_COUNTS = ("batches", "samples", "tokens", "supervised_tokens", "media_tokens", "truncated")
_WARNINGS_PER_CAUSE = 10


class Stats:
    def __init__(self, modalities: Sequence[str], max_skips: int, rank: int, reports: bool) -> None:
        """Of the ranks that see the same bad row, only one `reports` it."""
        self._max_skips, self._rank, self._reports = max_skips, rank, reports
        by_modality = (name for modality in modalities for name in (modality, f"{modality}_decoded"))
        self._names = (*_COUNTS, *by_modality, "bytes_read", "worker_restarts")
        self.counts: Counter[str] = Counter()
        self.waiting = 0.0
        self._seconds: Counter[str] = Counter()
        self._skips: Counter[str] = Counter()

    def record(self, arrays: BatchArrays) -> None:
        if self._skips.total() + len(arrays.skips) > self._max_skips:
            causes = dict(self._skips + Counter(cause for cause, _ in arrays.skips))
            raise DataError(
                f"Rank {self._rank} has met more than max_skips={self._max_skips} bad samples: {causes}. The "
                f"last: {arrays.skips[-1].message} Find them all with `mimo-loader check`, or raise max_skips."
            )
        for cause, message in arrays.skips:
            self._skips[cause] += 1
            if self._reports and self._skips[cause] <= _WARNINGS_PER_CAUSE:
                is_last = self._skips[cause] == _WARNINGS_PER_CAUSE
                logger.warning("%s%s", message, " More of this kind are only counted, in stats()." if is_last else "")
        self.counts.update(arrays.counts, batches=1, samples=sum(len(slot.sample_ids) for slot in arrays.checksums))
        self._seconds.update(arrays.seconds)

    def summary(self) -> dict[str, Any]:
        return {
            **{name: self.counts[name] for name in self._names},
            "token_fill": self.counts["tokens"] / (self.counts["padded_tokens"] or 1),
            "skips": dict(self._skips),
            "seconds": {stage: float(self._seconds[stage]) for stage in _STAGES},
            "waiting_seconds": self.waiting,
        }
