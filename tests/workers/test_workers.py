import gc
import multiprocessing
import os
import random
import shlex
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from mimo_loader import DataError, MimoLoader, OrderConfig, WorkerConfig, WorkerError
from mimo_loader.device import BatchDevice
from mimo_loader.loader import iteration
from support import loading
from support.loading import ONE, Counting, assert_same, config, read, rows, take
from support.ranks import ENVIRONMENT, alive, fork_server, python, wait_until

SINGLE = OrderConfig(dataloader_type="single")
FORKED = {"kind": "process", "start_method": "fork"}


class Troubled(list):
    """Rows of which number 7 hangs, or kills the process that reads it."""

    trouble = "hang"

    def __getitem__(self, number):
        if number == 7:
            time.sleep(8) if self.trouble == "hang" else os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(number)


def worker_processes():
    return [child for child in multiprocessing.active_children() if child.name == "mimo-loader"]


def worker_threads():
    return {thread for thread in threading.enumerate() if thread.name == "mimo-loader"}


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 3, "prefetch_factor": 1, "pin_memory": True},
        {"num_workers": 3, **FORKED},
        pytest.param(
            {"num_workers": 2, "kind": "process", "start_method": "forkserver", "persistent_workers": False},
            marks=pytest.mark.slow,
        ),
        pytest.param({"num_workers": 1, "kind": "process", "start_method": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_batches_are_identical_for_every_kind_of_worker_and_global_state_is_untouched(workers):
    def global_state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    fork_server()
    source, expected = rows(20), read(config(), count=8, source=rows(20))
    before = global_state()
    assert_same(read(config(workers=WorkerConfig(**workers)), count=8, source=source), expected)
    assert global_state() == before and not worker_processes()


def test_an_error_in_a_worker_process_is_the_same_as_inline():
    source, messages = rows(12), []
    source[4]["answer"] = None
    for workers in (WorkerConfig(num_workers=0), WorkerConfig(**FORKED)):
        with pytest.raises(DataError) as caught:
            read(config(workers=workers), source=source)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(("options", "ahead"), [({"prefetch_factor": 3}, 6), ({"prefetch_bytes": 1}, 1)])
def test_prefetch_is_bounded_and_runs_past_an_epochs_end(options, ahead):
    fetched = []
    with MimoLoader(config(workers=WorkerConfig(**options)), ONE, source=Counting(rows(12), fetched)) as loader:
        fetched.clear()
        list(loader)
        wait_until(lambda: len(fetched) >= 6 * (2 + ahead))
        time.sleep(0.3)
        assert len(fetched) == 6 * (2 + ahead) and loader.consumed_samples == 12


def test_killed_workers_are_replaced_and_the_stream_is_unchanged():
    source, batches = rows(30), []
    with MimoLoader(config(workers=WorkerConfig(**FORKED)), ONE, source=source) as loader:
        for _ in range(4):
            batches += take(loader, 7)
            worker_processes()[0].kill()
        batches += take(loader, 12)
        assert loader.stats()["worker_restarts"] >= 3
    assert_same(batches, read(config(), count=40, source=source))


def test_a_worker_that_keeps_dying_names_the_row():
    source = Troubled(rows(12))
    source.trouble = "die"
    with pytest.raises(WorkerError, match=r"died 4 times \(exit code -9\) at the source, row 7"):
        read(config(workers=WorkerConfig(**FORKED), order=SINGLE), source=source)


@pytest.mark.parametrize("options", [{}, FORKED])
def test_a_read_that_hangs_names_the_row_and_rank(options):
    settings = config(workers=WorkerConfig(timeout=1.5, **options), order=SINGLE)
    with pytest.raises(WorkerError, match=r"Rank 2 waited over 1.5 s .* row 7"):
        read(settings, loading.layout(), 2, source=Troubled(rows(12)))
    assert not worker_processes()


def test_the_timeout_is_for_one_sample_and_also_covers_the_fingerprint():
    class Slow(list):
        def __getitem__(self, number):
            time.sleep(0.2)
            return super().__getitem__(number)

    settings = config(micro_batch_size=12, workers=WorkerConfig(timeout=1.5))
    assert len(read(settings, source=Slow(rows(12)))) == 1
    with pytest.raises(DataError, match=r"row 7 took over 1.5 s"):
        MimoLoader(settings, ONE, source=Troubled(rows(12))).state_dict()


@pytest.mark.parametrize("ending", ["break", "raise", "drop", "not persistent"])
def test_however_a_loop_ends_no_worker_is_left(ending):
    before = worker_threads()
    workers = WorkerConfig(persistent_workers=ending != "not persistent", **FORKED)
    loader = MimoLoader(config(workers=workers), ONE, source=rows(30))
    if ending in ("break", "raise"):
        with pytest.raises(ZeroDivisionError if ending == "raise" else StopIteration), loader:
            batches = iter(loader)
            next(batches)
            assert worker_processes()
            raise ZeroDivisionError if ending == "raise" else StopIteration
    else:
        for _ in loader:
            assert worker_processes()
        if ending == "drop":
            del loader
            gc.collect()
    assert not worker_processes() and worker_threads() <= before


def test_a_dropped_batch_gives_its_memory_back_and_runs_no_python_that_would_swallow_ctrl_c():
    device, events = BatchDevice(), []
    batch = device.empty((4, 100))
    address, view = batch.data_ptr(), batch[1:]
    del batch
    other = device.empty((4, 100))
    sys.setprofile(lambda frame, event, _: events.append(event))
    del view
    sys.setprofile(None)
    assert "call" not in events and other.data_ptr() != address and device.empty((3, 100)).data_ptr() == address


def with_own_shared_memory(code, *mount):
    """A command that runs `code` with a /dev/shm of its own, which other programs on the machine do not see."""
    script = shlex.join(["mount", *mount, "/dev/shm"])
    if subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to replace /dev/shm")
    return ["unshare", "-rm", "sh", "-c", f'{script} && exec "$0" -c "$1"', sys.executable, code]


@pytest.mark.parametrize(
    ("method", "sent"), [("fork", signal.SIGKILL), ("forkserver", signal.SIGKILL), ("fork", signal.SIGINT)]
)
@pytest.mark.slow
def test_a_killed_trainer_leaves_no_process_or_shared_memory(method, sent, tmp_path):
    code = f"""import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from support.loading import *
loader = MimoLoader(config(workers=WorkerConfig(kind="process", start_method={method!r})), ONE, source=rows(12))
for number, _ in enumerate(loader.stream()):
    if number == 3: print(flush=True)"""
    command = with_own_shared_memory(code, "--bind", str(tmp_path))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | ENVIRONMENT
    ) as trainer:
        trainer.stdout.readline()
        children = psutil.Process(trainer.pid).children(recursive=True)
        trainer.send_signal(sent)
        try:
            trainer.wait(60)
        finally:
            trainer.kill()
    assert len(children) >= 2
    wait_until(lambda: not alive(children), 30)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_50_megabyte_batches_need_no_shared_memory():
    code = """from support.loading import *
settings = config(workers=WorkerConfig(kind="process"), processor_kwargs={"max_pixels": 2**22}, seq_length=9999)
batches = read(settings, count=3, source=[{"image": encoded(picture(0, 1700, 1700), "JPEG"), "text": "A"}] * 6)
print(min(pixels(batch)["hidden_states"].numel() // 2 for batch in batches))"""
    command = with_own_shared_memory(code, "-t", "tmpfs", "-o", "size=64m", "none")
    assert int(subprocess.check_output(command, env=os.environ | ENVIRONMENT)) > 50e6


@pytest.mark.slow
def test_a_script_that_never_closes_its_loader_exits_cleanly():
    code = "from support.loading import *\nloader = MimoLoader(config(workers=WorkerConfig()), ONE, source=rows(60))\n"
    assert python("-c", code + "print(len(next(iter(loader)).sample_ids))").stdout == "6\n"


def test_stats_tell_where_the_time_and_bytes_go(tmp_path):
    with MimoLoader(config(loading.write_jsonl(tmp_path, rows(12))), ONE) as loader:
        batches, stats = list(loader), loader.stats()
    assert all(seconds > 0 for seconds in stats["seconds"].values())
    assert stats["waiting_seconds"] >= sum(stats["seconds"].values())
    assert stats["token_fill"] == stats["tokens"] / sum(batch["input_ids"].numel() for batch in batches)
    assert stats["bytes_read"] >= sum(path.stat().st_size for path in tmp_path.iterdir())
    assert (stats["samples"], stats["images_decoded"]) == (12, sum(batch.num_images for batch in batches))


def test_a_slow_row_is_named_in_the_log_long_before_the_timeout(monkeypatch, caplog):
    def slow(row):
        if row["question"].startswith("Question 3"):
            wait_until(lambda: "row 3" in caplog.text, 30)
        return row

    monkeypatch.setattr("mimo_loader.workers.pool._WARN_AFTER", 0.2)
    read(config(dataset={"schema": slow}, workers={"num_workers": 1, "kind": "thread"}), source=rows(6))
    assert "Rank 0 has waited" in caplog.text and "row 3" in caplog.text


def unchanged(row, *_):
    return row


@pytest.mark.parametrize(
    ("own", "processes"),
    [({}, 2), ({"schema": unchanged}, 2), ({"transform": unchanged}, 2), ({"schema": lambda row: row}, 0), (None, 0)],
)
def test_by_default_workers_are_processes_if_the_users_functions_can_be_sent(tmp_path, own, processes):
    settings = config(dataset={"path": loading.write_jsonl(tmp_path, rows(12)), **(own or {})}, workers={})
    with MimoLoader(settings, ONE, source=rows(12) if own is None else None) as loader:
        assert_same(list(loader), read(config(), source=rows(12)))
        assert len(worker_processes()) == processes


def test_default_workers_keep_no_pipe_of_the_trainers_open(tmp_path):
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with MimoLoader(config(loading.write_jsonl(tmp_path, rows(12)), workers={}), ONE) as loader:
        take(loader, 1)
        reader.stdin.close()
        assert reader.wait(30) == 0 and len(worker_processes()) == 2


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_quietly(tmp_path):
    path = loading.write_jsonl(tmp_path, rows(12))
    (tmp_path / "train.py").write_text(
        "import multiprocessing\nfrom support.loading import *\nmultiprocessing.set_start_method('spawn')\n"
        f"print('start')\nprint(len(read(config({path!r}, workers={{}}))))"
    )
    ran = python(tmp_path / "train.py")
    assert ran.stdout == "start\n2\n" and "fork" not in ran.stderr


def test_a_daemon_process_which_may_have_no_children_uses_threads(tmp_path):
    settings = config(loading.write_jsonl(tmp_path, rows(12)), workers={})
    trainer = multiprocessing.get_context("fork").Process(target=read, args=(settings,), daemon=True)
    trainer.start()
    trainer.join(60)
    assert trainer.exitcode == 0


def test_only_the_next_batch_is_finished_ahead(monkeypatch):
    finished, finish = [], iteration.finish
    monkeypatch.setattr(iteration, "finish", lambda *given: finished.append(1) or finish(*given))
    with MimoLoader(config(workers={"prefetch_factor": 4}), ONE, source=rows(60)) as loader:
        take(loader, 2)
        wait_until(lambda: len(finished) == 3)
        time.sleep(0.3)
        assert len(finished) == 3
