"""Threads beside processes: how much each slows a training loop that is busy in Python, and a soak with kills."""

import argparse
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
from mimo_loader.prepare.processor import _loaded
from support import families, loading, processors

KINDS = {"default": {}, "threads": {"kind": "thread"}}
STEPS = 4  # in one timed stretch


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
    """In percent. Each stretch with batches stands between two without, so that the machine's drift cancels."""
    count = round(1e6 * 0.17 / min(timed(step, 1_000_000) for _ in range(5)))

    def alone():
        time.sleep(0.5)  # the prefetch is now full, and the workers idle
        return timed(lambda: [step(count) for _ in range(STEPS)])

    def loaded():
        nonlocal batch
        for _ in range(STEPS):
            batch = next(batches)
            step(count)

    batch, before = next(batches), alone()
    for _ in range(repeats):
        loaded()  # so that the prefetch is no fuller than this loop leaves it
        with_batches, after = timed(loaded), alone()
        yield 100 * (2 * with_batches / (before + after) - 1)
        before = after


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
            low, middle, high = statistics.quantiles(found, n=4)
            cell = f"{middle:.0f} ({low:.0f} to {high:.0f})"
            table.append([step.__name__, "on the CPU" if finish else "left out", kind, cell])
    common.show(["training step", "finishing", "workers", "slower by, % (quartiles)"], table)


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
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(common.hardware())
    if args.data:
        busy_loop(args.data, args.family, args.repeats)
    else:
        soak()
