"""Time and memory to the first batch, and ids a second after it, beside Megatron-Bridge's sampler."""

import itertools
import resource
import time

import common
from mimo_loader import CanonicalGroupBatchSampler
from support import oracles

MICRO_BATCH = 96


def measure(name, rows, position, count):
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if name == "mimo-loader":
        batches = iter(CanonicalGroupBatchSampler(rows, MICRO_BATCH, (2, 3), 2, 0, consumed_samples=position))
    else:
        batches = iter(oracles.bridge_sampler(rows, MICRO_BATCH, (2, 3), 2, 0, position))
    next(batches)
    first, began = time.perf_counter() - began, time.perf_counter()
    drawn = sum(map(len, itertools.islice(batches, count)))
    rate = drawn / (time.perf_counter() - began)
    return 1e3 * first, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3, rate / 1e6


def main(args, folder):
    oracles.bridge_module("megatron_mimo.canonical_sampler")  # imports are not counted
    fewer, runs, count = (10**4, 1, 10) if args.tiny else (10**8, 3, 100_000)
    table = []
    for name, rows, position in [
        ("Megatron-Bridge", fewer, 0),
        ("mimo-loader", fewer, 0),
        ("mimo-loader", 10**12, 0),
        ("mimo-loader", 10**12, 96 * 10**13 + 96 * 10**9),
    ]:
        found = [common.in_fork(measure, name, rows, position, count) for _ in range(runs)]
        cells = map(common.spread, zip(*found, strict=True))
        table.append([name, f"{rows:.0e}", f"{position:.0e}" if position else 0, *cells])
    common.show(["sampler", "samples", "position", "first batch, ms", "peak MB", "million ids a second"], table)


if __name__ == "__main__":
    common.run(main, __doc__)
