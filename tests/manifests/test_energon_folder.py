import json
import os
import pickle
import re
import shutil
import struct
from pathlib import Path

import fsspec
import pytest

from mimo_loader import ConfigError, DataError, MimoLoader, StateError
from mimo_loader.cli import demo
from support.formats import tar_bytes
from support.loading import ONE, assert_same, config, encoded, ids, one, picture, read, state_after
from support.prepared import IMAGE, VQA, batches, described, idx, learnt, prepared, shard, vqa, words
from support.stored import opened, write

OTHER = encoded(picture(1, 64, 32))
TURNS = [{"from": "human", "value": "<image><image>Q?"}, {"from": "gpt", "value": "A."}]
CHATML = {
    "__module__": "megatron.bridge.data.energon.task_encoder_utils",
    "__class__": "ChatMLWebdataset",
    "field_map": {"imgs": "jpgs", "conversation": "json"},
    "subflavors": {},
}
ASKED = {"images": [IMAGE], "question": "Q?", "answer": "A."}
BOTH = {"images": [OTHER, IMAGE], "messages": TURNS}
CAPTIONED = {"images": [IMAGE], "caption": "A."}


@pytest.mark.parametrize(
    ("description", "files", "row"),
    [
        (None, {"png": IMAGE, "json": {"q": "Q?", "a": ["B.", "A.", "A."], "answer": "no", "input": "no"}}, ASKED),
        (
            described("VQASample", {"image": "jpg,a.png", "context": "json[qa][0][q]", "answers": "txt"}),
            {"a.png": IMAGE, "mask.png": OTHER, "json": {"qa": [{"q": "Q?"}], "video": "v.mp4"}, "txt": b"[1, 2]"},
            {**ASKED, "answer": "[1, 2]"},
        ),
        (
            described("CaptioningSample", {"image": "png", "caption": "txt"}),
            {"png": IMAGE, "txt": b"A.", "json": {"caption": "no", "prompt": "no"}},
            CAPTIONED,
        ),
        (
            {"__module__": "megatron.energon", "__class__": "CaptioningWebdataset"}
            | {"field_map": {"image": "png", "caption": "long.txt"}},
            {"png": IMAGE, "txt": b"no", "long.txt": b"A."},
            CAPTIONED,
        ),
        (described("TextSample", {"text": "json[body]"}), {"json": {"body": "Hi.", "text": "no"}}, {"text": "Hi."}),
        (CHATML, {"jpgs": pickle.dumps([OTHER, IMAGE]), "json": TURNS}, BOTH),
        (CHATML, {"jpgs": pickle.dumps([OTHER, IMAGE], 3), "json": {"conversations": TURNS, "id": 1}}, BOTH),
        (
            {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"},
            {"jpgs": pickle.dumps([IMAGE, IMAGE], 5), "json": TURNS},
            {**BOTH, "images": [IMAGE, IMAGE]},
        ),
    ],
)
def test_a_folder_gives_the_batch_of_the_row_that_its_field_map_describes(tmp_path, description, files, row):
    (batch,) = batches(prepared(tmp_path, description, train=[files]))
    assert_same(batch, one(row))


def test_pickled_frames_are_a_video(tmp_path):
    description = {**CHATML, "field_map": {**CHATML["field_map"], "videos": "videos"}}
    turns = [{"from": "human", "value": "<video>Q?"}, TURNS[1]]
    frames = [encoded(picture(seed, 64, 64)) for seed in range(4)]
    files = {"jpgs": pickle.dumps([]), "videos": pickle.dumps([frames]), "json": {"messages": turns, "fps": 2}}
    options = {"processor": demo.omni_processor(None), "micro_batch_size": 1}
    (batch,) = read(config(prepared(tmp_path, description, train=[files]), **options))
    assert_same(batch, one({"videos": [frames], "fps": 2, "messages": turns}, **options))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([Trap()]), "the opcode"),
        (pickle.dumps(["a.jpg"]), "the opcode"),
        (pickle.dumps([[IMAGE]]), "other items"),
        (pickle.dumps(IMAGE), "another shape"),
        (pickle.dumps([IMAGE])[:-9], "must be a pickled list"),
        (pickle.dumps([IMAGE] * 20_000), "too many items"),
        (pickle.dumps([bytes(1 << 16)] * 5_000), "the limit is"),
        (b"\x80\x04" + b"]" * 100_000, "too many items"),
        (b"\x80\x04]\x8e" + struct.pack("<Q", 1 << 50), "must be a pickled list"),
        (b"\x80\x04]\x94h\x00a.", "other items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_pickle_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"000\.jpgs.*{message}"):
        batches(prepared(tmp_path, CHATML, train=[{"jpgs": content, "json": TURNS}]))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (described("VQASample", None, sample_loader="sample_loader.py:sample_loader"), "sample_loader.*schema"),
        (described("MultiChoiceVQASample", VQA), "MultiChoiceVQASample.*schema"),
        ({**described("", VQA), "sample_type": {"__module__": "mine", "__class__": "VQASample"}}, "mine.VQA.*schema"),
        (described("VQASample", {**VQA, "answer_weights": "json[w]"}), "'answer_weights'.*schema"),
        (described("VQASample", {"image": "png", "context": "json[q]"}), "has no 'answers'"),
        (described("VQASample", VQA, decoder="mine"), "'decoder'"),
        (described("OCRSample", {"image": "png", "text": "json[q]"}), "set the dataset's prompt"),
        (described("VQASample", ["png"]), "field_map .* must be a mapping"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_until_a_schema_is_given(tmp_path, description, message):
    path = prepared(tmp_path, description, train=[vqa(0)])
    with pytest.raises(ConfigError, match=message):
        batches(path)
    assert learnt(path, schema=lambda row: {"question": row["q"], "answer": row["a"][0]}) == ["A0."]


def test_a_row_that_lacks_a_mapped_file_is_a_bad_sample(tmp_path):
    with pytest.raises(DataError, match=r"row 1.*has no png, which should give its image"):
        batches(prepared(tmp_path, train=[vqa(0), {"json": vqa(1)["json"]}]))


def test_filters_and_transforms_see_the_tars_own_columns(tmp_path):
    dataset = {"path": prepared(tmp_path, train=[vqa(0), vqa(1)]), "filter": {"q": "Q1?"}}
    (batch,) = read(config(dataset={**dataset, "transform": lambda row, _: {**row, "q": "New?"}}, micro_batch_size=1))
    assert "New?" in words(batch) and words(batch, supervised=True) == "A1."


def test_a_first_start_reads_few_rows_and_gives_the_batches_of_a_scan(tmp_path):
    path = prepared(tmp_path / "set", train=[vqa(n) for n in range(600)])
    size, found = os.path.getsize(f"{path}/train.tar"), {}
    for use in (True, False):
        with MimoLoader(config(dataset={"path": path, "use_tar_idx": use}), ONE) as loader:
            found[use] = loader.stats()["bytes_read"], next(iter(loader))
    assert found[True][0] < size / 20 and found[False][0] > size / 2
    assert_same(found[True][1], found[False][1])


def test_excluded_rows_stay_out_beside_an_idx_file(tmp_path):
    path = prepared(tmp_path, train=[vqa(n) for n in range(3)])
    write(tmp_path, {".nv-meta/split.yaml": "split_parts: {train: [train.tar]}\nexclude: [train.tar/001]"})
    assert learnt(path) == ["A0.", "A2."]


def _offsets(change):
    def damage(data):
        offsets = change(list(struct.unpack("<41Q", idx(data))))
        return struct.pack(f"<{len(offsets)}Q", *offsets)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: idx(data)[:-3],
        _offsets(lambda own: own[:-1]),
        _offsets(lambda own: own[1:]),
        _offsets(lambda own: own[::2]),
        _offsets(lambda own: [offset + 512 for offset in own]),
        _offsets(lambda own: own[::-1]),
    ],
)
def test_an_idx_file_that_is_seen_to_be_wrong_gives_way_to_a_scan(tmp_path, damage, caplog):
    path = prepared(tmp_path, train=[vqa(n) for n in range(40)])
    write(tmp_path, {"train.tar.idx": damage((tmp_path / "train.tar").read_bytes())})
    dataset = opened(path)
    assert [dataset.columns_of(dataset.peek(n))["q"] for n in range(dataset.rows)] == [f"Q{n}?" for n in range(40)]
    assert "train.tar.idx does not fit" in caplog.text


@pytest.mark.parametrize("omit", [(), ("images",)])
@pytest.mark.parametrize(
    ("change", "wrong"),
    [
        (lambda own: own[:20] + own[21:], [19]),  # two rows as one
        (lambda own: [*own[:20], own[21] - 1024, *own[21:]], [19, 20]),  # a row's image goes to the row before
        (lambda own: [*own[:21], own[21] - 1024, *own[21:]], [20, 21]),  # a row in two
        (lambda own: [*own[:20], own[20] - 512, *own[21:]], [19, 20]),  # in the middle of a file
    ],
)
def test_a_wrong_offset_that_the_start_does_not_see_is_an_error_at_its_rows(tmp_path, change, wrong, omit):
    path = prepared(tmp_path, train=[vqa(n) for n in range(40)])
    write(tmp_path, {"train.tar.idx": _offsets(change)((tmp_path / "train.tar").read_bytes())})
    dataset = opened(path)
    for number in wrong:
        with pytest.raises(DataError, match=rf"Row {number} .* not where its \.idx file says.*use_tar_idx=False"):
            dataset.peek(number, omit)
    prepared(tmp_path, train=[vqa(n) for n in range(40)])
    assert opened(path).peek(20, omit)[0].name == "020.png"


def test_a_tar_whose_rows_are_scattered_is_refused_though_energon_has_indexed_it(tmp_path):
    path, data = prepared(tmp_path), tar_bytes([(n, b"{}") for n in ("a.png", "b.png", "a.json", "b.json")])
    write(tmp_path, {"train.tar": data, "train.tar.idx": struct.pack("<5Q", *range(0, 5120, 1024))})
    with pytest.raises(DataError, match="not next to each other"):
        opened(path)


@pytest.mark.parametrize(("edited", "later"), [(20, 5), (0, 0)])
def test_a_resume_takes_a_copy_and_refuses_a_shard_that_is_rewritten_at_its_size(tmp_path, edited, later):
    rows = {f"{n:03}": vqa(n) for n in range(40)}
    settings = config(prepared(tmp_path / "set", train=list(rows.values())))
    state, copy = state_after(1, settings), shutil.copytree(tmp_path / "set", tmp_path / "copy")
    assert ids(read(config(copy), count=1, state=state)) == ids(read(settings, count=2)[1:])

    time = (copy / "train.tar").stat().st_mtime + later
    rows[f"{edited:03}"]["json"]["a"][0] = f"B{edited}."
    (copy / "train.tar").write_bytes(shard(rows))
    os.utime(copy / "train.tar", (time, time))
    with pytest.raises(StateError, match=r"train\.tar is edited"):
        read(config(copy), count=1, state=state)


def test_a_resume_on_a_copy_with_other_times_says_that_they_may_be_the_cause(tmp_path):
    settings = config(prepared(tmp_path, train=[vqa(n) for n in range(40)]))
    state = state_after(1, settings)
    os.utime(tmp_path / "train.tar", (5, 5))
    with pytest.raises(StateError, match=r"train\.tar is edited or only has another modification time.*cp -p"):
        read(settings, count=1, state=state)


def run_of_an_earlier_release(folder, agrees):
    """Whether its field_map agrees with what that release took for the question and the answer."""
    rows = [{"png": IMAGE, "json": {"question": f"Q{n}?", "answer": f"A{n}.", "q": "Other?"}} for n in range(12)]
    fields = {"image": "png", "context": "json[question]" if agrees else "json[q]", "answers": "json[answer]"}
    return prepared(folder, described("VQASample", fields), train=rows)


@pytest.mark.parametrize("agrees", [True, False])
def test_a_run_of_an_earlier_release_goes_on_with_the_samples_that_it_had(tmp_path, agrees):
    """The fixture has what each release saved after two micro-batches, and the rows that it served next."""
    path = run_of_an_earlier_release(tmp_path, agrees)
    for record in json.loads((Path(__file__).parents[1] / "fixtures" / "prepared_runs.json").read_text()):
        if not agrees:
            with pytest.raises(StateError, match="set the dataset's schema='qa'"):
                read(config(path, micro_batch_size=2), state=record["state"])
        settings = config(dataset={"path": path, "schema": None if agrees else "qa"}, micro_batch_size=2)
        found = read(settings, count=8, state=record["state"])
        assert (ids(found), [batch["input_ids"].sum().item() for batch in found]) == (record["ids"], record["sums"])


@pytest.mark.parametrize("path", ["train.tar", "tr*.tar", "{train,val}.tar"])
def test_some_of_a_folders_shards_are_read_by_its_field_map_too(tmp_path, path):
    prepared(tmp_path / "a")
    assert learnt(tmp_path / "a" / path) == learnt(tmp_path / "a") == ["Aa-train0.", "Aa-train1.", "Aa-train2."]


def test_other_data_that_is_kept_in_a_folder_is_not(tmp_path):
    prepared(tmp_path)
    write(tmp_path, {"more/a.tar": shard({"0": vqa("0")})})
    assert learnt(tmp_path / "more") == learnt(tmp_path / "more/*.tar") == ["no"]


@pytest.mark.parametrize("path", ["train.tar", "tr*.tar", "{train,val}.tar"])
def test_shards_without_idx_files_keep_their_field_map(tmp_path, path):
    for file in Path(prepared(tmp_path / "a")).glob("*.idx"):
        file.unlink()
    assert learnt(tmp_path / "a" / path) == ["Aa-train0.", "Aa-train1.", "Aa-train2."]


def test_a_remote_wildcard_is_read_by_the_field_map(tmp_path):
    fsspec.filesystem("memory").put(prepared(tmp_path / "a"), f"{tmp_path}/a", recursive=True)
    assert learnt(f"memory://{tmp_path}/a/*.tar") == ["Aa-train0.", "Aa-train1.", "Aa-train2."]


@pytest.mark.parametrize("split", ["train", "all"])
def test_a_folder_of_prepared_folders_is_refused_with_a_pattern_that_reads_them(tmp_path, split):
    folders = [prepared(tmp_path / name) for name in "ab"]
    with pytest.raises(ConfigError, match="holds the prepared Energon folder") as caught:
        learnt(tmp_path, split=split)
    pattern = re.search("'(.*tar)'", str(caught.value))[1]
    assert learnt(pattern, split=split) == [answer for own in folders for answer in learnt(own, split=split)]
    assert set(learnt(tmp_path, split=split, schema="qa")) == {"no"}


@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_pattern_over_shards_that_are_described_differently_is_refused(tmp_path, is_prepared):
    prepared(tmp_path / "a")
    prepared(tmp_path / "b", described("VQASample", VQA | {"answers": "json[answer]"}))
    if not is_prepared:
        shutil.rmtree(tmp_path / "b" / ".nv-meta")
    with pytest.raises(ConfigError, match="a dataset of its own"):
        learnt(tmp_path / "*" / "*.tar")


@pytest.mark.parametrize("path", ["extra", "extra/0.tar", "extra/*.tar"])
def test_a_prepared_shard_that_is_in_no_split_keeps_the_field_map(tmp_path, path):
    prepared(tmp_path)
    data = shard({"0": vqa("0")})
    write(tmp_path, {"extra/0.tar": data, "extra/0.tar.idx": idx(data)})
    assert learnt(tmp_path / path) == ["A0."]


def test_a_dataset_card_does_not_hide_the_prepared_folders_below_it(tmp_path):
    prepared(tmp_path / "a")
    write(tmp_path, {"README.md": "---\nconfigs:\n- config_name: default\n  data_files: a/train.tar\n---\n"})
    with pytest.raises(ConfigError, match="holds the prepared Energon folder"):
        learnt(tmp_path)


def test_a_pattern_does_not_lose_the_files_that_it_names_beside_prepared_shards(tmp_path):
    prepared(tmp_path / "a")
    write(tmp_path, {"b.jsonl": '{"question": "Q?", "answer": "A."}\n'})
    with pytest.raises(ConfigError, match=r"b\.jsonl.*a dataset of its own"):
        learnt(tmp_path / "{a/train.tar,b.jsonl}")
    assert learnt(tmp_path / "a" / "**") == learnt(tmp_path / "a")
