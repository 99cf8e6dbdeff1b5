"""Balancing: what it gains, what it never makes worse, and what a resume makes of it."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mimo_loader.plan.balance import balance
from mimo_loader.plan.workload import Work, with_attention
from support import records, workload
from support.loading import ONE, config, flat, joined, layout, read, rows, state_after, take
from support.records import RECORDS


def global_batches(steps, count):
    return [sorted(flat(steps[start : start + count])) for start in range(0, len(steps), count)]


@pytest.mark.parametrize(("shape", "target"), list(zip(workload.SHAPES, [0.02, 0.05, 0.12, 0.03], strict=True)))
def test_balancing_brings_waiting_under_its_target(shape, target):
    micro, whole, dp_sizes = shape
    costs = np.array(workload.costs(max(2, 2000 // whole) * whole, 0))
    order = workload.evened(costs, micro, whole, dp_sizes)
    assert sorted(order) == list(range(costs.shape[1]))
    for cost, dp in zip(costs, dp_sizes, strict=True):
        assert workload.waiting(cost[order], micro, dp) < target < workload.waiting(cost, micro, dp)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 4), st.integers(0, 999), st.booleans())
def test_no_module_waits_longer_and_no_peak_is_higher(dp_sizes, micro_batches, seed, in_lanes):
    random, size = np.random.default_rng(seed), int(np.lcm.reduce(dp_sizes)) * (1 + seed % 2)
    costs = random.lognormal(random.uniform(0, 9), 1.5, (len(dp_sizes), size * micro_batches)).astype(np.int64)
    lanes = np.arange(size) // 2 if in_lanes else None
    order = np.array(balance(list(map(Work, costs, dp_sizes)), size, lanes))
    assert sorted(order) == list(range(size * micro_batches))
    assert not in_lanes or (order % size // 2 == np.resize(lanes, len(order))).all()
    for cost, dp in zip(costs, dp_sizes, strict=True):
        before, after = (workload.loads(own, size, dp).max(axis=1) for own in (cost, cost[order]))
        assert after.sum() <= before.sum() and after.max() <= before.max()


def test_unpacked_batches_get_less_padding():
    source = [{"question": "Q", "answer": "a" * (n * 37 % 200 + 1)} for n in range(48)]

    def padded(balanced):
        by_rank = [read(config(global_batch_size=48, balance=balanced), layout(1, 2), r, source=source) for r in (1, 2)]
        return sum(max(batch["input_ids"].numel() for batch in step) for step in zip(*by_rank, strict=True))

    assert padded(True) < 0.75 * padded(False)


def test_long_samples_count_for_their_attention_too():
    costs = np.array(workload.costs(960, 0)) * [[0], [16]]
    plain = [s + i for s in range(0, 960, 96) for i in balance([Work(costs[1, s : s + 96], 3)], 12)]
    ours, compute = workload.evened(costs, 12, 96, (1, 3)), with_attention(costs[1])
    assert workload.waiting(compute[ours], 12, 3) < workload.waiting(compute[plain], 12, 3) / 2


def test_a_balanced_global_batch_keeps_its_samples_under_any_layout():
    source, settings = rows(60), config(global_batch_size=24, use_index=True)
    plain = joined(settings, layout(), 12, source=source)
    settings = dataclasses.replace(settings, balance=True)
    balanced = joined(settings, layout(), 12, source=source)
    assert balanced != plain and global_batches(balanced, 4) == global_batches(plain, 4)
    state = state_after(4, settings, layout(), source=source)
    moved = joined(dataclasses.replace(settings, micro_batch_size=12), layout(4, 2), 4, state=state, source=source)
    assert global_batches(moved, 2) == global_batches(plain, 4)[1:]
    resized = joined(dataclasses.replace(settings, global_batch_size=18), layout(), 6, state=state, source=source)
    assert sorted(flat(balanced[:4] + resized)) == list(range(60))


def test_in_the_middle_of_a_balanced_global_batch_a_resume_finishes_it_under_any_layout():
    source, settings = rows(60), config(global_batch_size=24, balance=True)
    state = state_after(5, settings, layout(), source=source)
    whole = joined(settings, layout(), 11, source=source)
    assert joined(settings, layout(tp=2), 6, state=state, source=source) == whole[5:]
    others = [(layout(3, 2), {}), (layout(), {"packing": "in_batch"}), (ONE, {"balance": False, "use_index": True})]
    for job, changes in others:
        found = joined(dataclasses.replace(settings, **changes), job, 7, state=state, source=source)
        assert global_batches(whole[:5] + found, 4)[:2] == global_batches(whole[:8], 4) and found != whole[5:]
    resized = joined(dataclasses.replace(settings, global_batch_size=18), layout(), 3, state=state, source=source)
    assert sorted(flat(whole[:5] + resized)) == sorted(flat(whole[:8]))


@pytest.mark.filterwarnings("ignore:An earlier release saved this state")
def test_a_released_state_that_is_saved_again_inside_its_global_batch_finishes_it_with_the_same_samples():
    processor, found = config().processor, []
    with records.open_loader("balance", processor, 0) as loader:
        loader.load_state_dict(RECORDS["balance"]["state"])
        again = loader.state_dict()
    for state, rank in itertools.product((RECORDS["balance"]["state"], again), (0, 1)):
        with records.open_loader("balance", processor, rank) as loader:
            loader.load_state_dict(state)
            found.append(take(loader, 1)[0].sample_ids)
    assert again["unfinished"][0] and sorted(flat(found[:2])) == sorted(flat(found[2:]))
