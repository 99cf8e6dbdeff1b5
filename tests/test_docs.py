"""Runs the docs' code samples, in a folder that holds the files that they name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from mimo_bridge.sft import main as sft
from mimo_loader.cli import flags
from mimo_loader.cli import main as cli
from mimo_loader.models.processor import load_processor
from support import loading, settings_page
from support.plugins import plugged_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def new_files(page):
    """The samples that start with their path in the package."""
    return [block for block in blocks(page, "python") if block.startswith("# mimo_loader/")]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language) != new_files(page) and blocks(page, language)]
    pages = [page for page in pages if page.name != "tutorial.md"]  # test_tutorial.py runs it whole
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = loading.rows(24, [1, 0], (56, 56))
    loading.write_jsonl(tmp_path, source)
    loading.write_jsonl(tmp_path, loading.rows(30, [0]), "text.jsonl")
    names = {}
    for block in blocks(page, "python"):
        if block not in new_files(page):
            exec(compile(block, str(page), "exec"), names)
    assert len(names) > 1


@pages_with("yaml")
def test_yaml_samples_are_valid_configs(page, tmp_path):
    for block in blocks(page, "yaml"):
        (tmp_path / "a.yaml").write_text(block)
        assert flags.read_settings(sft.make_parser().parse_args(["--config", str(tmp_path / "a.yaml")])).config


@pages_with("sh")
def test_commands_have_only_flags_that_exist(page):
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for name, parser in (("mimo-loader", cli.make_parser()), ("mimo-sft", sft.make_parser())):
            if name in words and words[0] != "cd":
                assert parser.parse_args(words[words.index(name) + 1 :])


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_page_of_keys_and_flags_is_made_from_the_code():
    assert settings_page.PAGE.read_text().partition(settings_page.MARK)[2] == settings_page.generated(), "make docs"


def test_a_storage_format_a_schema_a_family_and_a_batch_format_are_each_one_new_file(tmp_path, saved):
    with plugged_in([file for page in PAGES for file in new_files(page)], tmp_path):
        (tmp_path / "a.jsonseq").write_text("\x1e" + json.dumps({"riddle": "Q", "solution": "A"}) + "\n")
        folder = shutil.copytree(saved("gemma3"), tmp_path / "processor")
        settings = loading.config(tmp_path / "a.jsonseq", processor=folder, micro_batch_size=1)
        assert loading.text(loading.read(settings)[0], folder, supervised=True) == "A<end_of_turn>"
        assert type(load_processor(settings).family).__name__ == "TunedGemma3"

        (usual,) = loading.read(settings)
        object.__setattr__(settings, "batch_format", "shifted")  # a contributor adds it to the config's choices
        (own,) = loading.read(settings)
        names = {"tokens": "input_ids", "targets": "labels", "weights": "loss_mask", "positions": "position_ids"}
        assert own.keys() == names.keys() and all(own[ours].equal(usual[name]) for ours, name in names.items())
