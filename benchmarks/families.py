"""Model families beside their own processors, on images that all differ in size."""

import argparse
import gc
import itertools
import pickle
import statistics
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import common
import measure
import peers
from mimo_loader.device import tensors_in
from mimo_loader.sample_source.task import BatchTask
from support import families, processors

SAMPLES = 24  # in a run; no run meets a size that an earlier one has met
WARM_UP = 12
FAMILIES = {**families.NINE, "Qwen-VL": processors.qwen, "SmolVLM": processors.smolvlm}


def cropped(rows, folder, count):
    """Rows whose images are cut, by a few pixels, to sizes that no other has."""
    sizes, made = set(), []
    for number, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
        image = Image.open(row["image"]).convert("RGB")
        cuts = ((image.width - cut % 16, image.height - cut // 16) for cut in itertools.count())
        sizes.add(size := next(size for size in cuts if size not in sizes))
        image.crop((0, 0, *size)).save(folder / f"{number}.jpg", quality=90)
        made.append({**row, "image": str(folder / f"{number}.jpg")})
    return made


def timed(batches):
    """CPU ms a sample, and the last batch."""
    began = time.process_time()
    for _ in range(SAMPLES // peers.BATCH):
        last = next(batches)
    return 1e3 * (time.process_time() - began) / SAMPLES, last


def rate(job, workers, kind):
    """Samples a second before finishing, which a GPU host leaves to its device."""
    batches, count = peers.ours(job, workers, kind, finish=False), 4 * SAMPLES
    next(batches)
    processes = measure.family()
    measure.settle(processes)
    began = time.perf_counter()
    list(itertools.islice(batches, count // peers.BATCH))
    seconds = measure.settle(processes)[1] - began
    batches.close()
    return count / seconds


def share_of_bytes(job):
    """What a worker sends, over the finished batch in float32."""
    sent, run = [], BatchTask.run
    BatchTask.run = lambda *arguments: (arrays := run(*arguments), sent.append(len(pickle.dumps(arrays))))[0]
    fields = next(peers.ours(job, 0))[1]
    BatchTask.run = run
    return sent[0] / sum(tensor.nbytes for tensor in tensors_in(fields))


def compare(job, repeats):
    loaders = {
        "stock": peers.data_loader(job, 0),
        "language": peers.ours(job, 0, rank=1),
        "unfinished": peers.ours(job, 0, finish=False),
        "finished": peers.ours(job, 0),
    }
    cpu = {name: [] for name in loaders}
    for batches in loaders.values():
        list(itertools.islice(batches, WARM_UP // peers.BATCH))
    gc.collect()
    gc.freeze()  # as in a worker process; one full collection would cost as much as 200 samples
    for _ in range(repeats):  # in turn, so that a slow spell of the machine falls on all alike
        for name, batches in loaders.items():
            milliseconds, last = timed(batches)
            cpu[name].append(milliseconds)
    peers.check(job, *last)
    cells = [f"{statistics.median(cpu['stock']):.1f}"]
    for name in ("language", "unfinished", "finished"):
        ratios = [stock / own for stock, own in zip(cpu["stock"], cpu[name], strict=True)]
        cells.append(common.spread(ratios, 0 if name == "language" else 1))
    scaling = [[rate(job, 2, kind) / rate(job, 1, kind) for _ in range(3)] for kind in ("thread", "process")]
    gc.unfreeze()
    return [*cells, f"{share_of_bytes(job):.2f}", *map(common.spread, scaling)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="VQA-RAD's folder")
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(common.hardware(), end="\n\n")
    table = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = cropped(common.vqa_rad(args.data)[::13], folder, WARM_UP + args.repeats * SAMPLES)
        common.write_rows(folder / "rows.jsonl", rows)
        for name in args.families:
            FAMILIES[name]().save_pretrained(folder / name)
            table.append([name, *compare(peers.Job(folder, str(folder / name), rows), args.repeats)])
    ratios = ["language rank", "encoder rank before finishing", "encoder rank in all"]
    scaling = ["2 threads over 1", "2 processes over 1"]
    common.show(["family", "processor, CPU ms a sample", *ratios, "bytes sent", *scaling], table)


if __name__ == "__main__":
    main()
