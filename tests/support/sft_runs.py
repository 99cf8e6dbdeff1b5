"""Runs of mimo-sft that are compared, or killed."""

import json

import psutil
import pytest

from support.ranks import alive, column, read_log, start_sft, wait_until

PIPELINE = "--component images=dp=1 --component language=pp=2,dp=2"


SMALL = "--component images=dp=1 --component language=dp=1"


def assert_same_run(log, expected):
    assert column(log, "sample_ids") == column(expected, "sample_ids")
    assert column(log, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


def killed_run(flags, folder):
    """Start a real command, and SIGKILL it soon after its first checkpoint."""
    with start_sft(f"{flags} --checkpoint-dir {folder} --checkpoint-interval 3", folder.with_suffix(".log")) as job:
        wait_until(lambda: len(read_log(folder.with_suffix(".log"))) >= 5 or job.poll() is not None)
        ranks = psutil.Process(job.pid).children(recursive=True)
        job.kill()
    wait_until(lambda: not alive(ranks), 30)
    return json.loads((folder / "latest.json").read_text())["iteration"]
