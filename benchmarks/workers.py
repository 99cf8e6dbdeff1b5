"""Threads beside processes: how long each holds up a training loop that is busy in Python."""

import gc
import itertools
import time

import torch

import common
from mimo_loader import WorkerConfig
from mimo_loader.cli import demo
from support import loading, processors

KINDS = {"processes (default)": "auto", "threads": "thread"}


def pure_python(count):
    for _ in range(count):
        pass


def torch_calls(count):
    """Many small ones, as a GPU trainer makes. Each gives up the GIL and must get it back."""
    tensor = torch.zeros(8)
    for _ in range(count // 100):
        tensor.add_(1)


def cpu_seconds(step, count):
    began = time.thread_time()
    step(count)
    return time.thread_time() - began


def time_lost(batches, length, step, count):
    """The time in which the trainer made no step, in percent of the CPU time of its `length` steps."""
    began = time.perf_counter()
    stepping = sum(cpu_seconds(step, count) for _ in itertools.islice(batches, length))
    return 100 * ((time.perf_counter() - began) / stepping - 1)


def main(args, folder):
    rows, runs, length, seconds = (6, 1, 1, 0.001) if args.tiny else (240, 5, 10, 0.17)
    path, table = common.write_rows(folder / "rows.jsonl", common.image_rows(args, folder, rows)), []
    processor = demo.processor(None) if args.tiny else processors.qwen()
    steps = {"pure Python": pure_python, "small torch calls": torch_calls}
    for finish, (name, step) in itertools.product((False, True), steps.items()):
        count = round(1e6 * seconds / min(cpu_seconds(step, 1_000_000) for _ in range(5)))
        table.append([name, "on the CPU" if finish else "left out"])
        for kind in KINDS.values():
            config = loading.config(path, processor=processor, seq_length=16384, workers=WorkerConfig(kind=kind))
            with common.fresh_loader(config, loading.layout(1, 1), finish=finish) as loader:
                batches = loader.stream()
                time_lost(batches, length, step, count)  # every worker has now started
                gc.freeze()  # a full collection would count as time lost
                table[-1].append(common.spread([time_lost(batches, length, step, count) for _ in range(runs)]))
    common.show(["training step", "finishing", *(f"time lost with {name}, %" for name in KINDS)], table)


if __name__ == "__main__":
    common.run(main, __doc__, common.DATA)
