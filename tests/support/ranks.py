"""Runs real processes: gloo ranks, scripts and the recipe."""

import importlib.metadata
import importlib.util
import json
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest

from mimo_loader.layout import DIMENSIONS

HAS_MEGATRON = bool(importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core"))
HAS_BRIDGE = HAS_MEGATRON and any(importlib.metadata.distributions(name="megatron-bridge"))
needs_megatron = pytest.mark.megatron  # conftest.py skips these where it is missing
TESTS = Path(__file__).parents[1]
_PATHS = [str(TESTS), str(TESTS.parent / "examples"), os.environ.get("PYTHONPATH")]  # which may name a worktree
ENVIRONMENT = {"PYTHONPATH": ":".join(filter(None, _PATHS)), "GLOO_SOCKET_IFNAME": "lo"}


def fork_server():
    """Ranks forked from it share one import of the heavy libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    # The server does not get this process's path, and passes over a module that it cannot import.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
        multiprocessing.forkserver.ensure_running()
    return context


def on_ranks(size, function, *arguments):
    """Each rank's result of `function(rank, *arguments)`, inside a gloo process group."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, folder, dict(os.environ), function, arguments)
        ranks = [fork_server().Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        try:
            wait_until(lambda: all(p.exitcode == 0 for p in ranks) or any(p.exitcode for p in ranks), 240)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = sorted(Path(folder).glob("*.error"), key=os.path.getmtime)
        assert not errors, errors[0].read_text()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def _rank(rank, size, folder, environment, function, arguments):
    import torch.distributed as dist

    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(rank, *arguments)))
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def python(*arguments, check=True, **options):
    environment = {**os.environ, **ENVIRONMENT}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def read_log(path, key="loss"):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [record for record in map(json.loads, lines) if key in record]


def sft(flags, key="loss"):
    """Run `mimo-sft` with its ranks forked from this process's fork server, and give its log."""
    from mimo_bridge.sft.launch import launch
    from mimo_bridge.sft.main import read_run

    fork_server()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        launch(read_run([*flags.split(), "--log-file", f"{folder}/log"]))
        return read_log(f"{folder}/log", key)


def start_sft(flags, log):
    command = [sys.executable, "-m", "mimo_bridge.sft.main", *flags.split(), "--log-file", str(log)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def column(log, key):
    return [record[key] for record in log]


def alive(processes):
    import psutil

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def grid(shape, names=DIMENSIONS, offset=0):
    from megatron.core.hyper_comm_grid import HyperCommGrid

    return HyperCommGrid(list(shape), list(names), offset)
