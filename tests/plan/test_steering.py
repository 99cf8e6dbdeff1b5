"""Weights on a schedule, counts by dataset, and stepping past batches and samples."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, MimoLoader, StateError
from support import loading
from support.loading import ONE, Counting, assert_same, config, ids, layout, read, rows, take, write_jsonl

PLANS = [
    {},
    {"balance": True},
    {"packing": "full", "seq_length": 200, "pack_window": 8},
    {"order": {"shuffle": "block"}},
]


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    paths = [write_jsonl(folder, rows(50, [0], start=100 * n), f"{n}.jsonl") for n in range(2)]
    return [
        {"path": paths[0], "label": "web", "weight": 1, "weight_schedule": {60: 0}},
        {"path": paths[1], "label": "clinic", "weight": 0, "weight_schedule": {20: 3}},
    ]


def test_weights_change_at_their_marks_and_batches_and_stats_tell_the_datasets(staged):
    with MimoLoader(config(dataset=staged), ONE) as loader:
        batches, stats = take(loader, 15), loader.stats()
    labels = [label for batch in batches for label in batch.datasets]
    stages = [Counter(labels[start:stop]) for start, stop in ((0, 20), (20, 60), (60, 90))]
    assert stages == [{"web": 20}, {"web": 10, "clinic": 30}, {"clinic": 30}]
    assert labels == ["web" if sample_id < 50 else "clinic" for sample_id in ids(batches)]
    assert len(set(ids(batches)[:80])) == 80  # each dataset goes on from its own place
    assert {label: own["samples"] for label, own in stats["datasets"].items()} == {"web": 30, "clinic": 60}
    for name in ("tokens", "supervised_tokens"):
        assert 0 < stats["datasets"]["web"][name] == stats[name] - stats["datasets"]["clinic"][name]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.sampled_from(PLANS), st.integers(0, 14), st.integers(0, 4))
def test_resumes_and_skips_inside_any_stage_give_the_uninterrupted_stream(staged, plan, stop, skipped):
    settings = config(dataset=staged, global_batch_size=12, **plan)
    whole = read(settings, count=stop + 2 * skipped + 8)
    with MimoLoader(settings, ONE) as loader:
        take(loader, stop)
        loader.skip(skipped)
        assert loader.consumed_samples == 6 * stop + 12 * skipped
        state = loader.state_dict()
    assert ids(read(settings, count=8, state=state)) == ids(whole[-8:])


def test_a_schedule_that_is_added_at_a_resume_applies_from_there(staged):
    even = [{**dataset, "weight": 1, "weight_schedule": None} for dataset in staged]
    with MimoLoader(config(dataset=even), ONE) as loader:
        before, state = ids(take(loader, 8)), loader.state_dict()
    after = read(config(dataset=staged), count=4, state=state)
    assert Counter(after[0].datasets + after[1].datasets) == {"web": 3, "clinic": 9}
    assert set(after[2].datasets) == {"clinic"} and not set(before) & set(ids(after))


def test_skip_reads_nothing_and_drops_what_was_prefetched():
    fetched = []
    expected = read(config(), source=rows(60))
    with MimoLoader(config(), ONE, source=Counting(rows(60), fetched)) as loader:
        fetched.clear()
        loader.skip(3)
        assert ids(take(loader, 1)) == fetched == expected[3].sample_ids
    with MimoLoader(config(workers={}), ONE, source=rows(60)) as loader:
        batches = iter(loader)
        next(batches)
        loader.skip(2)
        assert_same(list(batches), expected[3:])


def test_a_wrong_skip_moves_nothing():
    loader = MimoLoader(config(order={"dataloader_type": "single"}), ONE, source=rows(20))
    for count, error in ((-1, ConfigError), (1.5, ConfigError), (4, StateError)):
        with pytest.raises(error, match="Cannot skip"):
            loader.skip(count)
    assert len(list(loader)) == 3
    with pytest.raises(StateError, match="evaluation loader"):
        MimoLoader(config(), ONE, source=rows(6), evaluation=True).skip(1)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_excluded_samples_leave_every_other_in_its_place_also_from_a_state(plan):
    source = rows(48)
    with MimoLoader(config(**plan), layout(), 0, source=source) as loader:
        take(loader, 1)
        state = loader.state_dict()
    whole = loading.joined(config(**plan), layout(), 12, source=source, state=state)
    out = whole[0][:3]
    found = loading.joined(config(exclude_samples=out, **plan), layout(), 12, source=source, state=state)
    assert found == [[sample_id for sample_id in step if sample_id not in out] for step in whole]


def test_excluded_ids_are_refused_once_the_blend_has_another_order(staged):
    state = MimoLoader(config(dataset=staged), ONE).state_dict()
    with pytest.raises(StateError, match="exclude_samples may now name other rows"):
        read(config(dataset=staged[::-1], exclude_samples=[5]), state=state)


def test_describe_names_the_file_and_its_row(tmp_path, staged):
    shards = [write_jsonl(tmp_path, rows(4, [0]), f"part-{n}.jsonl") for n in range(2)]
    loader = MimoLoader(config(dataset=[{"path": staged[0]["path"]}, {"path": tmp_path, "label": "parts"}]), ONE)
    assert loader.describe(55)._asdict() == {"dataset": "parts", "file": shards[1], "row": 1}
    with pytest.raises(ConfigError, match=r"no sample 58.*0 to 57"):
        loader.describe(58)
    with pytest.raises(ConfigError, match="no sample 6"):
        MimoLoader(config(exclude_samples=[6]), ONE, source=rows(6))


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"weight_schedule": {5: 0}}, "weight 0 from 5 samples on"),
        ({"weight_schedule": {5: -1}}, "weights from 0"),
        ({"weight_schedule": {"soon": 1}}, "from whole numbers"),
        ({"label": "b"}, "its own"),
    ],
)
def test_a_wrong_blend_is_refused(first, message):
    with pytest.raises(ConfigError, match=message):
        config(dataset=[{"weight": 1, **first}, {"weight": 0, "label": "b"}])
