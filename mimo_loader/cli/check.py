"""`check` and `index`, which scan every row: one decodes all media and reports, and the other builds the index."""

import argparse
import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..chat_source.source import ChatSource
from ..config import LoaderConfig
from ..errors import TOO_LONG
from ..index.build import open_index
from ..index.chunks import chunks
from ..index.scan import Measures, ScanTask
from ..index.selection import select_all, select_rows
from ..workers.pool import most_workers, running
from .console import printable, table
from .flags import read_settings, with_demo_parts

_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_TALLIES = {
    "schemas": "Rows by schema",
    "cut_off": "Rows by what was cut off",
    "unread": "Rows by what goes unread (if that is meant, pass --ignore)",
}
_SHOWN, _LISTED = 3, 1000  # bad rows of each cause, as text and in JSON


def _scanning_config(args: argparse.Namespace) -> LoaderConfig:
    """A scan has no trainer beside it, so it takes a worker for each core, also of a cluster, unless told otherwise."""
    settings = read_settings(args)
    config = with_demo_parts(settings.config, settings.layout)
    if "workers.num_workers" in settings.given:
        return config
    workers = dataclasses.replace(config.workers, num_workers=most_workers(config.workers))
    return dataclasses.replace(config, workers=workers)


def run(args: argparse.Namespace) -> int:
    report = check(_scanning_config(args))
    print(json.dumps(report, indent=1) if args.json else draw(report))
    return 1 if report["bad_rows"] else 0


def check(config: LoaderConfig) -> dict[str, Any]:
    source, rows, truncated = ChatSource(config), 0, 0
    histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(config.seq_length + 1, np.int64))
    tallies: dict[str, Counter[str]] = {name: Counter() for name in _TALLIES}
    findings: dict[str, dict[str, Any]] = {"faults": {}, "overlong": {}}
    for found in _scan(source):
        rows += int(np.count_nonzero(found.text["tokens"])) + len(found.faults)
        media = {f"{source.reader.modalities[name].noun} tokens": own["tokens"] for name, own in found.media.items()}
        counts = {"tokens": found.text["tokens"], **media, "supervised tokens": found.text["supervised"]}
        for name, values in counts.items():
            np.add.at(histograms[name], values[found.text["tokens"] > 0], 1)
        truncated += int(np.count_nonzero(found.text["truncated"])) - len(found.overlong)
        for tally, more in zip(tallies.values(), (found.schemas, found.truncated, found.unread), strict=True):
            tally.update(more)
        for row in sorted(found.faults + found.overlong):
            choice = source.reader.catalog.locate(row.sample_id)[0].config.overlong
            if choice == "drop" and row.cause == TOO_LONG:
                _note(findings["overlong"], "dropped", row.sample_id, source.describe(row.sample_id))
            elif choice == "truncate" and row in found.overlong:
                _note(findings["overlong"], "truncated", row.sample_id, source.describe(row.sample_id))
                truncated += 1
            else:
                _note(findings["faults"], row.cause, row.sample_id, row.message)
    return {
        "rows": rows,
        "left_out": source.rows - rows,
        "bad_rows": sum(fault["count"] for fault in findings["faults"].values()),
        "truncated": truncated,
        "seq_length": config.seq_length,
        **{name: dict(tally.most_common(_LISTED)) for name, tally in tallies.items()},
        **{name: dict(sorted(own.items(), key=lambda item: -item[1]["count"])) for name, own in findings.items()},
        "spread": {name: _quantiles(values) for name, values in histograms.items() if values.any()},
    }


def _note(findings: dict[str, Any], cause: str, sample_id: int, message: str) -> None:
    finding = findings.setdefault(cause, {"count": 0, "rows": []})
    finding["count"] += 1
    if finding["count"] <= _LISTED:
        finding["rows"].append({"sample_id": sample_id, "message": message})


def _scan(source: ChatSource) -> Iterator[Measures]:
    """Of the rows that filters and slices leave."""
    catalog = source.reader.catalog
    with running(source) as run_tasks:
        selections = select_all(source.reader, run_tasks)
        tasks = (
            ScanTask(chunk.sample_ids, True, chunk.kept)
            for number, selection in enumerate(selections)
            for chunk in chunks(catalog, number, selection and selection.kept)
        )
        yield from run_tasks(tasks, "Checking", catalog.rows)


def _quantiles(histogram: np.ndarray) -> dict[str, int]:
    below = histogram.cumsum()
    return {name: int(np.searchsorted(below, max(1, share * below[-1]))) for name, share in _QUANTILES.items()}


def draw(report: dict[str, Any]) -> str:
    parts = [
        f"{report['rows']:,} rows: {report['bad_rows']:,} bad, and {report['truncated']:,} cut to "
        f"{report['seq_length']} tokens."
    ]
    if report["left_out"]:
        parts[0] += f" {report['left_out']:,} more are left out by the filter or the slice."
    for name, title in _TALLIES.items():
        if counts := [f"{key} {count:,}" for key, count in report[name].items()]:
            parts[0] += printable(f"\n{title}: {', '.join(counts[:20])}{', ...' if counts[20:] else '.'}")
    if report["spread"]:
        parts.append(table(["a sample's", *_QUANTILES], ([name, *q.values()] for name, q in report["spread"].items())))
    for cause, fault in (report["faults"] | report["overlong"]).items():
        shown = [f"  {printable(row['message'])}" for row in fault["rows"][:_SHOWN]]
        more = [f"  and {fault['count'] - _SHOWN:,} more; see --json"] if fault["count"] > _SHOWN else []
        parts.append("\n".join([f"{cause}: {fault['count']:,}", *shown, *more]))
    return "\n\n".join(parts)


def index(args: argparse.Namespace) -> None:
    config = _scanning_config(args)
    source = ChatSource(dataclasses.replace(config, verify_index=config.verify_index or args.verify))
    datasets = source.datasets
    with running(source) as run_tasks:
        indexes, selections = [], []
        for number in range(len(datasets)):
            selection = select_rows(source.reader, number, run_tasks, rebuild=args.rebuild)
            selections.append(selection)
            indexes.append(open_index(source.reader, number, run_tasks, selection, rebuild=args.rebuild))
    for dataset, built, selection in zip(datasets, indexes, selections, strict=True):
        print(printable(f"{dataset.name}: {len(built.usable):,} of {dataset.rows:,} rows are usable; {built.folder}"))
        if selection:
            print(f"  left out: {dataset.rows - len(selection.kept):,}; held out: {len(selection.held_out):,}")
        for cause, count in built.summary.faults.items():
            print(printable(f"  {cause}: {count:,}, such as {built.summary.examples[cause]}"))
        if len(built.overlong):
            count, choice = len(built.overlong), dataset.config.overlong
            print(f"  usable only if truncated to {config.seq_length} tokens: {count:,}; overlong is {choice!r}")
    if args.verify and not config.verify_index:
        print("To train with this index, set verify_index: true.")
