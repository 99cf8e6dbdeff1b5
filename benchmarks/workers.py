"""Threads beside processes: how much each slows a training loop that is busy in Python, and a soak with kills."""

import argparse
import itertools
import multiprocessing
import tempfile
import time
import zlib
from pathlib import Path

import torch

import common
import measure
from mimo_loader import MimoLoader, WorkerConfig
from support import loading, processors

KINDS = {"thread": {}, "process": {"kind": "process", "start_method": "fork"}}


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


def busy_loop(path):
    table, count = [], 8_000_000
    with tempfile.TemporaryDirectory() as folder:
        processors.qwen().save_pretrained(folder)
        for finish, step, (kind, options) in itertools.product((True, False), (spin, launch_kernels), KINDS.items()):
            config = loading.config(path, processor=folder, workers=WorkerConfig(num_workers=1, **options))
            ratios, alone = [], []
            with MimoLoader(config, loading.layout(1, 1), 0) as loader:
                if not finish:
                    common.leave_out_finishing(loader)
                batches = loader.stream()
                for _ in range(5):
                    next(batches)
                    time.sleep(1)  # the prefetch is now full, and the workers idle
                    alone.append(timed(lambda step=step: [step(count) for _ in range(8)]))
                    next(batches)
                    loaded = timed(lambda step=step, b=batches: [(next(b), step(count)) for _ in range(8)])
                    ratios.append(100 * (loaded / alone[-1] - 1))
            step_time = f"{step.__name__}, {125 * min(alone):.0f} ms"
            table.append([step_time, "on the CPU" if finish else "left out", kind, common.spread(ratios, 0)])
    common.show(["training step", "finishing", "worker", "slower by, %"], table)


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
        rows = [["processes, killed", *run(path, KINDS["process"], samples // 20 // kills)]]
        rows.append(["inline", *run(path, {"num_workers": 0}, 0)])
    common.show(["workers", "checksum", "restarts", "memory and descriptors at 10%", "at 50%", "at 100%"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset for the busy loop; without it, the soak runs")
    torch.set_num_threads(1)
    print(common.hardware())
    if data := parser.parse_args().data:
        busy_loop(data)
    else:
        soak()
