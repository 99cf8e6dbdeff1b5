"""Which rows a holdout takes."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from mimo_loader import ConfigError, DataError
from mimo_loader.chat_source.source import ChatSource
from mimo_loader.index.selection import select_all
from mimo_loader.sources import selector
from mimo_loader.storage.formats import webdataset
from mimo_loader.workers.pool import running
from support.formats import write_parquet, write_tar
from support.loading import config, encoded, ids, picture, read, rows

# Pinned, since states depend on them: of the paths 0.png to 39.png, and the bytes b"0" to b"39", at holdout=0.3.
BY_PATH = [3, 8, 9, 11, 15, 16, 21, 22, 23, 27, 29, 33, 34, 38]
BY_BYTES = [7, 11, 12, 14, 18, 20, 24, 25, 27, 31, 32, 34, 36, 38]


def held(source=None, **dataset):
    opened = ChatSource(config(dataset={"holdout": 0.3, **dataset}), source)
    with running(opened) as run:
        return select_all(opened.reader, run)[0].held_out.tolist()


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in source))
    return str(path)


def qa(n, **more):
    return {"question": f"Question {n}?", "answer": f"Answer {n}.", **more}


def chat(*content):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "Yes."}]}


def to_chat(row):
    return chat({"type": "image", "image": f"{row.pop('key')}.png"})


def test_the_rule_is_pinned():
    assert held([qa(n) for n in range(40)]) == [2, 4, 6, 11, 12, 13, 14, 16, 20, 21, 22, 23, 28, 31, 32, 33]
    assert held([qa(n) for n in range(40)], holdout_seed=1) == [0, 3, 5, 7, 8, 12, 14, 25, 29, 30, 31, 33, 34, 36, 38]
    assert held([qa(0, image=np.full((2, 2, 3), n, np.uint8)) for n in range(40)]) == [
        3,
        4,
        6,
        8,
        9,
        10,
        15,
        19,
        20,
        21,
        23,
        34,
        36,
        37,
    ]


@pytest.mark.parametrize(
    ("row_about", "dataset"),
    [
        (lambda name: qa(0, image=name), {}),
        (lambda name: qa(1, images=[name, "other.png"], id=7), {}),
        (lambda name: qa(2, image={"path": name, "bytes": None}), {}),
        (lambda name: {"image": name, "caption": "A cat."}, {}),
        (lambda name: {"image": name, "caption": "A cat."}, {"prompt": "What is it?"}),
        (lambda name: {"image": name, "text": "Before <image> and after."}, {}),
        (lambda name: {"images": [name], "texts": [{"user": "What?", "assistant": "That."}]}, {}),
        (lambda name: chat({"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": name}}), {}),
        (lambda name: chat({"type": "video", "video": [name, "next.png"]}), {}),
        (lambda name: {"key": name.removesuffix(".png")}, {"schema": to_chat}),
        (lambda name: {"image": name, "question": "A row that is yet to be mended?", "answer": ""}, {}),
    ],
)
def test_a_rows_side_follows_from_its_first_path_under_every_schema(row_about, dataset):
    source = [row_about(f"{n}.png") for n in range(40)]
    assert held(source, **dataset) == BY_PATH
    assert source[0] == row_about("0.png")


def test_clips_of_one_recording_stay_together():
    source = [qa(n, audio=f"{n % 20}.wav", audio_start=n, audio_end=n + 1) for n in range(40)]
    first = held(source[:20])
    assert held(source) == first + [n + 20 for n in first]


def test_bytes_count_alike_in_every_format_whatever_their_name(tmp_path, monkeypatch):
    source = [qa(n, images=[b"%d" % n]) for n in range(40)]
    assert held(source) == held(path=write_parquet(tmp_path / "a.parquet", source)) == BY_BYTES
    assert held(path=write_tar(tmp_path / "a.tar", source[::-1])) == [39 - n for n in BY_BYTES[::-1]]
    monkeypatch.setattr(webdataset, "_HELD_ROW_BYTES", 0)  # as a large member is read
    monkeypatch.setattr(selector, "_HASHED_AT_ONCE", 1)
    assert held(path=write_tar(tmp_path / "b.tar", source)) == BY_BYTES


def test_images_in_memory_count_by_their_pixels_and_a_broken_one_stops_nothing():
    source = [qa(n, image=picture(n % 20)) for n in range(40)]
    source.append(qa(40, image=Image.open(io.BytesIO(encoded(picture(0))[:200]))))
    first = held(source[:20])
    assert held(source) == first + [n + 20 for n in first]


def test_a_decoder_that_shows_no_bytes_is_refused():
    class Decoder:
        get_all_samples = None

    with pytest.raises(DataError, match=r"row 0: .*a Decoder shows neither; set holdout_by"):
        held([qa(0, audio=Decoder())])


def test_no_copy_of_a_held_out_row_is_trained_on():
    source = [qa(n % 30, id=n, origin="ab"[n // 30]) for n in range(60)]
    settings = config(dataset={"holdout": 0.3}, micro_batch_size=1)
    evaluated, trained = (ids(read(settings, source=source, evaluation=mode)) for mode in (True, False))
    assert sorted(evaluated + trained) == list(range(60))
    assert evaluated and not {n % 30 for n in evaluated} & {n % 30 for n in trained}


def test_adding_and_removing_rows_moves_none(tmp_path):
    before = held(path=write(tmp_path / "a.jsonl", map(qa, range(1024))))
    after = held(path=write(tmp_path / "a.jsonl", map(qa, range(5, 1025))))
    assert [n + 5 for n in after if n + 5 < 1024] == [n for n in before if n >= 5]


def test_no_held_out_row_of_vqa_rad_has_a_trained_image(shared_data):
    images = [row["image_name"] for row in json.loads((shared_data / "vqa_rad" / "vqa_rad.json").read_text())]
    chosen = set(held(path=shared_data / "vqa_rad", holdout=0.05))
    assert 56 < len(chosen) < 224
    assert not {images[n] for n in chosen} & {name for n, name in enumerate(images) if n not in chosen}


@pytest.mark.parametrize("common", [BY_PATH[0], min({*range(40)} - {*BY_PATH})])
@pytest.mark.parametrize("others", [0, 100])
def test_a_side_that_is_empty_or_far_from_its_share_is_refused(common, others):
    source = [qa(n, image=f"{common}.png") for n in range(900)] + [qa(n, image=f"x{n}.png") for n in range(others)]
    with pytest.raises(ConfigError, match=r"holds out \d+ of the \d+ rows.*holdout_by='row_number'"):
        held(source)
    assert len(held(source, holdout_by="row_number")) == 0.3 * len(source)


def test_chance_alone_refuses_no_small_dataset():
    source = [qa(n, image=f"{n // 3}.png") for n in range(90)]
    counts = [len(held(source, holdout=0.2, holdout_seed=seed)) for seed in range(40)]
    assert min(counts) < 9 and max(counts) > 27


def test_a_real_column_named_row_number_is_that_column_unless_it_is_ignored(caplog):
    source = [qa(n, row_number=n // 4, case=n // 4) for n in range(40)]
    assert held(source, holdout_by="row_number") == held(source, holdout_by="case")
    assert "has a column 'row_number'" in caplog.text
    by_place = held(source, holdout=0.2, holdout_by="row_number", ignore=["row_number"])
    assert by_place == [3, 8, 23, 24, 28, 31, 34, 37]


def test_a_row_without_a_value_is_drawn_by_its_number_in_the_whole_dataset(tmp_path):
    source = [qa(n, case=n // 4 if n % 2 else None) for n in range(40)]
    assert held(source, holdout_by="case") == [0, 1, 3, 4, 5, 7, 9, 11, 12, 18, 21, 22, 23, 29, 31, 38]
    write(tmp_path / "b.jsonl", source[20:])
    assert held(path=tmp_path / "*.jsonl", holdout_by="case") == held(source[20:], holdout_by="case")
    write(tmp_path / "a.jsonl", source[:20])
    assert held(path=tmp_path / "*.jsonl", holdout_by="case") == held(source, holdout_by="case")


def test_an_edit_to_a_schema_function_without_a_version_draws_anew(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", [{"key": n} for n in range(40)])
    for shift in (0, 1):
        chosen = held(path=path, schema=lambda row, shift=shift: to_chat({"key": (row["key"] + shift) % 40}))
        assert sorted((n + shift) % 40 for n in chosen) == BY_PATH
    assert "The schema function of" in caplog.text


@pytest.mark.parametrize("second", ["data", "data/b.jsonl", "copy.jsonl"])
@pytest.mark.parametrize(
    ("holdouts", "is_refused"),
    [
        ([{"holdout": 0.3}] * 2, False),
        ([{"holdout": 0.3, "holdout_by": "answer"}] * 2, False),
        ([{"holdout": 0.3}, {}], True),
        ([{}, {"holdout": 0.3}], True),
        ([{"holdout": 0.3}, {"holdout": 0.3, "holdout_seed": 1}], True),
        ([{"holdout": 0.3, "holdout_by": "row_number"}] * 2, None),  # unless both have the same files
    ],
)
def test_a_blend_that_has_a_file_twice_leaks_nothing_or_is_refused(tmp_path, second, holdouts, is_refused):
    source = [{key: row[key] for key in ("question", "answer")} for row in rows(50, [0])]
    write(tmp_path / "data" / "a.jsonl", source[:20])
    shutil.copy(write(tmp_path / "data" / "b.jsonl", source[20:]), tmp_path / "copy.jsonl")
    blend = [{"path": tmp_path / name, **own} for name, own in zip(("data", second), holdouts, strict=True)]
    settings = config(dataset=blend, micro_batch_size=1)
    if is_refused or (is_refused is None and second != "data"):
        with pytest.raises(ConfigError, match=r"would be trained on through .* the first is \S+jsonl, row \d"):
            read(settings)
        return
    numbers = [*range(50), *range(0 if second == "data" else 20, 50)]
    evaluated, trained = ({numbers[n] for n in ids(read(settings, evaluation=mode))} for mode in (True, False))
    assert evaluated and trained == set(range(50)) - evaluated
