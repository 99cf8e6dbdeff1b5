"""LLaMA-Factory's dataset_info.json and InternVL's meta file."""

import json
import shutil
from unittest import mock

import pytest

from mimo_loader import ConfigError, DataError, probe_horizon
from mimo_loader.config.derived import datasets_of
from mimo_loader.manifests import expand
from mimo_loader.storage.files import File
from support import loading
from support.loading import assert_same, config, one
from support.prepared import IMAGE, batches, learnt
from support.stored import qa, write

CHAT = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]
LLAVA = {"image": "1.png", "conversations": [{"from": "human", "value": "<image>\nQ?"}, {"from": "gpt", "value": "A."}]}
OTHERS = {"dpo": {"file_name": "gone.json", "ranking": True}, "script": {"script_url": "x"}, "note": "not a dataset"}
ALPACA = {"instruction": "Q", "input": "more", "output": "A.", "system": "S"}


def members(path, **options):
    return datasets_of(expand(config(dataset={"path": path, **options})))


def info(folder, rows, /, **entry):
    listed = json.dumps({**OTHERS, "own": {"file_name": "rows/own.json", **entry}}, indent=2).replace("\n", "\r\n")
    files = {"dataset_info.json": listed.encode("utf-8-sig"), "rows/own.json": json.dumps(rows), "pics/1.png": IMAGE}
    return f"{write(folder, files)}/dataset_info.json"


@pytest.mark.parametrize(
    ("entry", "stored", "row"),
    [
        ({}, ALPACA, {"question": "Q\nmore", "answer": "A."}),
        ({}, {"instruction": "Q?", "output": "A."}, {"messages": CHAT}),
        (
            {"columns": {"prompt": "q", "query": "x", "response": "a", "system": "s", "history": "h", "images": "i"}},
            {"q": "Q", "x": "more", "a": "A.", "s": "S", "h": [["q", "a"]], "i": ["pics/1.png"], "output": "no"},
            {**ALPACA, "history": [["q", "a"]], "images": [IMAGE]},
        ),
        ({"columns": {"prompt": "body"}}, {"body": "Hi.", "text": "no"}, {"text": "Hi."}),
        ({"formatting": "sharegpt"}, {"conversations": CHAT, "messages": CHAT[::-1]}, {"messages": CHAT}),
        (
            {
                "formatting": "sharegpt",
                "columns": {"messages": "talk"},
                "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "bot", "assistant_tag": "agent"},
            },
            {"talk": [{"who": "bot", "said": "Q?"}, {"who": "agent", "said": "A."}]},
            {"messages": CHAT},
        ),
    ],
)
def test_a_named_dataset_gives_the_batch_of_the_row_that_its_entry_describes(tmp_path, entry, stored, row):
    (batch,) = batches(info(tmp_path, [stored], **entry), subset="own")
    assert_same(batch, one(row))


def test_llama_factorys_own_demo_loads(shared_data, tmp_path):
    folder = shutil.copytree(shared_data / "llamafactory_demo", tmp_path / "data", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": "mllm_demo.json", "formatting": "sharegpt", "tags": tags}
    entry["columns"] = {"messages": "messages", "images": "images"}
    write(folder, {"dataset_info.json": json.dumps({"mllm_demo": entry})})
    assert_same(batches(folder / "dataset_info.json", subset="mllm_demo"), batches(folder / "mllm_demo.json"))


@pytest.mark.parametrize(
    ("entry", "row"),
    [
        ({"columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"}}, {"ask": "Q?", "good": "A.", "bad": "B."}),
        (
            {
                "formatting": "sharegpt",
                "columns": {"chosen": "chosen", "rejected": "rejected"},
                "tags": {"assistant_tag": "x"},
            },
            {
                "conversations": CHAT[:1],
                "chosen": {"from": "x", "value": "A."},
                "rejected": {"from": "x", "value": "B."},
            },
        ),
    ],
)
def test_a_ranking_gives_pairs(tmp_path, entry, row):
    dataset = {"path": info(tmp_path, [row], ranking=True, **entry), "subset": "own"}
    (batch,) = loading.read(config(dataset=dataset, objective="preference", micro_batch_size=1))
    assert loading.text(batch, supervised=True) == "A.<|im_end|>\nB.<|im_end|>\n"
    with pytest.raises(ConfigError, match="set objective='preference'"):
        loading.read(config(dataset=dataset))


@pytest.mark.parametrize("count", [3, 7, 29])
def test_num_samples_is_the_length_of_an_epoch(tmp_path, count):
    dataset = {"path": info(tmp_path, [ALPACA] * 7, num_samples=count), "subset": "own"}
    assert probe_horizon(config(dataset=dataset, micro_batch_size=1)).samples == count


def test_a_folder_is_read_whole_and_hub_entries_keep_their_subset_split_and_folder(tmp_path):
    listed = {
        "dir": {"file_name": "d", "columns": {"prompt": "question", "response": "answer"}},
        "hub": {"hf_hub_url": "team/rows", "ms_hub_url": "other/rows", "subset": "en", "split": "train_sft"},
        "inner": {"hf_hub_url": "team/rows", "folder": "python"},
    }
    write(tmp_path, {"info.json": json.dumps(listed), "d/train.jsonl": qa("1"), "d/val.jsonl": qa("2")})
    assert learnt(tmp_path / "info.json", subset="dir") == ["1", "2"]
    found = members(tmp_path / "info.json", subset="inner, hub", split="train[:5]")
    assert [(own.label, own.path, own.subset, own.split) for own in found] == [
        ("inner", "hf://datasets/team/rows/python", None, "train[:5]"),
        ("hub", "team/rows", "en", "train_sft[:5]"),
    ]


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        ({}, {"subset": None}, "lists 4 datasets; name those"),
        ({}, {"subset": "onw"}, "Did you mean 'own'"),
        ({}, {"subset": "own,own"}, "'own' twice"),
        ({"columns": {"chosen": "a"}}, {}, "'chosen'.*ranking: true"),
        ({}, {"subset": "script"}, "'script_url'"),
        ({}, {"subset": "note"}, "must be a mapping"),
        ({}, {"split": "validation"}, "its only split is 'train'"),
        ({"hf_hub_url": "a/b", "split": "x"}, {"split": "test"}, "contradicts"),
        ({"folder": "x"}, {}, "'folder'"),
        ({"formatting": "sharegtp"}, {}, "Did you mean 'sharegpt'"),
        ({"columns": {"kto_tag": "label"}}, {}, "'kto_tag'.*preference"),
        ({"columns": {"messages": "talk"}}, {}, "'messages'"),
        ({"tags": {"speaker_tag": "who"}}, {}, "'speaker_tag'"),
        ({"num_samples": "5"}, {}, "num_samples: '5'; it must be a whole number"),
    ],
)
def test_what_an_entry_asks_and_cannot_get_is_refused_by_name(tmp_path, entry, options, message):
    with pytest.raises(ConfigError, match=message):
        members(info(tmp_path, [ALPACA], **entry), **{"subset": "own", **options})


def test_a_name_that_stands_twice_matters_only_if_it_is_used(tmp_path):
    write(
        tmp_path, {"i.json": '{"a": {"file_name": "a.json"}, "b": {"file_name": "b.json"}, "a": {}}', "j.json": "{,}"}
    )
    assert len(members(tmp_path / "i.json", subset="b")) == 1
    with pytest.raises(ConfigError, match="'a' twice"):
        members(tmp_path / "i.json", subset="a")
    with pytest.raises(ConfigError, match=r"j\.json is no JSON object.*line 1"):
        members(tmp_path / "j.json", subset="a")


def internvl(folder, **more):
    first = {"root": "pics/", "annotation": "a.jsonl", "data_augment": False, "repeat_time": 2, "length": 2}
    listed = {"a": {**first, "max_dynamic_patch": 6, **more}, "b": {"root": "", "annotation": "b.jsonl"}}
    files = {"meta.json": json.dumps(listed), "a.jsonl": f"{json.dumps(LLAVA)}\n" * 2, "b.jsonl": qa("B")}
    return f"{write(folder, {**files, 'pics/1.png': IMAGE})}/meta.json"


def test_a_meta_file_gives_its_datasets_with_their_roots_repeats_and_budgets(tmp_path):
    path = internvl(tmp_path)
    assert [(own.label, own.repeats, own.max_image_tokens) for own in members(path)] == [
        ("a", 2, 1792),
        ("b", None, None),
    ]
    assert members(path, subset="a", max_image_tokens=64)[0].max_image_tokens == 64
    assert members(internvl(tmp_path, max_dynamic_patch=1))[0].max_image_tokens == 256
    path = internvl(tmp_path, max_dynamic_patch=None)
    assert_same(batches(path)[0], one({**LLAVA, "image": IMAGE}))
    assert probe_horizon(config(path, micro_batch_size=1)).samples == 5


def test_its_paths_start_from_the_working_directory_unless_that_is_unclear(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "shell" / "meta.json"
    (tmp_path / "shell").mkdir()
    shutil.move(internvl(tmp_path), path)
    assert members(path)[0].image_root == str(tmp_path / "pics")
    write(tmp_path, {"shell/a.jsonl": qa("other")})
    with pytest.raises(ConfigError, match=r"a\.jsonl .* may mean"):
        members(path)


def test_augmentation_and_unknown_fields_are_refused_and_a_wrong_length_is_told(tmp_path, caplog):
    with pytest.raises(ConfigError, match="'task_type'"):
        members(internvl(tmp_path, task_type="x"))
    path = internvl(tmp_path, data_augment=True, length=9)
    with pytest.raises(ConfigError, match=r"'data_augment'.*image_transform"):
        members(path)
    assert members(path, image_transform=lambda image, _: image) and members(path, ignore=["manifest.data_augment"])
    assert "has length: 9, and its annotation has 2 rows" in caplog.text


@pytest.mark.parametrize("name", ["rows.json", "dataset_info.json"])
@pytest.mark.parametrize("form", [lambda row: {"id7": row}, lambda row: [row], lambda row: row])
def test_rows_that_have_a_manifests_keys_stay_rows(tmp_path, name, form):
    row = {"question": "Q", "answer": "A", "annotation": "a.jsonl", "root": "r", "file_name": "1.png"}
    write(tmp_path, {name: json.dumps(form(row)), "1.png": IMAGE})
    assert learnt(tmp_path / name) == ["A"]


@pytest.mark.parametrize("size", [1 << 20, 1 << 30])
def test_telling_a_manifest_reads_little_of_a_large_file(tmp_path, size):
    with open(tmp_path / "rows.json", "wb") as file:
        file.write(b'{"id7": {"question": "')
        file.truncate(size)
    with mock.patch.object(File, "read", autospec=True, side_effect=File.read) as read:
        assert members(tmp_path / "rows.json")[0].label is None
    assert sum(call.args[2] - call.args[1] for call in read.call_args_list) <= 64 << 10


def test_a_missing_annotation_is_named(tmp_path):
    with pytest.raises(DataError, match=r"no file .*gone\.jsonl"):
        batches(internvl(tmp_path, annotation="gone.jsonl"))


@pytest.mark.parametrize("card", [{}, {"README.md": "# Data"}])
def test_the_folder_of_a_dataset_info_with_a_subset_points_to_the_file(tmp_path, card):
    path = info(tmp_path, [ALPACA])
    with pytest.raises(ConfigError, match=f"give {path} as the path"):
        batches(write(tmp_path, card), subset="own")
    assert len(batches(tmp_path, subset="rows")) == 1


def test_a_text_file_of_a_dataset_info_is_refused_with_the_way_to_convert_it(tmp_path):
    write(tmp_path, {"wiki.txt": "One.\nTwo.\n"})
    with pytest.raises(ConfigError, match=r"'own' in .*wiki\.txt.*JSON Lines"):
        batches(info(tmp_path, [], file_name="wiki.txt", columns={"prompt": "text"}), subset="own")
