"""The model of a step's time, and the plans that shorten it."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader
from mimo_loader.plan.timing import Pipeline
from mimo_loader.plan.workload import Slots
from support import sleeping, workload
from support.loading import config, joined, layout, read, rows
from support.ranks import needs_megatron
from support.workload import separate


def step_time(job, loads, **settings):
    pipeline = Pipeline(LoaderConfig(micro_batch_size=1, **settings), job, list(loads))
    return pipeline.step_time([np.array(own)[..., None] for own in loads.values()])[0]


@pytest.mark.parametrize(("count", "pp"), [(1, 1), (2, 4), (8, 1), (8, 4)])
def test_even_work_takes_its_micro_batches_and_one_filling(count, pp):
    loads = {"images": np.ones((count, 2)), "language": np.ones((count, 3))}
    assert step_time(separate((2, 3), pp), loads) == 3 * (count + pp)
    assert step_time(separate((2, 3), pp), loads, frozen_encoders=["images"]) == 3 * (count + pp) - 2


def test_ranks_wait_for_each_other_only_where_they_meet():
    loads, plain = {"images": [[0, 0], [0, 0]], "language": [[5, 1], [1, 5]]}, Layout.data_parallel(2)
    experts = Layout.parse(["images=dp=2", "language=dp=2,ep=2"])
    shared = Layout.parse(["images=dp=2,rank_offset=0", "language=dp=2,rank_offset=0"])
    assert step_time(plain, loads, sharded=False) == step_time(separate((2, 2)), loads) == 3 * 6
    assert {step_time(job, loads) for job in (plain, experts, shared)} == {3 * 10}
    assert step_time(separate((2, 2)), loads, sharded=True) == 3 * 10


@needs_megatron
@pytest.mark.slow
@pytest.mark.parametrize("modules", ["images=dp=1 language=dp=2,pp=2", "images=dp=1,pp=2 audio=dp=2 language=dp=2"])
def test_the_model_gives_the_step_of_megatrons_own_schedule(modules):
    """By the order of events, and not by the clock: no pass starts before the model says that it can."""
    job, random = Layout.parse(modules.split()), np.random.default_rng(0)
    loads = {name: random.lognormal(-4, 1, (5, module.dp)) for name, module in job.modules.items()}
    ((seconds, by_rank),) = sleeping.run_steps(job, [loads])
    assert seconds >= step_time(job, loads)
    for role in map(job.role, range(job.world_size)):
        ahead = job.modules[role.module].pp - 1 - role.pp_rank
        ahead += job.modules["language"].pp * (role.module != "language")
        assert [is_forward for *_, is_forward in by_rank[role.rank]].index(False) == ahead + 1


@pytest.mark.parametrize(
    ("micro", "whole", "dp_sizes", "pp", "most"),
    [
        (12, 96, (2, 3), 1, 1.10),
        (12, 96, (2, 3), 4, 1.42),
        (16, 128, (4, 8), 1, 1.15),
        (16, 128, (4, 8), 4, 1.75),
        (8, 512, (2, 8), 4, 1.5),
        (512, 4096, (2, 8), 4, 1.42),
    ],
)
def test_balancing_shortens_the_step(micro, whole, dp_sizes, pp, most):
    count = max(1, 1024 // whole) * whole
    arranger = workload.arranger(workload.costs(count, 0), micro, separate(dp_sizes, pp))
    batches = workload.global_batches(count, whole)
    ours, even = (workload.step_ratio(arranger, batches, map(f, batches)) for f in (arranger.order, arranger.evened))
    assert ours < most < even


def test_every_machine_finds_the_same_plan():
    arranger = workload.arranger(np.arange(48).reshape(2, 24) ** 2 % 97 + [[0], [100]], 6, separate((2, 3), 2))
    order = arranger.order(workload.global_batches(24, 24)[0])
    assert order == [15, 12, 14, 4, 18, 23, 19, 21, 8, 17, 20, 9, 5, 16, 13, 7, 22, 6, 11, 0, 1, 2, 3, 10]


@st.composite
def jobs(draw):
    sizes = st.fixed_dictionaries({"dp": st.integers(1, 4), "pp": st.integers(1, 3), "ep": st.sampled_from([1, 1, 2])})
    names = draw(st.sampled_from([[], ["images"], ["images"], ["images", "audio"]]))
    return Layout({name: draw(sizes) for name in (*names, "language")})


@given(jobs(), st.integers(1, 5), st.integers(0, 999), st.sampled_from(["none", "in_batch"]), st.booleans())
def test_no_step_is_slower_no_peak_is_higher_and_lanes_are_kept(job, micro_batches, seed, packing, in_lanes):
    random, size = np.random.default_rng(seed), job.grid_size * (1 + seed % 2)
    count, parts = size * micro_batches, max(2, len(job.modules))
    costs = random.lognormal(random.uniform(0, 9), 1.5, (parts, count)).astype(np.int64).clip(0, 1 << 23)
    costs[-1] += 1
    arranger = workload.arranger(costs, size, job, in_lanes, packing=packing, sharded=[None, True, False][seed % 3])
    own, (batch,) = arranger.workload, workload.global_batches(count, count)
    if seed % 4 == 0:  # samples with several sequences
        sequences = random.integers(1, 4, count)
        longest = -(-costs[-1] // sequences)
        own.costs = own.costs._replace(sequences=sequences.__getitem__, longest=longest.__getitem__)
    order = np.array(arranger.order(batch))
    assert sorted(order) == list(range(count))
    assert own.step_ratio(Slots.of([batch[place] for place in order])) <= own.step_ratio(Slots.of(batch))
    measured = own.measure(Slots.of(batch))
    for work in (*measured.tokens, *measured.padded):
        assert work.take(order).loads(size).max() <= work.loads(size).max()
        assert not in_lanes or (order % size * work.ranks // size == np.arange(count) % size * work.ranks // size).all()


@pytest.mark.parametrize("truth", [{"encoder_work": {"images": 0.1}}, {"frozen_encoders": ["images"]}])
def test_a_plan_that_knows_the_towers_work_is_faster(truth):
    costs, batches = workload.costs(960, 0), workload.global_batches(960, 96)
    told, untold = (workload.arranger(costs, 12, separate((2, 3), 2), **own) for own in (truth, {}))
    informed, blind = (workload.step_ratio(told, batches, map(own.order, batches)) for own in (told, untold))
    assert informed < 0.99 * blind


def test_where_ranks_meet_at_every_micro_batch_they_get_even_work():
    costs, (batch,) = workload.costs(64, 0), workload.global_batches(64, 64)
    shared = Layout.parse(["images=dp=4,rank_offset=0", "language=tp=2,dp=2,rank_offset=0"])
    for job, sharded in [(shared, False), (Layout.data_parallel(4), True), (Layout.data_parallel(4), None)]:
        arranger = workload.arranger(costs, 8, job, sharded=sharded)
        assert arranger.order(batch) == arranger.evened(batch)
    arranger = workload.arranger(costs, 8, Layout.data_parallel(4), sharded=False)
    assert workload.step_ratio(arranger, [batch], [arranger.order(batch)]) < 1.002


def test_the_batches_that_ranks_get_make_a_shorter_step():
    source, job = rows(96), layout(pp=2)

    def seconds(balance):
        settings = config(global_batch_size=48, packing="in_batch", balance=balance)
        batches = [read(settings, job, rank, source=source) for rank in range(5)]
        images = np.array([[sum(batch.media_tokens["images"]) for batch in own] for own in batches[:2]]).T
        language = np.array([[batch.num_tokens for batch in own] for own in batches[2:]]).T
        steps = zip(*(np.split(own / own.mean(), 2) for own in (images, language)), strict=True)
        return sum(step_time(job, {"images": first, "language": second}) for first, second in steps)

    assert seconds(True) < 0.8 * seconds(False)


def test_settings_for_balancing_reach_the_plan_and_are_checked():
    source, settings = rows(48), config(global_batch_size=48, balance=True)
    told = dataclasses.replace(settings, encoder_work={"images": 0.05})
    assert joined(told, layout(), source=source) != joined(settings, layout(), source=source)
    with pytest.raises(ConfigError, match=r"frozen_encoders names 'vision'.*it has \['images'\]"):
        MimoLoader(dataclasses.replace(settings, frozen_encoders=["vision"]), layout(), 0, source=source)
    with pytest.raises(ConfigError, match="gives 'images' 0"):
        config(encoder_work={"images": 0})


def test_samples_of_your_own_take_the_settings_for_balancing():
    own = {"source": range(48), "collate_fn": list, "costs": workload.costs(48, 0)[1]}
    plain = LoaderConfig(micro_batch_size=6, global_batch_size=48, balance=True, workers={"num_workers": 0})
    untold = read(plain, layout(2, 2), **own)
    for told in ({"encoder_work": {"images": 0.05}}, {"frozen_encoders": ["images"]}, {"sharded": True}):
        assert read(dataclasses.replace(plain, **told), layout(2, 2), **own) != untold
