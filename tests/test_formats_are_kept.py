"""What users have stored opens whole and continues the same stream. Never rewrite a fixture: add one."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mimo_loader import CanonicalGroupBatchSampler, MimoLoader, OrderConfig
from mimo_loader.index.store import Index
from support.loading import config, ids, layout, take
from support.ranks import needs_megatron

FIXTURES = Path(__file__).parent / "fixtures"
ORDERS, STATES = (json.loads((FIXTURES / name).read_text()) for name in ("orders.json", "states_v1.json"))


def fixture_loader(options):
    datasets = [{**dataset, "path": FIXTURES / dataset["path"]} for dataset in options["dataset"]]
    return MimoLoader(config(**{**options, "dataset": datasets}), layout(), 0)


@pytest.mark.parametrize("case", ORDERS, ids=lambda case: f"{case['order']}-{case['rows']}")
def test_orders_are_pinned(case):
    sampler = CanonicalGroupBatchSampler(case["rows"], 6, (1, 3), 1, 0, OrderConfig(**case["order"]), case["consumed"])
    assert [next(iter(sampler)) for _ in case["batches"]] == case["batches"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STATES)
def test_a_state_of_each_version_continues_its_stream(name, version):
    case = json.loads((FIXTURES / f"states_v{version}.json").read_text())[name]
    with fixture_loader(case["config"]) as loader:
        loader.load_state_dict(case["state"])
        assert case["state"]["version"] == version and ids(take(loader, 8)) == case["next_ids"]


def test_a_version_1_index_opens_and_equals_one_built_today():
    stored, built = Index(FIXTURES / "index_v1"), fixture_loader(STATES["everything"]["config"])._planner.indexes[0]
    assert np.array_equal(stored.records, built.records) and np.array_equal(stored.usable, built.usable)
    assert stored.lookup(1) == built.lookup(1) and stored.lookup(1).shapes == {"images": [(60, 90)]}
    assert (stored.faults, stored.tokens_digest) == ({"no answer": 1}, built.tokens_digest)


@needs_megatron
def test_a_version_1_checkpoint_of_the_recipe_loads_with_its_optimizer_state():
    from mimo_bridge.sft import checkpoints

    folder, weight = str(FIXTURES / "checkpoint_v1"), torch.nn.Parameter(torch.zeros(4))
    one_rank = SimpleNamespace(own=SimpleNamespace(tp=SimpleNamespace(size=lambda: 1)))
    trainer = SimpleNamespace(piece=SimpleNamespace(weights={"w": weight}), role=layout().role(0), groups=one_rank)
    optimizer = torch.optim.AdamW([weight])
    checkpoints.load(folder, checkpoints.latest(folder), trainer, optimizer)
    assert weight.tolist() == [0, 1, 2, 3] and optimizer.state[weight]["exp_avg"].tolist() == [0, 2, 4, 6]
