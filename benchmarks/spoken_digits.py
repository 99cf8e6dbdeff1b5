"""Runs examples/own_encoder.py on digits that espeak-ng speaks, and holds some of its voices out."""

import itertools
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import common

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOICES = {"train": ["m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3"], "validation": ["m6", "m7", "f4", "f5"]}
SPEEDS = {"train": [150, 175, 200], "validation": [165]}
ITERATIONS = 100


def speak(folder):
    for split, voices in VOICES.items():
        rows = []
        for digit, voice, speed in itertools.product(DIGITS, voices, SPEEDS[split]):
            name = f"{digit}-{voice}-{speed}.wav"
            subprocess.run(
                ["espeak-ng", "-z", "-v", f"en+{voice}", "-s", str(speed), "-w", folder / name, digit], check=True
            )
            rows.append({"audio": name, "question": "Which digit?", "answer": digit})
        common.write_rows(folder / f"{split}.jsonl", rows)


def main():
    with tempfile.TemporaryDirectory() as folder:
        speak(Path(folder))
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3", "--master-addr", "127.0.0.1"]
        command = [*launch, common.ROOT / "examples" / "own_encoder.py", folder, str(ITERATIONS)]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    before, after = (line.split()[-1] for line in lines if line.startswith("held-out"))
    # An answer is a digit and the end of the turn, and only the first depends on the sound.
    guessing = math.log(len(DIGITS)) / 2
    print(common.hardware())
    common.show(
        ["held-out loss before", "after", "of the best guess without hearing"], [[before, after, f"{guessing:.4f}"]]
    )


if __name__ == "__main__":
    main()
