"""Batches, states and indexes are those that release 0.1.0 gave, for rows whose meaning it got right."""

import json

import numpy as np
import pytest

from mimo_loader.cli import demo
from mimo_loader.index.store import Index
from support import loading, records
from support.records import RECORDS


def global_batches(by_rank):
    """The ids in every two micro-batches, on the encoder's ranks and on the language model's."""

    def ids(ranks, start):
        lines = (line for own in ranks for line in own[start : start + 2])
        return sorted(i for line in lines for i in json.loads(line[: line.index("]") + 1]))

    return [(ids(by_rank[:2], start), ids(by_rank[2:], start)) for start in range(0, len(by_rank[0]), 2)]


def what_it_says(stored):
    return {name: stored[name] for name in ("consumed_samples", "epoch", "position", "pack_offset", "origin", "stream")}


@pytest.mark.slow
@pytest.mark.parametrize("case", records.CASES)
def test_every_rank_gets_the_same_batches_and_saves_the_same_place(case, monkeypatch):
    loading.begin_as_earlier_releases(monkeypatch)
    found = records.record(case, demo.processor(None))
    if records.CASES[case].get("balance"):  # its global batches are dealt out otherwise now
        assert global_batches(found["ranks"]) == global_batches(RECORDS[case]["ranks"])
    else:
        assert found["ranks"] == RECORDS[case]["ranks"]
    assert what_it_says(found["state"]) == what_it_says(RECORDS[case]["state"])


@pytest.mark.filterwarnings("ignore:An earlier release saved this state")
@pytest.mark.parametrize("case", records.CASES)
def test_its_states_continue_their_streams(case):
    found, expected = [], [lines[records.BEFORE :] for lines in RECORDS[case]["ranks"]]
    for rank in range(len(expected)):
        with records.open_loader(case, demo.processor(None), rank) as loader:
            loader.load_state_dict(RECORDS[case]["state"])
            found.append(records.summarise(loader, records.AFTER))
    if records.CASES[case].get("balance"):  # one micro-batch is left of the global batch that it was saved in
        assert [lines[0] for lines in found] == [lines[0] for lines in expected]
        assert global_batches([lines[1:] for lines in found]) == global_batches([lines[1:] for lines in expected])
    else:
        assert found == expected


def test_its_indexes_open_and_equal_those_built_today():
    with records.open_loader("everything", demo.processor(None), 0) as loader:
        for number, built in enumerate(loader._source.planner.indexes):
            stored = Index(records.FOLDER / "index" / str(number))
            for name in ("records.npy", "sizes.npy", "usable.npy"):
                assert np.array_equal(np.load(stored.folder / name), np.load(built.folder / name))
            assert (stored.summary.tokens_digest, stored.summary.usable_digest) == (
                built.summary.tokens_digest,
                built.summary.usable_digest,
            )
