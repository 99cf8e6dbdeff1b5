"""Runs the other files of this folder, which need Ray or an S3 client, inside a loopback-only network."""

import importlib.util
import subprocess

import pytest

from support import namespace, servers
from support.ranks import TESTS

pytestmark = pytest.mark.slow


def run(name):
    if not namespace.available():
        pytest.skip("needs a loopback-only network namespace (unshare -rn)")
    command = namespace.command("-m", "pytest", "-q", "--durations=5", TESTS / "isolated" / name)
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


def test_object_storage():
    if not servers.WEED or not importlib.util.find_spec("s3fs"):
        pytest.skip("needs the extra `s3` and SeaweedFS (`weed`, from conda-forge), which .ci/run installs")
    run("storage.py")


def test_the_ray_service():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra `ray`")
    run("service.py")
