"""What one rank's loader has done, and its budget of skipped samples."""

import logging
from collections import Counter
from typing import Any, NamedTuple

from ..errors import DataError
from ..plan.past import passes_at
from ..plan.schedule import Schedule
from ..sample_source import SampleSource
from ..sample_source.task import Report

logger = logging.getLogger("mimo_loader")
_WARNINGS_PER_DATASET = 64  # rows with keys of their own must not flood the log
_WARNINGS_PER_CAUSE = 10


class Counters(NamedTuple):
    """Replaced with each batch and never changed, so that the loader can go back to earlier ones."""

    counts: Counter[Any]
    seconds: Counter[str]
    skips: Counter[str]


class Stats:
    def __init__(self, source: SampleSource, rank: int, reports: bool) -> None:
        """Of the ranks that see the same bad row, only one `reports` it."""
        self._source, self._max_skips, self._rank, self._reports = source, source.config.max_skips, rank, reports
        self._warned: set[str] = set()
        self.counters = Counters(Counter(), Counter(), Counter())
        self.restarts, self.waiting = 0, 0.0

    def record(self, report: Report) -> None:
        counts, seconds, skips = (counter.copy() for counter in self.counters)
        if skips.total() + len(report.skips) > self._max_skips:
            causes = dict(skips + Counter(skip.cause for skip in report.skips))
            raise DataError(
                f"Rank {self._rank} has met more than max_skips={self._max_skips} bad samples: {causes}. The "
                f"last: {report.skips[-1].message} Find them all with `mimo-loader check`, or raise max_skips."
            )
        for cause, message in report.skips:
            skips[cause] += 1
            if self._reports and skips[cause] <= _WARNINGS_PER_CAUSE:
                is_last = skips[cause] == _WARNINGS_PER_CAUSE
                logger.warning("%s%s", message, " More of this kind are only counted, in stats()." if is_last else "")
        for message in sorted(report.warnings - self._warned) if self._reports or self._rank == 0 else ():
            if len(self._warned) < _WARNINGS_PER_DATASET * len(self._source.labels):
                self._warned.add(message)
                logger.warning("%s", message)
        counts.update(report.counts, batches=1)
        seconds.update(report.seconds)
        self.counters = Counters(counts, seconds, skips)

    def summary(self) -> dict[str, Any]:
        counts, source = self.counters.counts, self._source
        return {
            "batches": counts["batches"],
            "samples": counts["samples"],
            **source.stats(counts),
            "worker_restarts": self.restarts,
            "datasets": {
                label: {name: counts[number, name] for name in source.dataset_counts}
                for number, label in enumerate(source.labels)
            },
            "skips": dict(self.counters.skips),
            "seconds": {stage: float(self.counters.seconds[stage]) for stage in source.stages},
            "waiting_seconds": self.waiting,
        }


def run_totals(schedule: Schedule) -> dict[str, dict[str, float]]:
    """By label, also for the datasets that have left the run."""
    has_tokens, totals = bool(schedule.stream.costs and schedule.stream.costs.tokens), {}
    found = zip(schedule.stream.entries, *schedule.place.totals, passes_at(schedule, schedule.mark()), strict=True)
    for number, (entry, samples, tokens, passes) in enumerate(found):
        own: dict[str, float] = {"samples": samples, "tokens": tokens} if has_tokens else {"samples": samples}
        if entry is None:
            totals[f"{schedule.records[number].label} (gone)"] = own
        else:
            totals[entry.label] = {**own, "passes": passes}
    return totals
