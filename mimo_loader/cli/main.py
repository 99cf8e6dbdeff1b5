"""Entry point of `mimo-loader`: its commands and their own flags."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from .console import Parser, guarded, quieten
from .flags import LENGTH_FLAGS, add_config_flags, add_loader_flags


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="mimo-loader", description="Look at a launch and its data before it runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, help: str) -> argparse.ArgumentParser:
        """The function is imported once it is chosen, since most need torch."""
        command = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        command.set_defaults(run=lambda args: pkgutil.resolve_name(f"mimo_loader.cli.{function}")(args))
        return command

    command = add(
        "plan",
        "plan:run",
        "Show the data's first samples and a layout's ranks and routes, or with --gpus suggest layouts for a model.",
    )
    command.add_argument("--num-samples", type=int, metavar="N", help="the size of a dataset that is not named")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--gpus", type=int, metavar="N", help="suggest layouts for so many GPUs")
    command.add_argument("--hf-model", metavar="PATH", help="the model to suggest them for; only its config is read")
    command.add_argument("--gpu-memory", type=float, default=80, metavar="GB", help="the memory of each GPU (80)")

    command = add(
        "dry-run",
        "dry_run:run",
        "Play every rank of a launch on this machine, check their alignment, and report what each role costs.",
    )
    command.add_argument("--steps", type=int, default=4, metavar="N", help="global batches to play (4)")
    command.add_argument("--step-time", type=float, default=1.0, metavar="SECONDS", help="your step's time (1)")
    command.add_argument("--json", action="store_true", help="print JSON")

    command = add(
        "check",
        "check:run",
        "Scan the data, decoding all media, and report each dataset's bad rows, copies, tokens, share and passes.",
    )
    add_config_flags(command, LENGTH_FLAGS, switch="store_true")
    command.add_argument("--json", action="store_true", help="print JSON")

    command = add("preview", "preview:run", "Write one HTML page of samples as the model sees them.")
    command.add_argument("--output", default="preview.html", metavar="FILE", help="where to write (preview.html)")
    command.add_argument("--count", type=int, metavar="N", help="samples to show (12, or one of each dataset)")
    chosen = command.add_mutually_exclusive_group()
    chosen.add_argument("--sample-ids", type=int, nargs="+", metavar="ID", help="show just these samples")
    chosen.add_argument("--step", type=int, metavar="N", help="show what iteration N, counted from 1, trains on")
    command.add_argument("--checkpoint-dir", metavar="PATH", help="with --step: the run's saved states")

    command = add(
        "describe", "look_back:describe", "Say where each sample is stored, and which iterations trained on it."
    )
    chosen = command.add_mutually_exclusive_group(required=True)
    chosen.add_argument("--sample-ids", type=int, nargs="+", metavar="ID", help="the samples, with spaces between them")
    chosen.add_argument("--step", type=int, metavar="N", help="list the samples of iteration N, counted from 1")
    command.add_argument("--checkpoint-dir", metavar="PATH", help="the run's saved states, for the iterations")

    command = add(
        "index",
        "index:run",
        "Build the index that balancing and full packing plan from. Run it again to go on after a stop.",
    )
    command.add_argument("--verify", action="store_true", help="also decode all media, as verify_index does")
    command.add_argument(
        "--rebuild", action="store_true", help="start afresh, with the filter too, as after a change of media files"
    )

    command = add("serve", "serve:run", "Start, show or stop a named pool of workers on a Ray cluster.")
    command.add_argument("action", choices=("start", "status", "stop"), help="needs --service and --pool")

    for command in commands.choices.values():
        add_loader_flags(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    quieten()

    def command() -> int | None:
        args = make_parser().parse_args(argv)
        return args.run(args)

    return guarded(command)


if __name__ == "__main__":
    sys.exit(main())
