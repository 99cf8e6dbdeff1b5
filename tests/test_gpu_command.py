"""benchmarks/gpu.py on the CPU, in a Python that has only the packages that it asks for."""

import importlib.metadata
import os
import re
import runpy
import subprocess
import sysconfig
import time
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
COMMAND = runpy.run_path(str(SCRIPT))


def with_dependencies(names):
    found, wanted = {}, [(name, "") for name in names]
    while wanted:
        if (key := wanted.pop()) not in found:
            found[key] = importlib.metadata.distribution(key[0])
            for own in map(Requirement, found[key].requires or []):
                if not own.marker or own.marker.evaluate({"extra": key[1]}):
                    wanted += [(own.name, extra) for extra in ("", *own.extras)]
    return found.values()


def run_with_only(names, folder, *arguments):
    """In a new environment of links to these packages, with no GPU and an empty home."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    links = {file.parts[0]: own.locate_file(file.parts[0]) for own in with_dependencies(names) for file in own.files}
    for name in links.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(links[name])
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    # It starts two more Pythons, and is a slow test of its own.
    environment["PYTEST_ADDOPTS"] = "--deselect tests/models/test_cuda.py::test_the_ddp_example"
    command = [folder / "bin" / "python", SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, timeout=600)


@pytest.mark.slow
def test_every_part_runs_on_the_cpu_and_the_summary_says_what_was_skipped(tmp_path):
    result = run_with_only(COMMAND["NEEDED"], tmp_path, "--tiny")
    assert result.returncode == 0, result.stdout + result.stderr
    summary = result.stdout.partition("## Summary")[2]
    assert re.findall(r"^(\w+): passed", summary, re.MULTILINE) == ["benchmark", "batches", "training"]
    assert set(re.findall(r"^SKIPPED .* needs (.*)", summary, re.MULTILINE)) == {"PyAV", "megatron-core"}
    for loader in ("mimo-loader", "DataLoader"):
        assert f"from {loader} equal the stock" in summary and summary.count(f"\n| {loader} |") == 2


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    result = run_with_only(COMMAND["NEEDED"], tmp_path)
    assert result.returncode == 1 and "no GPU here" in result.stderr and "##" not in result.stdout


def test_missing_packages_are_named(tmp_path):
    result = run_with_only(["pytest"], tmp_path)
    assert result.returncode == 1 and re.search("without torch, .*simplejpeg", result.stderr)


def test_a_part_that_fails_or_hangs_leaves_the_others_their_results(capsys):
    scripts = {"hangs": ("import time; time.sleep(600)", 0), "fails": ("1 / 0", 300), "works": ("print('| 1 |')", 300)}
    parts = {name: (["-c", script], deadline) for name, (script, deadline) in scripts.items()}
    assert COMMAND["run_all"](parts, time.monotonic()) == 1
    summary = capsys.readouterr().out.partition("## Summary")[2]
    for line in ("hangs: ran out of time", "fails: failed", "ZeroDivisionError", "works: passed", "| 1 |"):
        assert line in summary
