"""Balancing beside Megatron-Bridge's, the fill of packs, and the speed of planning and indexing."""

import argparse
import tempfile
import time

import numpy as np

import common
from mimo_loader import DatasetConfig, LoaderConfig, WorkerConfig
from mimo_loader.index.build import open_index
from mimo_loader.plan.balance import balance
from mimo_loader.plan.slots import fill_packs
from mimo_loader.prepare.pipeline import Pipeline
from mimo_loader.workers.pool import running
from support import oracles, processors, workload

GLOBAL_BATCHES = 200


def arrange(costs, size, plan):
    return np.concatenate(
        [start + np.array(plan(costs[:, start : start + size])) for start in range(0, costs.shape[1], size)]
    )


def balancing():
    theirs, table = oracles.bridge_module("megatron_mimo.reorder_buffer").balanced_index_order, []
    for micro, whole, dp_sizes in workload.SHAPES:
        costs, grid, times = np.array(workload.costs(GLOBAL_BATCHES * whole, 1)), int(np.lcm(*dp_sizes)), []

        def ours(part, dp_sizes=dp_sizes, micro=micro, times=times):
            began = time.perf_counter()
            order = balance(part, dp_sizes, micro)
            times.append(1e3 * (time.perf_counter() - began))
            return order

        # Bridge balances one micro-batch at a time, and by default on the encoder's cost.
        bridge = arrange(costs, micro, lambda part, grid=grid: theirs(part[0].tolist(), grid))
        orders = [np.arange(costs.shape[1]), bridge, arrange(costs, whole, ours)]
        waits = [[workload.waiting(c[o], micro, dp) for c, dp in zip(costs, dp_sizes, strict=True)] for o in orders]
        shape = f"{micro}, {whole}, <{dp_sizes[0]},{dp_sizes[1]}>"
        table.append([shape, *(f"{encoder:.1%}, {language:.1%}" for encoder, language in waits), common.spread(times)])
        if len(table) == 1:
            draw(costs, {"before": orders[0][:whole], "after": orders[2][:whole]}, micro, dp_sizes)
    common.show(
        ["micro-batch, global batch, DP", "unbalanced", "Megatron-Bridge", "mimo-loader", "planning, ms"], table
    )


def draw(costs, orders, micro, dp_sizes):
    picture, axes = common.figure(2, 2, figsize=(9, 4.4), sharex=True, sharey="row")
    for row, module, cost, dp in zip(axes, ("images", "language"), costs, dp_sizes, strict=True):
        for own, (name, order) in zip(row, orders.items(), strict=True):
            loads = workload.loads(cost[order], micro, dp)
            for rank, colour in zip(range(dp), (common.OURS, common.OTHERS, "#e3a33b"), strict=False):
                own.bar(np.arange(len(loads)) + (rank + 0.5) * 0.8 / dp + 0.6, loads[:, rank], 0.8 / dp, color=colour)
            own.set_title(f"{module} ranks {name}: {workload.waiting(cost[order], micro, dp):.0%} waiting")
        row[0].set_ylabel("tokens on each rank")
    picture.supxlabel("micro-batches of one global batch", fontsize=10)
    common.save_figure(picture, "balance")


def packing():
    lengths = np.minimum(workload.costs(96 * 1024, 1)[1], 8192)
    began = time.perf_counter()
    packs = sum(len(fill_packs(window.tolist(), 8192)) for window in lengths.reshape(-1, 1024))
    each, rows = 1e3 * (time.perf_counter() - began) / 96, lengths.reshape(-1, 4)
    print(f"Packs of 8,192 tokens are {lengths.sum() / (8192 * packs):.1%} full; a window takes {each:.1f} ms.")
    print(f"Padded batches of 4 are {rows.sum() / (4 * rows.max(axis=1).sum()):.1%} full.\n")


def indexing(path):
    with tempfile.TemporaryDirectory() as folder:
        processors.qwen().save_pretrained(folder)
        options = {"processor": folder, "cache_dir": f"{folder}/cache", "workers": WorkerConfig(num_workers=0)}
        pipeline, rates = Pipeline(LoaderConfig(dataset=DatasetConfig(path=path), micro_batch_size=1, **options)), []
        with running(pipeline) as run:
            open_index(pipeline, 0, run)
            for _ in range(5):
                began = time.process_time()
                rates.append(len(open_index(pipeline, 0, run, rebuild=True).records) / (time.process_time() - began))
    print(f"Indexing {path} with Qwen-VL: {common.spread(rates, 0)} samples a second on one core.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset to index")
    print(common.hardware())
    balancing()
    packing()
    if data := parser.parse_args().data:
        indexing(data)
