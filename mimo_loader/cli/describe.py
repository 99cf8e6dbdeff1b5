"""Say in which dataset, file and row each sample is stored."""

import argparse

from .console import table
from .flags import read_settings, with_demo_parts


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sample-ids", type=int, nargs="+", required=True, metavar="ID", help="as a log gives them")


def run(args: argparse.Namespace) -> None:
    from ..chat_source.source import ChatSource

    settings = read_settings(args)
    source = ChatSource(with_demo_parts(settings.config, settings.layout, announce=False))
    print(
        table(["sample", "dataset", "file", "row"], [[i, *source.locate(source.check_id(i))] for i in args.sample_ids])
    )
