"""Runs every script in benchmarks/ with --tiny. No figure is checked, only that the script prints the page's tables."""

import multiprocessing.forkserver
import os
import re
import runpy
import sys
from pathlib import Path

import psutil
import pytest

from support import namespace, processors
from support.ranks import alive, fork_server, needs_megatron

ROOT = Path(__file__).parents[1]
SCRIPTS = [
    path
    for path in sorted((ROOT / "benchmarks").glob("*.py"))
    if 'if __name__ == "__main__":' in path.read_text()
    and path.stem not in ("gpu", "feeding")  # test_gpu_command.py runs these
]


def table_headers(text):
    return re.findall(r"^(\|.*)\n\| ---", text, re.MULTILINE)


def headers_on_the_page(script):
    """Those between the script's command and the next script's."""
    sections = re.split(r"^python benchmarks/", (ROOT / "docs" / "benchmarks.md").read_text(), flags=re.MULTILINE)
    return table_headers("".join(section for section in sections if section.startswith(script.name)))


def run_tiny(script, environment, log):
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv, sys.path[:0] = [str(script), "--tiny"], [str(script.parent)]
    if "prepare_for_energon" in script.read_text():
        processors.tokenizer()  # downloaded now, since the namespace has no network
        namespace.enter()  # Energon's storage clients may look for cloud credentials
    # Whatever the script starts is forked, and so shares this process's imports.
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context, multiprocessing.forkserver.ensure_running = lambda _=None: fork, lambda: None
    runpy.run_path(str(script), run_name="__main__")


@needs_megatron
@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_benchmark_prints_its_tables(script, tmp_path):
    process = fork_server().Process(target=run_tiny, args=(script, dict(os.environ), tmp_path / "log"))
    process.start()
    process.join(300)
    if process.is_alive():
        for member in alive([root := psutil.Process(process.pid), *root.children(recursive=True)]):
            member.kill()
    output = (tmp_path / "log").read_text()
    if skipped := re.search("^Skipped: (.*)", output, re.MULTILINE):
        pytest.skip(skipped[1])
    assert process.exitcode == 0, output
    assert table_headers(output), output
    if script.stem != "against_commit":  # a tool for contributors, with no figures to publish
        assert table_headers(output) == headers_on_the_page(script)
