"""The scan behind `check`: it reads and decodes every row once, and keeps on disk what it needs of each."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..chat_source.source import ChatSource
from ..errors import TOO_LONG
from ..index.chunks import chunks
from ..index.scan import OVERLONG, BadRow, Measures, ScanTask
from ..index.selection import Selection
from ..index.store import Index, write_index
from ..sample_source.task import Progress
from ..workers.pool import running
from .copies import LISTED, Copies

_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_OUTCOMES = {"drop": "dropped", "truncate": "truncated"}  # of an overlong row that is no bad one


class _Scanned(NamedTuple):
    sample_ids: range
    found: Measures
    planned: Measures  # as the run's index would have them


class _CheckTask(NamedTuple):
    scan: ScanTask

    @property
    def sample_ids(self) -> range:
        return self.scan.sample_ids

    def only(self, sample_id: int) -> "_CheckTask":
        return _CheckTask(self.scan.only(sample_id))

    def run(self, source: Any, progress: Progress) -> _Scanned:
        found = planned = self.scan.run(source, progress)
        # A fault that only decoding shows leaves its row in the stream, with a blank, so that row's tokens count.
        if found.faults and not source.config.verify_index:
            planned = ScanTask(self.sample_ids, False, self.scan.kept).run(source, progress)
        return _Scanned(self.sample_ids, found, planned)


class Survey:
    """`datasets` has a report for each, and `indexes` an index in `folder`, which is enough to plan from.

    `tokens` has what each sample gives when training draws it, which is 0 for one that is left out of its batch.
    """

    def __init__(self, source: ChatSource, selections: list[Selection | None], folder: Path) -> None:
        self._source, self._selections = source, selections
        self._histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1, np.int64))
        self._tallies: dict[str, Counter[str]] = {name: Counter() for name in ("schemas", "cut_off", "unread")}
        self._findings: dict[str, dict[str, Any]] = {"faults": {}, "overlong": {}}
        self._copies, self._excluded = Copies(folder, source.first_ids), np.array(source.config.exclude_samples, int)
        self.tokens = np.memmap(folder / "tokens", np.uint32, "w+", shape=source.rows)
        self.datasets = [self._blank_report(number) for number in range(len(selections))]
        self.indexes = []
        for number, scanned in itertools.groupby(self._scan(), lambda own: source.number_of(own.sample_ids.start)):
            write_index(folder / str(number), self._counted(number, scanned), source.reader.processor.modalities)
            self.indexes.append(Index(folder / str(number)))
        self._copies.finish()
        for number, own in enumerate(self.datasets):
            own |= {"copies": self._copies.within.of(number), "shared": self._copies.shared.of(number)}

    def totals(self) -> dict[str, Any]:
        def by_count(findings: dict[str, Any]) -> dict[str, Any]:
            return dict(sorted(findings.items(), key=lambda item: -item[1]["count"]))

        return {
            **{name: sum(own[name] for own in self.datasets) for name in ("rows", "left_out", "truncated")},
            "bad_rows": sum(own["bad"]["count"] for own in self.datasets),
            "seq_length": self._source.config.seq_length,
            **{name: dict(tally.most_common(LISTED)) for name, tally in self._tallies.items()},
            **{name: by_count(own) for name, own in self._findings.items()},
            "spread": {
                name: _quantiles(values)
                for name, values in self._histograms.items()
                if (len(values) > 2 if name == "sequences" else values.any())
            },
        }

    def _blank_report(self, number: int) -> dict[str, Any]:
        selection, stored = self._selections[number], self._source.lengths[number]
        rows, held_out = (len(selection.kept), len(selection.held_out)) if selection else (stored, 0)
        return {
            "label": self._source.labels[number],
            "first_id": self._source.first_ids[number],
            **{"rows": rows, "left_out": stored - rows, "held_out": held_out},
            **dict.fromkeys(("truncated", "dropped", "shrunk", "text_tokens", "media_tokens"), 0),
            **{name: {"count": 0, "sample_ids": []} for name in ("bad", "overlong")},
        }

    def _scan(self) -> Iterator[_Scanned]:
        """Of the rows that filters and slices leave."""
        tasks = (
            _CheckTask(ScanTask(chunk.sample_ids, True, chunk.kept))
            for number, selection in enumerate(self._selections)
            for chunk in chunks(self._source.reader.catalog, number, selection and selection.kept)
        )
        with running(self._source) as run_tasks:
            yield from run_tasks(tasks, "Checking", self._source.rows)

    def _counted(self, number: int, scanned: Iterable[_Scanned]) -> Iterator[Measures]:
        """Counts each chunk of a dataset, and passes on what planning needs of it."""
        choice = self._source.datasets[number].config.overlong
        for sample_ids, found, planned in scanned:
            self._count_sizes(found)
            self._count_faults(self.datasets[number], found, choice)
            self._count_tokens(number, sample_ids, planned, choice)
            for row in found.overlong if choice != "truncate" else ():  # its digest is of its beginning alone
                del found.digests[row.sample_id]
            self._copies.add(found.digests)
            yield Measures(planned.text, planned.media, faults=planned.faults, overlong=planned.overlong)

    def _count_sizes(self, found: Measures) -> None:
        modalities = self._source.reader.modalities
        media = {f"{modalities[name].noun} tokens": own["tokens"] for name, own in found.media.items()}
        counts = {"tokens": found.text["tokens"], **media, "supervised tokens": found.text["supervised"]}
        for name, values in (counts | {"sequences": found.text["sequences"]}).items():
            added = np.bincount(values[found.text["tokens"] > 0], minlength=len(self._histograms[name]))
            added[: len(self._histograms[name])] += self._histograms[name]
            self._histograms[name] = added
        for tally, more in zip(self._tallies.values(), (found.schemas, found.truncated, found.unread), strict=True):
            tally.update(more)

    def _count_faults(self, report: dict[str, Any], found: Measures, choice: str) -> None:
        report["shrunk"] += found.shrunk
        report["truncated"] += int(np.count_nonzero(found.text["truncated"])) - len(found.overlong)
        for row in sorted(found.faults + found.overlong):
            if row.cause == TOO_LONG:
                _note_id(report["overlong"], row)
            if (choice == "drop" and row.cause == TOO_LONG) or (choice == "truncate" and row in found.overlong):
                report[_OUTCOMES[choice]] += 1
                where = self._source.describe(row.sample_id)
                _note(self._findings["overlong"], row._replace(cause=_OUTCOMES[choice], message=where))
            else:
                _note_id(report["bad"], row)
                _note(self._findings["faults"], row)

    def _count_tokens(self, number: int, sample_ids: range, planned: Measures, choice: str) -> None:
        ids, selection, report = np.asarray(sample_ids), self._selections[number], self.datasets[number]
        is_trained = ~np.isin(ids, self._excluded) & ((planned.text["truncated"] != OVERLONG) | (choice == "truncate"))
        if selection:
            first = sample_ids.start - report["first_id"]
            low, high = selection.held_out.searchsorted((first, first + len(ids)))
            is_trained[selection.held_out[low:high] - first] = False
        self.tokens[ids] = tokens = planned.text["tokens"] * is_trained
        media = int(planned.text["placeholders"][is_trained].sum())
        report["text_tokens"] += int(tokens.sum()) - media
        report["media_tokens"] += media


def _note_id(finding: dict[str, Any], row: BadRow) -> None:
    finding["count"] += 1
    if finding["count"] <= LISTED:
        finding["sample_ids"].append(row.sample_id)


def _note(findings: dict[str, Any], row: BadRow) -> None:
    finding = findings.setdefault(row.cause, {"count": 0, "rows": []})
    finding["count"] += 1
    if finding["count"] <= LISTED:
        finding["rows"].append({"sample_id": row.sample_id, "message": row.message})


def _quantiles(histogram: np.ndarray) -> dict[str, int]:
    below = histogram.cumsum()
    return {name: int(np.searchsorted(below, max(1, share * below[-1]))) for name, share in _QUANTILES.items()}
