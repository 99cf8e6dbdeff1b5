"""The time of a step: simulated, and on Megatron's real schedule with stages that sleep instead of working."""

import time

import numpy as np

import common
from mimo_loader import Layout
from mimo_loader.order.blend import Draw
from mimo_loader.plan.packs import fill_packs
from mimo_loader.plan.workload import Slots
from support import oracles, sleeping, workload
from support.workload import separate

ORDERS = ["unbalanced", "Megatron-Bridge", "mimo-loader"]
PACK = 8192
SIMULATED = [
    *(("ragged", *shape) for shape in [(12, 96, (2, 3)), (16, 128, (4, 8)), (512, 4096, (16, 64))]),
    *((kind, 12, 96, (2, 3)) for kind in ("long videos", "block order", "full packs", "padded")),
]
REAL = [
    (12, separate((2, 3), 4)),  # the chart shows the first
    (12, separate((2, 3))),
    (16, separate((4, 8))),
    (12, Layout.parse(["images=dp=2", "audio=dp=1", "language=dp=3,pp=2"])),
]


class Case:
    def __init__(self, kind, micro, whole, layout, steps):
        count = steps * whole * (12 if kind == "full packs" else 1)
        images, tokens = workload.costs(count, 1)
        media, text, self.batches = [images], tokens - images, workload.global_batches(count, whole)
        if kind == "long videos":
            random = np.random.default_rng(2)
            media = [np.where(random.random(count) < 0.1, random.integers(4096, 16384, count), images)]
        if "audio" in layout.modules:
            media.append(workload.costs(count, 3)[0] // 2)
        tokens, settings = text + sum(media), {"keep_lanes": kind == "block order"}
        if kind == "padded":
            settings |= {"packing": "none"}
        if kind == "full packs":
            settings, tokens = {"packing": "full", "seq_length": PACK}, np.minimum(tokens, PACK)
            windows = ((start, tokens[start : start + 1024].tolist()) for start in range(0, count, 1024))
            packs = [tuple(Draw(start + i) for i in pack) for start, own in windows for pack in fill_packs(own, PACK)]
            self.batches = [packs[start : start + whole] for start in range(0, steps * whole, whole)]
        self.kind, self.micro, self.layout = kind, micro, layout
        self.arranger = workload.arranger([*media, tokens], micro, layout, **settings)

    def orders(self, name):
        plans = [lambda batch: range(len(batch)), self.by_bridge, self.arranger.order]
        return list(map(plans[ORDERS.index(name)], self.batches))

    def by_bridge(self, batch):
        """Bridge balances one micro-batch at a time, and by default on the encoder's cost."""
        reorder = oracles.bridge_module("megatron_mimo.reorder_buffer").balanced_index_order
        costs, starts = self.arranger.given_work(batch)[0].costs.tolist(), range(0, len(batch), self.micro)
        return [s + i for s in starts for i in reorder(costs[s : s + self.micro], self.layout.grid_size)]

    def bound(self, batch):
        """No order beats the busiest stage with the lightest micro-batch at its ends, nor the heaviest slot's way."""
        own, pp = self.arranger.workload, self.layout.modules["language"].pp
        (images, encoders), (language, ranks) = ((w.unpadded(), w.ranks) for w in own.times(Slots.of(batch)))
        ends = np.sort(images / encoders + (pp - 1) * language / ranks)[: self.micro].sum()
        means = images.sum() / encoders, language.sum() / ranks
        bounds = [means[0], means[1] + ends, (images + pp * language).max()]
        if self.kind == "block order":  # then a rank keeps its work
            bounds.append(language.reshape(-1, ranks, self.micro // ranks).sum(axis=(0, 2)).max() + ends)
        return max(bounds) * (encoders + pp * ranks) / (images.sum() + pp * language.sum())

    def seconds(self, batch, order, unit):
        """Each module's forward passes, where an average one takes `unit`."""
        own = self.arranger.workload
        loads = [work.take(np.array(order)).loads(self.micro) for work in own.times(Slots.of(batch))]
        scale = 3 * unit * len(loads[0]) / own.pipeline.time_without_idling(loads)
        return {name: load * scale for name, load in zip(own.modules, loads, strict=True)}


def simulated(steps):
    table = []
    for kind, micro, whole, dp_sizes in SIMULATED:
        for pp in (1, 4):
            case = Case(kind, micro, whole, separate(dp_sizes, pp), max(1, steps * 128 // max(128, whole)))
            orders, began = [case.orders(name) for name in ORDERS[:-1]], time.perf_counter()
            orders.append(case.orders(ORDERS[-1]))
            milliseconds = 1e3 * (time.perf_counter() - began) / len(case.batches)
            ratios = [workload.step_ratio(case.arranger, case.batches, own) for own in orders]
            ratios.append(np.mean(list(map(case.bound, case.batches))))
            shape = f"{micro}, {whole}, <{dp_sizes[0]},{dp_sizes[1]}>"
            table.append([kind, shape, pp, *(f"{own:.2f}" for own in ratios), f"{milliseconds:.0f}"])
    common.show(["workload", "micro-batch, global batch, DP", "PP", *ORDERS, "bound", "planning, ms"], table)


def real(layouts, steps, unit, args):
    """`unit` is the seconds of an average forward pass."""
    table = []
    for micro, layout in layouts:
        case = Case("ragged", micro, 8 * micro, layout, steps)
        pairs = [pair for name in ORDERS for pair in zip(case.batches, case.orders(name), strict=True)]
        loads = [case.seconds(*pair, unit) for pair in pairs]
        found, pipeline = sleeping.run_steps(layout, loads), case.arranger.workload.pipeline
        measured = np.array([seconds for seconds, _ in found])
        expected = np.array([pipeline.step_time([own[..., None] for own in step.values()])[0] for step in loads])
        ratios, errors = measured.reshape(len(ORDERS), -1).mean(axis=1) / (24 * unit), measured / expected - 1
        name = ", ".join(f"{n} dp={own.dp}" + f" pp={own.pp}" * (own.pp > 1) for n, own in layout.modules.items())
        table.append([name, *(f"{own:.2f}" for own in ratios), f"{errors.min():+.1%} to {errors.max():+.1%}"])
        if len(table) == 1:
            draw(layout, {name: found[number * steps] for number, name in enumerate(ORDERS)}, args)
    common.show(["layout", *ORDERS, "measured over simulated"], table)


def draw(layout, steps, args):
    picture, axes = common.figure(len(steps), 1, figsize=(9, 6.4), sharex=True)
    roles = sorted(map(layout.role, range(layout.world_size)), key=lambda role: (role.module, role.pp_rank))
    for own, (name, (seconds, by_rank)) in zip(axes, steps.items(), strict=True):
        for row, role in enumerate(roles):
            spans = [(start, end - start) for start, end, *_ in by_rank[role.rank]]
            colours = [common.OURS if is_forward else common.OTHERS for *_, is_forward in by_rank[role.rank]]
            own.broken_barh(spans, (row, 0.85), facecolors=colours, edgecolor="white", linewidth=0.4)
        firsts = {row + 1: role for row, role in enumerate(roles) if role.dp_rank == 0}
        own.set_yticks(list(firsts), [f"{role.module} stage {role.pp_rank + 1}" for role in firsts.values()])
        own.invert_yaxis()
        own.set_title(f"{name}: {seconds:.1f} s", loc="left")
    picture.supxlabel("seconds; a row is a rank, blue is a forward pass and grey a backward pass", fontsize=10)
    common.save_figure(picture, "steps", args)


def main(args, folder):
    if args.tiny:
        real([(4, separate((1, 2)))], 1, 0.001, args)
    else:
        real(REAL, 3, 0.1, args)
    simulated(1 if args.tiny else 64)


if __name__ == "__main__":
    common.run(main, __doc__, chart=True)
