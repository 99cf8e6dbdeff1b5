"""A dataset's parts: any change to a row's text or place gives another digest, and nothing else does."""

import dataclasses
import datetime
import gzip
import hashlib
import io
import json
import lzma
import os
import shutil
import threading

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mimo_loader import DataError, LoaderConfig, WorkerConfig
from mimo_loader.sources.dataset import Catalog
from mimo_loader.storage.digests import digest_tables, digest_values
from mimo_loader.storage.formats.parquet import _by_footer
from support import web
from support.formats import tar_bytes
from support.stored import answers, energon_folder, opened, qa, write


def source(count):
    return [{"question": f"Q{number:03}", "answer": f"A{number:03}"} for number in range(count)]


def lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()  # with no last newline


def table(rows, delimiter=","):
    return "\r\n".join(delimiter.join(cells) for cells in [rows[0], *(row.values() for row in rows)]).encode()


def coco(rows):
    images = [{"id": n, "file_name": f"{row['question']}.png"} for n, row in enumerate(rows)]
    captions = [{"image_id": n, "caption": row["answer"]} for n, row in enumerate(rows)]
    return json.dumps({"images": images, "annotations": captions}).encode()


def tar(rows, time=0):
    return tar_bytes([(f"{n:03}.json", json.dumps(row).encode()) for n, row in enumerate(rows)], time)


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO(), **{"row_group_size": 7, **options})
    return out.getvalue()


ENCODERS = {
    "a.jsonl": lines,
    "array.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "keyed.json": lambda rows: json.dumps({f"k{n}": row for n, row in enumerate(rows)}).encode(),
    "columns.json": lambda rows: json.dumps({key: dict(enumerate(r[key] for r in rows)) for key in rows[0]}).encode(),
    "coco.json": coco,
    "a.csv": table,
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.tar": tar,
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "a.parquet": parquet,
}
# States hold these, so they may never change.
PINNED = {
    "a.jsonl": "0994b1c5d0141fea",
    "array.json": "e60f333206282e16",
    "keyed.json": "e9674bd31f1e5156",
    "columns.json": "0994b1c5d0141fea",
    "coco.json": "721718b8de0dc821",
    "a.csv": "8e87a2624f3e9783",
    "a.tsv": "c0c25bf423d3c6c1",
    "a.tar": "b71cef08f96d4547",
    "a.jsonl.gz": "0994b1c5d0141fea",
    "a.parquet": "6f9f48230e469d58",
    "saved": "6f9f48230e469d58",
    "list": "697a3159da88376c",
    "lazy": "697a3159da88376c",
    "dataset": "6f9f48230e469d58",
}


class Lazy:
    def __init__(self, rows):
        self.rows, self.fetched = rows, set()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        self.fetched.add(number)
        return self.rows[number]


def stored_as(kind, rows, folder):
    in_memory = {"list": list, "lazy": Lazy, "dataset": datasets.Dataset.from_list}
    if kind in in_memory:
        return opened(source=in_memory[kind](rows))
    if kind == "saved":
        shutil.rmtree(folder / kind, ignore_errors=True)
        datasets.Dataset.from_list(rows).with_format(None).save_to_disk(folder / kind)
        state = json.loads((folder / kind / "state.json").read_text())
        write(folder, {"saved/state.json": json.dumps(state | {"_fingerprint": "same"})})
    else:
        write(folder, {kind: ENCODERS[kind](rows)})
    return opened(folder / kind)


every_kind = pytest.mark.parametrize("kind", [*ENCODERS, "saved", "list", "lazy", "dataset"])


@every_kind
def test_the_digests_are_those_that_states_hold(tmp_path, kind):
    name = kind if kind in ENCODERS else "its data"
    assert stored_as(kind, source(40), tmp_path).parts == [(name, 40, PINNED[kind])]


@every_kind
def test_an_edit_or_a_swap_anywhere_is_a_change_and_an_append_keeps_the_start(tmp_path, kind):
    rows = source(40)
    first = stored_as(kind, rows, tmp_path)
    (part,), key = first.parts, first.part_keys[0]
    edits = [[{**row, "answer": "A999"} if n == at else row for n, row in enumerate(rows)] for at in (0, 22, 39)]
    for changed in (*edits, [*rows[:21], rows[22], rows[21], *rows[23:]]):
        dataset = stored_as(kind, changed, tmp_path)
        assert dataset.parts[0].digest != part.digest and dataset.part_keys[0] != key
        assert not stored_as(kind, changed + source(3), tmp_path).starts_with(0, 40, part.digest)
    longer = stored_as(kind, source(43), tmp_path)
    assert [longer.starts_with(0, count, part.digest) for count in (39, 40, 41, 44)] == [False, True, False, False]
    assert longer.stored.shards[0].digest_of(43) == longer.parts[0].digest


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n", b"\n" * 1000])
def test_a_file_of_several_chunks_is_digested_in_the_pass_that_finds_its_rows(tmp_path, ending):
    rows = [{"question": "Q", "answer": "A", "id": f"{n}" * 10**6} for n in range(10)]
    short = opened(write(tmp_path, {"a.jsonl": lines(rows) + ending}))
    read = short.stored.shards[0].file.storage.on_read.__self__.take()
    assert len(ending) > 2 or read < 1.2 * 10**7
    assert opened(write(tmp_path, {"a.jsonl": lines(rows + rows[:1])})).starts_with(0, 10, short.parts[0].digest)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("question,answer\nQ,A\n", "answer,question\nQ,A\n"),
        ("question,answer\nQ,A\n", "question,answer\nQ,A \n"),
        ('question\tanswer\n"Q"\t"A"\n', 'question\tanswer\n"Q"\t"A"\nQ\t5" long\n'),  # which makes quotes text
    ],
)
def test_what_gives_a_tables_first_row_another_text_is_a_change(tmp_path, before, after):
    first = opened(write(tmp_path / "1", {"a.csv": before}))
    second = opened(write(tmp_path / "2", {"a.csv": after}))
    assert first.peek(0) != second.peek(0) and not second.starts_with(0, 1, first.parts[0].digest)


@pytest.mark.parametrize(
    ("kind", "name", "data"),
    [
        ("a.jsonl", "b.jsonl.xz", lzma.compress(lines(source(40)) + b"\n")),
        ("a.jsonl", "b.jsonl", lines(source(40)).decode().encode("utf-16")),
        ("a.tar", "b.tgz", gzip.compress(tar(source(40), time=99))),
        ("saved", "b.parquet", parquet(source(40), row_group_size=40, compression="zstd", use_dictionary=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_encoding_of_the_same_rows_has_the_same_digest(tmp_path, kind, name, data):
    assert opened(write(tmp_path, {name: data})).parts[0].digest == PINNED[kind]


def test_names_survive_a_move_another_way_to_name_the_files_and_other_files(tmp_path):
    parts = opened(write(tmp_path / "here", {"x/1.jsonl": qa("1"), "x/2.jsonl": qa("2")})).parts
    assert [part.name for part in parts] == ["x/1.jsonl", "x/2.jsonl"]
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert opened(there).parts == opened(there / "*/*.jsonl").parts == opened(there / "{x/1,x/2}.jsonl").parts == parts
    assert opened(write(there, {"y/0.jsonl": qa("0"), "x/3.jsonl": ""})).parts[:2] == parts
    assert [part.name for part in opened(there / "x/{1,1}.jsonl").parts] == ["1.jsonl", "1.jsonl (2)"]
    with web.serving(web.folder_behind(there, logins=["me:pw"])) as server:
        assert opened(f"http://me:pw@{server.host}/{{x/1,x/2}}.jsonl?sig=1").parts == parts


def test_a_tar_counts_by_names_sizes_and_all_but_media_and_its_key_by_media_too(tmp_path):
    def state(image=b"12", other=b"12", key="a"):
        members = [(f"{key}.json", qa("A").encode()), (f"{key}.JPG", image), (f"{key}.npy", other)]
        dataset = opened(write(tmp_path, {"a.tar": tar_bytes(members)}), ignore=["member.npy"])
        return dataset.parts[0].digest, dataset.part_keys[0]

    (digest, key), (same, other_key) = state(), state(image=b"34")
    assert digest == same and key != other_key
    assert len({digest, state(image=b"123")[0], state(other=b"34")[0], state(key="b")[0]}) == 4


def test_a_tars_excluded_rows_are_outside_its_digest(tmp_path):
    part = opened(energon_folder(tmp_path / "set")).parts[0]
    alone = tar_bytes([(f"{key}.json", qa(f"0/{key}").encode()) for key in "ac"])
    assert part[1:] == opened(write(tmp_path / "alone", {"a.tar": alone})).parts[0][1:]
    listing = tmp_path / "set/.nv-meta/split.yaml"
    listing.write_text(listing.read_text().replace("s-0.tar/b", "s-0.tar/c"))
    assert opened(tmp_path / "set").parts[0].digest != part.digest


NESTED = [
    {
        "question": "Q",
        "answer": None if n == 3 else "é" * n,
        "images": [{"bytes": b"%d" % n, "path": f"{n}.png"}, None][: n % 3] if n != 4 else None,
        "id": {"turns": [[n, None], []], "score": n / 2, "ok": n > 2, "day": datetime.date(2020, 1, n + 1)},
        "raw": b"x",
    }
    for n in range(9)
]


def test_arrow_values_count_apart_from_chunks_widths_and_bytes(tmp_path):
    whole = pa.Table.from_pylist(NESTED)
    whole = whole.append_column("tags", pa.array([[("a", n)] for n in range(9)], pa.map_(pa.string(), pa.int8())))
    pinned = digest_tables([whole], 9, {})
    assert pinned == "39756c1d065decf0"
    wide = whole.set_column(1, "answer", whole["answer"].cast(pa.large_string()))
    wide = wide.set_column(0, "question", whole["question"].dictionary_encode()).drop_columns("raw")
    assert {digest_tables(wide.to_batches(size), 9, {}) for size in (1, 2, 4)} == {pinned}
    pq.write_table(whole, tmp_path / "a.parquet", row_group_size=2)
    assert opened(tmp_path / "a.parquet", ignore=["raw", "tags"]).parts[0].digest == pinned


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["ab", "c"], ["a", "bc"]),
        (["", None], [None, ""]),
        ([[1], [2, 3]], [[1, 2], [3]]),
        ([[], None], [None, []]),
        ([{"a": None}, None], [None, {"a": None}]),
        ([{"a": "x"}], [{"b": "x"}]),
        ([1], [True]),
        ([{"bytes": b"1", "path": "a"}], [{"bytes": b"1", "path": "b"}]),
        ([datetime.date(2020, 1, 1)], [datetime.date(2020, 1, 2)]),
    ],
)
def test_values_that_differ_only_in_their_borders_nulls_or_names_have_other_digests(first, second):
    assert len({digest_tables([pa.table({"x": own})], len(own), {}) for own in (first, second)}) == 2
    assert digest_values(first)[0] != digest_values(second)[0]


TYPES = [
    *(pa.array([n, None, 3], kind) for n in (1, 2) for kind in (pa.uint64(), pa.timestamp("ms"), pa.decimal128(5))),
    *(pa.array([n, None, "c"], kind) for n in "12" for kind in (pa.string_view(), pa.json_())),
    *(pa.array([[n], None, [3]], kind) for n in (1, 2) for kind in (pa.large_list(pa.float32()),)),
    *(pa.array(np.array([n, 0, 3], np.float16)) for n in (1.5, 2.5)),
    *(pa.array([[(key, b"x")], None, []], pa.map_(pa.string(), pa.binary())) for key in "ab"),
    pa.nulls(3),
]


def test_parquet_gives_rare_types_the_digests_that_they_have_in_memory(tmp_path):
    found = set()
    for number, array in enumerate(TYPES):
        whole = pa.table({"question": ["Q"] * 3, "answer": ["A"] * 3, f"{array.type}": array})
        pq.write_table(whole, path := tmp_path / f"{number}.parquet", row_group_size=2)
        found.add(digest := opened(path, ignore=[f"{array.type}"]).parts[0].digest)
        assert digest == digest_tables([whole], 3, {}), array.type
    assert len(found) == len(TYPES)


def test_the_names_of_classes_are_text():
    def parts(names):
        rows = datasets.Dataset.from_list([{"question": "Q", "answer": 0}])
        return opened(source=rows.cast_column("answer", datasets.ClassLabel(names=names))).parts

    assert parts(["cat", "dog"]) != parts(["dog", "cat"])


def test_rows_in_memory_count_by_their_values_and_not_by_where_their_media_lie():
    row = dataclasses.make_dataclass("Row", ["text"])
    for make in (row, lambda text: np.array([text], object), np.str_, lambda text: {text}, str.encode):
        assert digest_values([make("a" * 3)]) == digest_values([make("aaa")]) != digest_values([make("aab")])
    here, there = (opened(source=[{"image": f"/{top}/a.png", "question": "Q", "answer": "A"}]) for top in "ab")
    assert here.parts == there.parts and here.part_keys[0] != there.part_keys[0]
    assert digest_values(["/bin/ls"])[0] != digest_values(["/usr/bin/ls"])[0]


def test_an_object_is_read_whole_only_when_asked_and_only_without_a_version(caplog):
    named = opened(source=(rows := Lazy(source(400))), version=1)
    assert named.parts != opened(source=rows, version=2).parts and len(rows.fetched) < 100 and not caplog.text
    unnamed = opened(source=rows)
    assert len(rows.fetched) < 100
    assert named.starts_with(0, 400, unnamed.parts[0].digest) and "set the dataset's version" in caplog.text
    assert not opened(source=Lazy(source(401)), version=1).starts_with(0, 400, named.parts[0].digest)


def test_an_object_that_hangs_while_it_is_read_whole_names_the_row():
    class Stuck(Lazy):
        def __getitem__(self, number):
            return released.wait() if number == 77 else self.rows[number]

    released, settings = threading.Event(), LoaderConfig(micro_batch_size=1, workers=WorkerConfig(timeout=1))
    (dataset,) = Catalog(settings, Stuck(source(400))).datasets
    with pytest.raises(DataError, match="Reading the source, row 77 took over 1 s"):
        dataset.part_keys[0]
    released.set()


def rewrite_in_disguise(path, data):
    status = path.stat()
    assert len(data) == status.st_size
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the kernel's clock is coarse
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_rewrite_with_the_same_size_and_time_ends_a_run_and_a_new_run_has_the_new_rows(tmp_path):
    old = opened(write(tmp_path, {"a.jsonl": qa("a") + qa("bbb")}))
    rewrite_in_disguise(tmp_path / "a.jsonl", (qa("bbb") + qa("a")).encode())
    with pytest.raises(DataError, match="other rows, with the same size and time"):
        old.peek(1)
    assert answers(tmp_path) == ["bbb", "a"] and opened(tmp_path).parts != old.parts


@pytest.mark.parametrize("kind", ["a.jsonl", "a.tar", "a.parquet"])
def test_chmod_and_a_hard_link_do_not_end_a_run(tmp_path, kind):
    dataset = stored_as(kind, source(40), tmp_path)
    (tmp_path / kind).chmod(0o400)
    os.link(tmp_path / kind, tmp_path / "link")
    assert dataset.columns_of(dataset.peek(39))["answer"] == "A039"


def test_a_remote_parquet_file_counts_by_its_whole_footer_and_its_version():
    assert _by_footer(b"footer", '"' + "a" * 32 + '"') == "footer-a2242ad3-md5-d9f4c25aedc66427"
    assert _by_footer(b"footer", "Monday") == "footer-a2242ad3-d50853b3e7b82de8"
    data = parquet(source(600), row_group_size=1)
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") :]
    with web.serving(lambda request: data) as server:
        (part,) = opened(f"http://{server.host}/a.parquet").parts
    assert len(footer) > 64 << 10 and part[1:] == (600, _by_footer(footer, hashlib.md5(data).hexdigest()))


def test_parquet_is_the_same_after_an_upload_or_a_download_and_not_after_an_edit(tmp_path):
    plain = {"compression": "none", "write_statistics": False}  # so that an edit leaves the footer as it is
    data = parquet(source(40), **plain)
    local = opened(write(tmp_path, {"a.parquet": data}))
    with web.serving(lambda request: data) as server:
        remote = opened(f"http://{server.host}/a.parquet")
        (here,), (there,) = local.parts, remote.parts
        assert there.digest.startswith("footer-")
        assert remote.starts_with(0, 40, here.digest) and local.starts_with(0, 40, there.digest)
        data = data.replace(b"A022", b"A999")
        for edited in (opened(f"http://{server.host}/a.parquet"), opened(write(tmp_path, {"a.parquet": data}))):
            assert not edited.starts_with(0, 40, here.digest) and not edited.starts_with(0, 40, there.digest)
