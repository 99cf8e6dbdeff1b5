"""The CUDA tests and benchmarks/feeding.py on one GPU, in under ten minutes, with no network and no installation.

Each part has its own process and deadline, since a CUDA error spoils its process and a hang would take all the time.
"""

import argparse
import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = [
    *("torch", "torchvision", "transformers", "pyarrow", "pillow"),
    *("braceexpand", "cachetools", "hypothesis", "pydantic", "pytest", "simplejpeg", "xxhash"),
]
OPTIONAL = ["av", "megatron-core", "peft"]  # the tests that need one skip without it
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # as torchrun has it
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins are none of ours
    "PYTHONUNBUFFERED": "1",
    "COLUMNS": "240",  # pytest cuts a failure's reason to this width
}
_RESULT = re.compile(r"^(?:\||Pixels|Tower|SKIPPED|FAILED|ERROR|[\w.]+Error\b|\d+ \w+.* in [\d.]+s).*", re.MULTILINE)


def parts(device):
    """Each one's arguments, and the second by which it must end. Time that one leaves goes to the next."""
    tests = ["-m", "pytest", "tests/models/test_cuda.py", "-q", "--tb=short", "--disable-warnings"]
    tests += ["-p", "no:cacheprovider", "--no-fold-skipped", "-m", "cuda" if device == "cuda" else "not cuda"]
    return {
        "benchmark": (["benchmarks/feeding.py", *(["--tiny"] if device == "cpu" else [])], 270),
        "batches": ([*tests, "-k", "not train"], 390),
        "training": ([*tests, "-k", "train"], 560),
    }


def run(arguments, seconds):
    """The verdict and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(seconds)
            verdict = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            os.killpg(process.pid, signal.SIGINT)  # on which pytest still reports, and Python shows where it hung
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a worker left behind would slow the next part
            process.wait()
        log.seek(0)
        return verdict, log.read()


def run_all(chosen, began):
    """Results come again at the end, for those who see only the tail of a long log."""
    summary, verdicts = [], []
    for name, (arguments, deadline) in chosen.items():
        print(f"\n## {name}", flush=True)
        started = time.monotonic()
        verdict, output = run(arguments, began + deadline - started)
        print(output, flush=True)
        verdicts.append(verdict)
        summary += ["", f"{name}: {verdict}, after {time.monotonic() - started:.0f} s", *_RESULT.findall(output)]
    print("## Summary", *summary, sep="\n")
    return int(set(verdicts) != {"passed"})


def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def add_paths(wheels, site):
    if wheels:
        files = sorted(wheels.glob("*.whl")) or sys.exit(f"There is no wheel in {wheels}.")
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
        if subprocess.run([sys.executable, *install, "--disable-pip-version-check", *files]).returncode:
            sys.exit(f"The wheels in {wheels} could not be unpacked; gather them for this Python and platform.")
    sys.path.insert(0, site)
    paths = [str(ROOT), str(ROOT / "bridge"), site, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def main():
    began, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs, on the CPU")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, to unpack for this run alone")
    parser.add_argument("--parts", nargs="+", choices=list(parts("cuda")), help="only these (all)")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that `run` ends its part
    with tempfile.TemporaryDirectory() as site:
        add_paths(args.wheels, site)
        print(", ".join(f"{name} {version(name) or 'missing'}" for name in NEEDED + OPTIONAL), flush=True)
        if missing := [name for name in NEEDED if not version(name)]:
            sys.exit(f"Nothing can run without {', '.join(missing)}; see docs/benchmarks.md.")
        if not args.tiny:
            verdict, output = run(["-c", "import torch; torch.ones(1, device='cuda').item()"], 120)
            if verdict != "passed":
                reason = output.strip().rpartition("\n")[2] or verdict
                sys.exit(f"torch can use no GPU here ({reason}). Pass --tiny to try the command without one.")
        known = parts("cpu" if args.tiny else "cuda")
        chosen = {name: part for name, part in known.items() if name in (args.parts or [name])}
        return run_all(chosen, began)


if __name__ == "__main__":
    sys.exit(main())
