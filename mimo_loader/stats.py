"""What one rank's loader has done, and its budget of skipped samples."""

import logging
from collections import Counter
from typing import Any

from .batch_task import Made
from .errors import DataError

logger = logging.getLogger("mimo_loader")
_STAGES = ("read", "tokenize", "decode", "resize", "collate", "finish")
_COUNTS = (
    *("batches", "samples", "tokens", "supervised_tokens", "media_tokens", "truncated"),
    *("images", "images_decoded", "bytes_read", "worker_restarts"),
)
_WARNINGS_PER_CAUSE = 10


class Stats:
    def __init__(self, max_skips: int, rank: int, reports: bool) -> None:
        """Of the ranks that see the same bad row, only one `reports` it."""
        self._max_skips, self._rank, self._reports = max_skips, rank, reports
        self.counts: Counter[str] = Counter()
        self.waiting = 0.0
        self._seconds: Counter[str] = Counter()
        self._skips: Counter[str] = Counter()

    def record(self, made: Made) -> None:
        if self._skips.total() + len(made.skips) > self._max_skips:
            causes = dict(self._skips + Counter(cause for cause, _ in made.skips))
            raise DataError(
                f"Rank {self._rank} has met more than max_skips={self._max_skips} bad samples: {causes}. The "
                f"last: {made.skips[-1][1]} Find them all with `mimo-loader check`, or raise max_skips."
            )
        for cause, message in made.skips:
            self._skips[cause] += 1
            if self._reports and self._skips[cause] <= _WARNINGS_PER_CAUSE:
                last = self._skips[cause] == _WARNINGS_PER_CAUSE
                logger.warning("%s%s", message, " More of this kind are only counted, in stats()." * last)
        self.counts.update(made.counts, batches=1, samples=sum(len(mark.sample_ids) for mark in made.marks))
        self._seconds.update(made.seconds)

    def summary(self) -> dict[str, Any]:
        return {
            **{name: self.counts[name] for name in _COUNTS},
            "token_fill": self.counts["tokens"] / (self.counts["padded_tokens"] or 1),
            "skips": dict(self._skips),
            "seconds": {stage: float(self._seconds[stage]) for stage in _STAGES},
            "waiting_seconds": self.waiting,
        }
