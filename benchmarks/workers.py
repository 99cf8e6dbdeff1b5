"""Threads beside processes: how much each slows a training loop that is busy in Python, and a soak with kills."""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import tempfile
import time
import zlib
from pathlib import Path

import torch

import common
import measure
from mimo_loader import MimoLoader, WorkerConfig
from mimo_loader.models.processor import _loaded
from support import families, loading, processors

KINDS = {"default": {}, "threads": {"kind": "thread"}}
STEPS = 10  # in one timed stretch


def spin(count):
    for _ in range(count):
        pass


def launch_kernels(count):
    """Many small torch calls, as a GPU trainer makes. Each gives up the GIL and must get it back."""
    tensor = torch.zeros(8)
    for _ in range(count // 100):
        tensor.add_(1)


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def slowdowns(batches, step, repeats):
    """In percent, by two measures.

    The first compares a stretch with batches to the two without that stand around it, and has the machine's noise.
    The second is the time in which the trainer made no step, for whatever reason, over its steps' own CPU time.
    """
    count = round(1e6 * 0.17 / min(timed(step, 1_000_000) for _ in range(5)))

    def alone():
        time.sleep(0.2)  # the prefetch is now full, and the workers idle
        return timed(lambda: [step(count) for _ in range(STEPS)])

    def loaded(steps):
        nonlocal batch, stepping
        stepping = 0
        for _ in range(steps):
            batch, began = next(batches), time.thread_time()
            step(count)
            stepping += time.thread_time() - began

    batch = stepping = None
    loaded(STEPS)  # every worker has now started
    gc.collect()
    before = alone()
    for _ in range(repeats):
        loaded(2)  # so that the prefetch is no fuller than this loop leaves it
        with_batches, after = timed(loaded, STEPS), alone()
        yield 100 * (2 * with_batches / (before + after) - 1), 100 * (with_batches / stepping - 1)
        before = after


def mean_and_error(values):
    return f"{statistics.mean(values):.1f} ± {2 * statistics.stdev(values) / len(values) ** 0.5:.1f}"


def busy_loop(path, family, repeats):
    table = []
    with tempfile.TemporaryDirectory() as folder:
        families.NINE.get(family, processors.qwen)().save_pretrained(folder)
        for finish, step, (kind, options) in itertools.product((False, True), (spin, launch_kernels), KINDS.items()):
            config = loading.config(path, processor=folder, seq_length=16384, workers=WorkerConfig(**options))
            _loaded.clear()
            with MimoLoader(config, loading.layout(1, 1), 0) as loader:
                if not finish:
                    common.leave_out_finishing(loader)
                found = list(slowdowns(loader.stream(), step, repeats))
            cells = map(mean_and_error, zip(*found, strict=True))
            table.append([step.__name__, "on the CPU" if finish else "left out", kind, *cells])
    common.show(["training step", "finishing", "workers", "slower by, %", "time not stepping, %"], table)


def soak(samples=100_000, kills=20):
    def run(path, options, kill_every):
        checksum, notes = 0, []
        with MimoLoader(
            loading.config(path, micro_batch_size=20, workers=WorkerConfig(**options)), loading.ONE
        ) as loader:
            for number, batch in enumerate(itertools.islice(loader.stream(), samples // 20)):
                for tensor in (batch["input_ids"], batch["labels"], loading.pixels(batch)["hidden_states"]):
                    checksum = zlib.crc32(tensor.numpy().data, checksum)
                if kill_every and number % kill_every == kill_every // 2:
                    multiprocessing.active_children()[0].kill()
                if number in (samples // 200 - 1, samples // 40 - 1, samples // 20 - 1):
                    processes = measure.family()
                    notes.append(f"{measure.memory(processes) / 1e6:.0f} MB, {sum(p.num_fds() for p in processes)}")
            return [f"{checksum:08x}", loader.stats()["worker_restarts"], *notes]

    with tempfile.TemporaryDirectory() as folder:
        path = loading.write_jsonl(Path(folder), loading.rows(997, [1], (56, 56)))
        rows = [["processes, killed", *run(path, KINDS["default"], samples // 20 // kills)]]
        rows.append(["inline", *run(path, {"num_workers": 0}, 0)])
    common.show(["workers", "checksum", "restarts", "memory and descriptors at 10%", "at 50%", "at 100%"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset for the busy loop; without it, the soak runs")
    parser.add_argument("--family", default="Qwen-VL", choices=["Qwen-VL", *families.NINE])
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(common.hardware())
    if args.data:
        busy_loop(args.data, args.family, args.repeats)
    else:
        soak()
