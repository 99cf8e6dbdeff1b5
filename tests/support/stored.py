"""Small files of question-answer rows, and the rows that a path gives, with no processor."""

import json
from collections import Counter
from unittest import mock

from mimo_loader import DatasetConfig, LoaderConfig
from mimo_loader.sources.dataset import Catalog
from support.formats import tar_bytes


def qa(answer, **more):
    return json.dumps({"question": "Q", "answer": answer, **more}) + "\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder)


def opened(path=None, source=None, **options):
    settings = LoaderConfig(dataset=DatasetConfig(path=path and str(path), **options), micro_batch_size=1)
    (dataset,) = Catalog(settings, source).datasets
    return dataset


def count_s3_calls(rank, url, options):
    """A dataset's parts, and the requests that opening it took."""
    from s3fs import S3FileSystem

    calls, call = Counter(), S3FileSystem._call_s3
    with mock.patch.object(
        S3FileSystem, "_call_s3", lambda *given, **more: calls.update([given[1]]) or call(*given, **more)
    ):
        return opened(url, storage_options=options).parts, calls


def stored_rows(path, **options):
    dataset = opened(path, **options)
    return [dataset.columns_of(dataset.peek(number)) for number in range(dataset.rows)]


def answers(path, **options):
    return [row["answer"] for row in stored_rows(path, **options)]


def energon_folder(folder):
    """Five shards of three rows. Each answer is its shard's number and its key."""
    listing = """exclude: [shards/s-1.tar, shards/s-0.tar/b, shards/s-2.tar/x/c]
split_parts:
  test: [shards/s-4.tar]
  train: ['shards/s-{0..2}.tar']
  val: [shards/s-3.tar]
"""
    files = {".nv-meta/split.yaml": listing, ".nv-meta/.info.json": "{}"}
    for number, inner in enumerate(["./", "", "x/", "", ""]):
        members = [(f"{inner}{key}.json", qa(f"{number}/{key}").encode()) for key in "abc"]
        files[f"shards/s-{number}.tar"] = tar_bytes(members)
    return write(folder, files)


def _files(names, path):
    return lambda folder: write(folder, {n: "".join(qa(f"{n} {i}") for i in range(3)) for n in names}) + path


def _tsv(folder):
    cells = ["one", '"two"', '"three', "four", 'five"', "six", "seven", "eight"]
    return write(folder, {"a.tsv": "question\tanswer\n" + "".join(f"Q\t{cell}\n" for cell in cells)}) + "/a.tsv"


# What releases up to 0.2.0 read otherwise: its maker, the run's options, what continues it, and the refusal's words.
FORMER = {
    "pattern": (_files(["test.jsonl", "train.jsonl", "val.jsonl"], "/*.jsonl"), {}, {"split": "all"}, "split='all'"),
    "energon": (energon_folder, {}, {"split": "all"}, "split='all'"),
    "tsv": (_tsv, {"on_bad_sample": "skip"}, {"quoted": True}, "quoted=True"),
    "shards": (_files([f"train-0000{n}-of-00004.jsonl" for n in (0, 1, 3)], ""), {}, None, "resume without it"),
}
