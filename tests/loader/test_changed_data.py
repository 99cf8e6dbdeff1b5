"""Workers open the data that the trainer resolved, and what is kept in the cache is checked before it is trusted."""

import errno
import gzip
import json
import os
import pickle
import shutil
import socket
import sys
from pathlib import Path

import datasets
import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, MimoLoader, WorkerConfig, WorkerError
from mimo_loader.chat_source.source import ChatSource
from mimo_loader.cli import demo
from mimo_loader.index.store import Index
from mimo_loader.storage import cache
from support import records
from support.formats import write_parquet, write_tar
from support.loading import ONE, assert_same, config, ids, read, rows, take, write_jsonl
from support.ranks import python

RENEWED = WorkerConfig(num_workers=1, kind="process", start_method="fork", persistent_workers=False)


def test_new_workers_keep_to_the_shards_that_the_trainer_found(tmp_path):
    write_tar(tmp_path / "b.tar", rows(12))
    expected = read(config(f"{tmp_path}/*.tar"), count=4)
    with MimoLoader(config(f"{tmp_path}/*.tar", workers=RENEWED), ONE) as loader:
        batches = list(loader)
        write_tar(tmp_path / "a.tar", rows(12, start=100))
        assert_same(batches + list(loader), expected)


@pytest.mark.parametrize("name", ["train.jsonl", "train.jsonl.gz"])
def test_new_workers_never_serve_a_rewritten_file(tmp_path, name):
    def write(answer):
        lines = (json.dumps({"question": "Q", "answer": answer}) + "\n").encode() * 6
        (tmp_path / name).write_bytes(gzip.compress(lines) if name.endswith("gz") else lines)
        os.utime(tmp_path / name, (0, ord(answer)))

    write("A")
    with MimoLoader(config(tmp_path / name, workers=RENEWED), ONE) as loader:
        first = list(loader)
        write("B")
        if name.endswith("gz"):  # they read the copy that the trainer unpacked
            assert next(iter(loader))["input_ids"].equal(first[0]["input_ids"])
        else:
            with pytest.raises(DataError, match=f"{name} changed during the run"):
                list(loader)


@pytest.mark.parametrize("workers", [RENEWED, WorkerConfig(persistent_workers=False)], ids=["process", "thread"])
def test_relative_paths_keep_their_meaning_after_chdir(tmp_path, monkeypatch, workers):
    for number, folder in enumerate((tmp_path / "here", tmp_path / "there")):
        path = write_jsonl(folder / "pictures", rows(12, start=100 * number))
        Path(path).rename(folder / "train.jsonl")
    shutil.copytree(demo.processor(None), tmp_path / "here" / "model")
    monkeypatch.chdir(tmp_path / "here")
    options = {"dataset": DatasetConfig(path="train.jsonl", image_root="pictures"), "processor": "model"}
    expected = read(config(**options), count=4)
    with MimoLoader(config(**options, workers=workers), ONE) as loader:
        monkeypatch.chdir(tmp_path / "there")
        assert_same(list(loader) + list(loader), expected)


def test_new_workers_refuse_a_changed_processor(tmp_path):
    folder = shutil.copytree(demo.processor(None), tmp_path / "model")
    with MimoLoader(config(processor=folder, workers=RENEWED), ONE, source=rows(6)) as loader:
        (folder / "chat_template.jinja").write_text("!" + (folder / "chat_template.jinja").read_text())
        with pytest.raises(WorkerError, match="worker's processor"):
            list(loader)


def test_a_worker_that_imports_an_edited_function_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edited.py").write_text("def f(row): return {**row, 'answer': 'old'}")
    open_in_worker = ChatSource(config(dataset=DatasetConfig(schema="edited:f")), rows(6)).opener(for_service=False)
    (tmp_path / "edited.py").write_text("def f(row): return {**row, 'answer': 'newer'}")
    open_in_worker()  # a forked worker has the trainer's own
    monkeypatch.delitem(sys.modules, "edited")
    with pytest.raises(WorkerError, match="worker's function"):
        open_in_worker()


def test_the_unsealed_copy_that_a_job_of_release_0_1_is_reading_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"question": "Q", "answer": "A"}\n' * 12))
    settings = config(tmp_path / "a.jsonl.gz", cache_dir=tmp_path / "cache")
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "_VERSION", 1)
        running = MimoLoader(settings, ONE)
    with running:
        for seal in (tmp_path / "cache").rglob("*.seal"):
            seal.unlink()
        assert_same(read(settings), list(running))


def test_another_host_may_hold_copies_of_the_files_but_no_others(tmp_path, monkeypatch):
    path = Path(write_jsonl(tmp_path, rows(6)))
    open_in_worker = ChatSource(config(path)).opener(for_service=True)
    os.utime(path, (0, 0))
    with pytest.raises(DataError, match=r"train\.jsonl changed during the run"):
        open_in_worker()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert open_in_worker().is_copy
    path.write_text(path.read_text().replace("Answer", "answer"))
    with pytest.raises(WorkerError, match=r"A worker's .*train\.jsonl"):
        open_in_worker()


def test_a_worker_refuses_rows_in_memory_whose_files_were_replaced(tmp_path):
    def save(answer):
        shutil.rmtree(tmp_path)
        datasets.Dataset.from_list([{"question": "Q", "answer": answer}] * 6).save_to_disk(tmp_path)

    save("A")
    sent = pickle.dumps(ChatSource(config(), datasets.load_from_disk(tmp_path)).opener(for_service=False))
    pickle.loads(sent)()
    save("B")
    with pytest.raises(WorkerError, match="worker's digest of the source"):
        pickle.loads(sent)()


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_the_tail(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))


def unseal_and_cut(path):
    """As in a cache of release 0.1.0, which has no seals."""
    path.with_suffix(".seal").unlink()
    cut(path)


@pytest.mark.parametrize("harm", [cut, zero_the_tail, unseal_and_cut])
@pytest.mark.parametrize("kind", ["rows", "unpacked", "parquet"])
def test_a_damaged_cache_file_is_made_again(tmp_path, kind, harm):
    source = [{"question": "Q", "answer": n} for n in range(48)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, source)).encode()))
    path = write_parquet(tmp_path / "a.parquet", rows(48, [0])) if kind == "parquet" else tmp_path / "a.jsonl.gz"
    settings = config(path, cache_dir=tmp_path / "cache")
    expected = read(settings)
    harm(next(path for path in (tmp_path / "cache" / kind).iterdir() if not path.suffix))
    assert_same(read(settings), expected)


@pytest.mark.parametrize("harm", [cut, zero_the_tail, os.remove])
def test_a_row_table_that_is_damaged_during_the_run_is_an_error_even_when_skipping(tmp_path, harm):
    settings = config(write_jsonl(tmp_path, rows(48, [0])), cache_dir=tmp_path / "cache", on_bad_sample="skip")
    with MimoLoader(settings, ONE) as loader:
        harm(next(path for path in (tmp_path / "cache" / "rows").iterdir() if not path.suffix))
        with pytest.raises(DataError, match=r"cache file .* was removed or damaged"):
            list(loader)


@pytest.mark.parametrize("harm", [cut, zero_the_tail])
@pytest.mark.parametrize("name", ["usable.npy", "records.npy", "sizes.npy", "index.json"])
def test_a_damaged_index_is_an_error(tmp_path, name, harm):
    settings = config(write_jsonl(tmp_path, rows(48)), cache_dir=tmp_path / "cache", use_index=True)
    harm(MimoLoader(settings, ONE)._source.planner.indexes[0].folder / name)
    with pytest.raises(DataError, match="index --rebuild"):
        read(settings)


@pytest.mark.parametrize("name", ["usable.npy", "records.npy"])
def test_a_damaged_index_of_release_0_1_is_an_error_too(tmp_path, name):
    folder = shutil.copytree(records.FOLDER / "index" / "0", tmp_path / "index")
    zero_the_tail(folder / name)
    with pytest.raises(DataError, match="damaged"):
        Index(folder)


def test_a_damaged_parquet_footer_blames_the_file(tmp_path):
    path = Path(write_parquet(tmp_path / "a.parquet", rows(6)))
    data = path.read_bytes()
    path.write_bytes(data[:-600] + b"\xff" * 592 + data[-8:])
    with pytest.raises(DataError, match=r"a\.parquet is damaged in its footer"):
        read(config(path))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_full_disk_blames_the_cache(tmp_path, monkeypatch, name):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"question": "Q", "answer": "A"}\n' * 6))
    write_parquet(tmp_path / "a.parquet", rows(6))
    settings = config(tmp_path / name)
    monkeypatch.setattr(cache, "atomic_write", lambda *_, **__: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    with pytest.raises(ConfigError, match=f"Cannot write to the cache.*{os.strerror(errno.ENOSPC)}"):
        read(settings)


def many_datasets(folder, count):
    return [{"path": write_jsonl(folder, rows(2, [0], start=2 * n), f"{n}.jsonl")} for n in range(count)]


def test_one_set_of_workers_indexes_all_the_datasets_of_a_blend(tmp_path, monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    with MimoLoader(config(dataset=many_datasets(tmp_path, 9), use_index=True, workers=RENEWED), ONE) as loader:
        assert len(forks) == 1 and len(set(ids(take(loader, 3)))) == 18


@pytest.mark.slow
def test_350_indexed_datasets_load_with_256_descriptors(tmp_path):
    code = f"""import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from support.loading import *
print(len(set(ids(read(config(dataset={many_datasets(tmp_path, 350)}, micro_batch_size=50, use_index=True))))))"""
    assert python("-c", code).stdout.strip() == "700"
