import json

import pytest

from mimo_loader.cli.main import make_parser


@pytest.fixture
def command(capsys):
    def run(text):
        args = make_parser().parse_args(text.split())
        status, out = args.run(args) or 0, capsys.readouterr().out
        return status, json.loads(out) if "--json" in text else out

    return run
