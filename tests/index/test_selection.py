"""Filters, holdouts and slices."""

import csv
import datetime
import json
import os
import random
import sys
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, DataError, DatasetConfig, MimoLoader, StateError, probe_horizon
from support import functions, loading
from support.formats import write_parquet, write_tar
from support.loading import ONE, config, ids, layout, read, rows, take, write_jsonl


def labelled(count):
    return [{**row, "lang": ["en", "de", "fr"][n % 3], "case": n // 4} for n, row in enumerate(rows(count, [0]))]


def evaluated(source=None, **dataset):
    return ids(read(config(dataset=dataset), source=source, evaluation=True))


def trained(source=None, **dataset):
    return sorted(ids(read(config(dataset=dataset, micro_batch_size=1), source=source)))


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ({"lang": "en"}, [0, 3, 6, 9]),
        ({"lang": ["de", "fr"], "case": 1}, [4, 5, 7]),
        ({"lang": {"not": ["en", "de"]}}, [2, 5, 8, 11]),
        ({"case": "2"}, [8, 9, 10, 11]),
        (functions.is_even, [0, 2, 4, 6, 8, 10]),
        ("support.functions:is_even", [0, 2, 4, 6, 8, 10]),
    ],
)
def test_a_filter_leaves_row_numbers_as_ids_in_json_and_csv_alike(tmp_path, rule, kept):
    source = [{key: value for key, value in row.items() if key != "images"} for row in labelled(12)]
    with (tmp_path / "a.csv").open("w") as out:
        writer = csv.DictWriter(out, source[0])
        writer.writeheader()
        writer.writerows(source)
    assert trained(source, filter=rule) == evaluated(path=tmp_path / "a.csv", filter=rule) == kept


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_tar, write_parquet])
@pytest.mark.parametrize(
    "options", [{}, {"balance": True}, {"packing": "full", "seq_length": 200}, {"order": {"shuffle": "block"}}], ids=str
)
def test_filtered_rows_are_no_skips_and_leave_no_filler_even_if_they_are_bad(tmp_path, write, options):
    source = rows(96)
    source[5]["answer"] = source[7]["answer"] = ""
    path = write(tmp_path / f"a.{write.__name__[6:]}", source)
    settings = config(dataset={"path": path, "filter": functions.is_even}, max_skips=0, **options)
    steps = loading.joined(settings, layout())
    served = [sample_id for step in steps for sample_id in step]
    assert min(map(len, steps)) >= 6 and len(set(served)) == len(served) > 30 and not any(i % 2 for i in served)
    assert probe_horizon(settings).samples == 48


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports the module `rules`, whose filter notes each call in a file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(condition, comment=""):
        (tmp_path / "rules.py").write_text(
            f"# {comment}\nBLOCKED = set(open({str(tmp_path / 'blocked')!r}).read().split())\n"
            "def is_blocked(row):\n    return row['lang'] in BLOCKED\n"
            f"def keep(row):\n    open({str(tmp_path / 'calls')!r}, 'a').write('.')\n    return {condition}\n"
        )
        sys.modules.pop("rules", None)

    (tmp_path / "blocked").write_text("de")
    yield write
    sys.modules.pop("rules", None)


def test_a_filter_with_a_version_runs_once_for_all_ranks_and_again_when_that_or_its_text_changes(tmp_path, module):
    module("not is_blocked(row)")
    dataset = {"path": write_jsonl(tmp_path, labelled(18)), "filter": "rules:keep", "version": 1}
    for rank in range(5):
        read(config(dataset={**dataset, "holdout": 0.1 + rank / 20}, workers={}), layout(), rank)
    assert (tmp_path / "calls").read_text() == "." * 18
    (tmp_path / "blocked").write_text("de en")
    module("not is_blocked(row)")
    assert trained(**dataset | {"version": 2}) == list(range(2, 18, 3))
    module("is_blocked(row)")
    assert trained(**dataset) == [n for n in range(18) if n % 3 != 2]


def test_a_filter_without_a_version_runs_at_each_start_and_says_how_to_cache_it(tmp_path, module, caplog):
    dataset = {"path": write_jsonl(tmp_path, labelled(6)), "filter": "rules:keep"}
    for blocked, kept in (("de", [0, 2, 3, 5]), ("de en", [2, 5])):
        (tmp_path / "blocked").write_text(blocked)
        module("not is_blocked(row)")
        assert trained(**dataset) == kept
    assert caplog.text.count("set the dataset's `version`") == 2


def test_closures_under_one_version_do_not_share_a_result(tmp_path):
    def only(lang):
        return lambda row: row["lang"] == lang

    path = write_jsonl(tmp_path, labelled(6))
    assert [trained(path=path, filter=only(lang), version=1) for lang in ("en", "de")] == [[0, 3], [1, 4]]


def test_a_damaged_list_in_the_cache_is_made_again(tmp_path):
    dataset = {"path": write_jsonl(tmp_path, labelled(12)), "filter": functions.is_even, "version": 1}
    assert trained(**dataset) == [0, 2, 4, 6, 8, 10]
    for path in Path(os.environ["MIMO_LOADER_CACHE"]).glob("selection/" + "?" * 16):
        path.write_bytes(bytes(path.stat().st_size))
    assert trained(**dataset) == [0, 2, 4, 6, 8, 10]


def test_rows_in_memory_are_filtered_afresh_and_stay_as_they_are():
    for odd in (0, 1):
        source = [{**row, "day": datetime.date(2020, 1, 1 + (n + odd) % 2)} for n, row in enumerate(labelled(6))]
        assert trained(source, filter=lambda row: row.pop("day").day == 1) == [odd, odd + 2, odd + 4]
        assert all("day" in row for row in source)


def test_a_value_that_no_row_has_is_reported(caplog):
    assert len(trained(labelled(12), filter={"lang": {"not": ["zh", "en"]}})) == 8
    assert "names ['zh'], which no row" in caplog.text


def test_a_resume_refuses_other_rows_but_not_another_comment(tmp_path, module):
    module("row['lang'] != 'de'")
    dataset = {"path": write_jsonl(tmp_path, labelled(60)), "filter": "rules:keep", "holdout": 0.2}
    with MimoLoader(config(dataset=dataset), ONE) as loader:
        take(loader, 3)
        state, expected = loader.state_dict(), ids(take(loader, 8))
    module("row['lang'] != 'de'", "German is for later")
    assert ids(read(config(dataset=dataset), count=8, state=state)) == expected
    module("row['lang'] != 'fr'")  # as many rows
    for change in ({}, {"filter": None}, {"filter": {"lang": ["en", "fr"]}, "holdout_seed": 1}):
        with pytest.raises(StateError, match="leave other rows"):
            read(config(dataset={**dataset, **change}), state=state)


@settings(max_examples=20)
@given(st.integers(20, 90), st.floats(0.05, 0.7), st.integers(0, 9))
def test_a_holdout_by_row_number_is_its_share_and_no_filter_moves_a_row_across(count, share, seed):
    source, dataset = labelled(count), {"holdout": share, "holdout_seed": seed, "holdout_by": "row_number"}
    held = evaluated(source, **dataset)
    assert len(held) == round(count * share) and sorted(held + trained(source, **dataset)) == list(range(count))
    rule = {"case": {"not": [n // 4 for n in range(count) if n // 4 % 2 and n // 4 != held[0] // 4]}}
    assert set(evaluated(source, filter=rule, **dataset)) <= set(held)


def test_a_holdout_is_the_same_under_any_layout_and_seed_and_is_pinned():
    source, dataset = labelled(40), {"holdout": 0.2, "holdout_by": "row_number"}
    held = loading.joined(config(dataset=dataset, order={"seed": 5}), layout(), source=source, evaluation=True)
    assert held[0] + held[1] == evaluated(source, **dataset) == [3, 8, 23, 24, 28, 31, 34, 37]
    assert evaluated(source, holdout=0.2, holdout_by="case") == [*range(8), *range(20, 24), *range(28, 32)]


@pytest.mark.parametrize("write", [write_tar, write_parquet])
def test_an_images_questions_stay_on_one_side(tmp_path, write):
    pictures = [row["images"] for row in rows(12, [1])]
    source = [{**row, "images": pictures[n % 12]} for n, row in enumerate(rows(48, [0]))]
    dataset = {"path": write(tmp_path / f"a.{write.__name__[6:]}", source), "holdout": 0.3, "holdout_by": "images"}
    held = {n % 12 for n in evaluated(**dataset)}
    assert held and {n % 12 for n in trained(**dataset)} == set(range(12)) - held


def test_only_holdouts_are_evaluated_in_a_blend(tmp_path, caplog):
    paths = [write_jsonl(tmp_path, labelled(20), f"{name}.jsonl") for name in "ab"]
    blend = [{"path": paths[0]}, {"path": paths[1], "holdout": 0.25, "holdout_by": "row_number"}]
    served = ids(read(config(dataset=blend), evaluation=True))
    assert len(served) == 5 and min(served) >= 20 and "a.jsonl has no holdout" in caplog.text


@pytest.mark.parametrize("split", ["train[:90%]", "train[-7:]", "train[:3]+train[50%:55%]", "train"])
@pytest.mark.parametrize("place", ["file", "folder", "saved", "memory"])
def test_a_slice_has_the_rows_that_datasets_gives(tmp_path, split, place):
    source = labelled(47)
    path = write_jsonl(tmp_path / "data", source)
    expected = datasets.load_dataset("json", data_files=path, split=split, cache_dir=tmp_path / "hub")
    datasets.Dataset.from_list(source).save_to_disk(tmp_path / "saved")
    given = {"file": path, "folder": tmp_path / "data", "saved": tmp_path / "saved", "memory": None}[place]
    assert trained(None if given else source, path=given, split=split) == list(map(functions.number_of, expected))


def test_vqa_rads_own_test_rows_can_be_left_out(shared_data):
    stored = json.loads((shared_data / "vqa_rad" / "vqa_rad.json").read_text())
    rule = {"phrase_type": {"not": ["test_freeform", "test_para"]}}
    dataset = {"path": shared_data / "vqa_rad", "filter": rule, "holdout": 0.1, "holdout_by": "image_name"}
    held = ids(read(config(dataset=dataset), layout(1, 1), 1, evaluation=True))
    rest = ids(read(config(dataset=dataset, micro_batch_size=1), layout(1, 1), 1))
    assert sorted(held + rest) == [n for n, row in enumerate(stored) if not row["phrase_type"].startswith("test")]
    assert not {stored[n]["image_name"] for n in held} & {stored[n]["image_name"] for n in rest}


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"filter": {"langs": "en"}}, "'langs', which no row.*'lang'"),
        ({"filter": {"langs": {"not": "en"}}}, "'langs', which no row"),
        ({"filter": {"lang": "zh"}}, r"keeps none.*\['de', 'en', 'fr'\]"),
        ({"filter": {"lang": {"not": ["de", "EN"]}}}, "Did you mean 'en'"),
        ({"filter": lambda row: random.random() < 0.5}, "Python's global generator"),
        ({"filter": {"case": {"above": 3}}}, "give a function"),
        ({"filter": lambda row: None}, "must return true"),
        ({"holdout": 5}, "between 0 and 1"),
        ({"holdout": 0.001}, "holds out 0 of the 12"),
        ({"holdout": 0.5, "holdout_by": "patient"}, "'patient', which no row"),
        ({"holdout_by": "case"}, "no effect without holdout"),
        ({"split": "train[90]"}, "is not valid"),
        ({"split": "train[:5]+test[:5]"}, "slices of one split"),
        ({"split": "train[:5]+train[3:]"}, "overlap"),
        ({"split": "train[20:]"}, "takes none"),
    ],
)
def test_a_wrong_rule_is_refused_with_its_cause(dataset, message):
    with pytest.raises(ConfigError, match=message):
        trained(labelled(12), **dataset)


def test_a_filter_that_raises_names_the_row():
    with pytest.raises(DataError, match=r"row 0: the filter function raised KeyError\('score'\)"):
        trained(labelled(12), filter=lambda row: row["score"] > 1)


def test_every_control_survives_yaml_and_json(tmp_path):
    own = {"filter": {"lang": {"not": ["de"]}}, "holdout": 0.1, "transform": "support.functions:reword", "weight": 1}
    settings = config(dataset=[DatasetConfig(**own, weight_schedule={10: 2}), {"weight": 1}], exclude_samples=[3])
    settings.to_yaml(tmp_path / "a.yaml")
    assert settings.from_yaml(tmp_path / "a.yaml") == settings.from_dict(json.loads(json.dumps(settings.to_dict())))
    assert settings.from_yaml(tmp_path / "a.yaml") == settings
