"""Which files a folder or a pattern stands for: splits stay apart, and no shard goes missing in silence."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, DataError, DatasetConfig, OrderConfig, StateError
from support.formats import write_parquet
from support.loading import assert_same, config, ids, read, rows, write_jsonl
from support.stored import FORMER, answers, energon_folder, qa, stored_rows, write

SPLITS = ["test.jsonl", "train-1.jsonl", "train-2.jsonl", "validation.jsonl"]


def named(folder, names):
    return write(folder, {name: qa(name) for name in names})


@pytest.mark.parametrize(
    ("pattern", "split", "expected"),
    [
        ("*.jsonl", None, SPLITS[1:3]),
        ("**", None, SPLITS[1:3]),
        ("*.{jsonl,json}", None, SPLITS[1:3]),
        ("*.jsonl", "validation", SPLITS[3:]),
        ("*.jsonl", "all", SPLITS),
        ("", "all", SPLITS),
        ("val*.jsonl", None, SPLITS[3:]),
        ("{validation,train-*}.jsonl", None, [SPLITS[3], *SPLITS[1:3]]),
    ],
)
def test_a_wildcard_keeps_splits_apart_as_the_folder_does(tmp_path, pattern, split, expected):
    assert answers(f"{named(tmp_path, SPLITS)}/{pattern}".replace("**", "**/*.jsonl"), split=split) == expected


def test_a_wildcard_takes_unmarked_files_only_where_none_is_held_out(tmp_path):
    assert answers(f"{named(tmp_path, ['more.jsonl', 'train.jsonl'])}/*") == ["more.jsonl", "train.jsonl"]
    with pytest.raises(DataError, match=r"more\.jsonl marks no split.*split='all'"):
        answers(f"{named(tmp_path, ['val.jsonl'])}/*")
    named(tmp_path / "d", ["train/a.jsonl", "test/a.jsonl"])
    assert answers(tmp_path / "d/*/*.jsonl") == ["train/a.jsonl"]
    assert answers(tmp_path / "d/test/*.jsonl") == ["test/a.jsonl"]


def test_a_file_named_all_is_a_split_of_its_own(tmp_path):
    assert answers(named(tmp_path, ["all.jsonl", "train.jsonl", "test.jsonl"]), split="all") == ["all.jsonl"]


@pytest.mark.parametrize("names", [("a.jsonl", "b.parquet"), ("b.jsonl", "a.parquet")])
@pytest.mark.parametrize("order", [OrderConfig(), OrderConfig(shuffle="block", block_size=3)])
def test_a_pattern_may_match_two_formats(tmp_path, names, order):
    parts = dict(zip(sorted(names), (rows(5, [0]), rows(7, [0], start=5)), strict=True))
    write_jsonl(tmp_path, parts[names[0]], names[0])
    write_parquet(tmp_path / names[1], parts[names[1]])
    assert_same(read(config(tmp_path / "*", order=order)), read(config(order=order), source=rows(12, [0])))


CARD = "---\nconfigs:\n- config_name: default\n  data_files: %s\n---\n"


@pytest.mark.parametrize(
    ("form", "numbers", "missing"),
    [
        ("train-{:05}-of-00004.jsonl", [0, 1, 3], "train-00002-of-00004"),
        ("train-{:05}-of-00004.jsonl", [0, 1, 2], "train-00003-of-00004"),
        ("train-{:05}-of-00004.jsonl", [1, 2, 3], "train-00000-of-00004"),
        ("train-{0:05}-of-00004-ab{0}cd.jsonl", [0, 2, 3], "train-00001-of-00004"),
        ("part_{}_of_4.jsonl", [1, 2, 4], "part_3_of_4"),
    ],
)
@pytest.mark.parametrize("way", ["folder", "pattern", "card"])
def test_a_missing_shard_is_named_and_so_is_a_path_for_the_others(tmp_path, form, numbers, missing, way):
    names = list(map(form.format, numbers))
    write(tmp_path, {"README.md": CARD % "d/*"} if way == "card" else {})
    named(tmp_path / "d", names)
    with pytest.raises(DataError, match=f"d/{missing} is missing") as caught:
        answers(tmp_path / "d/*.jsonl" if way == "pattern" else tmp_path)
    assert answers(str(caught.value).split("'")[-2]) == names


def test_only_the_shards_that_are_asked_for_must_be_there(tmp_path):
    names = [f"{n // 2}/train-{n + 1:02}-of-04.jsonl" for n in range(4)]
    assert answers(named(tmp_path / "spread", [*names, "0/test-00-of-02.jsonl"])) == names
    names = [f"train-{n:02}-of-20.jsonl" for n in range(10)]
    assert answers(f"{named(tmp_path / 'part', names)}/train-0*") == names
    named(tmp_path / "each", ["de/a-0-of-2.jsonl", "de/a-1-of-2.jsonl", "en/a-0-of-2.jsonl"])
    with pytest.raises(DataError, match="en/a-1-of-2 is missing"):
        answers(tmp_path / "each")


def test_a_file_on_a_card_must_be_there(tmp_path):
    with pytest.raises(DataError, match=r"lists b\.jsonl, which is missing"):
        answers(write(tmp_path, {"README.md": CARD % "[a.jsonl, b.jsonl]", "a.jsonl": qa("a")}))


TRAINED = ["0/a", "0/c", "2/a", "2/b"]


@pytest.mark.parametrize(
    ("path", "split", "expected"),
    [
        ("set", None, TRAINED),
        ("", None, TRAINED),
        ("set/shards", None, TRAINED),
        ("set/shards/*.tar", None, TRAINED),
        ("set/shards/s-{0..4}.tar", None, TRAINED),
        ("set", "validation", ["3/a", "3/b", "3/c"]),
        ("set", "test", ["4/a", "4/b", "4/c"]),
        ("set/shards/*3.tar", None, ["3/a", "3/b", "3/c"]),
        ("set", "all", [f"{number}/{key}" for number in range(5) for key in "abc"]),
    ],
)
def test_an_energon_folder_gives_a_split_less_what_it_excludes(tmp_path, path, split, expected):
    energon_folder(tmp_path / "set")
    assert answers(tmp_path / path, split=split) == expected


def test_a_filter_follows_a_change_of_the_exclude_list(tmp_path):
    listing = Path(energon_folder(tmp_path), ".nv-meta", "split.yaml")
    settings = config(dataset=DatasetConfig(path=tmp_path, filter={"answer": ["0/c", "2/a"]}), micro_batch_size=1)
    assert sorted(ids(read(settings))) == [1, 2]
    listing.write_text(listing.read_text().replace("s-2.tar/x/c", "s-2.tar/x/a").replace("s-0.tar/b", "s-0.tar/a"))
    assert answers(tmp_path) == ["0/b", "0/c", "2/b", "2/c"] and ids(read(settings)) == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("split_parts: {train: [shards/s-0.tar, shards/s-9.tar]}", r"s-9\.tar is missing"),
        ("split_parts: {train: [], val: [shards/s-0.tar]}", r"none of these shards.*\['val'\]"),
        ("split_parts: {val: [shards/s-0.tar]}", "lists no split 'train'"),
        ("split_parts: {train: shards/s-0.tar}", "must hold split_parts"),
        ("", "must hold split_parts"),
        ("split_parts: {train: ['s-{0..99999999}.tar']}", "100,000,000 files"),
        ("split_parts: [", "not valid YAML"),
    ],
)
def test_a_split_file_that_does_not_fit_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        answers(write(Path(energon_folder(tmp_path)), {".nv-meta/split.yaml": text}))


@pytest.mark.parametrize("braces", ["{00000000..01999999}", "{a,{0..1999}{0..999}}"])
def test_too_many_names_are_refused_before_any_is_made(tmp_path, braces):
    stored_rows(named(tmp_path, ["a.jsonl"]))
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"stands for 2,000,00\d files"):
            stored_rows(f"{tmp_path}/s-{braces}.tar")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def _in_braces(inner):
    return st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from(["".join(parts), "{" + ",".join(parts) + "}"])
    )


@settings(max_examples=40)
@given(st.recursive(st.sampled_from(["s", ",", "{1..3}", "{9..0..4}", "{-1..01}", "{a..c}"]), _in_braces, max_leaves=6))
def test_names_are_counted_as_they_are_expanded(pattern):
    from mimo_loader.storage.patterns import _count

    assert _count(pattern) == len(list(braceexpand(pattern, escape=False)))


@pytest.mark.parametrize("name", FORMER)
def test_a_run_of_an_earlier_release_goes_on_in_the_way_that_its_refusal_names(tmp_path, name):
    """The fixture has what each release saved after two micro-batches, and the rows that it served next."""
    make, options, way, words = FORMER[name]
    path = make(tmp_path)
    for record in json.loads((Path(__file__).parents[1] / "fixtures" / "former_file_sets.json").read_text())[name]:
        with pytest.raises((StateError, DataError), match=re.escape(words)) as caught:
            read(config(path, micro_batch_size=2, **options), state=record["state"])
        dataset = {"path": path, **way} if way else {"path": str(caught.value).split("'")[-2]}
        batches = read(config(dataset=dataset, micro_batch_size=2, **options), count=8, state=record["state"])
        assert [batch["input_ids"].sum().item() for batch in batches] == record["token_sums"]
        assert ids(batches) == record["ids"]
