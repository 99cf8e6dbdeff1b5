"""Bytes read and samples a second from a real S3 server, in block order and in a full shuffle, at <2,3>."""

import asyncio
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import common
from mimo_loader import DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from support import loading, namespace, servers
from support.formats import write_parquet, write_tar

ROWS, SHARDS, BLOCK, DELAY, PROXY_PORT = 12_288, 4, 64, 0.02, 8400
BLOCKS = OrderConfig(shuffle="block", block_size=BLOCK, buffer_blocks=24)


def delaying_proxy():
    """Holds each request for DELAY. A request without a body is one small write."""

    async def copy(reader, writer, delay):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", 8333)
        await asyncio.gather(copy(reader, requests, DELAY), copy(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", PROXY_PORT)).serve_forever()

    asyncio.run(serve())


class Run(NamedTuple):
    read: int  # bytes
    rate: float  # samples a second
    fill: float  # of its slots, if they are packs


def encoder_rank(settings, rank, batches=None, state=None):
    """Over an epoch, or over `batches`."""
    with MimoLoader(settings, loading.layout(), rank) as loader:
        if state:
            loader.load_state_dict(state)
        before, began = loader.stats()["bytes_read"], time.perf_counter()
        samples = sum(len(batch.sample_ids) for batch in itertools.islice(loader, batches))
        stats, rate = loader.stats(), samples / (time.perf_counter() - began)
        room = stats["batches"] * settings.micro_batch_size // 2 * settings.seq_length
        return Run(stats["bytes_read"] - before, rate, stats["tokens"] / room)


def main():
    random, table = np.random.default_rng(0), []
    warnings.filterwarnings("ignore", "These settings read")
    pictures = (random.integers(0, 256, (random.integers(56, 112), 84, 3), np.uint8) for _ in range(ROWS))
    rows = [{"images": [loading.encoded(Image.fromarray(p), "JPEG")], "question": "Q", "answer": "A"} for p in pictures]
    proxy = multiprocessing.get_context("fork").Process(target=delaying_proxy, daemon=True)
    proxy.start()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        os.environ["MIMO_LOADER_CACHE"] = f"{folder}/cache"
        for number, part in enumerate(itertools.batched(rows, ROWS // SHARDS)):
            write_tar(folder / "data" / "tar" / f"{number}.tar", part)
            write_parquet(folder / "data" / "parquet" / f"{number}.parquet", part, BLOCK)
        (folder / "server").mkdir()
        server = servers.S3(folder / "server")
        stack.callback(server.stop)
        server.files.put(f"{folder}/data/", "data", recursive=True)
        slow = server.options | {"endpoint_url": f"http://127.0.0.1:{PROXY_PORT}"}
        sizes = {kind: sum(p.stat().st_size for p in (folder / "data" / kind).iterdir()) for kind in ("tar", "parquet")}

        def settings(kind, path=None, **options):
            # The cache holds a quarter of the data, as it would a small part of a real dataset.
            workers = WorkerConfig(num_workers=2, kind="thread", block_cache_bytes=sizes[kind] // 4)
            dataset = DatasetConfig(path=path or f"s3://data/{kind}", storage_options=slow)
            return loading.config(**{"dataset": dataset, "micro_batch_size": 12, "workers": workers, **options})

        for kind, size in sizes.items():
            block = [encoder_rank(settings(kind, order=BLOCKS), rank) for rank in (0, 1)]
            full = [encoder_rank(settings(kind), rank, 40) for rank in (0, 1)]
            rates = [np.mean([run.rate for run in runs]) for runs in (block, full)]
            times = [sum(run.read for run in runs) / size for runs in (block, full)]
            table.append(
                [
                    kind,
                    f"{times[0]:.2f}",
                    f"{times[1] * ROWS / 480:.1f}",
                    *(f"{r:.0f}" for r in rates),
                    f"{rates[0] / rates[1]:.1f}",
                ]
            )
        print(common.hardware())
        common.show(["format", "reads, block", "reads, full", "samples/s, block", "samples/s, full", "ratio"], table)

        local, table = folder / "data" / "parquet", []
        halves = [DatasetConfig(path=f"{local}/[{shards}].parquet") for shards in ("01", "23")]
        uneven = [dataclasses.replace(half, weight=weight) for half, weight in zip(halves, (7, 3), strict=True)]
        # Each lane keeps a block of each dataset in the cache, so twenty need more and smaller blocks.
        for number, part in enumerate(itertools.batched(rows, -(-ROWS // 20))):
            write_parquet(folder / "twenty" / f"{number}.parquet", part, BLOCK // 4)
        twenty = [DatasetConfig(path=f"{folder}/twenty/{n}.parquet", weight=n + 10) for n in range(20)]
        small = dataclasses.replace(BLOCKS, block_size=BLOCK // 4)
        began_at_12 = MimoLoader(settings("parquet", local, order=BLOCKS), loading.layout(), 0).state_dict()
        balanced, packed = {"balance": True, "global_batch_size": 96}, {"packing": "full", "seq_length": 512}
        for label, options, state in [
            ("nothing", {}, None),
            ("balance=True", balanced, None),
            ('packing="full"', packed, None),
            ("both", balanced | packed, None),
            ("a blend, 7 to 3", {"dataset": uneven}, None),
            ("a blend, 7 to 3, packed", {"dataset": uneven, **packed}, None),
            ("a blend of 20", {"dataset": twenty, "order": small}, None),
            ("a blend of 20, packed", {"dataset": twenty, "order": small, **packed}, None),
            ("micro-batch 12 resumed at 24", {"micro_batch_size": 24}, began_at_12),
        ]:
            table.append([label])
            for keep_lanes in (None, False):
                order = dataclasses.replace(options.get("order", BLOCKS), keep_lanes=keep_lanes)
                own = settings("parquet", local, **options | {"order": order})
                runs = [encoder_rank(own, rank, None, state) for rank in (0, 1)]
                fill = f", {np.mean([run.fill for run in runs]):.1%} full" if "packing" in options else ""
                table[-1].append(f"{sum(run.read for run in runs) / sizes['parquet']:.2f}{fill}")
        common.show(["block order with", "reads of the dataset in an epoch", "with keep_lanes=False"], table)


if __name__ == "__main__":
    namespace.enter()
    main()
