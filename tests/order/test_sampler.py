import itertools
import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mimo_loader import CanonicalGroupBatchSampler as Sampler
from mimo_loader import ConfigError, OrderConfig, StateError
from mimo_loader.order.permutation import FullOrder, seed_key
from support.ranks import python
from support.samplers import draw, module, stream

ORDERS = [
    OrderConfig(),
    OrderConfig(dataloader_type="single"),
    OrderConfig(shuffle="block", block_size=5),
    OrderConfig(shuffle="megatron"),
    OrderConfig(shuffle="megatron", data_sharding=False),
]


def alone(rows, size, order=None, consumed=0):
    return Sampler(rows, size, (1,), 1, 0, order, consumed)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 2), st.integers(0, 90), st.sampled_from(ORDERS)
)
def test_all_modules_join_to_one_stream_with_each_sample_once_an_epoch(dp_sizes, window, extra, order):
    size = math.lcm(*dp_sizes) * window
    rows, count = size + extra, 2 * (size + extra) // size + 1
    first, *others = (stream(module(rows, size, dp_sizes, dp, order), count) for dp in dp_sizes)
    assert all(other == first for other in others)
    if order.dataloader_type == "single":
        assert first == list(range(rows // size * size))
    else:
        epoch = rows // size * size if order.shuffle == "megatron" else rows
        assert sorted(first[:epoch]) == sorted(first[epoch : 2 * epoch]) == list(range(epoch))
    if order.shuffle != "megatron":
        assert first == stream([alone(rows, size, order)], count)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("before", [((2, 3), 6), ((4, 1), 12), ((1,), 3)])
def test_a_state_from_any_step_resumes_the_stream_under_any_layout(order, before):
    (dp_sizes, size), rows = before, 41
    whole = stream(module(rows, size, dp_sizes, dp_sizes[0], order), 160 // size)
    running = Sampler(rows, size, dp_sizes, dp_sizes[0], dp_sizes[0] - 1, order)
    for step in range(1, 90 // size):
        draw(running, 1)
        state = json.loads(json.dumps(running.state_dict()))
        for new_sizes, new_size in [((3, 2), 6), ((2, 2), 4), ((1, 5), 10)]:
            resumed = module(rows, new_size, new_sizes, new_sizes[0], order)
            for sampler in resumed:
                sampler.load_state_dict(state)
                assert sampler.state_dict()["position"] == state["position"]
            rest, expected = stream(resumed, 4), whole[step * size :]
            assert rest[: len(expected)] == expected[: len(rest)]
            assert len(rest) == 4 * new_size or order.dataloader_type == "single"


@pytest.mark.parametrize("order", ORDERS[:2])
def test_a_bare_count_is_exact(order):
    assert stream([alone(50, 5, order, 12)], 6) == stream([alone(50, 2, order)], 21)[12:]


def test_leftover_samples_lead_the_next_iteration():
    sampler, whole = alone(10, 4), stream([alone(10, 1)], 30)
    lengths, seen = [], []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        lengths.append(len(sampler))
        seen += [i for batch in sampler for i in batch]
    assert lengths == [2, 3, 2] and seen == whole[:28]
    sampler.set_epoch(1)
    assert next(iter(sampler)) == whole[10:14]


def test_a_spent_single_order_raises():
    sampler = alone(10, 4, ORDERS[1])
    assert list(sampler) == [[0, 1, 2, 3], [4, 5, 6, 7]] and len(sampler) == 0
    with pytest.raises(StateError, match="spent"):
        iter(sampler)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((100, 8, (2, 3), 2, 0), "use 6 or 12"),
        ((5, 6, (2, 3), 2, 0), "num_samples=5.* 6"),
        ((100, 12, (2, 3), 4, 0), "not among"),
        ((100, 6, (2, 3), 2, 2), "from 0 to 1"),
        ((100, 6, (), 2, 0), "positive"),
        ((100, 6, (2, 3), 2, 0, None, -6), "from 0"),
        ((100, 6, (2, 3), 2, 0, OrderConfig(shuffle="block")), "block_size"),
        ((100, 6, (2, 3), 2, 0, OrderConfig(shuffle="block", block_size=2, buffer_blocks=5)), "6 lanes"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Sampler(*arguments)


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_every_permutation_of_a_tiny_dataset_is_equally_likely(rows):
    epochs = FullOrder(rows, seed_key(1)).rows(np.arange(rows * 30_000)).reshape(-1, rows)
    counts = Counter(map(bytes, epochs.astype(np.uint8)))
    assert len(counts) == math.factorial(rows)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("rows", [16, 17, 33, 65])
def test_pairs_of_positions_are_uniform(rows):
    positions = (np.arange(100_000)[:, None] * rows + [0, 1]).ravel()
    first, second = FullOrder(rows, seed_key(2)).rows(positions).reshape(-1, 2).T
    counts = np.bincount(first * rows + second, minlength=rows * rows).reshape(rows, rows)
    assert stats.chisquare(counts[~np.eye(rows, dtype=bool)]).pvalue > 1e-3


@pytest.mark.parametrize("rows", [2**16 + 1, 2**18 + 1])
def test_a_large_shuffle_shows_no_structure(rows):
    order = FullOrder(rows, seed_key(3)).rows(np.arange(rows))
    assert np.array_equal(np.sort(order), np.arange(rows))
    cells = order * 32 // rows
    for other in (np.arange(rows) * 32 // rows, np.roll(cells, 1), np.roll(cells, math.isqrt(rows))):
        assert stats.chi2_contingency(np.bincount(cells * 32 + other).reshape(32, 32)).pvalue > 1e-3


def test_a_seed_is_not_an_epoch_of_another_seed():
    assert stream([alone(50, 50, OrderConfig(seed=1))], 1) != stream([alone(50, 50, OrderConfig(seed=0))], 2)[50:]


def test_a_trillion_samples_need_no_array_and_no_heavy_library():
    code = """import sys; from mimo_loader import CanonicalGroupBatchSampler as S
print(len(set(next(iter(S(10**12, 12, (2, 3), 2, 0, consumed_samples=10**15))))))
print({"torch", "transformers", "datasets", "megatron"} & set(sys.modules))"""
    assert python("-c", code).stdout.split() == ["6", "set()"]


def test_it_is_a_batch_sampler_of_a_torch_data_loader():
    batches = DataLoader(range(20), batch_sampler=Sampler(20, 6, (2, 3), 3, 1))
    assert [batch.tolist() for batch in batches] == list(Sampler(20, 6, (2, 3), 3, 1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_stateful_data_loader_resumes_where_the_trainer_is(workers, stop):
    def make():
        return StatefulDataLoader(range(40), batch_sampler=Sampler(40, 6, (2, 3), 2, 1), num_workers=workers)

    def endless(loader):
        while True:
            yield from (batch.tolist() for batch in loader)

    first, second = make(), make()
    batches = endless(first)
    seen = list(itertools.islice(batches, stop))
    second.load_state_dict(first.state_dict())
    assert seen + list(itertools.islice(endless(second), 9)) == draw(Sampler(40, 6, (2, 3), 2, 1), stop + 9)


def test_a_stateful_data_loader_saved_after_an_epoch_loses_nothing_of_the_next():
    first, second = (StatefulDataLoader(range(40), batch_sampler=alone(40, 4), num_workers=2) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == draw(alone(40, 4), 20)[10:]


def test_the_sampler_can_be_pickled():
    sampler = alone(40, 4, consumed=8)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_under_block_order_a_rank_keeps_to_its_own_blocks():
    rows, order = 12_007, OrderConfig(shuffle="block", block_size=50, buffer_blocks=24)
    samplers = module(rows, 12, (2, 3), 2, order)
    for _ in range(3):  # the epoch's end falls inside a micro-batch, and must not shift the lanes
        blocks = [np.array(list(sampler))[1:] // 50 for sampler in samplers]
        assert sum(len(np.unique(own)) for own in blocks) <= 241 + 1
        assert max(len(np.unique(own[start : start + 10])) for own in blocks for start in range(0, 990, 10)) <= 24
        assert np.mean(blocks[0][1:, 0] != blocks[0][:-1, 0]) > 0.3  # a lane's buffer is shuffled


def test_block_order_needs_its_state_and_keeps_its_lanes():
    def make(size, buffer, consumed=0):
        return alone(200, size, OrderConfig(shuffle="block", block_size=5, buffer_blocks=buffer), consumed)

    with pytest.raises(StateError, match="load_state_dict"):
        make(6, 6, consumed=6)
    with pytest.raises(StateError, match="buffer_blocks: saved 6, now 12"):
        make(6, 12).load_state_dict(make(6, 6).state_dict())
    larger = make(12, 12)
    larger.load_state_dict(make(6, 6).state_dict())
    assert stream([larger], 20) == stream([make(6, 6)], 40)
