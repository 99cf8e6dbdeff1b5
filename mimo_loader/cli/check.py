"""`check` scans every row, and reports what each dataset holds and what a run would take from it."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..chat_source.planning import Planner, judge_bad_rows
from ..chat_source.source import ChatSource
from ..config.derived import uses_index
from ..errors import ConfigError, DataError
from ..layout import Layout, dp_sizes
from ..plan.heaviest import heaviest
from ..plan.history import Stream
from ..plan.schedule import Schedule
from .check_text import as_text
from .flags import DEFAULT_ITERATIONS, LENGTH_FLAGS, RunLength, Settings, read_settings
from .run_config import config_of_run, for_scanning
from .shares import in_first_epoch, in_run, run_length
from .survey import Survey


def run(args: argparse.Namespace) -> int:
    report = check(read_settings(args, LENGTH_FLAGS))
    print(json.dumps(report, indent=1) if args.json else as_text(report))
    return 1 if report["bad_rows"] or report["refusal"] else 0


def check(settings: Settings) -> dict[str, Any]:
    length, config = run_length(settings), for_scanning(config_of_run(settings), settings)
    # Bad rows must not hide the shares, so the plan is that of a run which skips them.
    source = ChatSource(dataclasses.replace(config, on_bad_sample="skip", max_skips=sys.maxsize))
    for sample_id in config.exclude_samples:
        source.check_id(sample_id)
    # The scan's own indexes spare a second pass, and leave none in the cache that mending the rows would make stale.
    planner, cache = Planner(source, source.reader, 0, opens_indexes=False), source.reader.catalog.cache.folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="check-", dir=cache, ignore_cleanup_errors=True)
    except OSError as error:
        raise ConfigError(f"Cannot write to {cache}: {error.strerror}; choose another cache_dir.") from error
    with scratch as folder:
        survey = Survey(source, planner.selections, Path(folder))
        report: dict[str, Any] = survey.totals() | {"datasets": survey.datasets, "run": None, "refusal": None}
        report["heaviest"] = {}
        shares: dict[str, list[Any]] = dict.fromkeys(("epoch", "run"), [None] * len(survey.datasets))
        try:
            schedule = _schedule(source, planner, survey, settings.layout)
            shares["epoch"] = in_first_epoch(schedule)
            if length:
                report["run"], shares["run"] = in_run(schedule, length)
            report["heaviest"] = _heaviest(schedule)
        except (ConfigError, DataError) as error:  # reported beside the scan, which may have taken hours
            report["refusal"] = str(error)
    for number, own in enumerate(survey.datasets):
        own |= {name: found[number] for name, found in shares.items()}
    return report | {"assumed": _assumed(settings, source, length, report["bad_rows"])}


def _schedule(source: ChatSource, planner: Planner, survey: Survey, layout: Layout) -> Schedule:
    if uses_index(source.config):
        planner.indexes = survey.indexes
        for dataset, index in zip(source.datasets, survey.indexes, strict=True):
            if refusal := judge_bad_rows(source.config, dataset, index, dataset.config.overlong).refusal:
                raise DataError(refusal)
    entries = planner.training()
    costs = planner.costs(layout, survey.indexes, () if planner.indexes else entries)
    costs = costs._replace(tokens=survey.tokens.__getitem__)
    return Schedule.new(Stream.of(source.config, entries, dp_sizes(layout), costs))


def _heaviest(schedule: Schedule) -> dict[str, dict[str, int | None]]:
    """Each module's micro-batch in the first epoch. Data that fills no global batch has none."""
    costs = schedule.stream.costs
    if costs is None or not schedule.global_batches_until(1):
        return {}
    found = {load.module: heaviest(schedule, costs, load.module) for load in costs.loads}
    return {name: {"tokens": own.tokens, "iteration": own.iteration} for name, own in found.items() if own.tokens}


def _assumed(settings: Settings, source: ChatSource, length: RunLength | None, bad_rows: int) -> list[str]:
    size, notes = settings.config.micro_batch_size, []
    if length and length.train_iters is None and not length.train_full_dataset:
        notes.append(f"The section `train` gives no length, so mimo-sft's {DEFAULT_ITERATIONS} iterations are assumed.")
    if length and not settings.given & {"micro_batch_size", "global_batch_size"}:
        notes.append(f"No batch size is given, so a global batch of {size} is assumed.")
    if bad_rows:
        notes.append("Bad rows can stop a run. Tokens, shares and passes are those of one that skips them.")
    if any(own.transforms.changes_rows for own in source.datasets):
        notes.append("Tokens are counted before any transform.")
    return notes
