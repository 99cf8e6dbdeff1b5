"""The CPU time of making a MimoLoader on many shards, or a job's requests over HTTP, beside another checkout.

python benchmarks/start.py ../other-checkout
python benchmarks/start.py main --shards 4 --rows 100000 --paths folder
python benchmarks/start.py main --shards 200 --requests 1 2 8

Each start is a new process that already has torch, transformers and the processor. The data is in the page cache.
"""

import argparse
import gc
import json
import multiprocessing
import os
import pickle
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from against_commit import ENVIRONMENT, ROOT, Checkout, unpacked

# These run in a checkout's own process.


def settings_for(path, cache, **options):
    from support.loading import config

    return config(path, cache_dir=cache, **options)


def warm_up():
    import pyarrow.parquet  # noqa: F401

    from mimo_loader import MimoLoader
    from support.loading import ONE, config, rows

    MimoLoader(config(), ONE, source=rows(6)).close()
    gc.collect()
    gc.freeze()  # a full collection, which may fall into any start, would cost more than a warm one


def write_shards(folder, suffix, numbers, rows):
    from support.formats import write_parquet, write_tar
    from support.loading import encoded, picture

    image, words = encoded(picture(0, 64, 64)), [f"{number * 7919 % 10**6:x}" for number in range(5000)]
    folder.mkdir(exist_ok=True)
    (folder / "a.png").write_bytes(image)
    for number in numbers:
        path, draw = folder / f"train-{number:05}.{suffix}", random.Random(number).choices
        texts = [{"question": " ".join(draw(words, k=10)), "answer": " ".join(draw(words, k=30))} for _ in range(rows)]
        if suffix == "jsonl":
            path.write_text("".join(json.dumps({**row, "image": "a.png"}) + "\n" for row in texts))
        elif suffix == "tar":
            write_tar(path, [{**row, "images": [image]} for row in texts])
        else:
            write_parquet(path, [{**row, "images": [image]} for row in texts], group=1000)


def time_start(path, cache, options):
    """The CPU seconds of a trainer's start and then of a worker's, each in a fork that has opened nothing."""
    from mimo_loader import MimoLoader
    from support.loading import ONE

    def trainer():
        began = time.process_time()
        loader = MimoLoader(settings_for(path, cache, **options), ONE)
        return time.process_time() - began, pickle.dumps(loader._source.opener(for_service=False))

    def worker():
        began = time.process_time()
        pickle.loads(opener)()
        return time.process_time() - began

    seconds, opener = in_fork(trainer)
    return seconds, in_fork(worker)


def count_requests(folder, name, ranks):
    """Of a cold start and then a warm one, by that many ranks that share a cache."""
    import torch.distributed as dist

    from mimo_loader import MimoLoader
    from support import web
    from support.loading import ONE

    def start(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        MimoLoader(settings_for(f"http://{server.host}/{name}", cache), ONE, rank=0)
        dist.barrier()

    counts = []
    with tempfile.TemporaryDirectory() as cache, web.serving(web.folder_behind(folder, queries=[""])) as server:
        for store in (f"{cache}/cold", f"{cache}/warm"):
            job = [multiprocessing.get_context("fork").Process(target=start, args=(n, store)) for n in range(ranks)]
            for process in job:
                process.start()
            for process in job:
                process.join()
                if process.exitcode:
                    raise RuntimeError("A rank failed; see its traceback above.")
            counts.append(len(server.paths))
            server.paths.clear()
    return counts


def in_fork(function):
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe(duplex=False)
    process = context.Process(target=lambda: there.send(function()))
    process.start()
    there.close()
    result = here.recv()
    process.join()
    return result


# The rest runs in the first process.


def in_braces(shards, suffix):
    return f"train-{{00000..{shards - 1:05}}}.{suffix}"


def measure(side, folder, suffix, path, args):
    """CPU seconds by the kind of start."""
    cache, last = folder.with_name("cache"), folder / f"train-{args.shards:05}.{suffix}"
    options = {"use_index": True} if args.index else {}

    def start(shards):
        name = {"folder": "", "wildcard": f"*.{suffix}", "braces": in_braces(shards, suffix)}[path]
        return side.call(time_start, str(folder / name), str(cache), options)

    shutil.rmtree(cache, ignore_errors=True)
    times = {"cold": start(args.shards)[0]}
    times["warm"], times["worker"] = start(args.shards)
    side.call(write_shards, folder, suffix, [args.shards], args.rows)
    times["one more"] = start(args.shards + 1)[0]
    last.unlink()
    return times


def compare_cpu(sides, folder, suffix, args):
    for path in args.paths:
        rounds = [[measure(side, folder, suffix, path, args) for side in sides] for _ in range(args.repeats)]
        cells = []
        for kind in rounds[0][0]:
            was, now = (statistics.median(times[kind] for times in own) for own in zip(*rounds, strict=True))
            cells.append(f"{was:.2f} -> {now:.2f} ({now / was:.2f})")
        yield [path, *cells]


def compare_requests(sides, folder, suffix, args):
    for ranks in args.requests:
        counts = [side.call(count_requests, folder, in_braces(args.shards, suffix), ranks) for side in sides]
        yield [str(ranks), *(f"{was:,} -> {now:,}" for was, now in zip(*counts, strict=True))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", help="a checkout's folder, or a commit")
    parser.add_argument("--shards", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=50, help="in each shard")
    parser.add_argument("--formats", nargs="+", default=["jsonl", "tar", "parquet"])
    parser.add_argument("--paths", nargs="+", default=["folder", "wildcard", "braces"])
    parser.add_argument("--index", action="store_true", help="also build the index")
    parser.add_argument("--repeats", type=int, default=3, help="whose median is shown")
    parser.add_argument("--requests", type=int, nargs="+", metavar="RANKS", help="count requests instead")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ.update(ENVIRONMENT, MIMO_LOADER_CACHE=temporary)
        with Checkout(unpacked(args.other, scratch), scratch) as other, Checkout(ROOT, scratch) as this:
            other.call(warm_up), this.call(warm_up)
            unit = "Requests" if args.requests else "CPU seconds (ratio)"
            columns = (
                ["ranks", "cold", "warm"] if args.requests else ["path", "cold", "warm", "a worker", "one more shard"]
            )
            print(f"{args.shards:,} shards of {args.rows:,} rows. {unit}: other -> this.\n")
            print("| " + " | ".join(["format", *columns]) + " |\n" + "| --- " * (len(columns) + 1) + "|")
            for suffix in args.formats:
                this.call(write_shards, folder := scratch / suffix, suffix, range(args.shards), args.rows)
                for cells in (compare_requests if args.requests else compare_cpu)((other, this), folder, suffix, args):
                    print("| " + " | ".join([suffix, *cells]) + " |", flush=True)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
