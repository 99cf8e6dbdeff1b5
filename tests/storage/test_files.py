import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import os
import threading
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.storage import files
from mimo_loader.storage.formats.json_rows import JsonShard
from support import loading
from support.formats import tar_bytes, write_parquet, write_tar
from support.loading import ONE, assert_same, config, encoded, picture, read, rows, write_jsonl
from support.ranks import python

SINGLE = OrderConfig(dataloader_type="single")
ROWS = [
    {"id": 1, "image": "pics/a.png", "question": 'Say "é", twice;', "answer": "é,\né"},
    {"id": "two", "image": "pics/b.png", "question": "Count", "answer": 4},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def everything(path, **options):
    dataset = DatasetConfig(path=path, **options)
    return read(config(dataset=dataset, micro_batch_size=1, order=SINGLE))


def table(delimiter=",", ending="\n", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([["file_name", "question", "answer"], *([r["image"], r["question"], r["answer"]] for r in ROWS)])
    return out.getvalue()


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.jsonl", data)
    return out.getvalue()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    for seed, name in enumerate("ab"):
        picture(seed).save(tmp_path / "pics" / f"{name}.png")
    return tmp_path


def expected():
    source = [{**row, "image": picture(seed)} for seed, row in enumerate(ROWS)]
    return read(config(micro_batch_size=1, order=SINGLE), source=source)


@pytest.mark.parametrize("order", [OrderConfig(), OrderConfig(shuffle="block", block_size=3)])
def test_every_format_gives_identical_batches(tmp_path, order):
    source = rows(13)
    lines = write_jsonl(tmp_path / "lines", source)
    Path(lines).with_name("array.json").write_text(
        json.dumps(list(map(json.loads, Path(lines).read_text().splitlines())))
    )
    write_jsonl(tmp_path / "folder", source, "metadata.jsonl")
    for number, part in enumerate((source[:5], source[5:])):
        write_parquet(tmp_path / "parquet" / f"part-{number}.parquet", part)
        write_tar(tmp_path / "tar" / f"part-{number}.tar", part)
    dataset = datasets.Dataset.from_list(source).cast_column("images", datasets.List(datasets.Image()))
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(tmp_path / "splits")
    names = ["lines/train.jsonl", "lines/array.json", "folder", "parquet", "tar/*.tar", "saved", "splits"]
    for rank, use_index in ((0, False), (3, False), (3, True)):
        options = {"order": order, "use_index": use_index}
        reference = read(config(**options), loading.layout(), rank, 5, source=source)
        assert_same(read(config(**options), loading.layout(), rank, 5, source=dataset), reference)
        for name in names:
            assert_same(read(config(tmp_path / name, **options), loading.layout(), rank, 5), reference)


def test_a_dataset_repository_goes_through_load_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    write_parquet(tmp_path / "repo" / "x" / "rows.parquet", rows(4))
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - split: extra\n    path: x/*\n---\n"
    (tmp_path / "repo" / "README.md").write_text(card)
    reference = read(config(micro_batch_size=1, order=SINGLE), source=rows(4))
    assert_same(everything(tmp_path / "repo", subset="small", split="extra"), reference)
    with pytest.raises(DataError, match="cannot open"):
        everything(tmp_path / "repo", subset="large")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n  \r\n").encode("utf-8-sig")),
        ("a.json", LINES.rstrip().encode()),
        ("a.JSONL", LINES.encode("utf-16")),
        ("a.jsonl", LINES.replace("\n", "\r").encode()),
        ("a.jsonl", LINES.replace("pics/", "pics\\\\").encode()),
        ("a.jsonl", json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-8-sig")),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
        ("a.jsonl.zip", zipped(LINES)),
        ("metadata.jsonl", LINES.replace('"image"', '"file_name"').encode()),
        ("metadata.csv", table().encode()),
        ("metadata.csv", ("sep=;\r\n" + table(";", "\r\n") + ";;\r\n").encode("utf-8-sig")),
        ("metadata.csv", table("\t", quoting=csv.QUOTE_ALL).encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_resaved_file_reads_as_the_clean_one(folder, name, data):
    (folder / name).write_bytes(data)
    assert_same(everything(folder), expected())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", LINES.encode("cp1252"), "row 0.*not UTF-8"),
        ("a.jsonl", LINES[:-9].encode(), "row 1.*not valid JSON"),
        ("a.jsonl", LINES.replace('"id": 1', '"answer": 1').encode(), "'answer' stands twice"),
        ("a.json", json.dumps(ROWS)[:-1].encode(), "ends too early"),
        ("a.json", (json.dumps(ROWS) * 2).encode(), "more follows"),
        ("a.json", json.dumps({"data": ROWS}).encode(), r"columns \['data'\]"),
        ("a.json", b"[]", "0 rows.* 1"),
        ("a.jsonl", b"", "0 rows.* 1"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot unpack"),
        ("metadata.csv", (table() + "pics/a.png,Q,yes, really\n").encode(), "4 cells and the header 3"),
        ("metadata.csv", (table() + 'pics/a.png,"Q,A\n').encode(), "unpaired quote"),
        ("a.parquet", b"PAR1 not really", "damaged"),
        ("a.tar", tar_bytes([("a.txt", b"x" * 2000), ("b.txt", b"x")])[:2560], "cut short"),
        ("a.tar", tar_bytes([("a.txt", b"x"), ("b.txt", b"x"), ("a.jpg", b"x")]), "not next to each other"),
        ("a.tar", tar_bytes([("a.json", b'{"question": 1, "answer": 2}'), ("a.mp4", b"x")]), "has video"),
        ("a.txt", b"x", "0 data files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(folder, name, data, message):
    (folder / name).write_bytes(data)
    with pytest.raises(DataError, match=message):
        everything(folder)


def test_json_with_mixed_shapes_loads_whole(folder):
    def row(number, **images):
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
        return {"id": number, "messages": turns, **images}

    mixed = [row(1), row("b", image="pics/a.png"), row(3, image=["pics/a.png", str(folder / "pics" / "b.png")])]
    (folder / "a.json").write_text(json.dumps(mixed))
    assert [batch.num_images for batch in everything(folder / "a.json")] == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_rows_are_found_across_the_chunks_of_a_large_file(tmp_path, suffix):
    source = [{"question": f"{n}", "answer": "é", "padding": 'é"}]' * 150_000 * (n % 3)} for n in range(30)]
    text = json.dumps(source, ensure_ascii=False) if suffix == "json" else "\n\n".join(map(json.dumps, source))
    (tmp_path / f"a.{suffix}").write_text(text)
    assert_same(everything(tmp_path), read(config(micro_batch_size=1, order=SINGLE), source=source))


def test_a_tar_groups_its_files_by_key(tmp_path):
    images, text = [encoded(picture(seed), "JPEG") for seed in range(4)], b'{"question": "Q", "answer": "A"}'
    names = ["a.jpg", "a.json", "b.json", "b.image", "._c.1.jpg", "c.2.JPG", "c.1.jpg", "c.json"]
    content = [images[0], text, text, images[1], b"junk", images[3], images[2], text]
    (tmp_path / "a.tgz").write_bytes(
        gzip.compress(tar_bytes([(f"v1.0/{n}", c) for n, c in zip(names, content, strict=True)]))
    )
    source = [{"question": "Q", "answer": "A", "images": own} for own in (images[:1], images[1:2], images[2:])]
    assert_same(everything(tmp_path / "a.tgz"), read(config(micro_batch_size=1, order=SINGLE), source=source))


def test_shards_are_in_name_order_and_other_splits_stay_out(tmp_path):
    for name, start in (("train-2", 4), ("test-0", 90), ("train-0", 0), ("train-1", 2)):
        write_parquet(tmp_path / f"{name}.parquet", rows(2, start=start))
    for source, options in ((rows(6), {}), (rows(2, start=90), {"split": "test"})):
        assert_same(everything(tmp_path, **options), read(config(micro_batch_size=1, order=SINGLE), source=source))
    with pytest.raises(DataError, match=r"no files of the split 'validation'.*\['train', 'test'\]"):
        everything(tmp_path, split="validation")


def test_a_files_own_name_decides_its_split_and_an_unclear_one_is_refused(tmp_path):
    for name, count in (("train", 2), ("test", 1)):
        write_parquet(tmp_path / "train_data" / f"{name}.parquet", rows(count))
    assert len(everything(tmp_path)) == len(everything(tmp_path / "train_data" / "*.parquet", split="train")) == 2
    write_parquet(tmp_path / "more.parquet", rows(1))
    with pytest.raises(DataError, match=r"more.parquet marks no split"):
        everything(tmp_path)


def test_a_missing_image_lists_where_it_was_looked_for_and_is_never_skipped(folder):
    (folder / "a.jsonl").write_text(LINES.replace("b.png", "c.png"))
    with pytest.raises(DataError, match=f"row 1.* at none of {folder}/pics/c.png, {folder}/images/pics/c.png"):
        read(config(folder, micro_batch_size=2, on_bad_sample="skip"))


def test_offsets_and_unpacked_copies_are_built_once_and_nothing_is_written_beside_the_data(folder, monkeypatch):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    before, scans, scan = sorted(folder.rglob("*")), [], JsonShard.scan
    monkeypatch.setattr(JsonShard, "scan", lambda self: scans.append(self.file.url) or scan(self))
    threads = [threading.Thread(target=everything, args=(folder,)) for _ in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    written = os.stat(scans[0]).st_mtime_ns
    assert_same(everything(folder), expected())
    assert len(scans) == 1 and os.stat(scans[0]).st_mtime_ns == written and sorted(folder.rglob("*")) == before
    with pytest.raises(ConfigError, match="Cannot write to the cache"):
        read(config(folder, cache_dir=folder / "a.jsonl.gz"))


def test_a_file_that_changes_is_an_error_during_a_run_and_is_scanned_again_after_it(tmp_path):
    path = write_jsonl(tmp_path, rows(12))
    with MimoLoader(config(path, on_bad_sample="skip"), ONE) as loader:
        write_jsonl(tmp_path, rows(18, start=100))
        with pytest.raises(DataError, match="changed during the run"):
            list(loader)
    assert len(read(config(path))) == 3


@pytest.mark.parametrize("failures", [2, 100])
def test_passing_io_errors_are_retried_and_then_raised(tmp_path, monkeypatch, failures):
    monkeypatch.setattr(files, "_WAITS", (0, 0, 0))
    left, read_local = [OSError(errno.EIO, "flaky disk")] * failures, files.File._read_local

    def flaky(file, start, stop):
        if left:
            raise left.pop()
        return read_local(file, start, stop)

    with MimoLoader(config(write_tar(tmp_path / "a.tar", rows(6)), on_bad_sample="skip"), loading.ONE) as loader:
        monkeypatch.setattr(files.File, "_read_local", flaky)
        if failures == 2:
            assert sorted(loading.ids(loader)) == list(range(6))
        else:
            with pytest.raises(DataError, match=r"row \d .*flaky disk"):
                list(loader)


@pytest.mark.slow
def test_2000_shards_load_with_256_descriptors(tmp_path):
    for number in range(2000):
        write_tar(tmp_path / f"{number}.tar", [{"question": "Q", "answer": "A", "images": []}])
    code = f"""import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from support.loading import *
print(len(set(ids(read(config({str(tmp_path)!r}, micro_batch_size=50, workers=WorkerConfig()))))))"""
    assert python("-c", code).stdout.strip() == "2000"


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_under_block_order_the_ranks_together_read_the_data_about_once(tmp_path, kind):
    path = write_parquet(tmp_path / "a.parquet", rows(240, [1]), group=5)
    settings = config(path, order=OrderConfig(shuffle="block", buffer_blocks=12), workers=WorkerConfig(kind=kind))
    total = 0
    for rank in (0, 1):
        with MimoLoader(settings, loading.layout(), rank) as loader:
            total += len(list(loader)) and loader.stats()["bytes_read"]
    assert 0.9 < total / os.path.getsize(path) < 1.5  # with the next epoch's first blocks, which are read ahead


def test_a_pack_window_that_does_not_fit_the_block_cache_is_warned_of(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", rows(400, [1], (40, 40)), group=20)
    workers = WorkerConfig(block_cache_bytes=os.path.getsize(path) // 2)
    order = OrderConfig(shuffle="block", buffer_blocks=6, keep_lanes=False)
    options = {"order": order, "workers": workers, "seq_length": 200}
    with pytest.warns(UserWarning, match="times over.*raise WorkerConfig's block_cache_bytes"):
        MimoLoader(config(path, packing="full", pack_window=200, **options), loading.layout(), 0)


def test_the_block_cache_is_bounded_and_rereading_is_warned_of(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", rows(120, [1]), group=20)
    limit = os.path.getsize(path) // 2
    with pytest.warns(UserWarning, match=r"about 1\d times over.*shuffle='block'"):
        loader = MimoLoader(config(path, workers=WorkerConfig(block_cache_bytes=limit)), ONE)
    with loader:
        assert all(loader._source.reader.catalog.blocks._blocks.currsize <= limit for _ in loader)
        assert 6 < loader.stats()["bytes_read"] / os.path.getsize(path) < 20
