"""Full packing and blends."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader, StateError, probe_horizon
from mimo_loader.order import SequentialOrder
from mimo_loader.order.bits import Served
from mimo_loader.order.blend import Blend, Segment
from mimo_loader.order.dataset import DatasetOrder, Numbering, Passes, Revision
from mimo_loader.plan import resume
from mimo_loader.plan.entries import BlendEntry, Costs, DatasetIdentity, Identity, Load, Part
from mimo_loader.plan.history import Stream
from mimo_loader.plan.packs import fill_packs
from mimo_loader.plan.schedule import Schedule
from mimo_loader.plan.state import upgrade
from support import loading, workload
from support.loading import ONE, TEXT, config, flat, ids, joined, layout, read, rows, state_after, take, write_jsonl


def test_packs_are_98_percent_full_on_the_workload():
    windows = np.minimum(workload.costs(8192, 0)[1], 8192).reshape(8, 1024)
    packs = [window[pack].sum() for window in windows for pack in fill_packs(window.tolist(), 8192)]
    assert max(packs) <= 8192 and sum(packs) == windows.sum() and np.mean(packs) > 0.98 * 8192


def test_full_packs_fit_hold_each_sample_once_and_ignore_the_layout():
    source, settings = rows(100), config(packing="full", seq_length=300, pack_window=30)
    stream = flat(joined(settings, layout(), 12, source=source))
    assert sorted(stream[:100]) == sorted(stream[100:200]) == list(range(100))
    packs = read(dataclasses.replace(settings, micro_batch_size=1), count=72, source=source)
    assert ids(packs) == stream and max(pack.num_tokens for pack in packs) <= 300
    assert len({len(pack.sample_ids) for pack in packs}) > 1
    with MimoLoader(settings, layout(), 2, source=source) as loader:
        assert len(loader) == len(batches := list(loader)) and batches[0]["input_ids"].shape[0] == 1


def test_a_packed_resume_plans_one_window():
    source, settings = rows(400, TEXT), config(packing="full", seq_length=200, pack_window=40)
    state = state_after(12, settings, source=source)
    assert state["pack_offset"] > 0 and state["position"] % 40 == 0 < state["position"]
    with MimoLoader(settings, ONE, source=source) as loader:
        loader.load_state_dict(state)
        assert loader._schedule.slots._packs.cache_info().misses <= 1
        assert ids(take(loader, 3)) == ids(read(settings, count=15, source=source)[12:])


@given(
    st.lists(st.sampled_from([0, 0.1, 1 / 3, 1, 2, 7.5, 1000]), min_size=2, max_size=7).filter(any),
    st.integers(0, 10**13),
    st.none() | st.integers(0, 99),
)
def test_a_blend_keeps_its_ratio_over_any_stretch_and_serves_each_dataset_in_turn(weights, start, seed):
    passes = Passes(lambda length, *_: SequentialOrder(length), Revision(10**15, 0, None))
    parts = [DatasetOrder(passes, Numbering(n * 10**15, [(0, 10**15)]), Served()) for n in range(len(weights))]
    blend = Blend(parts, [Segment(0, 0, 0, weights, [0] * len(weights))], seed)
    drawn = blend.ids(np.arange(start, start + 300))
    counts = np.subtract(blend.drawn(start + 300), blend.drawn(start))
    assert np.array_equal(counts, np.bincount(drawn // 10**15, minlength=len(weights)))
    for number, weight in enumerate(weights):
        own = drawn // 10**15 == number
        drift = np.cumsum(own) - np.arange(1, 301) * weight / sum(weights)
        assert np.ptp(drift) <= 4 and set(np.diff(drawn[own])) <= {1} and (weight or not own.any())


@pytest.fixture
def blend(tmp_path):
    paths = {
        name: loading.write_jsonl(tmp_path, rows(count, TEXT, start=100 * number), f"{name}.jsonl")
        for number, (name, count) in enumerate({"a": 30, "b": 20, "c": 10}.items())
    }
    return lambda **weights: [DatasetConfig(path=paths[name], weight=weight) for name, weight in weights.items()]


def test_a_blend_without_weights_holds_every_row_once_an_epoch(blend):
    assert sorted(ids(read(config(dataset=blend(a=None, b=None, c=None))))) == list(range(60))


def test_an_epoch_leaves_out_a_dataset_at_weight_0(tmp_path):
    small, large = (write_jsonl(tmp_path, rows(count, [0], start=count), f"{count}.jsonl") for count in (12, 108))
    idle = config(dataset=[{"path": small, "weight": 1}, {"path": large, "weight": 0}])
    assert sorted(ids(read(idle))) == list(range(12)) and probe_horizon(idle, 3) == (36, 6)
    retired = config(dataset=[{"path": small, "weight": 1}, {"path": large, "weight": 9, "weight_schedule": {60: 0}}])
    with MimoLoader(retired, ONE) as loader:
        assert [(loader.epoch, len(ids(loader))) for _ in range(3)] == [(0, 60), (1, 12), (2, 12)]


@settings(max_examples=60)
@given(st.data())
def test_a_run_whose_lengths_change_draws_each_sample_once_through_further_resumes(data):
    plan = data.draw(st.sampled_from([{"packing": "full"}, {"balance": True}, {"packing": "full", "balance": True}]))
    own = LoaderConfig(
        micro_batch_size=2, global_batch_size=6, seq_length=20, pack_window=data.draw(st.integers(1, 30)), **plan
    )

    def stream(seed):
        lengths = np.random.default_rng(seed).integers(1, 21, 40).__getitem__
        return Stream.of(
            own,
            [BlendEntry(40, index_digest=str(seed))],
            [2],
            Costs(Layout.data_parallel(2), [Load("language", lengths)], lengths),
        )

    def run(schedule, count):
        for step in itertools.islice(schedule.steps(), count):
            drawn.extend(draw for slot in step.slots for draw in slot)
            schedule.place = step.after
            assert all(step.slots)
        return upgrade(resume.save(schedule, identity).to_dict())

    drawn, counts = [], data.draw(st.lists(st.integers(0, 9), min_size=3, max_size=3))
    new, identity = Schedule.new(stream(0)), Identity([DatasetIdentity()])
    for seed, count in enumerate((*counts, 60), 1):
        new = resume.restore(stream(seed), run(new, count), identity, resume.Request(accept_changes=True))
    assert len(drawn) == len(set(drawn)) and new.consumed == 2 * (sum(counts) + 60)
    assert set(itertools.product(range(40), range(2))) <= set(drawn)


def test_a_state_may_lie_past_all_the_packs_that_new_lengths_give_its_window():
    own, identity = LoaderConfig(micro_batch_size=1, seq_length=20, packing="full"), Identity([DatasetIdentity()])

    def stream(length):
        def lengths(sample_ids):
            return np.full_like(sample_ids, length)

        costs = Costs(ONE, [Load("language", lengths)], lengths)
        return Stream.of(own, [BlendEntry(40, index_digest=str(length))], [1], costs)

    schedule = Schedule.new(stream(20))
    schedule.skip(30)
    state = upgrade(resume.save(schedule, identity).to_dict())
    resumed = resume.restore(stream(2), state, identity, resume.Request(accept_changes=True))
    rest = [draw for step in itertools.islice(schedule.steps(), 10) for draw in step.slots[0]]
    assert sorted(next(resumed.steps()).slots[0]) == sorted(rest)


def test_after_a_change_of_weights_each_dataset_goes_on_from_its_own_place(blend):
    before = config(dataset=blend(a=1, b=1), micro_batch_size=5)
    whole = ids(read(before, count=20))
    after = ids(read(dataclasses.replace(before, dataset=blend(a=2, b=1)), count=3, state=state_after(4, before)))
    assert [i for i in after if i < 30] == [i for i in whole if i < 30][10:20]
    assert [i for i in after if i >= 30] == [i for i in whole if i >= 30][10:15]


def test_a_seek_back_keeps_todays_weights(blend):
    with MimoLoader(config(dataset=blend(a=1, b=0)), ONE) as loader:
        loader.load_state_dict(state_after(9, config(dataset=blend(a=1, b=1))))
        with pytest.warns(UserWarning, match="samples repeat"):
            loader.set_epoch(0)
        assert max(ids(take(loader, 3))) < 30


def test_datasets_are_matched_by_their_rows_when_one_is_added_and_none_may_vanish(blend):
    before = config(dataset=blend(a=1), micro_batch_size=5)
    state, grown = state_after(2, before), dataclasses.replace(before, dataset=blend(c=1, a=1))
    after = ids(read(grown, count=4, state=state))
    assert [i - 10 for i in after if i >= 10] == ids(read(before))[10:20]
    assert sorted(i for i in after if i < 10) == list(range(10))
    with pytest.raises(StateError, match="the dataset is gone, with its 10 rows"):
        read(before, state=state_after(1, grown))
    with pytest.warns(UserWarning, match="never changed"):
        assert ids(read(grown, count=1, consumed_samples=10)) == ids(read(grown, count=3))[10:]


def test_a_refusal_names_a_dataset_of_one_file_once(blend, tmp_path):
    state = state_after(1, settings := config(dataset=blend(a=None)))
    write_jsonl(tmp_path, rows(34, TEXT), "a.jsonl")
    with pytest.raises(StateError, match=r"\n  \S+/a\.jsonl has grown by 4 rows"):
        read(settings, state=state)


@pytest.mark.parametrize("stop", range(1, 12, 2))
def test_a_blend_that_changes_inside_a_pack_window_loses_and_repeats_nothing(blend, stop):
    before = config(dataset=blend(a=1, b=1), packing="full", seq_length=150, pack_window=16, micro_batch_size=2)
    with MimoLoader(dataclasses.replace(before, dataset=blend(a=3, b=1, c=1)), ONE) as loader:
        loader.load_state_dict(state_after(stop, before))
        seen = ids(read(before, count=stop) + take(loader, 3))
        state = loader.state_dict()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        while loader.state_dict()["pack_offset"]:
            seen += ids(take(loader, 1))
    counts = np.bincount(seen, minlength=60)
    assert all(np.ptp(counts[low:high]) <= 1 for low, high in itertools.pairwise([0, 30, 50, 60]))


@settings(max_examples=150)
@given(st.data())
def test_a_lone_datasets_epochs_stay_its_passes_while_files_come_and_go(data):
    plan = data.draw(
        st.sampled_from([{}, {"packing": "full"}, {"balance": True}, {"packing": "full", "balance": True}])
    )
    own = LoaderConfig(
        micro_batch_size=2, global_batch_size=6, seq_length=20, pack_window=data.draw(st.integers(1, 30)), **plan
    )
    sizes, state, drawn = data.draw(st.lists(st.integers(1, 9), min_size=5, max_size=5)), None, []
    for _ in range(data.draw(st.integers(2, 6))):
        parts = [Part(str(n), sizes[n], str(n)) for n in data.draw(st.sets(st.integers(0, 4), min_size=2))]
        names = [(part.name, row) for part in parts for row in range(part.rows)]
        lengths = np.array([1 + (7 * row + 5 * int(name)) % 20 for name, row in names]).__getitem__
        stream = Stream.of(
            own, [BlendEntry(len(names))], [2], Costs(Layout.data_parallel(2), [Load("language", lengths)], lengths)
        )
        identity, request = Identity([DatasetIdentity(parts=parts)]), resume.Request(accept_changes=True)
        schedule = resume.restore(stream, state, identity, request) if state else Schedule.new(stream)
        for step in itertools.islice(schedule.steps(), data.draw(st.integers(0, 7))):
            drawn += [(names[draw.sample_id], draw.pass_number) for slot in step.slots for draw in slot]
            schedule.place = step.after
        state = upgrade(resume.save(schedule, identity).to_dict())
    blend = schedule.slots.blend
    ids, passes = blend.draws(blend.epoch_start(schedule.epoch + 40) + np.arange(len(names))).T
    assert len(drawn) == len(set(drawn)) and len(set(passes)) == 1 and sorted(ids) == list(range(len(names)))
