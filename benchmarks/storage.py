"""Bytes read and samples a second from a real S3 server, in block order and in a full shuffle, at <2,3>."""

import asyncio
import contextlib
import dataclasses
import itertools
import multiprocessing
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image

import common
from mimo_loader import DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from support import loading, namespace, servers
from support.formats import write_parquet, write_tar

SHARDS, DELAY, PROXY_PORT = 4, 0.02, 8400


def delaying_proxy():
    """Holds each request for DELAY. A request without a body is one small write."""

    async def copy(reader, writer, delay):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", servers.S3_PORT)
        await asyncio.gather(copy(reader, requests, DELAY), copy(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", PROXY_PORT)).serve_forever()

    asyncio.run(serve())


class Run(NamedTuple):
    read: int  # bytes
    rate: float  # samples a second


def encoder_rank(settings, rank, batches=None, state=None):
    """Over an epoch, or over `batches`."""
    with MimoLoader(settings, loading.layout(), rank) as loader:
        if state:
            loader.load_state_dict(state)
        before, began = loader.stats()["bytes_read"], time.perf_counter()
        samples = sum(len(batch.sample_ids) for batch in itertools.islice(loader, batches))
        return Run(loader.stats()["bytes_read"] - before, samples / (time.perf_counter() - began))


def settings(size, dataset, **options):
    """The cache holds a quarter of the data's `size`, as it would a small part of a real dataset."""
    workers = WorkerConfig(num_workers=2, kind="thread", block_cache_bytes=size // 4)
    return loading.config(**{"dataset": dataset, "micro_batch_size": 12, "workers": workers, **options})


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def from_s3(folder, rows, blocks, batches):
    """The full shuffle is too slow for an epoch, so it runs for `batches`."""
    multiprocessing.get_context("fork").Process(target=delaying_proxy, daemon=True).start()
    (folder / "server").mkdir()
    server, table = servers.S3(folder / "server"), []
    try:
        server.upload(folder / "data")
        slow = server.options | {"endpoint_url": f"http://127.0.0.1:{PROXY_PORT}"}
        for kind in ("tar", "Parquet"):
            size, dataset = (
                bytes_in(folder / "data" / kind),
                DatasetConfig(path=f"s3://data/{kind}", storage_options=slow),
            )
            block = [encoder_rank(settings(size, dataset, order=blocks), rank) for rank in (0, 1)]
            full = [encoder_rank(settings(size, dataset), rank, batches) for rank in (0, 1)]
            rates = [np.mean([run.rate for run in runs]) for runs in (block, full)]
            reads = [sum(run.read for run in runs) / size for runs in (block, full)]
            cells = f"{reads[0]:.2f}", f"{reads[1] * rows / (12 * batches):.1f}", *(f"{rate:.0f}" for rate in rates)
            table.append([kind, *cells, f"{rates[0] / rates[1]:.1f}"])
    finally:
        server.stop()
    reads, rates = (
        [f"{what}, {order}" for order in ("block order", "full shuffle")] for what in ("reads", "samples/s")
    )
    common.show(["format", *reads, *rates, "speed-up"], table)


def with_other_settings(folder, blocks):
    """Only bytes are counted, so these read the local files."""
    size, dataset, table = bytes_in(folder), DatasetConfig(path=folder), []
    blend = [DatasetConfig(path=f"{folder}/[{own}].parquet", weight=weight) for own, weight in (("01", 7), ("23", 3))]
    began_at_12 = MimoLoader(settings(size, dataset, order=blocks), loading.layout(), 0).state_dict()
    packed = {"packing": "full", "seq_length": 512}
    for label, options, state in [
        ("`balance=True`", {"balance": True, "global_batch_size": 96}, None),
        ('`packing="full"`', packed, None),
        ("a blend of two datasets, packed", {"dataset": blend, **packed}, None),
        ("micro-batch 12, resumed at 24", {"micro_batch_size": 24}, began_at_12),
    ]:
        table.append([label])
        for keep_lanes in (None, False):
            order = dataclasses.replace(blocks, keep_lanes=keep_lanes)
            own = settings(size, **{"dataset": dataset, "order": order, **options})
            table[-1].append(f"{sum(encoder_rank(own, rank, None, state).read for rank in (0, 1)) / size:.2f}")
    common.show(["block order with", "reads", "reads with `keep_lanes=False`"], table)


def main(args, folder):
    count, block, batches = (192, 4, 1) if args.tiny else (12_288, 64, 40)
    warnings.filterwarnings("ignore", "These settings read")
    random = np.random.default_rng(0)
    pictures = (random.integers(0, 256, (random.integers(56, 112), 84, 3), np.uint8) for _ in range(count))
    rows = [{"images": [loading.encoded(Image.fromarray(p), "JPEG")], "question": "Q", "answer": "A"} for p in pictures]
    for number, part in enumerate(itertools.batched(rows, count // SHARDS)):
        write_tar(folder / "data" / "tar" / f"{number}.tar", part)
        write_parquet(folder / "data" / "Parquet" / f"{number}.parquet", part, block)
    blocks = OrderConfig(shuffle="block", block_size=block, buffer_blocks=24)
    from_s3(folder, count, blocks, batches)
    with_other_settings(folder / "data" / "Parquet", blocks)


if __name__ == "__main__":
    if not servers.WEED:
        sys.exit("Skipped: this needs SeaweedFS's `weed` on the PATH; conda-forge has it as seaweedfs.")
    namespace.enter()
    common.run(main, __doc__)
