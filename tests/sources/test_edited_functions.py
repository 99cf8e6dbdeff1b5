"""An edited schema function never meets an index that was built for the old one in silence."""

import functools

import pytest

from mimo_loader import DataError, MimoLoader
from support import loading
from support.loading import ONE, config, encoded, ids, picture, read, rows, write_jsonl

EDITS = {}  # by question: what `to_chat` changes, which its source text does not show
CALLS = []


def to_chat(row):
    CALLS.append(row["question"])
    return {**row, **EDITS.get(row["question"], {})}


@pytest.fixture
def source():
    yield rows(40, [0])
    EDITS.clear()
    CALLS.clear()


def indexed(path, **dataset):
    dataset = {"path": path, "schema": to_chat, "overlong": "drop", **dataset}
    return config(dataset=dataset, micro_batch_size=1, seq_length=100, use_index=True, on_bad_sample="skip")


@pytest.mark.parametrize("answer", ["", "long " * 200], ids=["bad", "overlong"])
@pytest.mark.parametrize("versions", [(None, None), (1, 2)])
def test_a_row_that_the_index_left_out_is_served_once_the_function_mends_it(tmp_path, source, answer, versions):
    source[17]["answer"] = answer
    path = write_jsonl(tmp_path, source)
    assert 17 not in ids(read(indexed(path, version=versions[0])))
    EDITS[source[17]["question"]] = {"answer": "Mended."}
    assert sorted(ids(read(indexed(path, version=versions[1])))) == list(range(40))


@pytest.mark.parametrize("edit", [{"answer": "A longer one than before."}, {"images": [encoded(picture(0, 28, 28))]}])
def test_under_the_same_version_a_row_that_differs_from_the_index_stops_the_run(tmp_path, source, edit):
    settings = indexed(write_jsonl(tmp_path, source), version=1)
    read(settings, count=1)
    EDITS[source[17]["question"]] = edit
    with pytest.raises(DataError, match=r"row 17 .* has changed since it was indexed.*--rebuild"):
        read(settings)


def test_a_version_spares_the_pass_over_all_rows(tmp_path, source, caplog):
    path = write_jsonl(tmp_path, source)
    for version, calls in ((1, 0), (None, 40)):
        MimoLoader(indexed(path, version=version), ONE).close()
        CALLS.clear()
        MimoLoader(indexed(path, version=version), ONE).close()
        assert len(CALLS) == calls and ("set the dataset's `version`" in caplog.text) == bool(calls)


def test_the_function_may_fail_on_rows_that_the_filter_leaves_out(tmp_path, source):
    source[0]["kind"] = "good"
    path = write_jsonl(tmp_path, source)
    assert ids(read(indexed(path, filter={"kind": "good"}, schema=lambda row: row["kind"] and row))) == [0]


def answer_from(column, row):
    return {"question": row["question"], "answer": row[column]}


@pytest.mark.parametrize(
    "schemas",
    [
        [functools.partial(answer_from, column) for column in ("one", "two")],
        [
            lambda row: answer_from("one", row),
            lambda row: answer_from("two", row),
        ],
    ],
    ids=["partials", "lambdas"],
)
def test_entries_that_differ_only_in_their_function_go_on_from_their_own_places(tmp_path, schemas):
    path = write_jsonl(tmp_path, [{"question": "Q", "one": f"a{n}", "two": f"b{n}"} for n in range(60)])
    entries = [{"path": path, "schema": schema, "weight": 1} for schema in schemas]
    with MimoLoader(config(dataset=entries), ONE) as loader:
        loading.take(loader, 3)
        state, expected = loader.state_dict(), loading.take(loader, 2)
    resumed = read(config(dataset=entries[::-1]), count=2, state=state)
    assert list(map(loading.text, resumed)) == list(map(loading.text, expected))
