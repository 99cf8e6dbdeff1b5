"""What users have stored opens whole and continues the same stream. Never rewrite a fixture: add one."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mimo_loader import CanonicalGroupBatchSampler, MimoLoader, OrderConfig, StateError
from mimo_loader.index.store import Index
from mimo_loader.plan.arrange import Arranger
from mimo_loader.plan.first_balance import first_balance
from mimo_loader.trainers.batches import TrainingBatches
from support.changing import Files
from support.loading import config, ids, layout, take
from support.ranks import needs_megatron

FIXTURES = Path(__file__).parents[1] / "fixtures"
ORDERS, STATES = (json.loads((FIXTURES / name).read_text()) for name in ("orders.json", "states_v1.json"))


def fixture_config(options):
    datasets = [{**dataset, "path": FIXTURES / dataset["path"]} for dataset in options["dataset"]]
    return config(**{**options, "dataset": datasets})


def fixture_loader(options):
    return MimoLoader(fixture_config(options), layout(), 0)


@pytest.mark.parametrize("case", ORDERS, ids=lambda case: f"{case['order']}-{case['rows']}")
def test_orders_are_pinned(case):
    sampler = CanonicalGroupBatchSampler(case["rows"], 6, (1, 3), 1, 0, OrderConfig(**case["order"]), case["consumed"])
    assert [next(iter(sampler)) for _ in case["batches"]] == case["batches"]


def _by_first_rule(arranger, slots):
    works = arranger.given_work(slots)
    return first_balance([work.costs for work in works], [work.ranks for work in works], 6)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", STATES)
def test_a_state_of_each_version_continues_its_stream(name, version, monkeypatch):
    # These ids were dealt out by the first rule. test_release_0_1.py has the same global batches under today's.
    monkeypatch.setattr(Arranger, "order", _by_first_rule)
    case = json.loads((FIXTURES / f"states_v{version}.json").read_text())[name]
    with fixture_loader(case["config"]) as loader:
        loader.load_state_dict(case["state"])
        assert case["state"]["version"] == version and ids(take(loader, 8)) == case["next_ids"]


@pytest.mark.filterwarnings("ignore:An earlier release saved this state")
@pytest.mark.parametrize("name", ["padded", "lanes"])
def test_a_state_from_inside_a_global_batch_of_even_ranks_continues_its_stream(name, monkeypatch):
    monkeypatch.setattr(Arranger, "order", Arranger.evened)  # by which the later global batches were dealt out
    case = json.loads((FIXTURES / "states_v2_balanced.json").read_text())[name]
    with fixture_loader(case["config"]) as loader:
        loader.load_state_dict(case["state"])
        assert case["state"]["unfinished"] and ids(take(loader, 8)) == case["next_ids"]


CHANGED_RUNS = {
    "full": {"dataset": {"holdout": 0.2}},
    "block": {"order": {"shuffle": "block", "block_size": 3}},
    "packed": {"packing": "full", "seq_length": 120, "pack_window": 20, "micro_batch_size": 2},
}


def changed_run(folder, options):
    """Its data and its state, after two changes in one pass."""
    files = Files(folder, a=[20, 20], b=[30])
    _, state = files.launch(2, **options)
    files.rows["a"]["10.jsonl"] += files.new(9)
    _, state = files.launch(1, state, accept_changes=True, **options)
    del files.rows["a"]["20.jsonl"]
    return files, files.launch(1, state, accept_changes=True, **options)[1]


@pytest.mark.parametrize("name", CHANGED_RUNS)
def test_a_version_3_state_with_accepted_changes_continues_its_stream(name, tmp_path):
    case = json.loads((FIXTURES / "states_v3_changed.json").read_text())[name]
    files, _ = changed_run(tmp_path, CHANGED_RUNS[name])
    assert files.launch(12, case["state"], **CHANGED_RUNS[name])[0] == case["next"]


def test_what_the_trainers_checkpoints_hold_in_version_1_continues_its_stream():
    case = json.loads((FIXTURES / "trainers_v1.json").read_text())
    batches = TrainingBatches(fixture_config(case["config"]), 1, 0)
    batches.restore(case["saved"])
    assert ids(batches) == case["next_ids"]


def test_a_version_1_index_opens_and_equals_one_built_today():
    stored, built = (
        Index(FIXTURES / "index_v1"),
        fixture_loader(STATES["everything"]["config"])._source.planner.indexes[0],
    )
    assert np.array_equal(stored.records, built.records) and np.array_equal(stored.usable, built.usable)
    assert stored.lookup(1) == built.lookup(1) and stored.lookup(1).shapes == {"images": [(60, 90)]}
    assert (stored.summary.faults, stored.summary.tokens_digest) == ({"no answer": 1}, built.summary.tokens_digest)


@needs_megatron
@pytest.mark.parametrize(("version", "sizes"), [(1, (None, None)), (2, (2, 4)), (3, (2, 4))])
def test_a_checkpoint_of_the_recipe_loads_with_its_optimizer_state(version, sizes):
    from mimo_bridge.sft import checkpoints
    from mimo_bridge.sft.options import TrainOptions
    from mimo_bridge.sft.summary import read_summary

    folder, weight, moments = str(FIXTURES / f"checkpoint_v{version}"), torch.nn.Parameter(torch.zeros(4)), {}
    groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    chunk = SimpleNamespace(weights={"w": weight}, role=layout().role(0), groups=groups)
    summary = read_summary(folder)
    assert read_summary(f"{folder}/iter_0000001") == (summary if version == 3 else None)
    reference, other = ({}, None) if version == 3 else (None, {})  # that one is of a DPO run
    with pytest.raises(StateError, match=f"written with --objective {'preference' if version == 3 else 'sft'};"):
        checkpoints.load(folder, summary, TrainOptions(), [chunk], moments, other)
    checkpoints.load(folder, summary, TrainOptions(), [chunk], moments, reference)
    assert reference is None or (reference[weight].tolist() == [0, 3, 6, 9] and "reference" not in moments[weight])
    assert weight.tolist() == [0, 1, 2, 3] and moments[weight]["exp_avg"].tolist() == [0, 2, 4, 6]
    assert (summary.micro_batch_size, summary.global_batch_size) == sizes
