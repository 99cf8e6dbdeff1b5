import contextlib
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import pytest
import yaml

from mimo_bridge.sft.options import TrainOptions
from mimo_bridge.sft.validation import Validation
from mimo_loader import ConfigError, DataError, MimoLoader, WorkerConfig, probe_horizon
from mimo_loader.config.derived import datasets_of
from mimo_loader.config.secrets import reveal
from mimo_loader.manifests import expand
from support.loading import ONE, assert_same, config, read, take
from support.prepared import VQA, batches, described, learnt, prepared, vqa, words
from support.stored import qa, write
from support.web import folder_behind, serving


def meta(folder, name="mix.yaml", kind="MetadatasetV2", **splits):
    content = {"__module__": "megatron.energon", "__class__": kind, "splits": splits}
    return f"{write(folder, {name: yaml.dump(content)})}/{name}"


def members(*datasets):
    return datasets_of(expand(config(dataset=datasets)))


@pytest.fixture
def folder(tmp_path):
    for name in "abc":
        prepared(tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def mix(folder):
    inner = {"datasets": [{"path": "../b", "weight": 2}, {"path": str(folder / "c")}]}
    meta(folder, "more/inner.yaml", "Metadataset", train=inner, val=inner)
    blend = [{"path": "./a", "weight": 1}, {"path": "more/inner.yaml", "weight": 3}]
    return meta(
        folder, train={"blend": blend}, val={"path": "more/inner.yaml"}, test={"path": "a", "split_part": "val"}
    )


def test_weights_nest_and_each_dataset_has_a_label_that_a_move_keeps(mix, tmp_path):
    with MimoLoader(config(mix, micro_batch_size=1), ONE) as loader:
        served = Counter(words(batch, supervised=True)[:8] for batch in take(loader, 24))
        assert expand(loader.config) == loader.config
    assert served == {"Aa-train": 6, "Ab-train": 12, "Ac-train": 6}
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved") / "mix.yaml"
    for path in (mix, moved):
        assert [own.label for own in members({"path": path})] == ["a", "more/inner/b", "more/inner/c"]


def test_a_split_is_the_metadatasets_own(mix):
    assert learnt(mix, split="validation") == ["Ab-val0.", "Ab-val1.", "Ac-val0.", "Ac-val1."]
    assert learnt(mix, split="test") == ["Aa-val0.", "Aa-val1."]
    assert learnt(mix, split="train[-1:]") == ["Aa-train2.", "Ab-train2.", "Ac-train2."]


def test_the_outer_settings_hold_for_each_dataset(mix, folder):
    outer = {"path": mix, "label": "mix", "weight": 8, "weight_schedule": {10: 4}, "system": "Hi.", "ignore": ["id"]}
    *inner, plain = members(outer, {"path": folder / "a", "weight": 1})
    assert [(own.weight, own.weight_schedule[10]) for own in inner] == [(2, 1), (4, 2), (2, 1)]
    assert {(own.system, own.ignore) for own in inner} == {("Hi.", ("id",))}
    assert (inner[0].label, plain.label, plain.weight) == ("mix/a", None, 1)


def test_repetitions_multiply_and_under_a_weight_become_shares(folder):
    write(folder, {"t.jsonl": qa("T")})
    meta(folder, "inner.yaml", train={"blend_epochized": [{"path": "a", "repetitions": 2}, {"path": "t.jsonl"}]})
    path = meta(folder, train={"blend_epochized": [{"path": "inner.yaml", "repetitions": 3}, {"path": "a"}]})
    assert [own.repeats for own in members({"path": path, "repeats": 0.5})] == [3, 1.5, 0.5]
    assert [(own.weight, own.repeats) for own in members({"path": path, "weight": 8})] == [(6, None), *[(1, None)] * 2]
    assert probe_horizon(config(path, micro_batch_size=1)).samples == 24


def test_a_prompt_is_for_the_captions_and_dataset_config_names_another_description(folder):
    write(
        folder, {"a/.nv-meta/b.yaml": yaml.dump(described("CaptioningSample", {"image": "png", "caption": "json[q]"}))}
    )
    path = meta(folder, train={"blend": [{"path": "a", "dataset_config": "b.yaml"}, {"path": "b"}]})
    texts = [words(batch) for batch in batches(path, prompt="Look!", split="train[:1]")]
    assert "Look! assistant Qa-train0?" in texts[0] and "Qb-train0? assistant Ab-train0." in texts[1]


def test_a_dataset_that_stands_twice_gets_two_labels(folder):
    path = meta(folder, train={"blend": [{"path": "a"}, {"path": "a", "split_part": "val"}, {"path": "a"}]})
    assert [own.label for own in members({"path": path})] == ["a", "a:val", "a (2)"]


def test_worker_processes_open_the_same_datasets(mix):
    workers = WorkerConfig(num_workers=1, kind="process")
    assert_same(read(config(mix, workers=workers), count=2), read(config(mix), count=2))


def validated(*datasets):
    """The name of the first file of each dataset that mimo-sft evaluates, by its label."""
    with contextlib.ExitStack() as stack:
        training = stack.enter_context(MimoLoader(config(dataset=datasets, micro_batch_size=1), ONE))
        found = Validation(training, TrainOptions(do_validation=True), stack)
        return dict(zip(found._labels, (Path(own.describe(0).file).name for own in found._loaders), strict=True))


@pytest.fixture
def held_out(folder):
    write(folder, {"h.jsonl": "".join(qa("A", question=f"Q{n}?") for n in range(20))})
    return {"path": folder / "h.jsonl", "label": "h", "holdout": 0.5, "weight": 1}


def test_mimo_sft_validates_on_the_val_split(mix, folder):
    assert validated({"path": mix}) == {"more/inner/b": "val.tar", "more/inner/c": "val.tar"}
    assert validated({"path": folder / "a"}) == {str(folder / "a"): "val.tar"}


def test_mimo_sft_validates_on_val_splits_beside_a_holdout(mix, folder, held_out):
    found = validated({"path": folder / "a", "label": "a", "weight": 1}, held_out, {"path": mix, "weight": 1})
    assert found == {"a": "val.tar", "h": "h.jsonl", "more/inner/b": "val.tar", "more/inner/c": "val.tar"}


@pytest.mark.parametrize("path", ["t.jsonl", "plain", "unsplit", "own.yaml"])
def test_mimo_sft_names_the_dataset_that_has_nothing_to_validate_on(folder, held_out, caplog, path):
    write(folder, {"t.jsonl": qa("T"), "plain/t.jsonl": qa("T")})
    prepared(folder / "unsplit", train=[vqa(0)], val=[])
    write(folder, {"unsplit/.nv-meta/split.yaml": "split_parts: {train: [train.tar], val: []}"})
    meta(folder, "own.yaml", train={"path": "a"})
    assert validated({"path": folder / path, "weight": 1}, held_out) == {"h": "h.jsonl"}
    assert f"{folder / path} is not evaluated" in caplog.text


def test_beside_a_holdout_a_val_split_that_is_trained_on_or_lost_is_refused(folder, held_out):
    with pytest.raises(ConfigError, match="is trained on too"):
        validated({"path": folder / "a", "split": "all", "weight": 1}, held_out)
    (folder / "a" / "val.tar").unlink()
    with pytest.raises(DataError, match=r"val\.tar is missing"):
        validated({"path": folder / "a", "weight": 1}, held_out)


@pytest.mark.parametrize("weight", [None, 2])
def test_a_mix_of_rows_is_not_taken_for_shares_of_tokens(mix, folder, weight):
    def weights(*datasets):
        return [own.weight for own in datasets_of(expand(config(dataset=datasets, blend_by="tokens")))]

    path = meta(folder, "rows.yaml", train={"blend_epochized": [{"path": "a"}, {"path": "b"}]})
    with pytest.raises(ConfigError, match=r"mixes its 2 datasets by their rows.*subset='a'"):
        weights({"path": path, "weight": weight})
    assert weights({"path": path, "subset": "a", "weight": 1}, {"path": path, "subset": "b", "weight": 3}) == [1, 3]
    assert weights({"path": mix, "weight": 4}) == [1, 2, 1]


def test_the_advice_for_datasets_of_an_unknown_type_leaves_the_others_as_they_are(folder):
    for name in "xy":
        prepared(folder / name, described("MultiChoiceVQASample", VQA))
    path = meta(folder, train={"blend": [{"path": "a"}, {"path": "x"}, {"path": "b", "weight": 3}, {"path": "y"}]})
    with pytest.raises(ConfigError, match=r"MultiChoiceVQASample.*subset='a,b'.*subset='x'.*'y'"):
        members({"path": path})
    columns = {"question": "q", "answers": "a", "answer": None}
    found = members(
        {"path": path, "subset": "a, b", "weight": 4}, {"path": path, "subset": "x", "columns": columns, "weight": 2}
    )
    assert [(own.label, own.weight, own.schema) for own in found] == [("a", 1, "qa"), ("b", 3, "qa"), ("x", 2, None)]


def test_a_subset_holds_for_each_split_and_only_its_entries_are_checked(folder, caplog):
    train = [{"path": "a", "split_part": "train"}, {"path": "b", "aux": {"media": "x"}}]
    path = meta(folder, train={"blend": train}, val={"blend": [{"path": "a", "split_part": "val"}, {"path": "c"}]})
    assert validated({"path": path, "subset": "a"}) == {"a:val": "val.tar"} and "subset has" not in caplog.text
    assert list(validated({"path": path, "subset": "a,c"})) == ["a:val", "c"]
    assert "subset has 'c', which the split 'train'" in caplog.text
    with pytest.raises(ConfigError, match="lists none of subset='c'"):
        members({"path": path, "subset": "c"})


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ({"path": "a", "aux": {"media": "filesystem://x"}}, {}, "'aux'.*'manifest.aux'"),
        ({"blend": [{"path": "a"}], "subset": {"range": [0, 2]}}, {}, "'subset'"),
        ({"path": "a", "split_config": "other.yaml"}, {}, "'split_config'"),
        ({"join": [{"path": "a"}]}, {}, "'join'"),
        ({"blend": [{"path": "a", "repetitions": 2}]}, {}, "entry 1 in train .*'repetitions'"),
        ({"blend": [{"path": "a", "weight": -1}]}, {}, "weight: -1; it must be a number from 0"),
        ({"blend": [{"path": "a", "weight": True}]}, {}, "weight: True"),
        ({"blend": []}, {}, "no dataset whose weight is above 0"),
        ({"blend": ["a"]}, {}, "is 'a'; it must be a mapping"),
        ({"blend_epochized": [{"path": "mix.yaml"}]}, {}, "mixes blend with blend_epochized"),
        ({"path": "./own.yaml"}, {}, "form a cycle"),
        ({"path": "a/.nv-meta/dataset.yaml"}, {}, "no Energon metadataset"),
        ({"path": "a"}, {"split": "val"}, "has no split 'val'"),
        ({"path": "a"}, {"subset": "a,aa"}, "subset has 'aa'.*Did you mean 'a'"),
        ({"blend": [{"path": "/x/set"}, {"path": "/y/set"}]}, {"subset": "set"}, "may mean /x/set or /y/set"),
        ({"path": "mix.yaml"}, {"repeats": 2}, "blends by weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(mix, folder, train, options, message):
    with pytest.raises(ConfigError, match=message):
        members({"path": meta(folder, "own.yaml", train=train), **options})


def test_weights_are_refused_beside_a_dataset_without_one(mix, folder):
    with pytest.raises(ConfigError, match="Give every dataset of the config a weight"):
        members({"path": mix}, {"path": folder / "a"})


def test_a_field_is_passed_over_only_with_a_warning_or_when_it_is_ignored(folder, caplog):
    path = meta(folder, train={"path": "a", "subflavors": {"kind": "x"}, "aux": {"media": "x"}})
    assert len(members({"path": path, "ignore": ["manifest.aux"]})) == 1
    assert "has subflavors: {...}, which goes unused" in caplog.text


@pytest.mark.parametrize(("levels", "width", "message"), [(20, 1, "more than 16 deep"), (9, 10, "over 10,000")])
def test_absurd_nesting_is_refused(folder, levels, width, message):
    path = "t.jsonl"
    for level in range(levels):
        path = meta(folder, f"{level}.yaml", train={"blend": [{"path": path}] * width})
    with pytest.raises(ConfigError, match=message):
        members({"path": path})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(folder, encoding):
    write(folder, {"w.yaml": "splits:\r\n  train:\r\n    datasets:\r\n      - path: a\r\n".encode(encoding)})
    assert learnt(folder / "w.yaml")[0] == "Aa-train0."


def test_a_remote_metadataset_passes_its_login_on_and_never_shows_it(tmp_path):
    write(tmp_path, {"t.jsonl": qa("T")})
    meta(tmp_path, "m/mix.yaml", train={"path": "../t.jsonl"}, val={"path": "http://localhost/t.jsonl"})
    prepared(tmp_path / "set")
    meta(tmp_path, "m/bad.yaml", train={"path": ["x"]})
    with serving(folder_behind(tmp_path, logins=["me:SECRET"])) as server:
        url = f"http://me:SECRET@{server.host}"
        (member,) = members({"path": f"{url}/m/mix.yaml"})
        assert reveal(member.path) == f"{url}/t.jsonl" and "SECRET" not in repr(member)
        assert learnt(f"{url}/m/mix.yaml") == ["T"]
        assert members({"path": f"{url}/set/"})[0].schema == "qa"
        with pytest.raises(ConfigError, match="it must be text") as caught:
            members({"path": f"{url}/m/bad.yaml"})
        assert "SECRET" not in str(caught.value)
        with pytest.raises(ConfigError, match="not sent to another host"):
            members({"path": f"{url}/m/mix.yaml", "split": "val", "storage_options": {"headers": {"X-Key": "k"}}})


def test_a_metadataset_at_the_top_of_a_bucket_gives_the_batches_of_a_local_one(folder):
    store, path = fsspec.filesystem("memory"), meta(folder, train={"blend": [{"path": "./a"}, {"path": "b/"}]})
    store.put(str(folder), "/bucket", recursive=True)
    try:
        found = read(config("memory://bucket/mix.yaml", order={"shuffle": "block"}))
    finally:
        store.rm("/bucket", recursive=True)
    assert_same(found, read(config(path, order={"shuffle": "block"})))
