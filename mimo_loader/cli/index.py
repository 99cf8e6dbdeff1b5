"""`index` runs the filters and builds each dataset's index."""

import argparse
import dataclasses

from ..chat_source.source import ChatSource
from ..index.build import open_index
from ..index.selection import select_rows
from ..workers.pool import running
from .console import printable
from .flags import read_settings
from .run_config import config_of_run, for_scanning


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    config = for_scanning(config_of_run(settings), settings)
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
