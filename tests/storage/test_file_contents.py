"""The rows inside one file: quotes in TSV, JSON objects that hold rows, checksums, and rows that are too large."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.packaged_modules.parquet.parquet import ParquetConfig
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, DataError
from mimo_loader.storage.files import Stamp
from support.formats import tar_bytes
from support.loading import config, encoded, picture, read
from support.stored import answers, qa, stored_rows, write


def tsv(folder, lines, header="question\tanswer"):
    return write(folder, {"a.tsv": "".join(f"{line}\n" for line in (header, *lines))})


@pytest.mark.parametrize(
    "cells",
    [
        ['"Go," she said.', "b"],
        ['"Go, she said.', "b", "c"],
        ['"Go, she said.', "b", 'a nail of 5"', "d"],
        ['"STOP"', "b"],
        ['"Go, now"', 'a 5" nail'],
        ['"Go, now"', "yes, twice"],
        ['"a" or "b"', '"', '""'],
    ],
)
@pytest.mark.parametrize("column", [0, 1])
def test_quotes_in_a_tsv_are_text(tmp_path, cells, column):
    expected = [[cell, "A"] if column == 0 else ["Q", cell] for cell in cells]
    assert [list(row.values()) for row in stored_rows(tsv(tmp_path, map("\t".join, expected)))] == expected


def test_a_quote_may_open_in_one_cell_and_close_in_the_next(tmp_path):
    assert stored_rows(tsv(tmp_path, ['"Who\tMe"'])) == [{"question": '"Who', "answer": 'Me"'}]


@settings(max_examples=25)
@given(
    st.lists(st.text('a é",\n', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_tsv_from_a_csv_writer_gives_what_was_written(tmp_path_factory, cells, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter="\t", quoting=quoting).writerows(["Q", cell] for cell in cells)
    assert answers(tsv(tmp_path_factory.mktemp("tsv"), [out.getvalue()])) == cells


def test_a_spreadsheets_quotes_are_taken_off_unless_the_config_says_otherwise(tmp_path):
    path = tsv(tmp_path, ['Q\t"yes, twice"', "Q\tno"])
    assert answers(path) == ["yes, twice", "no"] and answers(path, quoted=False) == ['"yes, twice"', "no"]
    with pytest.raises(ConfigError, match="is for TSV and CSV"):
        answers(write(tmp_path / "json", {"a.jsonl": qa("A")}), quoted=True)


@pytest.mark.parametrize("step", [1, -1])
def test_a_tsv_that_mixes_both_ways_is_refused_in_either_order(tmp_path, step):
    with pytest.raises(DataError, match="quoted=False"):
        answers(tsv(tmp_path, ['Q\t"a ""b"" c"', 'Q\t"Go," she said.'][::step]))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("count", [1, 3, 100])
def test_an_object_of_rows_by_id_gives_those_rows(tmp_path, indent, count):
    rows = {f"é{number}": {"question": "}: {", "answer": f"é {number}"} for number in reversed(range(count))}
    path = write(tmp_path, {"a.json": json.dumps(rows, indent=indent, ensure_ascii=False).encode("utf-8-sig")})
    assert stored_rows(path) == [{"id": key, **row} for key, row in rows.items()]


def test_rows_keyed_by_their_images_names_get_those_images(tmp_path):
    rows = {"a.png": {"question": "Q", "answer": "A"}, "b.png": {"question": "Q", "answer": "B", "image": "b.png"}}
    path = write(tmp_path, {"a.json": json.dumps(rows), **dict.fromkeys(rows, encoded(picture(56, 56)))})
    assert read(config(dataset={"path": path}, micro_batch_size=2))[0].num_images == 2


def test_the_columns_that_pandas_writes_give_their_rows(tmp_path):
    columns = {"question": {"0": "Q", "7": "R"}, "answer": {"0": "A", "7": "B"}}
    path = write(tmp_path, {"a.json": json.dumps(columns)})
    assert stored_rows(path) == [{"question": "Q", "answer": "A"}, {"question": "R", "answer": "B"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"source": {"a": 1}, "question": "Q", "answer": "A"}],
        [{"question": {"text": "Q"}, "answer": {"text": "A"}}],
        [{"first": {"text": "Q"}, "second": {"text": "A"}}] * 2,
    ],
)
def test_a_row_that_starts_with_an_object_stays_a_row(tmp_path, rows):
    path = write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})
    assert stored_rows(path, schema=lambda row: row) == rows


def test_a_parquet_page_whose_checksum_fails_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    out, options = io.BytesIO(), {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"question": ["Q"], "answer": ["right"]}), out, **options)
    card = "---\nconfigs:\n- config_name: small\n  data_files: a.parquet\n---\n"
    assert answers(write(tmp_path / "whole", {"a.parquet": out.getvalue(), "README.md": card})) == ["right"]
    path = write(tmp_path / "damaged", {"a.parquet": out.getvalue().replace(b"right", b"wrong"), "README.md": card})
    with pytest.raises(DataError, match=r"a\.parquet is damaged.*checksum"):
        answers(path)
    if hasattr(ParquetConfig, "fragment_scan_options"):
        with pytest.raises(DataError, match=r"datasets cannot open.*checksum"):
            answers(path, subset="small")


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_every_stream_of_a_compressed_file_is_checked(tmp_path, suffix, codec):
    first, second = (codec.compress(qa(answer).encode()) for answer in ("one", "two" * 500_000))
    assert answers(write(tmp_path, {f"a.jsonl.{suffix}": first + second + bytes(4)})) == ["one", "two" * 500_000]
    for at in (1, len(second) // 2, len(second) - 6):
        damaged = second[:at] + bytes([second[at] ^ 1]) + second[at + 1 :]
        for number, rest in enumerate((damaged, second[:at])):
            with pytest.raises(DataError, match="Cannot unpack"):
                answers(write(tmp_path / f"{at}-{number}", {f"a.jsonl.{suffix}": first + rest}))


def test_a_zip_and_a_zstd_file_are_checked(tmp_path):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.jsonl", qa("right"))
    # qa("right") as one raw block, with the frame's checksum
    zstd = bytes.fromhex("28b52ffd2425290100") + qa("right").encode() + bytes.fromhex("107261b1")
    for name, data in (("a.jsonl.zip", out.getvalue()), ("a.jsonl.zst", zstd)):
        assert answers(write(tmp_path / "whole" / name[-3:], {name: data})) == ["right"]
        for number, damaged in enumerate((data.replace(b"right", b"wrong"), data[:-4])):
            with pytest.raises(DataError, match="Cannot unpack"):
                answers(write(tmp_path / f"{number}{name[-3:]}", {name: damaged}))


def test_a_tar_header_that_rots_after_the_scan_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Stamp, "of", lambda status: Stamp(status.st_size, "rot changes no time"))
    path, data = tmp_path / "a.tar", tar_bytes([("k.json", qa("A").encode()), ("k.context.txt", b"Read this.")])
    assert stored_rows(write(tmp_path, {"a.tar": data}))[0]["context"] == "Read this."
    time = path.stat().st_mtime_ns
    path.write_bytes(data.replace(b"k.context", b"k.contest"))
    os.utime(path, ns=(time, time))
    with pytest.raises(DataError, match="damaged: a header's checksum fails"):
        stored_rows(path)


@pytest.mark.parametrize(
    ("name", "form", "value", "mebibytes"),
    [
        ("a.jsonl", '{"question": "Q", "answer": [%s{}]}', "{},", 14),
        ("a.json", '[{"question": "Q", "answer": [%s{}]}]', "{},", 40),
        ("a.csv", "question,answer\nQ,A%s", ",", 9),
    ],
)
@pytest.mark.slow
def test_a_row_of_millions_of_values_is_refused_before_they_are_made(tmp_path, name, form, value, mebibytes):
    path = write(tmp_path, {name: form % (value * ((mebibytes << 20) // len(value)))})
    with pytest.raises(DataError, match="over 8,388,608 values"):
        stored_rows(path)


def test_commas_in_a_text_are_no_values(tmp_path):
    assert len(stored_rows(write(tmp_path, {"a.jsonl": qa("A", id='\\"' + "," * (9 << 20))}))[0]["id"]) > 9 << 20
