"""What a start reads and asks for: nothing for each file when warm, and once among a job's ranks."""

import contextlib
import os
import pickle
import random
import socket
from collections import Counter
from unittest import mock

import pytest
import torch.distributed as dist

from mimo_loader import DataError
from mimo_loader.chat_source.source import ChatSource
from mimo_loader.storage import file_set, files, shared_listing, splits
from mimo_loader.storage.cache import Cache
from support import web
from support.formats import write_parquet, write_tar
from support.loading import config, rows, write_jsonl
from support.ranks import on_ranks
from support.stored import answers, opened, qa, write

WRITERS = {
    "jsonl": lambda path, source: write_jsonl(path.parent, source, path.name),
    "tar": write_tar,
    "parquet": write_parquet,
}


def shards(folder, count):
    return write(folder, {f"{number:02}.jsonl": qa(number) * 2 for number in range(count)})


@pytest.fixture
def opened_files(monkeypatch):
    names, unpacked = set(), file_set.unpacked
    monkeypatch.setattr(file_set, "unpacked", lambda file, cache: names.add(file.name[-20:]) or unpacked(file, cache))
    return names


@pytest.mark.parametrize("path", ["", "*.{suffix}", "train-{{0..{last}}}.{suffix}"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_warm_start_opens_only_the_first_shard_and_any_new_one(tmp_path, monkeypatch, opened_files, suffix, path):
    def start(last):
        opened_files.clear()
        return ChatSource(config(f"{tmp_path}/{path.format(suffix=suffix, last=last)}"))

    def numbers():
        return sorted(int(name.partition("train-")[2][0]) for name in opened_files)

    for number in range(6):
        WRITERS[suffix](tmp_path / f"train-{number}.{suffix}", rows(4, [0], start=4 * number))
    parts = start(5).datasets[0].parts
    monkeypatch.setattr(splits, "_mirror", None)  # through which `datasets` is asked
    warm = start(5)
    pickle.loads(pickle.dumps(warm.opener(for_service=False)))()
    assert warm.datasets[0].parts == parts and len(warm.datasets[0].stored.block_starts()) == 6 and numbers() == [0]
    WRITERS[suffix](tmp_path / f"train-6.{suffix}", rows(4, [0]))
    assert start(6).datasets[0].parts[:6] == parts and numbers() == [0, 6]


def test_a_damaged_table_of_the_files_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MIMO_LOADER_CACHE", str(tmp_path / "cache"))
    parts = opened(shards(tmp_path / "data", 3)).parts
    (table,) = (path for path in (tmp_path / "cache" / "files").iterdir() if not path.suffix)
    table.write_text(table.read_text().replace(parts[1].digest, parts[0].digest))
    assert opened(tmp_path / "data").parts == parts


def test_a_series_of_shards_gets_the_splits_that_datasets_gives_each_name(tmp_path):
    draw = random.Random(0).choice
    folders = ["", "", "data/", "data/", "train/", "7/", "val2/", "beef/", "__0/", "a1.tar/"]
    stems = ["train", "test", "dev", "a", "a2", "2020", "2021", "split1", "fade", "contest", "eval9", "9val"]
    endings = ["", "-00001-of-00003", "-00002-of-00003-ab12cd", "-abcde-of-00003", "_0c1d", "5", "-1-of-3"]
    for _ in range(60):
        names = sorted({f"{draw(folders)}{draw(stems)}{draw(endings)}.tar" for _ in range(draw([1, 3, 8]))})
        expected = {split: set(own) for split, own in splits._ask_for_splits(names).items()}
        assert splits._splits_by_name(names, Cache(str(tmp_path))) == expected


def test_a_server_that_tells_no_version_is_read_at_each_start_unless_the_dataset_has_one(caplog):
    content = qa("a") + qa("bbb")
    with web.serving(lambda request: content.encode(), versions=False) as server:
        url = f"http://{server.host}/a.jsonl"
        key = opened(url, version=1).part_keys[0]
        assert opened(url, version=1).part_keys[0] == key and not caplog.text
        assert answers(url) == ["a", "bbb"] and "set the dataset's version" in caplog.text
        content = qa("bbb") + qa("a")
        assert answers(url) == answers(url, version=2) == ["bbb", "a"]


def parts_on_rank(rank, path):
    return opened(path).parts


@pytest.mark.slow
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_jobs_requests_over_http_grow_with_files_plus_ranks(tmp_path, is_warm):
    counts = {}
    for size in (1, 4):
        shards(tmp_path, 30)
        with web.serving(web.folder_behind(tmp_path, logins=["me:pw"])) as server:
            url = f"http://me:pw@{server.host}/{{00..29}}.jsonl"
            if is_warm:
                opened(url)
                server.paths.clear()
            assert on_ranks(size, parts_on_rank, url) == [opened(tmp_path).parts] * size
            counts[size] = len(server.paths)
    assert counts[4] == counts[1] + 3 * 3  # each rank reads the first row, for its schema
    assert not is_warm or counts[1] == 30 + 3


def test_the_hubs_listing_gives_every_files_version(monkeypatch):
    hub = web.Hub({f"data/{number}.jsonl": qa(number).encode() for number in range(3)})
    with web.as_the_hub(hub) as server:
        url, access = "hf://datasets/team/rows/data/*.jsonl", {"endpoint": f"http://{server.host}", "token": False}
        monkeypatch.setattr(files.Storage, "_stamp", None)  # which asks for one file
        assert answers(url, storage_options=access) == [0, 1, 2]
        hub.commit(hub.commits[hub.newest] | {"data/1.jsonl": qa(7).encode()})
        assert answers(url, storage_options=access) == [0, 7, 2]


def open_in_turns(rank, folder):
    """The rows that each opening finds, and the stamps that it asks for."""
    found, asked, stamp = [], Counter(), files.Storage._stamp
    counting = lambda storage, url: asked.update([len(found)]) or stamp(storage, url)  # noqa: E731
    with mock.patch.object(files.Storage, "_stamp", counting), mock.patch.object(shared_listing, "_PIECE", 64):
        for count in (5, 6):
            if rank == 0:
                shards(folder, count)
            dist.barrier()
            found.append(opened(f"{folder}/*.jsonl").rows)
            dist.barrier()
    return found, asked


def test_each_opening_looks_anew_and_one_rank_of_a_host_does_it(tmp_path):
    found, asked = zip(*on_ranks(3, open_in_turns, tmp_path), strict=True)
    assert found == ([10, 12],) * 3 and sum(asked, Counter()) == {0: 5, 1: 6}


def open_after_another(rank, folder, case):
    """Rank 0 opens two shards. Then there are three, and rank 1 has its first try."""
    if rank == 0:
        failure = mock.patch.object(files.Storage, "_list_files", side_effect=DataError("only here"))
        with failure if case == "failure" else contextlib.nullcontext(), contextlib.suppress(DataError):
            opened(f"{shards(folder, 2)}/*.jsonl")
        write(folder, {"more.jsonl": qa("more")})
    dist.barrier()
    if case == "restart":
        os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    elif case == "host":
        socket.gethostname = lambda: "another"
    elif case == "fork" and rank:
        if not (child := os.fork()):
            os._exit(opened(f"{folder}/*.jsonl").rows)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return opened(f"{folder}/*.jsonl").rows if rank else None


@pytest.mark.parametrize(("case", "count"), [("same", 4), ("failure", 5), ("restart", 5), ("host", 5), ("fork", 5)])
def test_an_answer_holds_only_in_its_launch_on_its_host_and_if_it_was_found(tmp_path, case, count):
    assert on_ranks(2, open_after_another, tmp_path, case)[1] == count


def wait_for_a_stuck_rank(rank):
    if rank:
        dist.barrier()
    with shared_listing.shared_answers("subject", timeout=0.05) as found:
        if not rank:
            dist.barrier()
        found.setdefault("asked by", rank)
        dist.barrier()
    return found["asked by"]


def test_a_rank_does_not_wait_for_ever_for_the_first():
    assert on_ranks(2, wait_for_a_stuck_rank) == [0, 1]
