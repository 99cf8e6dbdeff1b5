import itertools

import pytest

from mimo_loader import CanonicalGroupBatchSampler as Sampler
from mimo_loader import OrderConfig, StateError
from support import oracles
from support.ranks import needs_megatron
from support.samplers import draw, module, stream

pytestmark = needs_megatron


def theirs(framework, rows, size, dp, consumed, sharding):
    """The rest of the epoch in the framework's own sampler, with its ranks joined."""
    if framework == "megatron-bridge-scalable":
        ranks = [oracles.bridge_sampler(rows, size, [dp], dp, r, consumed, sharding=sharding) for r in range(dp)]
    else:
        from megatron.training.datasets import data_samplers

        kind = data_samplers if framework == "megatron-lm" else oracles.bridge_module("samplers")
        ranks = [
            kind.MegatronPretrainingRandomSampler(range(rows), rows, consumed, size // dp, r, dp, sharding)
            for r in range(dp)
        ]
    return [i for step in zip(*ranks, strict=False) for batch in step for i in batch]


@pytest.mark.parametrize("rows", [48, 53, 71])
@pytest.mark.parametrize(("kind", "sharding"), [("cyclic", True), ("cyclic", False), ("single", True)])
def test_the_order_is_bridges_canonical_samplers_id_for_id(rows, kind, sharding):
    order = OrderConfig(dataloader_type=kind, shuffle="megatron", data_sharding=sharding, seed=rows)
    for dp, rank in [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]:
        ours = Sampler(rows, 12, (2, 3), dp, rank, order)
        bridge = oracles.bridge_sampler(rows, 12, (2, 3), dp, rank, 0, kind, sharding)
        for _ in range(3 if kind == "cyclic" else 1):
            expected = list(ours)
            assert list(bridge) == expected
            bridge = oracles.bridge_sampler(
                rows, 12, (2, 3), dp, rank, ours.state_dict()["consumed_samples"] * (kind == "cyclic"), kind, sharding
            )


@pytest.mark.parametrize("framework", ["megatron-lm", "megatron-bridge", "megatron-bridge-scalable"])
@pytest.mark.parametrize(("rows", "sharding"), list(itertools.product([256, 261, 271], [True, False])))
def test_a_running_job_moves_here_in_mid_epoch(framework, rows, sharding):
    origin = {"origin_framework": framework, "origin_dp_size": 4, "origin_micro_batch_size": 16}
    order = OrderConfig(shuffle="megatron", data_sharding=sharding, **origin)
    first, second = (theirs(framework, rows, 16, 4, consumed, sharding) for consumed in (0, 256))
    for dp_sizes, size in [((2,), 8), ((3, 2), 6)]:
        rest = stream(module(rows, size, dp_sizes, dp_sizes[0], order, consumed_samples=80), 50)
        assert rest == (first + second)[80 : 80 + len(rest)]
        assert len(set(first[:80] + rest[:176])) == 256  # none repeated, none missed


def test_megatrons_own_resume_at_another_dp_size_repeats_samples():
    before, after = theirs("megatron-lm", 256, 16, 4, 0, True)[:80], theirs("megatron-lm", 256, 8, 2, 80, True)
    assert len(set(before + after)) < 256


def test_the_unsharded_orders_differ_on_ragged_sizes():
    frameworks = ["megatron-lm", "megatron-bridge", "megatron-bridge-scalable"]
    assert len({tuple(theirs(framework, 261, 16, 4, 0, False)) for framework in frameworks}) == 3


def test_a_bare_count_without_an_origin_and_a_contradicting_origin_are_refused():
    order = OrderConfig(shuffle="megatron")
    origin = {"origin_framework": "megatron-bridge-scalable", "origin_dp_size": 6, "origin_micro_batch_size": 6}
    with pytest.raises(StateError, match=", ".join(f"{key}={value!r}" for key, value in origin.items())):
        Sampler(50, 6, (2, 3), 2, 0, order, consumed_samples=12)
    resumed = Sampler(50, 6, (2, 3), 2, 0, OrderConfig(shuffle="megatron", **origin), consumed_samples=12)
    assert draw(resumed, 3) == draw(Sampler(50, 6, (2, 3), 2, 0, order), 5)[2:]
    other = OrderConfig(shuffle="megatron", origin_framework="megatron-lm", origin_dp_size=2, origin_micro_batch_size=6)
    with pytest.raises(StateError, match="origin: saved"):
        Sampler(50, 6, (2, 3), 2, 0, other).load_state_dict(resumed.state_dict())
    with pytest.raises(StateError, match="data_sharding: saved True, now False"):
        unsharded = OrderConfig(shuffle="megatron", data_sharding=False)
        Sampler(50, 6, (2, 3), 2, 0, unsharded).load_state_dict(resumed.state_dict())
