"""Build the index that balancing and full packing plan from. Run it again to go on after a stop."""

import argparse
import dataclasses

from .check import scanning_config
from .console import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verify", action="store_true", help="also decode all media, as verify_index does")
    parser.add_argument(
        "--rebuild", action="store_true", help="start afresh, with the filter too, as after a change of media files"
    )


def run(args: argparse.Namespace) -> None:
    from ..chat_source.source import ChatSource
    from ..index.build import open_index
    from ..index.selection import select_rows
    from ..workers.pool import running

    config = scanning_config(args)
    source = ChatSource(dataclasses.replace(config, verify_index=config.verify_index or args.verify))
    datasets = source.datasets
    with running(source) as run_tasks:
        indexes, selections = [], []
        for number in range(len(datasets)):
            selection = select_rows(source.reader, number, run_tasks, rebuild=args.rebuild)
            selections.append(selection)
            indexes.append(open_index(source.reader, number, run_tasks, selection, rebuild=args.rebuild))
    for dataset, index, selection in zip(datasets, indexes, selections, strict=True):
        print(printable(f"{dataset.name}: {len(index.usable):,} of {dataset.rows:,} rows are usable; {index.folder}"))
        if selection:
            print(f"  left out: {dataset.rows - len(selection.kept):,}; held out: {len(selection.held_out):,}")
        for cause, count in index.summary.faults.items():
            print(printable(f"  {cause}: {count:,}, such as {index.summary.examples[cause]}"))
        if len(index.overlong):
            count, choice = len(index.overlong), dataset.config.overlong
            print(f"  usable only if truncated to {config.seq_length} tokens: {count:,}; overlong is {choice!r}")
    if args.verify and not config.verify_index:
        print("To train with this index, set verify_index: true.")
