"""What a run's files and accepted changes cost its steps, its state and its resume. The files are made up."""

import argparse
import json
import time

import numpy as np

import common
from mimo_loader import LoaderConfig, MimoLoader, WorkerConfig
from mimo_loader.common.hashing import digest
from mimo_loader.plan.entries import DatasetIdentity, Identity, Part
from mimo_loader.sample_source import SampleSource
from support.loading import ONE, take

ROWS = 100  # in a file
CASES = [(1, 1, 0, 0), (1, 100_000, 0, 0), (1, 100_000, 0, 0.05), (1, 1000, 100, 0), (500, 1, 0, 0)]


class MadeUp(SampleSource):
    def __init__(self, datasets, files, holdout):
        blend = [
            {"weight": 1, "weight_schedule": {1000 * (n + 1): 2} if datasets > 1 else None} for n in range(datasets)
        ]
        config = LoaderConfig(dataset=blend, micro_batch_size=10, workers=WorkerConfig(num_workers=0))
        super().__init__(config, [files * ROWS] * datasets)
        self.parts = [[Part(f"shard-{f:06}.tar", ROWS, digest(n, f)) for f in range(files)] for n in range(datasets)]
        self.is_held = np.random.default_rng(0).random(files * ROWS) < holdout if holdout else None

    def entries(self, evaluation):
        if self.is_held is None:
            return super().entries(evaluation)
        return [self.entry(0, usable=np.flatnonzero(~self.is_held), held_out=np.flatnonzero(self.is_held))]

    def identity(self, earlier=None):
        return Identity([DatasetIdentity(parts=own) for own in self.parts])

    def load(self, draw, modules, context):
        return draw.sample_id

    def collate(self, shares, context):
        return {}


def loader_of(*sizes):
    source = MadeUp(*sizes)
    return MimoLoader(source.config, ONE, source=source)


def seconds(action, times=1):
    began = time.process_time()
    for _ in range(times):
        action()
    return (time.process_time() - began) / times


def measure(datasets, files, changes, holdout):
    """Each change adds a file, one step after the last."""
    loader = loader_of(datasets, files, holdout)
    for added in range(changes):
        take(loader, 1)
        state, loader = loader.state_dict(), loader_of(datasets, files + added + 1, holdout)
        loader.load_state_dict(state, accept_changes=True)
    take(loader, 1)
    loader.check_alignment()
    state, other = loader.state_dict(), loader_of(datasets, files + changes, holdout)
    resume = seconds(lambda: (other.load_state_dict(state), take(other, 1)))
    return seconds(loader.check_alignment, 2000), len(json.dumps(state)), seconds(loader.state_dict, 20), resume


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    found, table = [measure(*case) for case in CASES], []
    for (datasets, files, changes, holdout), (guard, size, saving, resume) in zip(CASES, found, strict=True):
        run = f"{datasets} datasets, each reweighted once" if datasets > 1 else f"{files:,} x {ROWS} rows"
        run += f", and {changes} changes in one pass" * bool(changes) + f", {holdout:.0%} held out" * bool(holdout)
        table.append([run, f"{guard / found[0][0]:.1f}", f"{size / 1e3:,.1f}", f"{saving * 1e3:.1f}", f"{resume:.2f}"])
    print(common.hardware())
    common.show(["run", "guard, over the first", "state, kB", "`state_dict()`, ms", "resume, s"], table)
