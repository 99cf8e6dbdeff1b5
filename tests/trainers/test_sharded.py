"""FSDP2, TP, CP and ZeRO over gloo, on images, video, sound and text, against one process."""

import importlib.util

import pytest
import torch
import transformers as t

from support import sharded_runs
from support.ranks import on_ranks

pytestmark = pytest.mark.slow

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
# Each run's first step on four ranks, and its second on two. Trainer resumes no model that is split as it loads.
RUNS = {
    "plain HSDP": (("plain", {"dp_shard": 2, "dp_replicate": 2}), ("plain", {"dp_shard": 2})),
    "plain TP": (("plain", {"tp": 2, "dp_shard": 2}), ("plain", {"dp_shard": 2})),
    "plain CP": (("plain", {"cp": 2, "dp_shard": 2}), ("plain", {"cp": 2})),
    "Trainer FSDP": (("trainer", {}, FSDP),) * 2,
    "Trainer TP": (None, ("trainer", {"tp_size": 2}, {})),
    "Trainer TP and FSDP": (("trainer", {"tp_size": 2, "fsdp_size": 2}, {}), None),
    "Lightning": (("lightning", 2, 2), ("lightning", 2, 1)),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    if not hasattr(getattr(t.distributed, "DistributedConfig", None), "fsdp_size"):
        pytest.skip("this transformers has other ways to ask for TP and FSDP")
    return sharded_runs.make_job(tmp_path_factory.mktemp("sharded"))


@pytest.fixture(scope="module")
def expected(job):
    return sharded_runs.one_process(job)


@pytest.fixture(scope="module")
def outcomes(job):
    last = {}
    for step, ranks in enumerate((4, 2)):
        runs = {name: steps[step] for name, steps in RUNS.items() if steps[step]}
        last |= on_ranks(ranks, sharded_runs.run_all, job, runs, step > 0)[-1]
    return last


def check(found, expected, job):
    """Under SGD, the change of a weight is the sum of its gradients."""
    start = sharded_runs.weights_of(sharded_runs.Omni.from_pretrained(job.training.processor))
    towers = {name: next((own for own in ("visual", "audio_tower") if own in name), "text") for name in start}
    for tower in ("visual", "audio_tower", "text"):
        names = [name for name in start if towers[name] == tower]
        ours, theirs = (torch.cat([(own.weights[n] - start[n]).flatten() for n in names]) for own in (found, expected))
        assert (ours - theirs).norm() / theirs.norm() < 1e-3, tower
    assert found.held_out == pytest.approx(expected.held_out, abs=1e-4)
    assert found.labels in (None, expected.labels)


@pytest.mark.parametrize("name", RUNS)
def test_gradients_and_the_held_out_loss_equal_one_process(name, outcomes, expected, job):
    check(outcomes[name], expected, job)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero_2_and_3_resume_and_equal_one_process(expected, job, monkeypatch):
    """On as many ranks: for another number, DeepSpeed's checkpoint must be converted."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    engine = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
    engine |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    runs = {f"ZeRO-{n}": ("trainer", {}, {"deepspeed": engine | {"zero_optimization": {"stage": n}}}) for n in (2, 3)}
    on_ranks(2, sharded_runs.run_all, job, runs, False)
    for found in on_ranks(2, sharded_runs.run_all, job, runs, True)[-1].values():
        check(found, expected, job)
