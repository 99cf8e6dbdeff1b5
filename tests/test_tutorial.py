"""Runs docs/tutorial.md from top to bottom, with a tiny model and made-up rows in VQA-RAD's form."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from mimo_bridge.sft import main as sft
from mimo_loader.cli import main as cli
from support.models import saved_model
from support.ranks import column, fork_server, needs_megatron, read_log

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def make_up_vqa_rad():
    Path("vqa_rad/images").mkdir(parents=True)
    rows = []
    for number in range(100):
        name, kind = f"synpic{54610 + number}.jpg", "freeform" if number % 10 else "test_freeform"
        Image.new("L", (40 + number, 50), number).save(f"vqa_rad/images/{name}")
        rows.append({"phrase_type": kind, "image_name": name, "question": f"Is it {number}?", "answer": "Yes"})
    Path("vqa_rad/vqa_rad.json").write_text(json.dumps(rows))


def run(line):
    program, *arguments = shlex.split(line, comments=True)
    if program in ("mimo-loader", "mimo-sft"):
        with mock.patch.dict(os.environ):
            status = (cli if program == "mimo-loader" else sft).main(arguments)
        assert bool(status) == line.endswith("# is refused"), line
    elif program not in ("make", "source"):  # the project is installed already
        subprocess.run([program, *arguments], check=True)


@needs_megatron
@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for command in (cli, sft):  # which would take the logger from the other tests
        monkeypatch.setattr(command, "quieten", lambda: None)
    make_up_vqa_rad()
    fork_server()
    text = PAGE.read_text().replace("HuggingFaceTB/SmolVLM-256M-Instruct", saved_model("idefics3"))
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            Path("tutorial.yaml").write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                run(line)

    out, errors = capfd.readouterr()
    assert "45 rows: 0 bad" in out and "part-1.jsonl is new" in errors and "infarcted" in out
    log = read_log("log.jsonl")
    trained = [sample_id for own in column(log, "sample_ids") for sample_id in own]
    assert column(log, "iteration") == list(range(1, 9)) and len(set(trained)) == 48 and max(trained) >= 45
    shown = re.findall(r"Sample (\d+)", Path("step3.html").read_text())
    assert list(map(int, shown)) == log[2]["sample_ids"]
