"""What one more shard costs, with a filter, a holdout and the index. All figures are CPU time, in one process."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import common
from mimo_loader.chat_source.source import ChatSource
from support.loading import config, encoded, picture

IMAGES = 500


def write_shard(folder, number, rows):
    numbers = range(number * rows, (number + 1) * rows)
    own = [
        {"image": f"{n % IMAGES}.png", "question": f"What is in picture {n}?", "answer": "A cat.", "grade": n % 10}
        for n in numbers
    ]
    common.write_rows(folder / f"{number:06}.jsonl", own)


def start(settings):
    """Seconds to open the data and the processor, and then to select and index its rows."""
    began = time.process_time()
    source = ChatSource(settings)
    assert source.reader.processor
    opened = time.process_time()
    assert source.planner.indexes
    return opened - began, time.process_time() - opened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=50, help="in each shard")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        data, cache = Path(temporary, "data"), Path(temporary, "cache")
        (data / "images").mkdir(parents=True)
        for number in range(IMAGES):
            (data / "images" / f"{number}.png").write_bytes(encoded(picture(number)))
        for number in range(args.shards):
            write_shard(data, number, args.rows)
        dataset = {"path": data / "*.jsonl", "filter": {"grade": {"not": 0}}, "holdout": 0.05}
        settings = config(dataset=dataset, cache_dir=cache, use_index=True)
        start(config(data / "000000.jsonl", cache_dir=Path(temporary, "other"), use_index=True))  # for the imports
        times = {"cold": [start(settings)], "warm": [], "one more shard": []}
        sizes = {own.name: sum(f.stat().st_size for f in own.rglob("*") if f.is_file()) for own in cache.iterdir()}
        for number in range(args.shards, args.shards + args.repeats):
            times["warm"].append(start(settings))
            write_shard(data, number, args.rows)
            times["one more shard"].append(start(settings))
    print(f"{args.shards:,} shards of {args.rows} rows, on {common.hardware()}\n")
    lines = [[name, *(common.spread(own, 3) for own in zip(*runs, strict=True))] for name, runs in times.items()]
    common.show(["Start", "Seconds to open", "Seconds to select and index"], lines)
    cold, warm, more = (statistics.median(map(sum, runs)) for runs in times.values())
    print(f"One more shard costs {(more - warm) / cold:.2%} of a cold start and index, beyond a warm start.")
    shown = (f"{name} {size / (args.shards * args.rows):.1f}" for name, size in sorted(sizes.items()))
    print(f"Bytes in the cache for a row, after the cold start: {', '.join(shown)}.")


if __name__ == "__main__":
    main()
