"""Time and memory to the first batch, and ids a second after it, beside Megatron-Bridge's sampler."""

import itertools
import multiprocessing
import resource
import time

import common
from mimo_loader import CanonicalGroupBatchSampler
from support import oracles

MICRO_BATCH = 96


def run(name, rows, position):
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if name == "mimo-loader":
        batches = iter(CanonicalGroupBatchSampler(rows, MICRO_BATCH, (2, 3), 2, 0, consumed_samples=position))
    else:
        batches = iter(oracles.bridge_sampler(rows, MICRO_BATCH, (2, 3), 2, 0, position))
    next(batches)
    first, began = time.perf_counter() - began, time.perf_counter()
    drawn = sum(map(len, itertools.islice(batches, 100_000)))
    rate = drawn / (time.perf_counter() - began)
    return 1e3 * first, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3, rate / 1e6


def main():
    oracles.bridge_module("megatron_mimo.canonical_sampler")  # imports are not counted
    table = []
    for name, rows, position in [
        ("Megatron-Bridge", 10**8, 0),
        ("mimo-loader", 10**8, 0),
        ("mimo-loader", 10**12, 0),
        ("mimo-loader", 10**12, 96 * 10**13 + 96 * 10**9),
    ]:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            runs = pool.starmap(run, [(name, rows, position)] * 3, chunksize=1)
        table.append([name, f"{rows:.0e}", f"{position:.0e}", *map(common.spread, zip(*runs, strict=True))])
    print(common.hardware())
    common.show(["sampler", "samples", "position", "first batch, ms", "peak MB", "million ids a second"], table)


if __name__ == "__main__":
    main()
