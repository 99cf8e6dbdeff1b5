"""`hf://` URLs, through the hub's own client and an imitation of the hub on loopback."""

import json
import pickle

import pytest

from mimo_loader import DatasetConfig, MimoLoader, OrderConfig, StateError
from support import web
from support.loading import ONE, assert_same, config, read, take

REPOSITORY = "hf://datasets/team/rows"


def source(word, count=12, padding=0):
    return [{"question": "Q", "answer": f"{word} {n}", "id": "x" * padding} for n in range(count)]


def files(*arguments):
    lines = "".join(json.dumps(row) + "\n" for row in source(*arguments)).encode()
    return {"data/train.jsonl": lines, "data/test.jsonl": lines[: lines.index(b"\n")]}


def on_hub(server, path, **options):
    access = {"endpoint": f"http://{server.host}", "token": False}
    return config(dataset=DatasetConfig(path=path, storage_options=access, ignore=["id"]), **options)


@pytest.mark.parametrize("path", ["/data/train.jsonl", "@main/data/*.jsonl", ""])
def test_a_run_and_its_later_workers_read_the_commit_that_it_began_with(path):
    hub, expected = web.Hub(files("old")), read(config(dataset={"ignore": ["id"]}), source=source("old"))
    with web.as_the_hub(hub) as server:
        first = hub.newest
        with MimoLoader(on_hub(server, REPOSITORY + path), ONE) as loader:
            batches, state = take(loader, 1), loader.state_dict()
            hub.commit(files("new"))
            assert_same(batches + take(loader, 1), expected)
            worker = pickle.loads(pickle.dumps(loader._source.opener(for_service=False)))().reader
        assert worker.catalog.datasets[0].peek(3)["answer"] == "old 3"
        with pytest.raises(StateError, match="is edited"):
            read(on_hub(server, REPOSITORY + path), state=state)
        assert_same(read(on_hub(server, f"{REPOSITORY}@{first}/data"), state=state), expected[1:])


def test_rows_cost_about_their_own_bytes():
    with web.as_the_hub(web.Hub(files("old", 600, 1000))) as server:
        settings = on_hub(server, f"{REPOSITORY}/data/train.jsonl", order=OrderConfig(seed=1))
        with MimoLoader(settings, ONE) as loader:
            server.sent, server.paths = 0, []
            take(loader, 2)
            assert 12_000 < server.sent < 30_000
            assert sum(path.startswith("/api/") for path in server.paths) <= 2  # which has a quota
