import dataclasses
import json
import os
import shutil
import signal
import time

import pytest
import torch.distributed.checkpoint as dcp

from mimo_loader import ConfigError, DatasetConfig, MimoLoader, OrderConfig, StateError, WorkerConfig, probe_horizon
from mimo_loader.loader import saved_states
from mimo_loader.loader.saved_states import read_state, write_state
from mimo_loader.media.images import Images
from mimo_loader.plan import compare
from mimo_loader.workers.pool import Pool
from support import loading
from support.loading import ONE, TEXT, Counting, config, ids, layout, read, rows, state_after, take
from support.ranks import fork_server, wait_until


def test_the_state_is_the_same_on_every_rank_and_ignores_prefetch():
    job, source = layout(2, 3, pp=2), rows(40)
    states = [state_after(2, config(workers=WorkerConfig(num_workers=r % 3)), job, r, source=source) for r in range(8)]
    assert all(state == states[0] for state in states) and states[0]["consumed_samples"] == 12
    assert json.loads(json.dumps(states[0])) == states[0] and len(json.dumps(states[0])) < 1000


@pytest.mark.parametrize(
    "order", [OrderConfig(), OrderConfig(shuffle="megatron"), OrderConfig(shuffle="block", block_size=3)]
)
def test_every_step_resumes_under_other_layouts_and_batch_sizes(order):
    source, before = rows(29, TEXT), config(order=order, global_batch_size=12)
    whole = [i for step in loading.joined(before, layout(), 16, source=source) for i in step]
    others = [
        (layout(3, 2), {}),
        (layout(1, 2, pp=2, tp=2, cp=2), {"micro_batch_size": 4, "global_batch_size": 8, "scalable_dp": False}),
        (ONE, {"micro_batch_size": 5, "global_batch_size": 5, "packing": "in_batch", "seq_length": 99}),
    ]
    for step in range(12):
        state = state_after(step, before, layout(), step % 5, source=source)
        for job, changes in others:
            steps = loading.joined(dataclasses.replace(before, **changes), job, 4, state=state, source=source)
            rest = [i for step in steps for i in step]
            assert rest == whole[6 * step :][: len(rest)]


def test_a_state_saved_at_an_epochs_end_leaves_the_next_epoch_whole():
    state = state_after(2, config(), source=rows(12))
    with MimoLoader(config(), ONE, source=rows(12)) as loader:
        loader.load_state_dict(state)
        assert loader.state_dict() == state and sorted(ids(list(loader))) == list(range(12))


def test_12_rows_resumed_at_8_give_4_and_then_12():
    with MimoLoader(config(micro_batch_size=4), ONE, source=rows(12), consumed_samples=8) as loader:
        assert len(loader) == 1 and [len(ids(list(loader))) for _ in range(2)] == [4, 12]


def test_resuming_at_step_a_million_replays_nothing():
    fetched = []
    batch = read(config(), count=1, source=Counting(rows(50), fetched), consumed_samples=6_000_000)[0]
    assert fetched == [0, *batch.sample_ids]  # the first row tells the schema


def test_an_iteration_ends_with_the_last_whole_global_batch_of_its_epoch():
    with MimoLoader(config(micro_batch_size=2, global_batch_size=6), ONE, source=rows(20, TEXT)) as loader:
        next(iter(loader))
        assert [(len(loader), len(list(loader))) for _ in range(3)] == [(8, 8), (9, 9), (12, 12)]
        loader.set_epoch(1)
        assert ids(take(loader, 2)) == ids(read(config(micro_batch_size=2), count=12, source=rows(20, TEXT)))[20:]


def test_restoring_a_running_loader_drops_what_it_had_prefetched():
    with MimoLoader(config(workers=WorkerConfig()), ONE, source=rows(60, TEXT)) as loader:
        take(loader, 1)
        state, expected = loader.state_dict(), take(loader, 3)
        loader.load_state_dict(state)
        loading.assert_same(take(loader, 3), expected)


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ({}, {"order": OrderConfig(seed=7)}, "seed: saved 1234, now 7"),
        ({}, {"order": OrderConfig(shuffle="megatron")}, "order: saved full, now megatron"),
        ({}, {"use_index": True}, "use_index: saved False, now True"),
        ({}, {"source": rows(61, TEXT)}, "has grown by 1 row at its end"),
        ({}, {"source": rows(60, TEXT, start=1)}, "is edited"),
        ({"use_index": True}, {"packing": "full"}, "packing: saved none or in_batch, now full"),
        ({"packing": "full"}, {"seq_length": 120}, "seq_length: saved 100, now 120"),
        ({"packing": "full"}, {"processor_kwargs": {"max_pixels": 5000}}, "processor: saved"),
    ],
)
def test_what_would_change_the_stream_is_refused_unless_the_data_starts_afresh(base, changes, message):
    base = {"seq_length": 100, "source": rows(60, TEXT), **base}
    changed = base | changes
    state = state_after(2, config(**{k: v for k, v in base.items() if k != "source"}), source=base["source"])
    source = changed.pop("source")
    with MimoLoader(config(**changed), ONE, source=source) as loader:
        first, before = take(loader, 1), loader.state_dict()
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
        with pytest.warns(UserWarning, match=message):
            loader.load_state_dict(state, restart_if_changed=True)
        assert ids(take(loader, 1)) == ids(first)


def test_moving_a_dataset_is_no_change(tmp_path):
    path = loading.write_jsonl(tmp_path / "here", rows(20))
    state, expected = state_after(1, config(path)), read(config(path))[1:]
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    loading.assert_same(read(config(tmp_path / "there" / "train.jsonl"), state=state), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: {}, "empty"),
        (lambda state: None, "empty"),
        (lambda state: {**state, "version": 99}, "version 99"),
        (lambda state: {**state, "position": 7}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "blend"}, "damaged"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    loader = MimoLoader(config(), ONE, source=rows(6))
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(damage(loader.state_dict()))


@pytest.mark.parametrize("options", [{"packing": "full", "seq_length": 99}, {"balance": True, "global_batch_size": 12}])
def test_a_bare_count_that_cannot_be_honoured_is_refused(options):
    with pytest.raises(StateError, match="not enough"):
        MimoLoader(config(**options), ONE, source=rows(40, TEXT), consumed_samples=6)


def test_restoring_from_a_folder_is_strict(tmp_path):
    saving, loader = (MimoLoader(config(), ONE, source=rows(30, TEXT)) for _ in range(2))
    take(saving, 2)
    saving.save_state(tmp_path, 2)
    loader.restore_state(tmp_path, 0)
    with pytest.raises(StateError, match=r"no loader state for iteration 3.*\[2\]"):
        loader.restore_state(tmp_path, 3)
    loader.restore_state(tmp_path, 2)
    assert ids(take(loader, 2)) == ids(take(saving, 2))
    (tmp_path / "iter_0000002" / "mimo_loader_state.json").write_text("")
    with pytest.raises(StateError, match="empty or damaged"):
        loader.restore_state(tmp_path, 2)


def save_forever(folder):
    while True:
        for letter in "ab":
            write_state(folder, 1, {"padding": letter * 2_000_000})


@pytest.mark.slow
def test_a_kill_while_saving_leaves_a_whole_state(tmp_path):
    for attempt in range(6):
        folder = tmp_path / str(attempt)
        process = fork_server().Process(target=save_forever, args=(folder,))
        process.start()
        wait_until((folder / "iter_0000001" / "mimo_loader_state.json").exists)
        for _ in range(10):
            assert len(read_state(folder, 1)["padding"]) == 2_000_000
        time.sleep(attempt / 500)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert len(read_state(folder, 1)["padding"]) == 2_000_000


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_loader_is_stateful_for_distributed_checkpoint(tmp_path):
    paths = [loading.write_jsonl(tmp_path, rows(30, TEXT, start=start), f"{start}.jsonl") for start in (0, 50)]

    def make(*weights):
        datasets = [DatasetConfig(path=path, weight=weight) for path, weight in zip(paths, weights, strict=True)]
        return MimoLoader(config(dataset=datasets, balance=True, global_batch_size=12), layout(), 0)

    first, second, third = make(1, 1), make(3, 1), make(3, 1)
    take(first, 2)
    second.load_state_dict(first.state_dict())
    take(second, 1)  # its state now has parts that a fresh one lacks
    dcp.save({"loader": second}, checkpoint_id=tmp_path / "checkpoint")
    dcp.load({"loader": third}, checkpoint_id=tmp_path / "checkpoint")
    assert ids(take(third, 4)) == ids(take(second, 4))


def test_the_horizon_probe_agrees_with_the_loader_and_does_no_work(monkeypatch):
    source = rows(50)
    for options, samples in [({}, 100), ({"order": OrderConfig(shuffle="megatron")}, 96), ({"packing": "full"}, 100)]:
        settings = config(global_batch_size=12, seq_length=200, workers=WorkerConfig(), **options)
        with monkeypatch.context() as patch:
            patch.setattr(Images, "decode", None)
            patch.delattr(Pool, "_run")
            horizon = probe_horizon(settings, 2, source=source)
        with MimoLoader(settings, layout(tp=2, pp=2), 3, source=source) as loader:
            assert horizon == (samples, (len(list(loader)) + len(list(loader))) // 2)
    with pytest.raises(ConfigError, match="one epoch"):
        probe_horizon(config(order=OrderConfig(dataloader_type="single")), 2, source=source)


def test_a_setting_that_a_saved_state_lacks_has_the_value_that_gives_the_old_stream(monkeypatch):
    loader, settings = MimoLoader(config(), ONE, source=rows(12, TEXT)), compare.settings
    state = loader.state_dict()
    monkeypatch.setattr(compare, "settings", lambda *arguments: {**settings(*arguments), "new": None})
    loader.load_state_dict(state)
    monkeypatch.setattr(compare, "settings", lambda *arguments: {**settings(*arguments), "new": 1})
    with pytest.raises(StateError, match="new: saved None, now 1"):
        loader.load_state_dict(state)


def test_messages_about_a_folder_of_states_hold_no_credentials():
    for folder, fault in (("memory://me:hunter2@store/run", StateError), ("none://me:hunter2@store/run", ConfigError)):
        with pytest.raises(fault, match="store/run") as raised:
            saved_states.read_state(folder, 3)
        assert "hunter2" not in str(raised.value)
