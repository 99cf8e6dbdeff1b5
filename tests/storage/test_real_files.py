"""Files and folders as people really save them give the rows that they mean, or an error with the true cause."""

import gzip
import json
import pickle
import zipfile

import datasets
import pytest
from PIL import PngImagePlugin

from mimo_loader import ConfigError, DataError, DatasetConfig
from support import loading
from support.chats import IMAGE, SEEN, chat, messages
from support.formats import tar_bytes, write_tar
from support.loading import assert_same, config, encoded, one, picture, read
from support.stored import qa, write


def answers(path, **options):
    batches = read(config(dataset=DatasetConfig(path=path, **options), micro_batch_size=1), evaluation=True)
    return [loading.text(batch, supervised=True).removesuffix("<|im_end|>") for batch in batches]


def tar(folder, members):
    (folder / "a.tar").write_bytes(
        tar_bytes([(n, c.encode() if isinstance(c, str) else c) for n, c in members.items()])
    )
    return str(folder / "a.tar")


@pytest.mark.parametrize("second", ["two", "one"])
def test_samples_whose_keys_have_dots_are_not_merged(tmp_path, second):
    members = {"shot.01.png": IMAGE, "shot.01.json": qa("one"), "shot.02.png": IMAGE, "shot.02.json": qa(second)}
    with pytest.raises(DataError, match=r"shot\.01\.json and shot\.02\.json"):
        answers(tar(tmp_path, members))


def test_a_member_never_stands_in_for_another(tmp_path):
    with pytest.raises(DataError, match=r"lists the images \['left.png', 'right.png'\], and has only"):
        answers(tar(tmp_path, {"0.png": IMAGE, "0.json": qa("A", images=["left.png", "right.png"])}))


def test_a_csv_header_with_a_spare_cell_is_no_title(tmp_path):
    assert answers(write(tmp_path, {"a.csv": "question,answer,Question Type,\nwhy,because,open\n"})) == ["because"]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize(("name", "content"), [("k.jpgs", pickle.dumps([Trap()])), ("k.jpg.gz", gzip.compress(IMAGE))])
def test_packed_images_in_a_tar_are_refused_by_name(tmp_path, name, content):
    path = tar(tmp_path, {name: content, "k.json": qa("A")})
    with pytest.raises(DataError, match=name):
        answers(path)
    assert answers(path, ignore=[name.replace("k.", "member.")]) == ["A"]


def test_a_metadata_file_that_names_two_splits_is_refused(tmp_path):
    lines = qa("one", file_name="train/1.png") + qa("two", file_name="test/1.png")
    write(tmp_path, {"metadata.jsonl": lines, "train/1.png": IMAGE, "test/1.png": IMAGE})
    with pytest.raises(DataError, match=r"\['test', 'train'\]"):
        answers(tmp_path, split="train")
    assert answers(tmp_path / "metadata.jsonl") == ["one", "two"]


CARD = "---\nconfigs:\n- config_name: a\n  data_files: a/*\n- config_name: b\n  data_files: b/*\n  default: true\n---\n"


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["data.jsonl", "evaluation.jsonl"], {}),
        (["data.jsonl", "evaluation.jsonl"], {"split": "test"}),
        (["train.jsonl", "dev.jsonl", "testing.jsonl"], {}),
        (["train.jsonl", "dev.jsonl", "testing.jsonl"], {"split": "validation"}),
        (["data/train-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl"], {}),
        (["train/a.jsonl", "train/b.jsonl", "val/a.jsonl"], {}),
        (["one.jsonl", "contest.jsonl"], {}),
        (["README.md", "a/x.jsonl", "b/x.jsonl"], {}),
        (["README.md", "a/x.jsonl", "b/x.jsonl"], {"subset": "a"}),
    ],
)
def test_a_folder_gives_what_datasets_gives(tmp_path, monkeypatch, names, options):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "cache"))
    folder = write(tmp_path / "rows", {name: CARD if name == "README.md" else qa(name) for name in names})
    theirs = datasets.load_dataset(folder, options.get("subset"))
    if options.get("split", "train") in theirs:
        assert answers(folder, **options) == list(theirs[options.get("split", "train")]["answer"])
    else:
        with pytest.raises(DataError, match="no files of the split 'train'"):
            answers(folder, **options)


def test_lines_may_be_bare_lists_of_turns(tmp_path):
    lines = [json.dumps(messages(("user", "Q"), ("assistant", answer))) for answer in ("one", "two")]
    assert answers(write(tmp_path, {"a.jsonl": "\n".join(lines)})) == ["one", "two"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_coco_file_gives_a_row_for_each_caption(tmp_path, indent):
    images = [{"id": 7, "file_name": "a.png"}, {"id": 3, "file_name": "b.png"}]
    captions = [{"id": n, "image_id": i, "caption": f"caption {n}"} for n, i in enumerate([3, 7, 3])]
    content = json.dumps({"info": {}, "images": images, "annotations": captions}, indent=indent)
    write(tmp_path, {"captions.json": content, "a.png": IMAGE, "b.png": encoded(picture(1, 112, 56))})
    assert answers(tmp_path / "captions.json") == ["caption 0", "caption 1", "caption 2"]
    batch = read(config(tmp_path / "captions.json", micro_batch_size=3), evaluation=True)[0]
    assert batch.media_tokens == {"images": [8, 4, 8]}


@pytest.mark.parametrize("chunk", ["profile", "xmp"])
def test_a_png_with_a_large_chunk_loads(chunk):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * (2 << 20), zip=True)
    options = {"icc_profile": bytes(2 << 20)} if chunk == "profile" else {"pnginfo": text}
    rows = ({"image": image, "caption": "C"} for image in (encoded(picture(0, 56, 56), **options), IMAGE))
    assert_same(*map(one, rows))


@pytest.mark.parametrize("name", ["a.png", "images/a.png", "zip://images/a.png::{folder}/images.zip"])
def test_images_are_read_from_a_zip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("images/a.png", IMAGE)
    write(tmp_path, {"metadata.jsonl": qa("A", file_name=name.format(folder=tmp_path))})
    assert_same(read(config(tmp_path, micro_batch_size=1))[0], one({"image": IMAGE, "question": "Q", "answer": "A"}))


def test_braces_name_shards(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"s-{number:03}.tar", [{"images": [IMAGE], "question": "Q", "answer": str(number)}])
    assert answers(f"{tmp_path}/s-{{000..001}}.tar") == ["0", "1"]
    with pytest.raises(DataError, match=r"s-003\.tar"):
        answers(f"{tmp_path}/s-{{000..003}}.tar")
    with pytest.raises(ConfigError, match="unpaired brace"):
        answers(f"{tmp_path}/s-{{000..001.tar")


@pytest.mark.parametrize(
    "above", ["Results of May\n", "# made by a script, on Monday\n# v2\n", "Results,,\n,,\n", "sep=,\n", "Title\n\n"]
)
def test_lines_above_a_csv_header_change_nothing(tmp_path, above):
    write(tmp_path, {"a.csv": f"{above}image,question,answer\na.png,Q,one\na.png,Q,two\n", "a.png": IMAGE})
    assert answers(tmp_path / "a.csv") == ["one", "two"]
    batch = read(config(tmp_path / "a.csv", micro_batch_size=1), evaluation=True)[0]
    assert loading.text(batch) == chat(("user", f"{SEEN}Q"), ("assistant", "one"))
