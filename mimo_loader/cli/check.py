"""Scan a dataset, decoding every image, and report its bad rows and its sizes."""

import argparse
import dataclasses
import json
import os
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ..config import LoaderConfig
from .console import printable, table
from .flags import read_settings, with_demo_parts

_MEASURES = {"tokens": "tokens", "media_tokens": "image tokens", "supervised": "supervised tokens"}
_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_SHOWN, _LISTED = 3, 1000  # bad rows of each cause, as text and in JSON


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def scanning_config(args: argparse.Namespace) -> LoaderConfig:
    """A scan is mostly Python, so it runs on a process for each core unless told otherwise."""
    config = with_demo_parts(read_settings(args).config)
    given = getattr(args, "workers.num_workers")
    count = min(os.cpu_count() or 1, 32) if given is None else given
    return dataclasses.replace(config, workers=dataclasses.replace(config.workers, num_workers=count, kind="process"))


def run(args: argparse.Namespace) -> int:
    report = check(scanning_config(args))
    print(json.dumps(report, indent=1) if args.json else draw(report))
    return 1 if report["bad_rows"] else 0


def check(config: LoaderConfig) -> dict[str, Any]:
    from tqdm import tqdm

    from ..index.scan import chunks, scan
    from ..maker import Maker

    maker = Maker(config)
    rows, truncated = sum(dataset.rows for dataset in maker.datasets), 0
    histograms = {name: np.zeros(config.seq_length + 1, np.int64) for name in _MEASURES}
    counts: Counter[str] = Counter()
    listed: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with tqdm(total=rows, unit="row", desc="Checking", disable=None, leave=False) as bar:
        for measured in scan(maker, chunks(0, rows), verify=True):
            good = measured.records[measured.records["tokens"] > 0]
            truncated += int(good["truncated"].sum())
            for name, histogram in histograms.items():
                np.add.at(histogram, good[name], 1)
            for sample_id, cause, message in measured.faults:
                counts[cause] += 1
                listed[cause] += [{"sample_id": sample_id, "message": message}] * (counts[cause] <= _LISTED)
            bar.update(len(measured.records))
    return {
        "rows": rows,
        "bad_rows": counts.total(),
        "truncated": truncated,
        "seq_length": config.seq_length,
        "faults": {cause: {"count": count, "rows": listed[cause]} for cause, count in counts.most_common()},
        "spread": {_MEASURES[name]: _quantiles(values) for name, values in histograms.items() if values.any()},
    }


def _quantiles(histogram: np.ndarray) -> dict[str, int]:
    below = histogram.cumsum()
    return {name: int(np.searchsorted(below, max(1, share * below[-1]))) for name, share in _QUANTILES.items()}


def draw(report: dict[str, Any]) -> str:
    parts = [
        f"{report['rows']:,} rows: {report['bad_rows']:,} bad, and {report['truncated']:,} cut to "
        f"{report['seq_length']} tokens."
    ]
    if report["spread"]:
        parts.append(table(["a sample's", *_QUANTILES], ([name, *q.values()] for name, q in report["spread"].items())))
    for cause, fault in report["faults"].items():
        shown = [f"  {printable(row['message'])}" for row in fault["rows"][:_SHOWN]]
        more = [f"  and {fault['count'] - _SHOWN:,} more; see --json"] * (fault["count"] > _SHOWN)
        parts.append("\n".join([f"{cause}: {fault['count']:,}", *shown, *more]))
    return "\n\n".join(parts)
