"""The service, on a real Ray cluster of several nodes."""

import contextlib
import dataclasses
import io
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time

import pytest

from mimo_loader import DataError, Layout, MimoLoader, OrderConfig, WorkerConfig, WorkerError
from mimo_loader.cli.main import make_parser
from mimo_loader.trainers.batches import TrainingBatches
from mimo_loader.workers import service
from support import clips, servers
from support.functions import EVERY_TRANSFORM
from support.loading import ONE, assert_same, colocated, config, ids, read, rows, take, write_jsonl
from support.ranks import ENVIRONMENT, column, needs_megatron, python, read_log, sft, wait_until

ADDRESS = servers.RayCluster.address
POOLED = WorkerConfig(service=ADDRESS, pool="shared")


def serve(action):
    args = make_parser().parse_args(f"serve {action} --service {ADDRESS} --pool shared --num-workers 2".split())
    with contextlib.redirect_stdout(io.StringIO()) as out:
        args.run(args)
    return out.getvalue()


def pool_pids():
    return re.findall(r"ready +(\d+)", serve("status"))


def test_an_unreachable_cluster_is_an_error_within_the_timeout():
    with pytest.raises(WorkerError, match=r"No Ray cluster answered at 127.0.0.1:9 within 0.5 s"):
        read(config(workers=WorkerConfig(service="127.0.0.1:9", timeout=0.5)), source=rows(6))


def test_a_local_service_gives_the_same_batches_and_lets_no_stranger_in():
    code = """import os, subprocess, sys
del os.environ["RAY_AUTH_MODE"], os.environ["RAY_AUTH_TOKEN"]
from support.loading import *
import signal; signal.signal(signal.SIGTERM, print)
with MimoLoader(config(workers=WorkerConfig(service="local", num_workers=1)), ONE, source=rows(12)) as loader:
    assert_same(list(loader), read(config(), source=rows(12)))
    assert signal.getsignal(signal.SIGTERM) is print  # a trainer saves on it
    import ray
    context = ray.get_runtime_context()
    ask = f"import ray._raylet as r; r.GcsClient({context.gcs_address!r}).internal_kv_keys(b'', None, 5)"
    for token, seconds in ((os.environ["RAY_AUTH_TOKEN"], "60"), ("guess", "1")):
        os.environ.update(RAY_AUTH_TOKEN=token, RAY_py_gcs_connect_timeout_s=seconds)
        result = subprocess.run([sys.executable, "-c", ask], capture_output=True)
        print(result.returncode == 0, b"uthenticat" in result.stderr)
    print(bool(ray._private.worker.get_dashboard_url()))"""
    assert python("-c", code).stdout.split() == ["True", "False", "False", "True", "False"]


NOTING = """import os, time
def read(row):
    number = int(row["question"].split()[1].rstrip("?"))
    with open("{folder}/log", "a") as log:
        log.write(f"{{os.getppid()}} {{number}}\\n")
    while number == 100 and os.path.exists("{folder}/hold"):
        time.sleep(0.05)
    return row"""


def test_an_index_is_spread_over_two_nodes_goes_on_after_a_kill_and_is_the_local_one(tmp_path):
    for number in range(16):
        source = rows(10, start=10 * number)
        source[3]["answer"] = ""
        write_jsonl(tmp_path / "data", source, f"{number:02}.jsonl")
    (tmp_path / "noting.py").write_text(NOTING.format(folder=tmp_path))
    dataset = {"path": "data/*.jsonl", "schema": "noting:read", "version": 1}
    dataset["filter"] = {"answer": {"not": "Answer 0."}}
    (tmp_path / "job.yaml").write_text(json.dumps({"dataset": dataset, "processor": config().processor}))

    def index(cache, *flags):
        command = [sys.executable, "-m", "mimo_loader.cli.main", "index", "--config", "job.yaml", *flags]
        return subprocess.Popen([*command, "--set", f"cache_dir={cache}"], cwd=tmp_path, env=os.environ | ENVIRONMENT)

    def noted():
        """For each row that has been read, the parent of its worker, and its number."""
        return [tuple(map(int, line.split())) for line in (tmp_path / "log").read_text().splitlines()]

    (tmp_path / "hold").touch()
    nodes = servers.RayCluster(2, 1)
    try:
        with index("spread", "--service", ADDRESS) as job:
            try:
                wait_until(lambda: len(list(tmp_path.glob("spread/parts/*/*"))) == 16 + 10)  # filtered, measured
                wait_until(lambda: len({parent for parent, _ in noted()}) == 2)
                workers = [nodes.workers(node) for node in nodes.nodes]
                raylets = {own[0].ppid() for own in workers if own}
            finally:
                job.kill()
        assert list(map(len, workers)) == [0, 2, 1] and {parent for parent, _ in noted()} == raylets
        assert not list(tmp_path.glob("spread/index/*/index.json"))
        wait_until(lambda: not any(map(nodes.workers, nodes.nodes)), 60)
        (tmp_path / "hold").unlink()
        (tmp_path / "log").unlink()
        assert index("spread", "--service", ADDRESS).wait(300) == 0
        assert sorted(number for _, number in noted()) == list(range(100, 160))
    finally:
        nodes.stop()
    assert index("local", "--num-workers", "0").wait(300) == 0
    spread, local = (
        {path.relative_to(tmp_path / cache): path.read_bytes() for path in (tmp_path / cache).glob("index/*/*")}
        for cache in ("spread", "local")
    )
    assert spread == local and len(local) == 6


@pytest.fixture(scope="module")
def cluster():
    import ray

    nodes = servers.RayCluster(1, 1)
    serve("start")
    yield nodes
    ray.shutdown()
    nodes.stop()


def test_two_jobs_share_a_pool_and_a_killed_one_reattaches_to_warm_workers(cluster, tmp_path):
    ours = config(write_jsonl(tmp_path / "a", rows(30)), workers=POOLED)
    theirs = config(
        write_jsonl(tmp_path / "b", rows(40, size=(224, 224), start=50)), order=OrderConfig(seed=5), workers=POOLED
    )
    theirs.to_yaml(tmp_path / "job.yaml")
    code = """import pickle; from support.loading import *
loader = MimoLoader(LoaderConfig.from_yaml("job.yaml"), ONE)
with open("out", "wb") as out: pickle.dump((take(loader, 4), loader.state_dict()), out)
print(flush=True)
for _ in loader.stream(): pass"""
    pids = pool_pids()
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=tmp_path, env=os.environ | ENVIRONMENT
    ) as job:
        job.stdout.readline()
        assert_same(read(ours, count=8), read(dataclasses.replace(ours, workers=WorkerConfig()), count=8))
        job.kill()
    wait_until(lambda: store().object_store_bytes_used == 0, 30)  # the dead trainer's batches are freed
    batches, state = pickle.loads((tmp_path / "out").read_bytes())
    batches += read(theirs, count=4, state=state)
    assert_same(batches, read(dataclasses.replace(theirs, workers=WorkerConfig()), count=8))
    assert (
        len(pids) == 2 and pool_pids() == pids and re.findall(r"ready +\d+ +\S+ +(\d+)", serve("status")) == ["2", "2"]
    )


def test_a_new_run_filters_by_the_grown_blocklist_though_the_pool_has_imported_the_old_one(cluster, tmp_path):
    (tmp_path / "blocking.py").write_text(
        f"BLOCKED = open({str(tmp_path / 'blocked')!r}).read().split()\n"
        "def keep(row):\n    return row['question'].split()[1] not in BLOCKED\n"
    )
    dataset = {"path": write_jsonl(tmp_path, rows(4, [0])), "filter": "blocking:keep"}
    for blocked, version, kept in (("0?", None, [1, 2, 3]), ("0? 1?", None, [2, 3]), ("0? 1? 2?", 1, [3])):
        (tmp_path / "blocked").write_text(blocked)
        sys.modules.pop("blocking", None)
        settings = config(dataset={**dataset, "version": version}, workers=POOLED, micro_batch_size=1)
        with contextlib.chdir(tmp_path):  # enough batches for both workers to import it
            assert sorted({*ids(read(settings, count=12))}) == kept


def test_video_and_sound_come_from_the_service_as_they_do_inline(cluster, tmp_path):
    path, job = (
        clips.write_mixed(tmp_path, clips.mixed_rows(12)),
        Layout.parse(["images=dp=1", "audio=dp=1", "language=dp=1"]),
    )
    for rank in range(3):
        assert_same(read(clips.omni_config(path, workers=POOLED), job, rank), read(clips.omni_config(path), job, rank))


def test_so_they_do_transformed_for_colocated_ranks_and_for_the_frameworks(cluster, tmp_path):
    dataset = {"path": clips.write_mixed(tmp_path, clips.mixed_rows(12)), **EVERY_TRANSFORM}
    both = clips.omni_config(dataset=dataset, workers=POOLED), clips.omni_config(dataset=dataset)
    assert_same(*(read(settings, colocated(2, 1, audio=2), 1) for settings in both))
    served, inline = (TrainingBatches(settings, 1, 0) for settings in both)
    with served.loader, inline.loader:  # an open one would keep its batches in the cluster's store
        assert_same(list(served), list(inline))


def test_batches_that_are_finished_after_their_trainers_death_are_freed(cluster, tmp_path):
    path = write_jsonl(tmp_path, rows(6, [1], (224, 224)))
    code = f"""import os, time; from support.loading import *
def held_up(row):
    open("{tmp_path}/begun", "w").close()
    while not os.path.exists("{tmp_path}/killed"): time.sleep(0.05)
    return row
read(config(dataset=DatasetConfig(path={path!r}, schema=held_up), workers={POOLED!r}))"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | ENVIRONMENT) as job:
        wait_until((tmp_path / "begun").exists)
        job.kill()
    try:
        wait_until(lambda: store().object_store_bytes_used == 0, 30)  # so Ray knows of the death
        before = store().cumulative_created_bytes
    finally:  # the other tests need the worker back
        (tmp_path / "killed").touch()
    wait_until(lambda: store().cumulative_created_bytes > before, 30)
    wait_until(lambda: store().object_store_bytes_used == 0, 30)


def store():
    """The object store's counters, summed over nodes."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    return get_memory_info_reply(get_state_from_address(ADDRESS)).store_stats


def test_pixels_travel_as_uint8_and_a_slow_trainer_does_not_fill_the_store(cluster, tmp_path):
    settings = config(write_jsonl(tmp_path, rows(6, [1], (224, 224))), workers=POOLED)
    batch = 2 * 6 * 224 * 224 * 3  # bytes, on the worker's node and on the trainer's
    before = store().cumulative_created_bytes
    with MimoLoader(settings, ONE) as loader:
        take(loader, 1)
        wait_until(lambda: store().cumulative_created_bytes - before > 5 * batch, 30)  # four are prefetched
        time.sleep(1)
        assert store().cumulative_created_bytes - before < 6 * batch
    wait_until(lambda: store().object_store_bytes_used < 100_000, 20)


def test_errors_are_those_of_a_local_run(cluster):
    source, messages = rows(12), set()
    source[4]["answer"] = None
    for workers in (WorkerConfig(), POOLED):
        with pytest.raises(DataError) as caught:
            read(config(workers=workers), source=source)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_worker_with_another_version_or_other_data_is_refused(cluster, tmp_path, monkeypatch):
    settings = config(write_jsonl(tmp_path, rows(12)), workers=POOLED)
    with monkeypatch.context() as patch, pytest.raises(WorkerError, match=r"version is \S+ and the trainer's is 9\.9"):
        patch.setattr(service, "_version", lambda: "9.9")
        read(settings)
    with MimoLoader(settings, ONE) as loader:
        loader.state_dict()  # the trainer has seen the data as it is now
        write_jsonl(tmp_path, rows(12, start=1))
        with pytest.raises(DataError, match="changed during the run"):
            list(loader)


def test_a_task_whose_worker_ray_killed_for_memory_is_run_again(cluster, monkeypatch):
    """The error is Ray's own, but it is raised here: using up this machine's memory would harm other tests."""
    import ray

    get, errors = service.ServiceRunner._get, [ray.exceptions.OutOfMemoryError("killed")]

    def killed_once(runner, reference, *arguments):
        if errors and runner._checked:
            raise errors.pop()
        return get(runner, reference, *arguments)

    monkeypatch.setattr(service.ServiceRunner, "_get", killed_once)
    assert_same(read(config(workers=POOLED), source=rows(12)), read(config(), source=rows(12)))
    assert not errors


@needs_megatron
def test_the_recipe_gives_the_local_losses_though_a_worker_and_then_a_node_are_killed(cluster, tmp_path):
    from mimo_bridge.sft.launch import launch
    from mimo_bridge.sft.main import read_run

    log, flags, killed_at = tmp_path / "log", "--train-iters 20 --micro-batch-size 6 --num-workers 1", []

    def sabotage():
        wait_until(lambda: len(read_log(log)) >= 3)
        cluster.workers(cluster.nodes[1])[0].kill()
        wait_until(lambda: len(read_log(log)) >= 9)
        servers.kill_tree(cluster.nodes[2])
        killed_at.append(len(read_log(log)))

    threading.Thread(target=sabotage, daemon=True).start()
    launch(read_run(f"{flags} --service {ADDRESS} --pool shared --log-file {log}".split()))
    assert killed_at[0] < 18 and column(read_log(log), "loss") == column(sft(flags), "loss")


def test_a_stopped_pool_is_gone_and_a_job_then_gets_workers_of_its_own(cluster):
    serve("stop")
    with pytest.raises(WorkerError, match="no pool 'shared'"):
        read(config(workers=POOLED), source=rows(6))
    own = WorkerConfig(service=ADDRESS, num_workers=1)
    assert_same(read(config(workers=own), source=rows(12)), read(config(), source=rows(12)))
    wait_until(lambda: not cluster.workers(cluster.nodes[1]), 20)


def test_filters_and_transforms_run_on_the_service(tmp_path):
    code = f"""from support.loading import *
from support import functions
dataset = dict(path={write_jsonl(tmp_path, rows(24))!r}, filter=lambda row: "More" in row["question"], holdout=0.2)
dataset.update(transform="support.functions:reword", image_transform=functions.torchvision)
served = read(config(dataset=dataset, workers=WorkerConfig(service="local", num_workers=1)), count=4)
assert_same(served, read(config(dataset=dataset), count=4))
print(len(served))"""
    assert python("-c", code).stdout == "4\n"


def test_samples_of_a_users_own_come_from_the_service_as_they_do_inline():
    code = """import random
from torch.utils.data import default_collate
from support.loading import *
class Noisy:
    def __len__(self):
        return 24
    def __getitem__(self, number):
        return {"number": number, "noise": random.random()}
def served(**workers):
    settings = LoaderConfig(micro_batch_size=6, workers=workers)
    return read(settings, layout(2, 3), 1, 8, source={"images": Noisy()}, collate_fn=default_collate)
batches = served(service="local", num_workers=1)
assert_same(batches, served(num_workers=0))
print(len(batches))"""
    assert python("-c", code).stdout == "8\n"
