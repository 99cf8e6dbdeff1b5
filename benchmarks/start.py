"""What a start costs on many shards and on a large file, and how fast the index is built."""

import itertools
import json
import random
import tempfile
import time
from pathlib import Path

import psutil

import common
from mimo_loader import MimoLoader
from support import prepared, processors
from support.formats import write_parquet, write_tar
from support.loading import ONE, config, take
from support.stored import write

ROWS = 20  # in a shard
WORDS = [f"{number * 7919 % 10**6:x}" for number in range(5000)]


def write_shard(folder, suffix, number):
    path, draw = folder / f"{number:05}.{suffix}", random.Random(number).choices
    texts = [{"question": " ".join(draw(WORDS, k=10)), "answer": " ".join(draw(WORDS, k=30))} for _ in range(ROWS)]
    if suffix == "jsonl":
        common.write_rows(path, [{**row, "image": "a.png"} for row in texts])
    else:
        {"tar": write_tar, "parquet": write_parquet}[suffix](path, [{**r, "images": [prepared.IMAGE]} for r in texts])
    return path


def start(cache, rows_from=None, **options):
    """CPU seconds to the first batch, the MB that the process has gained by then, and the kB of its state."""
    before, began = psutil.Process().memory_info().rss, time.process_time()
    source = list(map(json.loads, Path(rows_from).read_text().splitlines())) if rows_from else None
    with MimoLoader(config(cache_dir=cache, **options), ONE, source=source) as loader:
        take(loader, 1)
        seconds, gained = time.process_time() - began, psutil.Process().memory_info().rss - before
        return seconds, gained / 1e6, len(json.dumps(loader.state_dict())) / 1e3


def starts(runs, add_shard=None, **options):
    """A row's cells. Each start is in a new process, and each run begins with an empty cache."""
    first, later, grown = [], [], []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            for found in (first, later):
                found.append(common.in_fork(lambda: start(cache, **options)))
            if add_shard:
                shard = add_shard()
                grown.append(common.in_fork(lambda: start(cache, **options)))
                shard.unlink()
    seconds = [common.median([run[0] for run in found], 2) if found else "" for found in (first, later, grown)]
    return [*seconds, common.median([run[1] for run in later], 0), common.median([run[2] for run in later])]


def on_shards(folder, count, runs):
    for name, suffix in {"JSON Lines": "jsonl", "tar": "tar", "Parquet": "parquet"}.items():
        for number in range(count):
            write_shard(folder, suffix, number)
        options = {"path": folder / f"*.{suffix}", "add_shard": lambda own=suffix: write_shard(folder, own, count)}
        yield [f"{count:,} {name} shards", *starts(runs, **options)]
        if suffix == "jsonl":
            yield ["the same, with `use_index=True`", *starts(runs, use_index=True, **options)]


def on_one_file(folder, count, runs):
    rows = ({"question": f"What is {n} and {n}?", "answer": 2 * n, "notes": "x" * 200} for n in range(count))
    path = common.write_rows(folder / "large.jsonl", rows)
    yield [f"one JSON Lines file of {count:,} rows", *starts(runs, path=path)]
    yield ["the same, read into a Python list", *starts(runs, rows_from=path)]


def on_energon_folder(folder, count, runs):
    names, image = [f"{number}.tar" for number in range(8)], prepared.IMAGE.ljust(20_000, b"\0")
    data = prepared.shard({f"{n:06}": {**prepared.vqa(n), "png": image} for n in range(count // len(names))})
    prepared.prepared(folder, train=[prepared.vqa(0)])
    write(folder, {".nv-meta/split.yaml": f"split_parts: {{train: {names}}}"})
    write(folder, dict.fromkeys(names, data) | dict.fromkeys((f"{name}.idx" for name in names), prepared.idx(data)))
    yield [f"an Energon folder of {count:,} rows", *starts(runs, path=folder)]
    yield ["the same, with `use_tar_idx=False`", *starts(runs, dataset={"path": folder, "use_tar_idx": False})]


def indexing_seconds(path, processor):
    """Those of making a loader with the index, after a start without it has paid for the rest."""
    with tempfile.TemporaryDirectory() as cache:
        options = {"path": path, "processor": processor, "seq_length": 16384}
        start(cache, **options)
        began = time.process_time()
        MimoLoader(config(cache_dir=cache, use_index=True, **options), ONE).close()
        return time.process_time() - began


def main(args, folder):
    shards, lines, tar_rows, images, runs = (2, 20, 16, 6, 1) if args.tiny else (1000, 10**6, 20_000, 2048, 3)
    (folder / "a.png").write_bytes(prepared.IMAGE)
    start(None, path=write_shard(folder, "parquet", 0), use_index=True)  # for the imports and the processor
    cases = on_shards(folder, shards, runs), on_one_file(folder, lines, runs)
    table = list(itertools.chain(*cases, on_energon_folder(folder / "energon", tar_rows, runs)))
    seconds = ["first start, s", "later start, s", "with one more shard, s"]
    common.show(["data", *seconds, "memory, MB", "saved state, kB"], table)

    path, table = common.write_rows(folder / "images.jsonl", common.image_rows(args, folder, images)), []
    for name, make in {"Qwen-VL": processors.qwen, "SmolVLM": processors.smolvlm}.items():
        make().save_pretrained(folder / name)
        rates = [images / common.in_fork(indexing_seconds, path, str(folder / name)) for _ in range(runs)]
        table.append([name, common.median(rates, 0), common.median([1e8 / 3600 / rate for rate in rates], 0)])
    common.show(["processor", "rows a second on one core", "core-hours for 100 million rows"], table)


if __name__ == "__main__":
    common.run(main, __doc__, common.DATA)
