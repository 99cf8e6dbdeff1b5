"""Steps a second and idle time of Qwen2-VL's vision tower, fed by mimo-loader and by a DataLoader. gpu.py runs it."""

import argparse
import contextlib
import functools
import gc
import itertools
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader
from transformers import AutoProcessor, Qwen2VLImageProcessor
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

import common
import peers
from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.cli import demo

DTYPE = "bfloat16"
OURS, PEER, READY = "mimo-loader", "DataLoader", "batches already on the device"


class Size(NamedTuple):
    tower: dict  # what differs from Qwen2-VL-7B's
    max_pixels: int
    batch_size: int
    workers: int
    batches: int  # different ones, which then repeat
    warm_up: int  # steps; more than the workers make ahead, so that those batches are not free
    steps: int  # a multiple of `batches` and of `workers`, who deliver in bursts
    seconds: int  # for each table; no round starts that would end later, but for the first


SIZES = {
    "cuda": Size({}, 768 * 768, 6, 4, 5, 10, 20, 90),
    "cpu": Size({"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 32}, 112 * 112, 2, 1, 1, 1, 1, 0),
}


def prepare(folder, size, tiny):
    processor = AutoProcessor.from_pretrained(demo.processor(str(folder)))
    processor.image_processor = Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": size.max_pixels})
    processor.save_pretrained(folder / "processor")
    # One epoch outlasts a run, with all that is made ahead.
    rows = common.photographs(folder, size.batches * size.batch_size, tiny) * (size.warm_up + size.steps)
    common.write_rows(folder / "rows.jsonl", rows)
    return peers.Job(folder, str(folder / "processor"), rows)


def ours(job, size, device):
    config = LoaderConfig(
        dataset=DatasetConfig(path=job.folder / "rows.jsonl"),
        processor=job.processor,
        micro_batch_size=size.batch_size,
        order=OrderConfig(dataloader_type="single"),
        batch_format="transformers",
        device=device,
        pixel_dtype=DTYPE,
        cache_dir=str(job.folder),
        workers=WorkerConfig(num_workers=size.workers, timeout=60),
    )
    with MimoLoader(config, Layout.data_parallel(1)) as loader:
        yield from loader


def data_loader(job, size, device):
    stock = peers.Stock(job)

    def collate(samples):
        """Casting in the worker halves what is shared, pinned and copied."""
        batch = stock.collate(samples)[1]
        return batch | {"pixel_values": batch["pixel_values"].to(getattr(torch, DTYPE))}

    # Forked, as ours are.
    options = {"multiprocessing_context": "fork", "timeout": 60} if size.workers else {}
    options |= {"num_workers": size.workers, "pin_memory": device == "cuda"}
    for batch in DataLoader(stock, size.batch_size, collate_fn=collate, **options):
        yield {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


def opened(feed):
    gc.collect()  # a forked worker may die if it collects a CUDA tensor of the run before
    return contextlib.closing(feed())


def check(feed, expected):
    with opened(feed) as batches:
        for stock, batch in zip(expected, batches, strict=False):
            torch.testing.assert_close({name: batch[name] for name in stock}, stock, rtol=0, atol=0)
    return True


def step(tower, optimizer, batch):
    """Without an optimizer, the tower is frozen."""
    with torch.set_grad_enabled(optimizer is not None):
        embeddings = tower(batch["pixel_values"], grid_thw=batch["image_grid_thw"]).pooler_output
    if optimizer is not None:
        embeddings.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def mark(device):
    """The moment at which the device has done all that it was given so far. The host does not wait for it."""
    if device == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds(start, end):
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def measure(feed, work, size, device):
    """Steps a second, and the percentage of that time between one step's end and the next one's start."""
    starts, ends = [], []
    with opened(feed) as batches:
        for _ in range(size.warm_up + size.steps):
            batch = next(batches)
            starts.append(mark(device))
            work(batch)
            ends.append(mark(device))
        starts, ends = starts[size.warm_up :], ends[size.warm_up - 1 :]
        total = seconds(ends[0], ends[-1])
    return size.steps / total, 100 * sum(map(seconds, ends, starts)) / total


def attempt(failures, name, function, *arguments):
    """One loader's failure leaves the others' figures."""
    try:
        return function(*arguments)
    except Exception as error:
        traceback.print_exc()
        failures.append(name)
        print(f"FAILED {name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
        return None


def compare(feeds, work, size, device, failures):
    runs, deadline = {name: [] for name in feeds}, time.monotonic() + size.seconds
    for _ in range(5):  # in turn, so that a slow spell of the machine falls on all alike
        began = time.monotonic()
        for name in list(runs):
            if result := attempt(failures, name, measure, feeds[name], work, size, device):
                runs[name].append(result)
            else:
                del runs[name]
        if 2 * time.monotonic() - began > deadline:
            break

    def over(other, own):
        if other not in runs:
            return "-"
        return common.spread([a[0] / b[0] for a, b in zip(own, runs[other], strict=True)], 2)

    rows = []
    for name, own in runs.items():
        rates, idle = zip(*own, strict=True)
        rows.append([name, len(own), common.spread(rates, 2), over(PEER, own), over(READY, own), common.spread(idle)])
    common.show(["fed by", "runs", "steps a second", f"over {PEER}", "over no loader", "idle, %"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs, on the CPU")
    device = "cpu" if parser.parse_args().tiny else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here. Pass --tiny to try the benchmark without one.")
    size, failures = SIZES[device], []
    torch.set_num_threads(1)  # as torchrun has it
    torch.manual_seed(0)
    with torch.device(device):
        tower = Qwen2VisionTransformerPretrainedModel(Qwen2VLVisionConfig(**size.tower, attn_implementation="sdpa"))
    tower.to(getattr(torch, DTYPE))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, at a size whose figures mean nothing"
    print(f"Tower of {tower.num_parameters():,} weights on {where}; {common.hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(Path(folder), size, tiny=device == "cpu")
        ready = list(itertools.islice(data_loader(job, size._replace(workers=0), device), size.batches))
        feeds = {name: functools.partial(own, job, size, device) for name, own in ((PEER, data_loader), (OURS, ours))}
        for name, feed in feeds.items():
            if attempt(failures, f"the pixels of {name}", check, feed, ready):
                print(f"Pixels and tokens from {name} equal the stock processor's.")
        feeds = {READY: lambda: (batch for batch in itertools.cycle(ready)), **feeds}
        # Frozen first, since training is what may run out of memory.
        for mode, optimizer in (("frozen", None), ("trained", torch.optim.AdamW(tower.parameters(), 1e-5, fused=True))):
            print(f"\nTower {mode}, {size.batch_size} images a step, num_workers={size.workers}\n", flush=True)
            compare(feeds, functools.partial(step, tower, optimizer), size, device, failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
