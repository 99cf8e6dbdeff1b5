"""Faults at random, among all the features. A run gives the calm run's batches, or the error of one of its faults."""

import dataclasses
import multiprocessing
import os
import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from mimo_loader import DataError, MimoLoader, MimoLoaderError, StateError, WorkerConfig, WorkerError
from support.formats import write_parquet, write_tar
from support.loading import ONE, assert_same, config, layout, read, rows, write_jsonl

STEPS = 12
LAYOUTS = [layout(2, 3), layout(3, 2), layout(1, 2, pp=2), ONE]
ORDERS = [{}, {"shuffle": "block", "block_size": 4}, {"shuffle": "megatron"}]
WORKERS = [{"num_workers": 0}, {}, *[{"num_workers": 1, "kind": "process", "start_method": "fork"}] * 2]


class Effect(NamedTuple):
    """What a fault may do to the run. By default, nothing. An error is its type and a pattern of its message."""

    ends_the_launch: bool = False
    errors_in_the_launch: tuple = ()
    errors_on_resuming: tuple = ()
    forbids_resuming: bool = False


def write_data(folder, start=0):
    folder.mkdir(exist_ok=True)
    source = rows(45, size=(30, 50), start=start)
    source[7]["answer"] = ""
    write_tar(folder / "shards" / "m.tar", source[:20])
    write_jsonl(folder, source[20:33])
    write_parquet(folder / "c.parquet", source[33:])


def kill_a_worker(choose, folder, loader):
    for child in multiprocessing.active_children():
        if child.name == "mimo-loader":
            child.kill()
    return Effect()


def stop_the_workers(choose, folder, loader):
    loader.close()
    return Effect()


def add_a_shard(choose, folder, loader):
    write_tar(folder / "data" / "shards" / "a.tar", rows(20, size=(30, 50), start=200))
    loader.close()
    return Effect(errors_on_resuming=((StateError, "a.tar is new, with 20 rows"),), forbids_resuming=True)


def rewrite_a_shard(choose, folder, loader):
    write_tar(folder / "data" / "shards" / "m.tar", rows(20, size=(30, 50), start=choose.randrange(10, 80)))
    # The launch meets the change only if it goes on to read that shard, or to start a worker process.
    when_met = (DataError, r"m\.tar changed during the run"), (WorkerError, r"A worker's data in .*m\.tar is")
    on_resuming = ((StateError, "is edited"),)
    return Effect(errors_in_the_launch=when_met, errors_on_resuming=on_resuming, forbids_resuming=True)


def change_directory(choose, folder, loader):
    os.chdir(folder / "elsewhere")
    loader.close()
    return Effect()


def damage_the_cache(choose, folder, loader):
    """Between two launches, since a file that is mapped into memory is past checking."""
    path = choose.choice(sorted(path for path in (folder / "cache").rglob("*") if path.is_file()))
    data = path.read_bytes()
    kept = data[: choose.randrange(len(data) + 1)]
    path.unlink()
    path.write_bytes(choose.choice([kept, kept.ljust(len(data), b"\0")]))
    # An index is costly, so it is built again only when the user says so. All else is mended unasked.
    is_index = path.is_relative_to(folder / "cache" / "index") and path.suffix in (".json", ".npy")
    errors = ((DataError, "(?s)The index in .* cannot be read.*index --rebuild"),) if is_index else ()
    return Effect(ends_the_launch=True, errors_on_resuming=errors)


def resume(choose, folder, loader):
    return Effect(ends_the_launch=True)


FAULTS = [
    *[kill_a_worker, stop_the_workers, change_directory, damage_the_cache, resume] * 3,
    add_a_shard,
    rewrite_a_shard,
]


def run_with_faults(seed, folder):
    """How many steps were checked before the run's end or an error."""
    choose = random.Random(seed)
    order, paths = choose.choice(ORDERS), ["data/shards/*.tar", "data/train.jsonl", "data/c.parquet"]
    settings = config(
        dataset=[{"path": path} for path in paths[: 1 if order == ORDERS[2] else choose.choice([1, 3])]],
        order={"seed": seed, **order},
        packing=choose.choice(["none", "in_batch", "full"]),
        balance=choose.random() < 0.4,
        use_index=choose.random() < 0.4,
        **{"pack_window": 20, "seq_length": 130, "on_bad_sample": "skip", "cache_dir": str(folder / "cache")},
    )
    if order == ORDERS[2]:
        origin = {"origin_framework": "megatron-lm", "origin_dp_size": 2, "origin_micro_batch_size": 6}
        settings = dataclasses.replace(settings, order={**order, **origin})
    # A calm run for each launch that may come: its layout, its rank, and all that this rank would get.
    launches = [(job, choose.randrange(job.world_size)) for job in choose.choices(LAYOUTS, k=3)]
    calm = [read(settings, job, rank, STEPS) for job, rank in launches]

    step, state, effects = 0, None, []
    try:
        while step < STEPS:
            os.chdir(folder)
            number = choose.randrange(len(launches))
            workers = WorkerConfig(**choose.choice(WORKERS))
            expected = [error for effect in effects for error in effect.errors_on_resuming]
            with MimoLoader(dataclasses.replace(settings, workers=workers), *launches[number]) as loader:
                if state:
                    loader.load_state_dict(state)
                    loader.set_epoch(state["epoch"])
                assert not any(effect.forbids_resuming for effect in effects), f"seed {seed} resumed on other data"
                expected = []
                for batch in loader.stream():
                    assert_same(batch, calm[number][step])
                    step, state = step + 1, loader.state_dict()
                    if step == STEPS:
                        break
                    if choose.random() < 0.5:
                        effects.append(choose.choice(FAULTS)(choose, folder, loader))
                        expected += effects[-1].errors_in_the_launch
                        if effects[-1].ends_the_launch:
                            break
    except MimoLoaderError as error:
        if not any(isinstance(error, kind) and re.search(pattern, str(error)) for kind, pattern in expected):
            raise
    return step


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 24), marks=pytest.mark.slow)], ids=str)
def test_no_fault_changes_a_batch(tmp_path, monkeypatch, seeds):
    checked = 0
    for seed in seeds:
        folder = Path(tmp_path, str(seed))
        (folder / "elsewhere").mkdir(parents=True)
        write_data(folder / "data")
        write_data(folder / "elsewhere" / "data", start=100)
        monkeypatch.chdir(folder)
        checked += run_with_faults(seed, folder)
        shutil.rmtree(folder / "cache")
    assert checked > STEPS * len(seeds) / 2  # most faults are survived
