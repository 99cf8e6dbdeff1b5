"""Balancing for ranks that meet at every micro-batch, beside Megatron-Bridge's, and the fill of packs."""

import argparse
import time

import numpy as np

import common
from mimo_loader.plan.packs import fill_in_order, fill_packs
from support import oracles, workload

SAMPLES = 24_000


def by_bridge(costs, micro, grid):
    """Bridge balances one micro-batch at a time, and by default on the encoder's cost."""
    reorder = oracles.bridge_module("megatron_mimo.reorder_buffer").balanced_index_order
    starts = range(0, costs.shape[1], micro)
    return np.array([s + i for s in starts for i in reorder(costs[0, s : s + micro].tolist(), grid)])


def orders_for(micro, whole, dp_sizes):
    """The workload, its order without balancing, by Bridge and by us, and our milliseconds for a global batch."""
    count = max(3, SAMPLES // whole)
    costs, began = np.array(workload.costs(count * whole, 1)), time.perf_counter()
    ours = workload.evened(costs, micro, whole, dp_sizes)
    each = 1e3 * (time.perf_counter() - began) / count
    return costs, [np.arange(count * whole), by_bridge(costs, micro, int(np.lcm(*dp_sizes))), ours], each


def waits(costs, order, micro, dp_sizes):
    return ", ".join(f"{workload.waiting(c[order], micro, dp):.1%}" for c, dp in zip(costs, dp_sizes, strict=True))


def peak(costs, order, micro, whole, dp_sizes):
    """The most that any global batch's highest load has risen, in either module."""

    def peaks(cost, dp):
        return workload.loads(cost, micro, dp).reshape(len(cost) // whole, -1).max(axis=1)

    return max((peaks(cost[order], dp) / peaks(cost, dp)).max() for cost, dp in zip(costs, dp_sizes, strict=True))


def balancing():
    table = []
    for micro, whole, dp_sizes in [*workload.SHAPES, (512, 4096, (16, 64))]:
        costs, orders, milliseconds = orders_for(micro, whole, dp_sizes)
        shape = f"{micro}, {whole}, <{dp_sizes[0]},{dp_sizes[1]}>"
        in_lanes = workload.evened(costs, micro, whole, dp_sizes, keep_lanes=True)
        peaks = ", ".join(f"{peak(costs, order, micro, whole, dp_sizes):.2f}" for order in orders[1:])
        table.append(
            [shape, *(waits(costs, o, micro, dp_sizes) for o in [*orders, in_lanes]), peaks, f"{milliseconds:.0f}"]
        )
        if len(table) == 1:
            padded = workload.evened(costs, micro, whole, dp_sizes, packing="none")
            longest = [costs[1][order].reshape(-1, micro).max(axis=1).sum() for order in (orders[0], padded)]
            print(f"Without packing at {shape}, padded lengths fall to {longest[1] / longest[0]:.2f}.\n")
    names = ["unbalanced", "Megatron-Bridge", "mimo-loader", "in lanes", "peak: Bridge, ours", "planning, ms"]
    common.show(["micro-batch, global batch, DP", *names], table)


def packing():
    lengths = np.minimum(workload.costs(96 * 1024, 1)[1], 8192)
    began = time.perf_counter()
    packs = sum(len(fill_packs(window.tolist(), 8192)) for window in lengths.reshape(-1, 1024))
    each, rows = 1e3 * (time.perf_counter() - began) / 96, lengths.reshape(-1, 4)
    print(f"Packs of 8,192 tokens are {lengths.sum() / (8192 * packs):.1%} full; a window takes {each:.1f} ms.")
    began = time.perf_counter()
    fill = lengths.sum() / (8192 * len(fill_in_order(lengths.tolist(), 8192)))
    each = 1e6 * (time.perf_counter() - began) / len(lengths)
    print(f"In lanes they are {fill:.2%} full; a sample takes {each:.1f} us.")
    print(f"Padded batches of 4 are {rows.sum() / (4 * rows.max(axis=1).sum()):.1%} full.\n")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(common.hardware())
    balancing()
    packing()
