"""Who gets which dataset of a blend, how much of each is served, and what block order reads of them."""

import dataclasses
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader, OrderConfig, WorkerConfig, probe_horizon
from mimo_loader.order import dealing
from mimo_loader.plan import resume
from mimo_loader.plan.entries import BlendEntry, Costs, DatasetIdentity, Identity, Load
from mimo_loader.plan.history import Stream
from mimo_loader.plan.past import Past
from mimo_loader.plan.schedule import Schedule
from mimo_loader.plan.state import upgrade
from support import loading
from support.changing import Files
from support.loading import ONE, TEXT, config, ids, read, rows, state_after, take, write_jsonl

BLOCKS = OrderConfig(shuffle="block")
PLANS = [{}, {"order": BLOCKS}, {"packing": "full"}, {"order": BLOCKS, "packing": "full"}]


def stream(sizes, weights, micro_batch_size, block=16, **options):
    own = LoaderConfig(micro_batch_size=micro_batch_size, seq_length=64, **options)
    firsts = itertools.accumulate(sizes, initial=0)
    entries = [
        BlendEntry(size, number, first, weight=weight, block_starts=np.arange(0, size, block))
        for number, (size, weight, first) in enumerate(zip(sizes, weights, firsts, strict=False))
    ]
    if own.order.shuffle == "full":
        entries = [dataclasses.replace(entry, block_starts=None) for entry in entries]
    lengths = np.random.default_rng(0).integers(4, 30, 1 << 17).__getitem__
    return Stream.of(own, entries, [1], Costs(Layout.data_parallel(1), [Load("language", lengths)], lengths))


def served(own, count):
    """The sample ids of so many slots, and the place of each in its micro-batch."""
    schedule = Schedule.new(own)
    found = schedule.slots.flat(schedule.place.start, count)
    return found.ids, found.slots % own.config.micro_batch_size


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize(
    ("weights", "size"), [((7, 1), 8), ((1, 1), 6), ((3, 2), 5), ((7001, 1000), 8), ((5, 1, 1, 1), 8), ((2, 1, 9), 12)]
)
def test_every_slot_gets_its_share_of_every_dataset(weights, size, plan):
    sample_ids, slots = served(stream([8192] * len(weights), weights, size, **plan), 24_000)
    for number in range(len(weights)):
        counts = np.bincount(slots[sample_ids // 8192 == number], minlength=size)
        assert np.abs(counts / counts.mean() - 1).max() < 0.2


@given(st.integers(2, 40).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total))), st.integers(0, 99))
def test_a_step_is_as_likely_as_any_other_and_has_one_draw(ratio, key):
    left, total = ratio
    taken = np.diff(dealing.stratified(np.arange(2000 * total + 1), left, total, key)).reshape(-1, total)
    assert set(np.unique(taken)) <= {0, 1} and (taken.sum(axis=1) == left).all()
    assert np.abs(taken.mean(axis=0) - left / total).max() < 0.06


@pytest.mark.parametrize("plan", PLANS[:2], ids=str)
def test_twenty_datasets_keep_their_ratio_in_every_global_batch(plan):
    weights = [1 / number for number in range(1, 21)]
    sample_ids, _ = served(stream([2048] * 20, weights, 12, **plan), 96 * 300)
    counts = np.array([np.bincount(batch, minlength=20) for batch in sample_ids.reshape(-1, 96) // 2048])
    assert np.abs(counts - 96 * np.array(weights) / sum(weights)).max() < 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The block cache has no room")
@pytest.mark.parametrize(
    ("weights", "packing", "cache"),
    [((7, 3), "none", 0.25), (range(1, 21), "full", 0.25), (range(1, 21), "none", 0.03)],
)
def test_block_order_reads_a_blend_about_once(tmp_path, weights, packing, cache):
    count = 5120 // len(weights)
    source = [{"question": "Q", "answer": "A" * (1 + n % 9), "notes": "n" * 999} for n in range(count)]
    paths = [write_jsonl(tmp_path, source, f"{number}.jsonl") for number in range(len(weights))]
    blend = [{"path": path, "weight": own, "ignore": ["notes"]} for path, own in zip(paths, weights, strict=True)]
    size = sum(path.stat().st_size for path in tmp_path.glob("*.jsonl"))
    workers = WorkerConfig(num_workers=0, block_cache_bytes=int(size * cache))
    order = OrderConfig(shuffle="block", block_size=8)
    own, total = config(dataset=blend, order=order, packing=packing, seq_length=320, workers=workers), 0
    for rank in range(3):
        with MimoLoader(own, loading.Layout.data_parallel(3), rank) as loader:
            before = loader.stats()["bytes_read"]
            assert len(ids(loader)) > 1500
            total += loader.stats()["bytes_read"] - before
    assert total < 1.4 * size


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_new_weights_and_datasets_take_over_at_once_in_block_order_and_no_draw_is_lost(data):
    plan = {"order": BLOCKS, "packing": data.draw(st.sampled_from(["none", "full"])), "pack_window": 8}
    plan |= {"balance": data.draw(st.booleans()), "global_batch_size": 8}
    sizes, state, drawn, steps = [40, 7, 90], None, [], []
    for count in [*sorted(data.draw(st.lists(st.integers(1, 3), min_size=3, max_size=3))), 3]:
        weights = data.draw(st.lists(st.integers(0, 3), min_size=count, max_size=count).filter(any))
        is_last = len(steps) == 3
        own = stream(sizes[:count], [1, 1, 1] if is_last else weights, 4, block=3, **plan)
        identity = Identity([DatasetIdentity(str(number)) for number in range(count)])
        schedule = resume.restore(own, state, identity, resume.Request()) if state else Schedule.new(own)
        steps.append([])
        for step in itertools.islice(schedule.steps(), 100 if is_last else data.draw(st.integers(0, 30))):
            steps[-1] += [draw for slot in step.slots for draw in slot]
            schedule.place = step.after
        numbers = np.searchsorted(np.cumsum(sizes), [draw.sample_id for draw in steps[-1]], "right")
        assert is_last or count == 1 or all(weights[number] for number in numbers)
        drawn += steps[-1]
        state = upgrade(resume.save(schedule, identity).to_dict())
    assert len(drawn) == len(set(drawn)) and {(row, 0) for row in range(137)} <= set(drawn)
    past = Past.of(schedule).iterations_of(range(137))
    assert [len(own) for own in past] == np.bincount([draw.sample_id for draw in drawn]).tolist()


@pytest.mark.parametrize("plan", [{"packing": "full", "seq_length": 200}, {"balance": True, "global_batch_size": 24}])
def test_a_run_that_mixed_its_lanes_goes_on_so_under_the_default(plan):
    order, source = OrderConfig(shuffle="block", block_size=2), rows(240)
    default, mixed = config(order=order, **plan), config(order=dataclasses.replace(order, keep_lanes=False), **plan)
    whole = ids(read(mixed, loading.layout(), count=12, source=source))
    state = state_after(4, mixed, source=source)
    assert whole[-10:] == ids(read(default, loading.layout(), count=8, state=state, source=source))[-10:]
    assert whole != ids(read(default, loading.layout(), count=12, source=source))


@pytest.fixture
def files(tmp_path):
    long = [{"question": "Q", "answer": f"{n} " + "word " * 20} for n in range(12)]
    return write_jsonl(tmp_path, rows(36, TEXT), "short.jsonl"), write_jsonl(tmp_path, long, "long.jsonl")


@pytest.mark.parametrize("order", [{}, {"shuffle": "block", "block_size": 2}])
def test_repeats_are_the_passes_in_an_epoch(files, order):
    own = config(dataset=[{"path": files[0], "repeats": 0.5}, {"path": files[1], "repeats": 3}], order=order)
    with MimoLoader(own, ONE) as loader:
        first, second = Counter(ids(loader)), Counter(ids(loader))
    assert [first[row] for row in range(36, 48)] == [3] * 12 and first.total() == 54
    assert [first[row] + second[row] for row in range(36)] == [1] * 36
    assert probe_horizon(own, 2) == (108, 18)


def test_one_dataset_may_repeat_and_a_resume_may_change_that(files):
    twice, once = config(dataset={"path": files[0], "repeats": 2}), config(files[0])
    assert Counter(ids(read(twice))) == dict.fromkeys(range(36), 2)
    assert ids(read(twice, state=state_after(2, once))) == ids(read(once, count=12))[12:]


@pytest.mark.parametrize(("repeats", "epochs"), [(2, [96, 96]), (0.5, [24, 24])])
def test_epochs_under_repeats_grow_with_appended_rows(tmp_path, repeats, epochs):
    data, options = Files(tmp_path, a=[36]), {"dataset": {"repeats": repeats}}
    first, state = data.launch(1, **options)
    data.rows["a"]["10.jsonl"] += data.new(12)
    rest, state = data.launch(None, state, accept_changes=True, **options)
    second, _ = data.launch(None, state, **options)
    assert [len(first + rest), len(second)] == epochs
    assert Counter(first + rest + second) == dict.fromkeys(range(48), 2 * repeats)


def test_lanes_are_kept_where_the_first_weights_draw_on_a_tiny_dataset():
    own = stream([16, 8192], [1, 0], 4, order=BLOCKS)
    own = own._replace(entries=[own.entries[0], dataclasses.replace(own.entries[1], weight_schedule={16: 99})])
    sample_ids, slots = served(own, 8000)
    readers = {(sample_id // 16, slot) for sample_id, slot in zip(sample_ids.tolist(), slots.tolist(), strict=True)}
    assert len(readers) < 1.4 * 8192 / 16


def test_a_state_inside_a_long_window_of_packs_is_short():
    schedule = Schedule.new(stream([60_000, 40_000], [6, 4], 4, block=500, order=BLOCKS, packing="full"))
    schedule.skip(1000)
    state = resume.save(schedule, Identity([DatasetIdentity("a"), DatasetIdentity("b")]))
    assert state.mark.served.mask.bit_length() > 50_000 and len(json.dumps(state.to_dict())) < 5000


@pytest.mark.parametrize("packing", ["none", "full"])
def test_weights_may_be_shares_of_tokens(files, packing):
    blend = [{"path": files[0], "weight": 3, "label": "short"}, {"path": files[1], "weight": 1, "label": "long"}]
    with MimoLoader(config(dataset=blend, blend_by="tokens", packing=packing, seq_length=256), ONE) as loader:
        take(loader, 60)
        found = loader.stats()["datasets"]
    assert found["short"]["tokens"] / found["long"]["tokens"] == pytest.approx(3, rel=0.1)
    assert found["short"]["samples"] / found["long"]["samples"] > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": {"weight": 1, "repeats": 2}}, "both set the dataset's share"),
        ({"dataset": [{"weight": 1}, {"repeats": 2}]}, "give every dataset a weight, or none"),
        ({"dataset": {"repeats": 0}}, "Every dataset has repeats=0"),
        ({"dataset": {"repeats": 2}, "order": {"shuffle": "megatron"}}, "repeats has no meaning in 'megatron' order"),
        ({"dataset": [{}, {"repeats": 2}], "blend_by": "tokens"}, "no dataset has one"),
    ],
)
def test_shares_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        LoaderConfig(micro_batch_size=1, **options)
