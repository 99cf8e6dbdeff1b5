"""Holds this checkout to another: the same batches, states and counts, or with --cpu, the CPU time of a sample.

python benchmarks/against_commit.py main
python benchmarks/against_commit.py main --cases 'order/*' '*/qwen3/*'
python benchmarks/against_commit.py ../other-checkout --cpu
"""

import argparse
import collections
import fnmatch
import gc
import hashlib
import io
import itertools
import json
import logging
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
ATTRIBUTES = ["sample_ids", "datasets", "num_tokens", "num_supervised_tokens", "num_images", "num_media"]
ATTRIBUTES += ["media_tokens"]
RESUMED_STEPS = 2
FEWEST_ROUNDS = 30
ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONWARNINGS": "ignore",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}

# These run in a checkout's own process, and so import nothing of it before `enter`.


def enter(checkout, inputs):
    global commit_cases
    sys.path[:0] = [str(checkout), str(ROOT / "tests")]
    sys.dont_write_bytecode = checkout != ROOT
    os.chdir(inputs)
    import commit_cases
    import mimo_loader

    if not Path(mimo_loader.__file__).is_relative_to(checkout):
        raise ImportError(f"mimo_loader came from {mimo_loader.__file__}, and not from {checkout}")
    logging.getLogger("mimo_loader").setLevel(logging.ERROR)


def make_inputs(tiny):
    commit_cases.make_inputs(Path.cwd(), tiny)


def list_cases(timed):
    """Each one's ranks, and a digest that changes with its settings."""
    cases = commit_cases.TIMED if timed else commit_cases.CASES
    return {name: (case.ranks, digest(repr(case).encode())) for name, case in cases.items()}


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def described(value):
    import torch

    if isinstance(value, torch.Tensor):
        content = value.contiguous().flatten().view(torch.uint8).numpy()
        return f"{type(value).__name__} {value.dtype} {list(value.shape)} {digest(content)}"
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return repr(value)


def position(loader, case):
    names = ("consumed_samples", "epoch", "epoch_length")
    state = None if case.arguments.get("evaluation") else json.loads(json.dumps(loader.state_dict()))
    return {"state": state, "len": len(loader), **{name: getattr(loader, name) for name in names}}


def take(loader, case, count):
    return [
        {
            "batch": described(batch | {f".{name}": getattr(batch, name) for name in ATTRIBUTES}),
            **position(loader, case),
        }
        for batch in itertools.islice(loader.stream(), count)
    ]


def record_rank(case, rank, cache):
    with case.open(rank, cache) as loader:
        if case.before:
            with case.open(rank, cache, **case.before) as earlier:
                take(earlier, case, 3)
                loader.load_state_dict(earlier.state_dict())
        if case.skip:
            loader.skip(case.skip)
        start, read_at_start = position(loader, case), loader.stats()["bytes_read"]
        steps = take(loader, case, case.steps)
        stats = {name: count for name, count in loader.stats().items() if "seconds" not in name}
        # Workers read ahead, by an amount that depends on their speed.
        stats["bytes_read"] = None if "workers" in case.settings else stats["bytes_read"] - read_at_start
        return {"start": start, "steps": steps, "stats": stats}


def record(name, cache):
    case = commit_cases.CASES[name]
    return {f"rank {rank}": record_rank(case, rank, cache) for rank in case.ranks}


def resume(name, theirs, cache):
    """What should follow each of the other checkout's states, and what does. The ranks take turns."""
    case, expected, found = commit_cases.CASES[name], {}, {}
    for step in range(len(theirs["rank 0"]["steps"])):
        rank = case.ranks[step % len(case.ranks)]
        own = theirs[f"rank {rank}"]
        state, following = [own["start"], *own["steps"]][step]["state"], own["steps"][step : step + RESUMED_STEPS]
        if state is not None:
            with case.open(rank, cache) as loader:
                loader.load_state_dict(state)
                key = f"rank {rank} after {step}"
                expected[key], found[key] = {"resumed": following}, {"resumed": take(loader, case, len(following))}
    return expected, found


def start_timing(name, rank, cache):
    """Both checkouts share a core, so that they also share its neighbours and its clock."""
    global timed_case, timed_batches
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    timed_case = commit_cases.TIMED[name]
    loader = timed_case.open(rank, cache)
    timed_batches = loader.stream()
    time_round()
    gc.collect()
    gc.freeze()  # one full collection would cost as much as many rounds
    return loader.role.module


def time_round():
    """Its CPU seconds, and its samples."""
    began = time.process_time()
    samples = sum(len(batch.sample_ids) for batch in itertools.islice(timed_batches, timed_case.steps))
    return time.process_time() - began, samples


# The rest runs in the first process.


class Checkout(ProcessPoolExecutor):
    """A process that imports one checkout's mimo_loader. It starts at the first call."""

    def __init__(self, folder, inputs):
        super().__init__(1, multiprocessing.get_context("spawn"), enter, (folder, inputs))

    def call(self, function, *arguments):
        return self.submit(function, *arguments).result()


def unpacked(other, scratch):
    if Path(other, "mimo_loader").is_dir():
        return Path(other).resolve()
    archive = subprocess.run(["git", "archive", other, "mimo_loader"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch / "other", filter="data")
    return scratch / "other"


def inputs_in(records, tiny):
    inputs, draft = records / "inputs", records / "draft"
    with FileLock(records / "lock"):
        if not inputs.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            with Checkout(ROOT, draft) as maker:
                maker.call(make_inputs, tiny)
            draft.rename(inputs)
    return inputs


def kept_record(other, name, folder):
    """The folder also keeps the cache that the run left, with its indexes."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "record.json").exists():
            shutil.rmtree(folder / "cache", ignore_errors=True)
            (folder / "cache").mkdir()
            (folder / "record.json").write_text(json.dumps(other.call(record, name, folder / "cache")))
        return json.loads((folder / "record.json").read_text())


def differences(theirs, ours, path=()):
    if isinstance(theirs, list) and isinstance(ours, list):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs | ours:
            yield from differences(theirs.get(key, "(absent)"), ours.get(key, "(absent)"), (*path, key))
    elif theirs != ours:
        yield path, theirs, ours


def compare_case(other, this, name, folder, scratch):
    """Lines for each field that differs: how often it does, and the first place."""
    theirs = kept_record(other, name, folder)
    found = list(differences(theirs, this.call(record, name, scratch / name / "fresh")))
    cache = shutil.copytree(folder / "cache", scratch / name / "theirs")
    found += differences(*this.call(resume, name, theirs, cache))
    by_field = collections.defaultdict(list)
    for difference in found:
        by_field[tuple(key for key in difference[0][1:] if isinstance(key, str))].append(difference)
    return [
        f"  {' / '.join(map(str, path))} (and {len(later)} more)\n    other: {was}\n    this:  {now}"
        for (path, was, now), *later in by_field.values()
    ]


def compare(other, this, cases, records, scratch):
    failed = 0
    for name, (_, settings) in cases.items():
        try:
            lines = compare_case(other, this, name, records / name / settings, scratch)
        except Exception as error:  # its cause is the traceback in the checkout's own process
            lines = [f"  {error.__cause__ or traceback.format_exc()}"]
        if lines:
            failed += 1
            print(name, *lines, sep="\n", flush=True)
    print(f"{len(cases) - failed} of {len(cases)} cases are the same.")
    return failed


def median_interval(values):
    """The 95% confidence interval of the median, from the sign test, which assumes nothing of the noise."""
    outside = max(0, int(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return sorted(values)[outside], sorted(values)[-1 - outside]


def compare_cpu(other, this, cases, seconds, scratch):
    """Each ratio is of the same batches, made moments apart, so a slow spell of the machine falls on both."""
    print("| case | rank | other, CPU ms a sample | this | this / other | 95% interval |\n" + "| --- " * 6 + "|")
    sides = {"other": other, "this": this}
    for name, (ranks, _) in cases.items():
        for rank in ranks:
            times = {label: [] for label in sides}
            for label, side in sides.items():
                module = side.call(start_timing, name, rank, scratch / label)
            spent = 0
            while spent < seconds or len(times["this"]) < FEWEST_ROUNDS:
                for label in sorted(sides, reverse=len(times["this"]) % 2):
                    took, samples = sides[label].call(time_round)
                    times[label].append(1e3 * took / samples)
                    spent += took
            ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)]
            medians = [f"{statistics.median(values):.3f}" for values in (*times.values(), ratios)]
            interval = "{:.3f}-{:.3f}".format(*median_interval(ratios))
            print("| " + " | ".join([name, module, *medians, interval]) + " |", flush=True)


def try_out(scratch):
    with Checkout(ROOT, inputs := inputs_in(scratch, tiny=True)) as other, Checkout(ROOT, inputs) as this:
        cases = this.call(list_cases, False)
        compare_cpu(other, this, {"text": this.call(list_cases, True)["text"]}, 0, scratch)
        chosen = {name: cases[name] for name in ("control/transform/packed", "mixed/three")}
        return compare(other, this, chosen, scratch / "records", scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", help="a checkout's folder, or a commit")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs: this checkout against itself")
    parser.add_argument("--records", type=Path, default=ROOT / "build" / "against", help="keeps inputs and records")
    parser.add_argument("--cases", nargs="+", default=["*"], help="names, with * for any text")
    parser.add_argument("--list", action="store_true", help="print the cases' names")
    parser.add_argument("--cpu", action="store_true", help="compare CPU time instead")
    parser.add_argument("--seconds", type=float, default=6, help="of CPU for each ratio; more narrow its interval")
    args = parser.parse_args()
    if args.tiny == bool(args.other):
        parser.error("give either a commit or a checkout's folder, or --tiny")
    with tempfile.TemporaryDirectory() as temporary:
        scratch, records = Path(temporary), args.records.resolve()
        os.environ.update(ENVIRONMENT, MIMO_LOADER_CACHE=temporary)
        if args.tiny:
            sys.exit(bool(try_out(scratch)))
        records.mkdir(parents=True, exist_ok=True)
        folder, inputs = unpacked(args.other, scratch), inputs_in(records, tiny=False)
        with Checkout(folder, inputs) as other, Checkout(ROOT, inputs) as this:
            known = this.call(list_cases, args.cpu)
            if unmatched := [pattern for pattern in args.cases if not fnmatch.filter(known, pattern)]:
                parser.error(f"no case matches {unmatched[0]!r}; --list prints their names")
            cases = {name: known[name] for pattern in args.cases for name in fnmatch.filter(known, pattern)}
            if args.list:
                print(*cases, sep="\n")
            elif args.cpu:
                compare_cpu(other, this, cases, args.seconds, scratch)
            else:
                source = b"".join(path.read_bytes() for path in sorted(folder.glob("mimo_loader/**/*.py")))
                sys.exit(bool(compare(other, this, cases, records / digest(source), scratch)))


if __name__ == "__main__":
    main()
