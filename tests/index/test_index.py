import dataclasses
import functools
import os
from pathlib import Path

import pytest

from mimo_loader import DataError, DatasetConfig, MimoLoader
from mimo_loader.batch.sample import SampleReader
from mimo_loader.index import build
from mimo_loader.media.images import Images
from support import loading
from support.formats import write_parquet, write_tar
from support.loading import ONE, config, damaged, encoded, ids, layout, picture, read, rows, write_jsonl
from support.ranks import on_ranks


def index_of(settings, **options):
    return MimoLoader(settings, ONE, **options)._source.planner.indexes[0]


def test_the_index_holds_what_batches_hold_and_decodes_nothing(monkeypatch):
    source = rows(300, size=(60, 30))
    batches = read(config(micro_batch_size=1), source=source, evaluation=True)
    monkeypatch.setattr(Images, "decode", None)
    index = index_of(config(use_index=True), source=source)
    assert index.records["tokens"].tolist() == [batch.num_tokens for batch in batches]
    assert index.records["supervised"].tolist() == [batch.num_supervised_tokens for batch in batches]
    with pytest.raises(TypeError, match="not callable"):  # the guard above does fire on a decode
        index_of(config(verify_index=True), source=source)
    assert index.lookup(299).shapes == {"images": [(30, 60)] * 3}


@pytest.mark.parametrize("write", [write_tar, write_parquet, lambda path, source: write_jsonl(path.parent, source)])
def test_with_an_index_language_ranks_touch_no_image_bytes(tmp_path, write):
    source = rows(12, [1], (300, 300))
    path = write(tmp_path / ("a.tar" if write is write_tar else "a.parquet"), source)
    expected = read(config(path), layout(1, 1), 1)
    index_of(config(path, use_index=True))
    with MimoLoader(config(path, use_index=True), layout(1, 1), 1) as loader:
        before = loader.stats()["bytes_read"]
        loading.assert_same(list(loader), expected)
        assert loader.stats()["bytes_read"] - before < 12 * 2500 < sum(len(row["images"][0]) for row in source) / 5


def test_skipping_leaves_bad_and_missing_rows_out_and_the_default_refuses_to_start(tmp_path):
    path = write_jsonl(tmp_path, damaged())
    os.remove(f"{path}-5-0.png")
    settings = config(path, micro_batch_size=4, use_index=True, on_bad_sample="skip")
    steps = loading.joined(settings, layout(2, 4))
    assert sorted(steps[0] + steps[1]) == [0, 2, 4, 6, 7, 8, 9, 11] == ids(read(settings, evaluation=True))
    with pytest.raises(DataError, match=r"4 of the 12 rows.*'missing file': 1.*row 1"):
        read(dataclasses.replace(settings, on_bad_sample="error"))
    with pytest.raises(DataError, match="over max_skips=3"):
        read(dataclasses.replace(settings, max_skips=3))


def test_only_the_config_decides_whether_an_index_is_used():
    source = rows(12)
    source[0]["images"] = [encoded(picture(0, 300, 300), "JPEG")[:1500]]
    source[1]["answer"] = ""

    def epoch(**options):
        return read(config(micro_batch_size=1, on_bad_sample="skip", **options), source=source)

    assert [len(epoch(**options)) for options in ({"verify_index": True}, {"use_index": True}, {})] == [10, 11, 12]


def test_whatever_affects_the_index_gives_another_one(tmp_path):
    path = write_jsonl(tmp_path, rows(8))
    base = config(path, use_index=True)
    changes = [
        {},
        {"seq_length": 999},
        {"processor_kwargs": {"max_pixels": 4000}},
        {"dataset": DatasetConfig(path=path, columns={"answer": "question"})},
    ]
    folders = [index_of(dataclasses.replace(base, **change)).folder for change in changes]
    assert index_of(dataclasses.replace(base, micro_batch_size=2, balance=True)).folder == folders[0]
    write_jsonl(tmp_path, rows(8, start=1))
    assert len({*folders, index_of(base).folder}) == 5
    source = rows(100, [0])
    first = index_of(config(use_index=True), source=source).folder
    source[1]["answer"] += " more"
    assert index_of(config(use_index=True), source=source).folder != first


def test_an_image_that_changed_after_indexing_is_an_error_even_when_skipping(tmp_path):
    settings = config(write_jsonl(tmp_path, rows(6)), use_index=True, on_bad_sample="skip")
    index_of(settings)
    picture(0, 20, 20).save(tmp_path / "train.jsonl-0-0.png")
    with pytest.raises(DataError, match=r"row 0.*changed since it was indexed.*--rebuild"):
        read(settings)


def test_an_interrupted_build_goes_on_from_where_it_stopped(tmp_path, monkeypatch):
    seen, measure = [], SampleReader._conversation

    def interrupted(*arguments, **options):
        seen.append(arguments[1])
        if len(seen) == 600:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(SampleReader, "_conversation", interrupted)
    settings = config(write_jsonl(tmp_path, rows(700, [0])), use_index=True)
    with pytest.raises(KeyboardInterrupt):
        index_of(settings)
    assert index_of(settings).records["tokens"].all() and seen[600:] == list(range(512, 700))


def repeated(times, row):
    return {**row, "answer": row["answer"] * times}


def test_schema_functions_that_differ_only_in_their_arguments_do_not_share_an_index():
    datasets = [DatasetConfig(schema=functools.partial(repeated, times)) for times in (1, 2, 1)]
    folders = [index_of(config(dataset=dataset, use_index=True), source=rows(6)).folder for dataset in datasets]
    assert folders[0] == folders[2] != folders[1]


def count_builds(rank, settings, log):
    original = build._build

    def counted(*arguments):
        with open(log, "a") as out:
            out.write("built\n")
        original(*arguments)

    build._build = counted
    return MimoLoader(settings, layout()).state_dict()


def test_ranks_that_start_together_build_it_once(tmp_path):
    states = on_ranks(5, count_builds, config(write_jsonl(tmp_path, rows(600, [0])), balance=True), tmp_path / "log")
    assert Path(tmp_path / "log").read_text() == "built\n" and all(state == states[0] for state in states)
