"""CPU time, speed and memory beside torch's DataLoader, Megatron-Energon and SPDL, on the same samples."""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import common
import peers
from measure import measure
from support import processors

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


def compare(job, repeats):
    runs = {name: [] for name in PEERS | OURS}
    for _ in range(repeats):  # in turn, so that a slow spell of the machine falls on all alike
        for name, (loader, options) in (PEERS | OURS).items():
            passes = 4 if name in (LANGUAGE, FLOOR) else 1
            runs[name].append(measure(loader, job, passes * len(job.rows) // peers.BATCH, **options))
    digits = {"cpu": 1, "rate": 0, "memory": 0, "first": 1}
    common.show(
        ["loader", "CPU ms a sample", "samples a second", "peak MB", "first batch, s"],
        [[name, *(common.spread([r[k] for r in own], d) for k, d in digits.items())] for name, own in runs.items()],
    )
    cpu = {name: statistics.median(run["cpu"] for run in own) for name, own in runs.items()}
    best = min(PEERS, key=cpu.get)
    pairs = [(BASELINE, FINISHED), (best, FINISHED), (BASELINE, UNFINISHED), (UNFINISHED, FLOOR), (BASELINE, LANGUAGE)]
    common.show(["CPU time of", "over that of", "ratio"], [[a, b, f"{cpu[a] / cpu[b]:.1f}"] for a, b in pairs])
    return cpu


def whole_job(job, repeats):
    """Ranks that do identical work are run once and counted as often as they occur."""
    encoders, stages = [(2, rank) for rank in range(2)], [(3, rank) for rank in range(3)]
    stock, layout = {"workers": 1, "size": 12}, peers.WHOLE_JOB

    def cost(loader, **options):
        run = measure(loader, job, len(job.rows) // 12, **stock, **options)
        return run["cpu"] * run["samples"] / len(job.rows)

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
        ["whole job", "CPU ms a sample, over 8 ranks", "times ours"],
        [[name, common.spread([t[name] for t in totals]), f"{cpu[name] / cpu['mimo-loader']:.1f}"] for name in cpu],
    )
    return cpu


def chart(one_rank, job):
    picture, axes = common.figure(1, 2, figsize=(11, 3.1))
    shown = {name: one_rank[name] for name in (*PEERS, FINISHED, UNFINISHED, FLOOR)}
    for own, cpu, title in zip(axes, (shown, job), ("One encoder rank", "Whole job of 8 ranks"), strict=True):
        bars = own.barh(list(cpu), cpu.values(), color=[common.OURS if "mimo" in n else common.OTHERS for n in cpu])
        own.bar_label(bars, fmt="%.1f", padding=3)
        own.set(title=title, xlabel="CPU ms a sample (less is better)", xlim=(0, 1.15 * max(cpu.values())))
        own.invert_yaxis()
    common.save_figure(picture, "cpu")


def dataset_rows(path, folder, count):
    """The first turn and image of rows spread over any dataset that the loader can read."""
    from mimo_loader import LoaderConfig
    from mimo_loader.batch.sample import SampleReader

    dataset, rows = SampleReader(LoaderConfig(dataset={"path": path}, micro_batch_size=1)).catalog.datasets[0], []
    for number in (step * dataset.rows // count for step in range(count)):
        chat = dataset.conversation(dataset.stored.get(number))
        texts = [
            "".join(p.get("text", "") for p in turn["content"]) for turn in chat.messages if turn["role"] != "system"
        ]
        if chat.media:
            (folder / str(number)).write_bytes(dataset.find(number, chat.media[0]).read())
            rows.append({"image": str(folder / str(number)), "question": texts[0], "answer": texts[1]})
    return (rows * count)[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset; without it, photographs are generated")
    parser.add_argument("--processors", nargs="+", default=["qwen"], choices=["qwen", "smolvlm"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", action="store_true", help="redraw the README's chart")
    args = parser.parse_args()
    print(common.hardware(), end="\n\n")
    for name in args.processors:
        with tempfile.TemporaryDirectory() as temporary:
            folder, count = Path(temporary), 72 if args.data and name == "qwen" else 12
            rows = dataset_rows(args.data, folder, count) if args.data else common.photographs(folder, count)
            getattr(processors, name)().save_pretrained(folder / "processor")
            job = peers.Job(folder, str(folder / "processor"), rows)
            with contextlib.redirect_stdout(io.StringIO()):
                job.prepare()
            print(f"{name}, {count} samples of {args.data or 'generated photographs'}\n")
            one_rank = compare(job, args.repeats)
            if name == "qwen" and args.data:
                total = whole_job(job, args.repeats)
                if args.chart:
                    chart(one_rank, total)


if __name__ == "__main__":
    main()
