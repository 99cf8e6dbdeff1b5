"""Batches, states and indexes are those that release 0.1.0 gave, for rows whose meaning it got right."""

import json

import numpy as np
import pytest

from mimo_loader.cli import demo
from mimo_loader.index.store import Index
from support import records

RECORDS = json.loads((records.FOLDER / "records.json").read_text())


def what_it_says(state):
    return {
        **{key: value for key, value in state.items() if key not in ("version", "checksum")},
        "datasets": [record[:5] for record in state["datasets"]],
    }


@pytest.mark.parametrize("case", records.CASES)
def test_every_rank_gets_the_same_batches_and_saves_the_same_place(case):
    found = records.record(case, demo.processor(None))
    assert found["ranks"] == RECORDS[case]["ranks"]
    assert what_it_says(found["state"]) == what_it_says(RECORDS[case]["state"])


@pytest.mark.filterwarnings("ignore:Release 0.1.0 saved this state")
@pytest.mark.parametrize("case", records.CASES)
def test_its_states_continue_their_streams(case):
    for rank, lines in enumerate(RECORDS[case]["ranks"]):
        with records.open_loader(case, demo.processor(None), rank) as loader:
            loader.load_state_dict(RECORDS[case]["state"])
            assert records.summarise(loader, records.AFTER) == lines[records.BEFORE :]


def test_its_indexes_open_and_equal_those_built_today():
    with records.open_loader("everything", demo.processor(None), 0) as loader:
        for number, built in enumerate(loader._planner.indexes):
            stored = Index(records.FOLDER / "index" / str(number))
            for name in ("records.npy", "sizes.npy", "usable.npy"):
                assert np.array_equal(np.load(stored.folder / name), np.load(built.folder / name))
            assert (stored.tokens_digest, stored.usable_digest) == (built.tokens_digest, built.usable_digest)
