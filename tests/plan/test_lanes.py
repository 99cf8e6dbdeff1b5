"""Packing and balancing that leave each block of the block order to one rank."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mimo_loader import (
    ConfigError,
    DatasetConfig,
    Layout,
    LoaderConfig,
    MimoLoader,
    OrderConfig,
    StateError,
    WorkerConfig,
)
from mimo_loader.plan.entries import BlendEntry, Costs, Load
from mimo_loader.plan.history import Stream
from mimo_loader.plan.packs import fill_in_order
from mimo_loader.plan.schedule import Schedule
from support import loading, workload
from support.loading import TEXT, config, flat, ids, joined, layout, read, rows, state_after

LANES = OrderConfig(shuffle="block", block_size=2, buffer_blocks=6, keep_lanes=True)
PACKED = {"order": LANES, "packing": "full", "seq_length": 200, "pack_window": 16}


@given(st.lists(st.integers(0, 40), max_size=200), st.integers(40, 150))
def test_packs_fit_and_hold_every_sample_once(lengths, capacity):
    packs = fill_in_order(lengths, capacity)
    assert sorted(flat(packs)) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in pack) <= capacity for pack in packs)


def epoch(dp, datasets=1, **options):
    """How many ranks draw on a block on average, and how full the slots are, over 49,152 ragged samples."""
    count, block = 49_152, 64
    lengths = np.minimum(workload.costs(count, 0)[1], 8192)
    size = count // datasets
    entries = [BlendEntry(size, n, n * size, block_starts=np.arange(0, size, block)) for n in range(datasets)]
    settings = LoaderConfig(micro_batch_size=12, global_batch_size=96, seq_length=8192, **options)
    schedule = Schedule.new(
        Stream.of(
            settings,
            entries,
            [dp],
            Costs(Layout.data_parallel(dp), [Load("language", lengths.__getitem__)], lengths.__getitem__),
        )
    )
    slots = flat(step.slots for step, _ in zip(schedule.steps(), range(len(schedule)), strict=False))
    reads = {(number % 12 * dp // 12, draw.sample_id // block) for number, slot in enumerate(slots) for draw in slot}
    return len(reads) / (count / block), sum(lengths[draw.sample_id] for draw in flat(slots)) / (8192 * len(slots))


@pytest.mark.parametrize(("dp", "datasets"), [(2, 1), (12, 1), (12, 2)])
def test_packs_are_99_percent_full_and_few_blocks_are_read_twice(dp, datasets):
    order = OrderConfig(shuffle="block")
    readers, fill = epoch(dp, datasets, packing="full", order=order, balance=True)
    assert readers < 1.3 and fill > 0.99
    assert epoch(dp, datasets, packing="full", order=dataclasses.replace(order, keep_lanes=False))[0] > 0.9 * dp


def test_reading_ahead_does_not_push_needed_blocks_out_of_a_small_cache(tmp_path):
    source = [{"question": "Q", "answer": "A" * (1 + n % 9), "notes": "n" * 999} for n in range(3072)]
    path = Path(loading.write_jsonl(tmp_path, source))
    dataset = DatasetConfig(path=str(path), ignore=["notes"])
    order = OrderConfig(shuffle="block", block_size=32, buffer_blocks=4, keep_lanes=True)
    workers = WorkerConfig(num_workers=1, kind="thread", block_cache_bytes=path.stat().st_size // 4)
    settings = config(dataset=dataset, order=order, packing="full", seq_length=640, micro_batch_size=4, workers=workers)
    with MimoLoader(settings, loading.ONE) as loader:
        before = loader.stats()["bytes_read"]
        assert len(ids(loader)) > 3000 and loader.stats()["bytes_read"] - before < 1.3 * path.stat().st_size


@pytest.mark.slow
def test_balancing_alone_moves_no_sample_to_another_rank():
    order = OrderConfig(shuffle="block", keep_lanes=True)
    assert epoch(4, order=order, balance=True)[0] == epoch(4, order=order)[0] < 1.01


@pytest.mark.parametrize("stop", [1, 5, 9])
def test_the_stream_has_every_row_once_an_epoch_and_resumes_under_other_sizes(stop):
    source, settings = rows(210, TEXT), config(**PACKED)
    whole = joined(settings, layout(), 20, source=source)
    assert sorted(flat(whole)[:210]) == list(range(210))
    state, larger = state_after(stop, settings, source=source), dataclasses.replace(settings, micro_batch_size=4)
    assert flat(joined(larger, layout(4, 2), 15, state=state, source=source)) == flat(whole[stop : stop + 10])
    with pytest.raises(StateError, match="packing: saved full in lanes, now full"):
        read(config(**PACKED | {"order": dataclasses.replace(LANES, keep_lanes=False)}), state=state, source=source)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [1, 4, 8])
def test_a_dataset_that_is_added_inside_an_older_runs_window_loses_and_repeats_nothing(tmp_path, stop, monkeypatch):
    loading.begin_as_earlier_releases(monkeypatch)
    a, b = (DatasetConfig(path=loading.write_jsonl(tmp_path, rows(600, TEXT, start=n), f"{n}.jsonl")) for n in (0, 600))
    before = config(dataset=a, **PACKED)
    after = read(config(dataset=[a, b], **PACKED), count=12, state=state_after(stop, before))
    seen = ids(read(before, count=stop) + after)
    assert len(seen) == len(set(seen)) and set(ids(read(before, count=4))) < set(seen) and max(seen) >= 600


@pytest.mark.slow
@pytest.mark.parametrize("mark", [210, 300, 370])
def test_a_mark_that_a_resume_adds_leaves_an_older_runs_window_alone(tmp_path, mark, monkeypatch):
    """A window has 192 samples here, so these marks lie in the one after it."""
    loading.begin_as_earlier_releases(monkeypatch)
    a, b = (loading.write_jsonl(tmp_path, rows(900, TEXT, start=n), f"{n}.jsonl") for n in (0, 900))
    sizes = {**PACKED, "micro_batch_size": 2}
    before = config(dataset=[{"path": a, "weight": 1}, {"path": b, "weight": 1}], **sizes)
    after = config(dataset=[{"path": a, "weight": 1, "weight_schedule": {mark: 3}}, {"path": b, "weight": 1}], **sizes)
    assert ids(read(after, count=10, state=state_after(5, before))) == ids(read(before, count=15)[5:])


def test_scheduled_weights_start_at_their_mark(tmp_path):
    a, b = (loading.write_jsonl(tmp_path, rows(150, TEXT, start=n), f"{n}.jsonl") for n in (0, 500))
    blend = [{"path": a, "weight": 1, "weight_schedule": {50: 0}}, {"path": b, "weight": 0, "weight_schedule": {50: 1}}]
    assert [i < 150 for i in ids(read(config(dataset=blend, **PACKED), count=8))[:80]] == [True] * 50 + [False] * 30


def test_it_needs_block_order():
    with pytest.raises(ConfigError, match="keep_lanes=True has no effect with shuffle='full'"):
        OrderConfig(keep_lanes=True)
