"""Reading from a real S3 server and from HTTP."""

import json
import threading
import traceback

import pytest

from mimo_loader import DataError, DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.storage import files
from mimo_loader.trainers.batches import TrainingBatches
from support import clips, servers
from support.formats import write_parquet, write_tar
from support.functions import EVERY_TRANSFORM
from support.loading import ONE, assert_same, colocated, config, layout, read, rows, take, write_jsonl

BLOCKS = OrderConfig(shuffle="block", block_size=4, buffer_blocks=6)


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


@pytest.mark.parametrize("url", ["s3://data/changing.bin", "http://127.0.0.1:8888/buckets/data/changing.bin"])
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
        config(f"http://user:{wrong}@127.0.0.1:8333/data/tar/0.tar"),
        config(f"http://127.0.0.1:9/a.tar?X-Amz-Signature={wrong}"),
    ):
        with pytest.raises(DataError) as caught:
            read(settings)
        shown = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert ".tar" in shown and wrong not in shown and servers.SECRET not in shown


def test_http_serves_shards_and_images_in_rows_only_when_allowed(s3, local):
    base = "http://127.0.0.1:8888/buckets/data"  # SeaweedFS's plain HTTP door
    assert_same(read(config(f"{base}/parquet/0.parquet")), read(config(local / "parquet" / "0.parquet")))
    source = [{**rows(1)[0], "images": [f"{base}/lines/train.jsonl-0-0.png"]}]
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
