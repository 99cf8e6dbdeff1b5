"""What a first start on a prepared Energon folder reads and takes, with its .idx files and with a scan."""

import argparse
import tempfile
import time
from pathlib import Path

import common
from mimo_loader import MimoLoader
from support.loading import ONE, config
from support.prepared import IMAGE, idx, prepared, shard, vqa
from support.stored import write


def first_start(folder, use_tar_idx):
    """With an empty cache. The tars may be in the page cache, which flatters the scan."""
    with tempfile.TemporaryDirectory() as cache:
        settings, began = config(dataset={"path": folder, "use_tar_idx": use_tar_idx}, cache_dir=cache), time.time()
        with MimoLoader(settings, ONE) as loader:
            return time.time() - began, loader.stats()["bytes_read"] / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=20)
    parser.add_argument("--rows", type=int, default=2500, help="in each shard")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, names = Path(temporary), [f"{number}.tar" for number in range(args.shards)]
        first_start(prepared(folder / "warm", train=[vqa(n) for n in range(6)]), True)  # for the imports
        prepared(folder / "set", train=[vqa(0)])
        write(folder / "set", {".nv-meta/split.yaml": f"split_parts: {{train: {names}}}"})
        for name in names:
            data = shard({f"{n:06}": {**vqa(n), "png": IMAGE.ljust(20_000, b"\0")} for n in range(args.rows)})
            write(folder / "set", {name: data, f"{name}.idx": idx(data)})
        runs = {use: [first_start(folder / "set", use) for _ in range(args.repeats)] for use in (True, False)}
    print(
        f"{args.shards} shards of {args.rows:,} rows, {args.shards * len(data) / 1e9:.1f} GB, on {common.hardware()}\n"
    )
    lines = [[use, *(common.spread(own, 2) for own in zip(*found, strict=True))] for use, found in runs.items()]
    common.show(["use_tar_idx", "Seconds", "MB read"], lines)


if __name__ == "__main__":
    main()
