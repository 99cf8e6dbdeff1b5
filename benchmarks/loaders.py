"""CPU time, speed and memory beside torch's DataLoader, Megatron-Energon and SPDL, on the same samples."""

import functools
import importlib
import json
import statistics
from pathlib import Path

import common
import peers
from measure import measure
from mimo_loader.cli import demo
from support import oracles, processors

BASELINE, FINISHED, UNFINISHED = "DataLoader, 1 worker", "mimo-loader, 1 thread", "mimo-loader, before finishing"
LANGUAGE, FLOOR = "mimo-loader, language rank", "decoding alone"
PEERS = {
    "DataLoader, inline": (peers.data_loader, {"workers": 0}),
    BASELINE: (peers.data_loader, {"workers": 1}),
    "DataLoader, 2 workers": (peers.data_loader, {"workers": 2}),
    "Energon, 2 workers": (peers.energon, {"workers": 2}),
    "SPDL, 2 threads": (peers.spdl, {"workers": 2}),
}
OURS = {
    FINISHED: (peers.ours, {"workers": 1}),
    "mimo-loader, 2 threads": (peers.ours, {"workers": 2}),
    "mimo-loader, 2 processes (default)": (peers.ours, {"workers": 2, "kind": "process"}),
    UNFINISHED: (peers.ours, {"workers": 1, "finish": False}),
    LANGUAGE: (peers.ours, {"workers": 1, "rank": 1}),
    FLOOR: (peers.decoding_alone, {}),
}


def compare(job, run, repeats):
    runs = {name: [] for name in PEERS | OURS}
    for _ in range(repeats):  # in turn, so that a slow spell of the machine falls on all alike
        for name, (loader, options) in (PEERS | OURS).items():
            passes = 4 if name in (LANGUAGE, FLOOR) else 1
            runs[name].append(run(loader, job, passes * len(job.rows) // peers.BATCH, **options))
    digits = {"cpu": 1, "rate": 0, "memory": 0, "first": 1}
    common.show(
        ["loader", "CPU ms a sample", "samples a second", "peak MB", "first batch, s"],
        [[name, *(common.spread([r[k] for r in own], d) for k, d in digits.items())] for name, own in runs.items()],
    )
    cpu = {name: statistics.median(r["cpu"] for r in own) for name, own in runs.items()}
    best = min(PEERS, key=cpu.get)
    pairs = [(BASELINE, FINISHED), (best, FINISHED), (BASELINE, UNFINISHED), (UNFINISHED, FLOOR), (BASELINE, LANGUAGE)]
    common.show(["CPU time of", "over that of", "ratio"], [[a, b, f"{cpu[a] / cpu[b]:.1f}"] for a, b in pairs])
    return cpu


def whole_job(job, run, repeats):
    """Ranks that do identical work are run once and counted as often as they occur."""
    encoders, stages = [(2, rank) for rank in range(2)], [(3, rank) for rank in range(3)]
    stock, layout = {"workers": 1, "size": 12}, peers.WHOLE_JOB

    def cost(loader, **options):
        found = run(loader, job, len(job.rows) // 12, **stock, **options)
        return found["cpu"] * found["samples"] / len(job.rows)

    totals = []
    for _ in range(repeats):
        encoding = sum(cost(peers.data_loader, share=share) for share in encoders)
        language = [2 * sum(cost(peers.data_loader, share=s, pixels=p) for s in stages) for p in (True, False)]
        totals.append(
            {
                "full reads on every rank": layout.world_size * cost(peers.data_loader),
                "Bridge's canonical sampler": encoding + language[0],
                "the same, language ranks skip pixels": encoding + language[1],
                "mimo-loader": sum(cost(peers.ours, layout=layout, rank=rank) for rank in range(layout.world_size)),
            }
        )
    cpu = {name: statistics.median(total[name] for total in totals) for name in totals[0]}
    common.show(
        ["whole job", "CPU ms a sample, over 8 ranks", "over mimo-loader"],
        [[name, common.spread([t[name] for t in totals]), f"{cpu[name] / cpu['mimo-loader']:.1f}"] for name in cpu],
    )
    return cpu


def chart(one_rank, job, args):
    picture, axes = common.figure(1, 2, figsize=(11, 3.1))
    shown = {name: one_rank[name] for name in (*PEERS, FINISHED, UNFINISHED, FLOOR)}
    for own, cpu, title in zip(axes, (shown, job), ("One encoder rank", "Whole job of 8 ranks"), strict=True):
        bars = own.barh(list(cpu), cpu.values(), color=[common.OURS if "mimo" in n else common.OTHERS for n in cpu])
        own.bar_label(bars, fmt="%.1f", padding=3)
        own.set(title=title, xlabel="CPU ms a sample (less is better)", xlim=(0, 1.15 * max(cpu.values())))
        own.invert_yaxis()
    common.save_figure(picture, "cpu", args)


def main(args, folder):
    count, repeats, quiet = (12, 1, 0.02) if args.tiny else (48, 3, 0.3)
    for name in ("megatron.energon", "spdl.pipeline", "mimo_loader.chat_source.source"):
        importlib.import_module(name)  # so that no measurement includes imports
    oracles.bridge_module("megatron_mimo.canonical_sampler")
    rows = common.image_rows(args, folder, count)
    (peers.load(demo.processor(None)) if args.tiny else processors.qwen()).save_pretrained(folder / "processor")
    common.write_rows(folder / "rows.jsonl", rows * 20)
    samples = [{"image": Path(row["image"]).read_bytes(), "row": json.dumps(row).encode()} for row in rows]
    peers.prepare_for_energon(folder / "energon", samples)
    job, run = peers.Job(folder, str(folder / "processor"), rows), functools.partial(measure, quiet=quiet)
    chart(compare(job, run, repeats), whole_job(job, run, repeats), args)


if __name__ == "__main__":
    common.run(main, __doc__, common.DATA, chart=True)
