"""Runs one loader in a fresh process, and measures that process with all of its children."""

import contextlib
import gc
import itertools
import multiprocessing
import re
import time
from pathlib import Path

import psutil

import peers

_WARM_UP, _WATCHED = 2, 2  # batches
_POLL = 0.01  # seconds


def family(pid=None):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(processes):
    """From each process's own clock, which is finer than the 10 ms ticks in /proc."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~process.pid << 3) | 2)  # Linux's id of a process's CPU clock
    return total


def settle(processes, quiet):
    """Wait until the prefetch is full and the workers rest for `quiet` seconds; give the CPU clock and time then.

    Between two such moments a loader makes just as many batches as were drawn. Without them, the batches that it
    made ahead would be free.
    """
    stopped = last = cpu_seconds(processes), time.perf_counter()
    while last[1] - stopped[1] < quiet:
        time.sleep(_POLL)
        now = cpu_seconds(processes), time.perf_counter()
        if now[0] - last[0] > (now[1] - last[1]) / 5:
            stopped = now
        last = now
    return stopped


def memory(processes):
    """Proportional set size, which counts shared pages once; and the machine's shared memory, mapped or not.

    A DataLoader's batches wait in shared memory that no process has touched, which is in nobody's set size.
    """
    total = _bytes_of("/proc/meminfo")["Shmem"]
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            own = _bytes_of(f"/proc/{process.pid}/smaps_rollup")
            total += own["Pss"] - own["Pss_Shmem"]
    return total


def _bytes_of(path):
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", Path(path).read_text())}


def measure(loader, job, batches, quiet, **options):
    """CPU ms a sample, samples a second, MB above an idle process, and seconds to the first batch."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(theirs, loader, job, batches, quiet, options))
    gc.freeze()  # a full collection would copy this process's pages, and cost as much as many samples
    process.start()
    theirs.close()
    ours.recv()
    # Reading a process's memory slows it, so that is done over a few more batches, after the timed ones.
    idle = peak = memory(family())  # with this process, so that pages shared with it add nothing
    ours.send(None)
    result = ours.recv()
    while not ours.poll(0.1):
        peak = max(peak, memory(family()))
    ours.recv()
    peak = max(peak, memory(family()))
    ours.send(None)
    ours.recv()  # fails if the output was wrong
    process.join()
    return {**result, "memory": (peak - idle) / 1e6}


def _run(connection, loader, job, count, quiet, options):
    multiprocessing.set_start_method("fork", force=True)
    connection.send(None)
    connection.recv()
    began = time.perf_counter()
    batches = loader(job, **options)
    next(batches)
    first = time.perf_counter() - began
    for _ in range(_WARM_UP - 1):
        next(batches)
    processes, samples = family(), 0
    settle(processes, quiet)
    cpu, began = cpu_seconds(processes), time.perf_counter()
    for last in itertools.islice(batches, count):
        samples += len(last[0])
    spent, ended = settle(processes, quiet)
    cpu, wall = spent - cpu, ended - began
    connection.send({"cpu": 1e3 * cpu / samples, "rate": samples / wall, "first": first, "samples": samples})
    for _ in range(_WATCHED):
        next(batches)
    settle(processes, quiet)  # the peak comes while those are replaced
    connection.send(None)
    connection.recv()
    batches.close()
    if last[1]:
        peers.check(job, *last)
    connection.send(None)
