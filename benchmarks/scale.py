"""Costs that must grow no faster than the work, each at its usual size and at ten times that."""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import common
from mimo_loader import Layout, MimoLoader, WorkerConfig
from mimo_loader.index import build, scan, store
from mimo_loader.plan.entries import BlendEntry, Costs
from mimo_loader.plan.history import Stream
from mimo_loader.plan.schedule import Schedule
from support import processors, workload
from support.loading import ONE, config, one, take


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def megabytes(action):
    """The peak of a process that does it, above where that process began."""
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    action()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def spelt_tokens(folder, count):
    row = {"question": "Q", "answer": "<|im_end|>" * count}
    return timed(lambda: one(row, processor=folder, seq_length=20 * count))


def long_row(folder, characters):
    row = {"question": "Q", "answer": "Some more words. " * (characters // 17)}
    return megabytes(lambda: one(row, processor=folder, dataset={"overlong": "truncate"}))


def transparent_png(folder, pixels):
    path = f"{folder}/{pixels}.png"
    side = int(pixels**0.5)
    in_a_process(_write_png, path, side)
    return megabytes(lambda: one({"image": path, "caption": "C"}, processor=folder))


def _write_png(path, side):
    Image.new("P", (side, side)).save(path, transparency=0, bits=1)


def _packed_blend(datasets, rows=1_000_000):
    lengths, each = np.minimum(workload.costs(rows, 1)[1], 8192), rows // datasets
    settings = config(micro_batch_size=8, global_batch_size=4096, packing="full", seq_length=8192)
    entries = [BlendEntry(each, number, number * each) for number in range(datasets)]
    return Schedule.new(Stream.of(settings, entries, [1], Costs(Layout.data_parallel(1), [], lengths.__getitem__)))


def global_batch(folder, datasets):
    steps = _packed_blend(datasets).steps()
    return timed(lambda: sum(1 for _ in itertools.islice(steps, 20 * 512))) / 20


def epoch_length(folder, datasets):
    return timed(_packed_blend(datasets).__len__)


def indexing(folder, datasets):
    with tempfile.TemporaryDirectory() as data:
        paths = [common.write_rows(f"{data}/{n}.jsonl", [{"question": n, "answer": "A"}] * 6) for n in range(datasets)]
        workers = WorkerConfig(kind="process", start_method="fork")
        settings = config(dataset=[{"path": path} for path in paths], use_index=True, cache_dir=data, workers=workers)
        return timed(lambda: MimoLoader(settings, ONE))


def warm_start(folder, rows):
    """The index is written from made-up measures, since measuring ten million rows takes most of an hour."""

    def write(reader, scanner, kept, settings, keys, index):
        text, media = np.zeros(rows // 10, scan.TEXT_MEASURES), np.zeros(rows // 10, scan.MEDIA_MEASURES)
        text["tokens"] = one({"question": "Q", "answer": "A"}).num_tokens
        store.write_index(index, [scan.Measures(text, {"images": media})] * 10, [])

    with tempfile.TemporaryDirectory() as data:
        Path(data, "a.jsonl").write_bytes(b'{"question": "Q", "answer": "A"}\n' * rows)
        settings, build._build = config(f"{data}/a.jsonl", use_index=True, cache_dir=data), write
        MimoLoader(settings, ONE)
        return timed(lambda: take(MimoLoader(settings, ONE), 1))


CASES = {
    "seconds for a row of N spelt-out `<\\|im_end\\|>`": (spelt_tokens, 10_000, 100_000),
    "MB to keep 2,048 tokens of a row of N characters": (long_row, 400_000, 4_000_000),
    "MB for a transparent PNG of N pixels": (transparent_png, 12_100_000, 121_000_000),
    "seconds to plan 4,096 packs, from 1M rows in N datasets": (global_batch, 1, 20, 200),
    "seconds for `len()` of that epoch": (epoch_length, 1, 20, 200),
    "seconds to index N tiny datasets on processes": (indexing, 20, 200),
    "seconds to the first batch of N indexed rows, warm": (warm_start, 1_000_000, 10_000_000),
}


def in_a_process(function, *arguments):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(function(*arguments)))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = []
    torch.set_num_threads(1)  # its threads would not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        processors.qwen().save_pretrained(folder)
        for processor in ({}, {"processor": folder}):  # so that no case pays for loading them
            one({"question": "<|im_end|>", "answer": "A"}, **processor)
        for name, (case, *sizes) in CASES.items():
            found = [in_a_process(case, folder, size) for size in sizes]
            cells = "; ".join(
                f"{size:,}: {value:,.{0 if value > 20 else 2}f}" for size, value in zip(sizes, found, strict=True)
            )
            table.append([name, cells, f"{found[-1] / found[0]:.1f}"])
    print(common.hardware())
    common.show(["cost", "by N", "last over first"], table)
