"""Values that Arrow and Hugging Face `datasets` store in ways of their own."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mimo_loader import ConfigError, DataError
from mimo_loader.sources.fingerprint import row_digest
from mimo_loader.sources.row import as_text
from support.stored import stored_rows, write

QA = {"question": ["Q"], "answer": ["A"]}
LABEL = {"names": ["cat", "dog"], "_type": "ClassLabel"}


def through_parquet(folder, column, feature=None):
    metadata = {"huggingface": json.dumps({"info": {"features": feature and {"cell": feature}}})}
    pq.write_table(pa.table({**QA, "cell": column}, metadata=metadata), folder / "a.parquet")
    return stored_rows(folder / "a.parquet")[0]["cell"]


def old_fingerprint(cell):
    return row_digest(lambda number: {"cell": cell}, 0, ())


def test_a_map_is_an_object_and_keeps_its_old_fingerprint(tmp_path):
    calls = pa.array([[[("city", "Bern")]]], pa.list_(pa.map_(pa.string(), pa.string())))
    cell = through_parquet(tmp_path, calls)
    assert cell == [{"city": "Bern"}] and old_fingerprint(cell) == old_fingerprint([[("city", "Bern")]])


@pytest.mark.parametrize(
    ("feature", "stored", "named"),
    [
        ({"feature": LABEL, "_type": "List"}, [1, 0], ["dog", "cat"]),
        ([{"answer": LABEL}], [{"answer": 1}], [{"answer": "dog"}]),
        ({"feature": {"text": LABEL}, "_type": "Sequence"}, {"text": [1]}, {"text": ["dog"]}),
        (LABEL, "bird", "bird"),  # the column was replaced, and its note was not
        (None, 1, 1),
        ({"feature": LABEL, "_type": "List"}, [1, -1], ["dog", -1]),
    ],
)
def test_class_labels_are_names_at_any_depth_and_keep_their_old_fingerprint(tmp_path, feature, stored, named):
    cell = through_parquet(tmp_path, [stored], feature)
    assert cell == named and old_fingerprint(cell) == old_fingerprint(stored)


def test_a_column_of_class_labels_keeps_its_old_fingerprint(tmp_path):
    assert old_fingerprint(through_parquet(tmp_path, [1], LABEL)) == old_fingerprint("dog")


@pytest.mark.parametrize("answer", ["[10, 20, 30, 40]", "1.50", "true", '["a", "b"]'])
def test_an_answer_that_datasets_has_left_unquoted_in_a_json_column_stays_text(tmp_path, answer):
    parts = [{"type": "text", "text": "Q"}]
    contents = pa.array([json.dumps(parts), answer, json.dumps(parts)], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant", "assistant"]), contents], ["role", "content"])
    cell = through_parquet(tmp_path, pa.ListArray.from_arrays([0, 3], turns))
    assert [turn["content"] for turn in cell] == [parts, answer, parts]
    assert old_fingerprint(cell[1]["content"]) == old_fingerprint(json.loads(answer))


def test_no_parts_beside_a_tool_call_are_no_text(tmp_path):
    columns = [pa.array(["assistant"]), pa.array(["[]"], pa.json_()), pa.array([[{"name": "look"}]])]
    turns = pa.StructArray.from_arrays(columns, ["role", "content", "tool_calls"])
    assert through_parquet(tmp_path, pa.ListArray.from_arrays([0, 1], turns))[0]["content"] == []


def test_a_date_that_python_lacks_makes_a_bad_row(tmp_path):
    with pytest.raises(DataError, match="row 0: the row cannot be decoded"):
        through_parquet(tmp_path, pa.array([2**60], pa.timestamp("us")))


def test_a_format_that_passes_the_other_columns_on_loses_none():
    rows = datasets.Dataset.from_dict({**QA, "system": ["S"]}).with_format("numpy", list(QA), output_all_columns=True)
    assert stored_rows(None, source=rows)[0]["system"] == "S"


def test_all_takes_every_split_of_a_saved_dataset(tmp_path):
    splits = {name: datasets.Dataset.from_dict({**QA, "answer": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert [row["answer"] for row in stored_rows(tmp_path, split="all")] == ["train", "test"]


def test_csv_through_datasets_keeps_its_text_and_its_old_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    card = "---\nconfigs:\n- config_name: en\n  data_files: a.csv\n---\n"
    write(tmp_path / "repo", {"README.md": card, "a.csv": "question,answer,n\nQ,007,1\nQ,None,2\nQ,,3\nQ,1.50,4\n"})
    rows = stored_rows(tmp_path / "repo", subset="en")
    assert [row["answer"] for row in rows] == ["007", "None", None, "1.50"] and rows[0]["n"] == 1
    assert [old_fingerprint(row["answer"]) for row in rows] == list(map(old_fingerprint, [7.0, None, None, 1.5]))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # so the name "repo" is found in the cache alone
    assert stored_rows("repo", subset="en") == rows


def test_a_subset_that_would_have_no_effect_is_refused(tmp_path):
    datasets.Dataset.from_dict(QA).save_to_disk(tmp_path)
    with pytest.raises(ConfigError, match="subset='en' cannot choose"):
        stored_rows(tmp_path / "*.csv", subset="en")
    with pytest.raises(ConfigError, match="keeps no subsets"):
        stored_rows(tmp_path, subset="en")


def test_a_float32_is_learnt_in_its_shortest_form_and_keeps_its_value(tmp_path):
    cell = through_parquet(tmp_path, pa.array([0.1], pa.float32()))
    assert as_text(cell, "the answer") == "0.1" and old_fingerprint(cell) == old_fingerprint(0.10000000149011612)


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["Q"], ["A"], ["B"]], ["question", "answer", "answer"]), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="with one name twice"):
        stored_rows(tmp_path / "a.parquet")
