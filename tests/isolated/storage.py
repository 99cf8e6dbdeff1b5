"""Reading from a real S3 server and from HTTP."""

import json
import threading
import traceback

import pytest

from mimo_loader import DataError, DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.storage import files
from mimo_loader.trainers.batches import TrainingBatches
from support import clips, servers, stored
from support.formats import write_parquet, write_tar
from support.functions import EVERY_TRANSFORM
from support.loading import ONE, assert_same, colocated, config, layout, read, rows, take, write_jsonl
from support.ranks import on_ranks

BLOCKS = OrderConfig(shuffle="block", block_size=4, buffer_blocks=6)
HTTP = f"http://127.0.0.1:{servers.HTTP_PORT}/buckets/data"  # SeaweedFS's plain HTTP door


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("local"), rows(48)
    for number in range(2):
        write_parquet(folder / "parquet" / f"{number}.parquet", source[24 * number :][:24])
        write_tar(folder / "tar" / f"{number}.tar", source[24 * number :][:24])
    write_jsonl(folder / "lines", source)
    return folder


@pytest.fixture(scope="module")
def s3(tmp_path_factory, local):
    server = servers.S3(tmp_path_factory.mktemp("s3"))
    try:
        server.upload(local)
        yield server
    finally:
        server.stop()


def remote(s3, path, options=None, **settings):
    dataset = DatasetConfig(path=f"s3://data/{path}", storage_options=s3.options | (options or {}))
    return config(dataset=dataset, **settings)


@pytest.mark.parametrize("path", ["parquet", "tar/*.tar", "lines/train.jsonl"])
@pytest.mark.parametrize("options", [{}, {"order": BLOCKS, "use_index": True, "workers": WorkerConfig()}])
def test_batches_and_states_equal_those_of_local_files(s3, local, path, options):
    for rank in (1, 2):
        with MimoLoader(remote(s3, path, **options), layout(), rank) as loader:
            batches, state = take(loader, 3), loader.state_dict()
        batches += read(config(local / path, **options), layout(), rank, 2, state)
        assert_same(batches, read(config(local / path, **options), layout(), rank, 5))
        assert servers.SECRET not in json.dumps(state)


@pytest.mark.parametrize(("path", "heads"), [("", 0), ("/*.jsonl", 0), ("/{00..39}.jsonl", 40)])
def test_a_jobs_warm_start_lists_once_and_asks_for_no_file_that_was_listed(s3, path, heads):
    s3.files.pipe({f"data/many/{number:02}.jsonl": stored.qa(number).encode() * 2 for number in range(40)})
    url = f"s3://data/many{path}"
    parts = stored.opened(url, storage_options=s3.options).parts
    found, calls = zip(*on_ranks(3, stored.count_s3_calls, url, s3.options), strict=True)
    assert found == (parts,) * 3
    looks = sorted(own.total() - own["get_object"] for own in calls)
    assert looks[:2] == [0, 0] and 0 < looks[2] <= heads + 4 and all(own["get_object"] <= 3 for own in calls)


def test_a_restart_of_the_server_in_mid_epoch_changes_nothing(s3, local):
    with MimoLoader(remote(s3, "tar", workers=WorkerConfig(num_workers=1, prefetch_factor=1)), ONE) as loader:
        batches = take(loader, 2)
        s3.stop()
        restart = threading.Timer(2, s3.start)
        restart.start()
        batches += list(loader)
        restart.join()
    assert_same(batches, read(config(local / "tar")))


def test_a_file_that_changes_during_a_run_is_an_error(s3, local):
    data = (local / "tar" / "0.tar").read_bytes()
    s3.files.pipe("data/changing.tar", data)
    with MimoLoader(remote(s3, "changing.tar", on_bad_sample="skip"), ONE) as loader:
        take(loader, 1)
        s3.files.pipe("data/changing.tar", data.replace(b"Answer", b"answer"))
        with pytest.raises(DataError, match="changed during the run"):
            list(loader)


@pytest.mark.parametrize("url", ["s3://data/changing.bin", f"{HTTP}/changing.bin"])
def test_a_read_is_one_request_whose_answer_shows_a_change(s3, url, monkeypatch):
    s3.files.pipe("data/changing.bin", b"0123456789")
    file = files.File(url, files.Storage(s3.options if url.startswith("s3") else {}, lambda count: None, 10))
    monkeypatch.setattr(files.Storage, "call", None)  # through which a second request would go
    assert file.read(2, 5) == b"234"
    s3.files.pipe("data/changing.bin", b"9876543210")
    with pytest.raises(DataError, match="changed during the run"):
        file.read(2, 5)


def test_no_error_shows_a_credential(s3, monkeypatch, caplog):
    monkeypatch.setattr(files, "_WAITS", (0,))
    wrong = "".join(reversed(servers.SECRET))
    for settings in (
        remote(s3, "tar/0.tar", {"secret": wrong}),
        remote(s3, "absent.tar"),
        config(f"http://user:{wrong}@127.0.0.1:{servers.S3_PORT}/data/tar/0.tar"),
        config(f"http://127.0.0.1:9/a.tar?X-Amz-Signature={wrong}"),
    ):
        with pytest.raises(DataError) as caught:
            read(settings)
        shown = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert ".tar" in shown and wrong not in shown and servers.SECRET not in shown


def test_http_serves_shards_and_images_in_rows_only_when_allowed(s3, local):
    assert_same(read(config(f"{HTTP}/parquet/0.parquet")), read(config(local / "parquet" / "0.parquet")))
    source = [{**rows(1)[0], "images": [f"{HTTP}/lines/train.jsonl-0-0.png"]}]
    allowed = config(dataset=DatasetConfig(allow_remote_images=True), micro_batch_size=1)
    assert_same(read(allowed, source=source), read(allowed, source=rows(1)))
    with pytest.raises(DataError, match="allow_remote_images"):
        read(config(micro_batch_size=1), source=source)


def test_clips_transforms_lanes_and_colocated_ranks_work_together_from_s3(s3, tmp_path):
    path = clips.write_mixed(tmp_path, clips.mixed_rows(16))
    s3.files.put(f"{tmp_path}/", "data/mixed", recursive=True)
    order = OrderConfig(shuffle="block", block_size=2, keep_lanes=True)
    options = {"order": order, "packing": "full", "seq_length": 900, "balance": True, "micro_batch_size": 2}
    far, near = (
        clips.omni_config(dataset=DatasetConfig(**place, **EVERY_TRANSFORM, pack_margin=32), **options)
        for place in ({"path": "s3://data/mixed/train.jsonl", "storage_options": s3.options}, {"path": path})
    )
    assert_same(*(read(settings, colocated(2, 1, audio=2), 1, 2) for settings in (far, near)))
    assert_same(*(list(TrainingBatches(settings, 1, 0)) for settings in (far, near)))
