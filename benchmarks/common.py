"""What the benchmarks share. Importing it makes the tests' `support` package importable."""

import argparse
import gc
import itertools
import json
import logging
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mimo_loader import LoaderConfig, MimoLoader
from mimo_loader.batch.sample import SampleReader
from mimo_loader.cli.console import quieten
from mimo_loader.models.processor import _loaded

ROOT = Path(__file__).resolve().parent.parent
OURS, OTHERS = "#1b6fd1", "#9aa3b2"
DATA = "a dataset of images that the loader can read; without it, photographs are generated"

sys.path.insert(0, str(ROOT / "tests"))
quieten()
logging.getLogger("mimo_loader").setLevel(logging.ERROR)


def run(main, description, data=None, chart=False):
    """Call `main(args, folder)` with an empty folder, which also holds the cache. `data` is the help of --data."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs; the figures mean nothing")
    if data:
        parser.add_argument("--data", type=os.path.abspath, help=data)
    if chart:
        parser.add_argument("--chart", action="store_true", help="redraw the chart in docs/img")
    args = parser.parse_args()
    torch.set_num_threads(1)  # as torchrun has it
    print(hardware(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIMO_LOADER_CACHE"] = f"{folder}/cache"
        main(args, Path(folder))


def hardware():
    info = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in info if "model name" in line), platform.machine())
    return f"{os.cpu_count()} cores of {name}, Python {platform.python_version()}, torch {torch.__version__}"


# Inputs


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def photograph(size, seed=0):
    """Noise whose detail compresses about as a camera's does."""
    random, image = np.random.default_rng(seed), Image.new("RGB", (4, 4), "grey")
    for scale, weight in ((200, 0.9), (24, 0.3), (3, 0.12)):
        layer = Image.fromarray(random.integers(0, 256, (size[1] // scale + 1, size[0] // scale + 1, 3), np.uint8))
        image = Image.blend(image.resize(layer.size), layer, weight)
    return image.resize(size)


def photographs(folder, count, tiny=False):
    """Rows with generated JPEGs from 0.3 to 12 megapixels."""
    rows, areas = [], np.geomspace(0.3e6, 12e6, count) / (100 if tiny else 1)
    for number, pixels in enumerate(np.random.default_rng(0).permutation(areas)):
        size = (round((pixels * 4 / 3) ** 0.5), round((pixels * 3 / 4) ** 0.5))[:: 1 if number % 3 else -1]
        path = f"{folder}/photograph-{number}.jpg"
        photograph(size, number).save(path, quality=90)
        rows.append({"image": path, "question": "What is in this photograph?", "answer": "Noise."})
    return rows


def image_rows(args, folder, count):
    """The first image, question and answer of rows that are spread over --data. Each image gets its own file."""
    path = args.data or write_rows(folder / "photographs.jsonl", photographs(folder, 12, args.tiny))
    dataset, rows = SampleReader(LoaderConfig(dataset={"path": path}, micro_batch_size=1)).catalog.datasets[0], []
    for step in range(count):
        number = step * dataset.rows // count
        chat, file = dataset.conversation(dataset.stored.get(number)), folder / f"image-{step}.jpg"
        turns = [turn["content"] for turn in chat.messages if turn["role"] != "system"]
        question, answer = ("".join(part.get("text", "") for part in turn) for turn in turns[:2])
        if chat.media:
            file.write_bytes(dataset.find(number, chat.media[0]).read())
            rows.append({"image": str(file), "question": question, "answer": answer})
    if not rows:
        sys.exit(f"No row that was read from {path} has an image; give --data a dataset of images.")
    return (rows * count)[:count]


def in_unique_sizes(rows, folder):
    """The rows with each image cut, by a few pixels, to a size that no other has, so that no cache helps."""
    sizes, made = set(), []
    for number, row in enumerate(rows):
        image, path = Image.open(row["image"]).convert("RGB"), f"{folder}/cut-{number}.jpg"
        cuts = ((image.width - cut % 16, image.height - cut // 16) for cut in itertools.count())
        sizes.add(size := next(size for size in cuts if size not in sizes))
        image.crop((0, 0, *size)).save(path, quality=90)
        made.append({**row, "image": path})
    return made


# Measuring


def adapters(loader):
    return loader._source.reader.processor.family.adapters


def fresh_loader(config, layout, rank=0, finish=True):
    """Without `finish`, it leaves out the step that a GPU host does on its device."""
    _loaded.clear()  # or loaders would share their adapters, and the sizes that those have met
    loader = MimoLoader(config, layout, rank)
    if not finish:
        for adapter in adapters(loader).values():
            adapter.finish = lambda joined, device: {}
    return loader


def in_turns(ways, runs, samples, calls=1, seconds=0):
    """Each way's CPU ms a sample in every run, and its last result. A call of a way makes `samples` samples.

    A run has `calls` calls, and more until `seconds` are over. One more run comes first, to warm up. The ways take
    turns, so that a slow spell of the machine falls on all alike.
    """
    times, last = {name: [] for name in ways}, {}
    for number in range(1 + runs):
        for name, way in ways.items():
            began, count = time.process_time(), 0
            while count < calls or time.process_time() - began < seconds:
                last[name], count = way(), count + 1
            times[name].append(1e3 * (time.process_time() - began) / (count * samples))
        if number == 0:
            gc.collect()
            gc.freeze()  # as in a worker process; one full collection would cost as much as 200 samples
    gc.unfreeze()
    return {name: np.array(own[1:]) for name, own in times.items()}, last


def in_fork(function, *arguments):
    """The result from a new process, which has this one's imports and leaves nothing in this one's memory."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=lambda: theirs.send(function(*arguments)))
    gc.freeze()  # a full collection, which may fall into any measurement, would cost more than some of them
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def require_equal(name, own, expected):
    if not torch.equal(own, expected):
        raise AssertionError(f"{name} differs from the stock processor's")


# Results


def show(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def median(values, digits=1):
    return f"{statistics.median(values):,.{digits}f}"


def spread(values, digits=1):
    return f"{median(values, digits)} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def figure(*shape, **options):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "font.size": 10})
    return pyplot.subplots(*shape, layout="constrained", **options)


def save_figure(picture, name, args):
    """It is drawn even without --chart, so that the tests run that code."""
    picture.savefig(ROOT / "docs" / "img" / f"{name}.png" if args.chart else os.devnull, format="png", dpi=110)
