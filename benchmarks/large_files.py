"""Start-up time and memory as a JSON Lines file grows, beside a list of its rows in memory."""

import argparse
import json
import multiprocessing
import tempfile
import time

import psutil

import common
from mimo_loader import DatasetConfig, LoaderConfig, MimoLoader, WorkerConfig
from mimo_loader.cli import demo
from support.loading import ONE


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def run(path, cache, samples, as_list=False):
    """Seconds to the first batch, and MB above the start then, after a tenth of the samples, and at the end."""
    before, began = megabytes(), time.perf_counter()
    with open(path) as file:
        source = list(map(json.loads, file)) if as_list else None
    config = LoaderConfig(
        dataset=DatasetConfig(path=path),
        processor=demo.processor(None),
        micro_batch_size=100,
        cache_dir=cache,
        workers=WorkerConfig(num_workers=4, kind="thread"),
    )
    with MimoLoader(config, ONE, source=source) as loader:
        batches, sizes = loader.stream(), []
        for number in range(1, samples // 100 + 1):
            next(batches)
            if number == 1:
                first = time.perf_counter() - began
            if number in (1, samples // 1000, samples // 100):
                sizes.append(f"{megabytes() - before:.0f}")
    return [f"{first:.2f}", *sizes, "", ""][:4]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    table = []
    with tempfile.TemporaryDirectory() as folder:
        run(common.write_rows(f"{folder}/warm.jsonl", [{"question": "Q", "answer": "A"}] * 100), folder, 100)
        for size in parser.parse_args().sizes:
            rows = ({"question": f"What is {n} and {n}?", "answer": 2 * n, "notes": "x" * 200} for n in range(size))
            path = common.write_rows(f"{folder}/{size}.jsonl", rows)
            for name, arguments in {"cold": (100,), "warm": (size,), "rows in a list": (100, True)}.items():
                with multiprocessing.get_context("fork").Pool(1) as pool:  # imports and the processor are loaded
                    table.append([f"{size:,}", name, *pool.apply(run, (path, folder, *arguments))])
    print(common.hardware())
    common.show(["rows", "start", "first batch, s", "MB then", "after 10% of an epoch", "after all of it"], table)


if __name__ == "__main__":
    main()
