"""Filter results, holdout groups and measures are kept by part."""

import dataclasses
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from mimo_loader import ConfigError, DataError
from mimo_loader.chat_source.source import ChatSource
from mimo_loader.cli.main import main
from mimo_loader.index import chunks
from mimo_loader.index.build import find_indexes
from mimo_loader.index.scan import ScanTask
from mimo_loader.index.selection import SelectTask
from mimo_loader.index.store import Index
from support.loading import config, picture, rows, write_jsonl

CHOSEN = {"filter": {"lang": {"not": "fr"}}, "holdout": 0.3}


@pytest.fixture
def scanned(monkeypatch):
    """Counts the rows of tasks, by their question and file."""
    counts = Counter()

    def counting(run):
        def counted(task, source, progress):
            name = Path(source.locate(task.sample_ids[0]).file).stem
            counts[getattr(task, "question", "index"), name] += len(task.sample_ids)
            return run(task, source, progress)

        return counted

    for kind in (ScanTask, SelectTask):
        monkeypatch.setattr(kind, "run", counting(kind.run))
    return counts


def shard(folder, name, start, count=12, images=(1, 0, 2), **changes):
    source = [{**row, "lang": ["en", "de", "fr"][n % 3]} for n, row in enumerate(rows(count, images, start=start))]
    source[1] |= changes
    return write_jsonl(folder / "data", source, f"{name}.jsonl")


def settings_in(folder, cache="cache", **dataset):
    dataset = {"path": folder / "data" / "*.jsonl", **dataset}
    return config(dataset=dataset, cache_dir=folder / cache, use_index=True, on_bad_sample="skip")


def built(settings):
    """The selection's lists, and the bytes of the index's files."""
    planner = ChatSource(settings).planner
    files = {path.name: path.read_bytes() for path in planner.indexes[0].folder.iterdir()}
    return [own.tolist() for own in planner.selections[0] or ()], files


def of_all_three(name, count):
    return {(question, name): count for question in ("filter", "holdout", "index")}


def test_a_new_a_changed_or_a_lost_shard_costs_its_own_rows_and_gives_what_a_cold_start_does(tmp_path, scanned):
    first, _ = shard(tmp_path, "b", 0), shard(tmp_path, "d", 20, answer="")
    built(settings_in(tmp_path, **CHOSEN))
    changes = [
        (lambda: shard(tmp_path, "c", 40, 300, [0]), of_all_three("c", 300)),
        (lambda: shard(tmp_path, "b", 0, 13, lang="fr"), of_all_three("b", 13)),
        (lambda: os.remove(first), {}),
    ]
    for number, (change, cost) in enumerate(changes):
        change()
        scanned.clear()
        found = built(settings_in(tmp_path, **CHOSEN))
        assert scanned == cost
        assert found == built(settings_in(tmp_path, f"cold {number}", **CHOSEN))
        assert json.loads(found[1]["index.json"])["examples"]["no answer"].startswith(
            f"{tmp_path}/data/d.jsonl, row 1:"
        )


def test_shards_give_the_index_that_one_file_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_JOINED_AT_ONCE", 2)
    paths = [shard(tmp_path, name, 20 * number) for number, name in enumerate("abcde")]
    (tmp_path / "data" / "all.json").write_text("".join(Path(path).read_text() for path in paths))
    dataset = {**CHOSEN, "split": "train[5:30]+train[50:]"}
    assert built(settings_in(tmp_path, **dataset)) == built(
        settings_in(tmp_path, **dataset, path=tmp_path / "data" / "all.json")
    )


def test_a_slice_that_moves_with_a_new_shard_gets_its_own_rows(tmp_path):
    shard(tmp_path, "a", 0, 30)
    built(settings_in(tmp_path, **CHOSEN, split="train[:50%]"))
    shard(tmp_path, "b", 30)
    assert built(settings_in(tmp_path, **CHOSEN, split="train[:50%]")) == built(
        settings_in(tmp_path, "cold", **CHOSEN, split="train[:50%]")
    )


def test_a_warm_start_looks_at_no_parts_results(tmp_path, monkeypatch):
    shard(tmp_path, "a", 0), shard(tmp_path, "b", 20)
    expected = built(settings_in(tmp_path, **CHOSEN))
    monkeypatch.setattr(chunks.Scanner, "scan", None)
    assert built(settings_in(tmp_path, **CHOSEN)) == expected


def test_another_share_or_seed_reads_no_row_again(tmp_path, scanned):
    shard(tmp_path, "a", 0, 30)
    first = built(settings_in(tmp_path, holdout=0.3))
    scanned.clear()
    assert built(settings_in(tmp_path, holdout=0.5, holdout_seed=1)) != first and not scanned


def test_a_filters_columns_and_values_are_checked_across_old_and_new_shards(tmp_path):
    first, _ = shard(tmp_path, "a", 0, grade="rare"), shard(tmp_path, "b", 20, grade="Rare")
    settings = settings_in(tmp_path, filter={"grade": {"not": "rare"}})
    built(settings)
    shard(tmp_path, "c", 40)
    assert len(built(settings)[0][0]) == 35
    os.remove(first)
    with pytest.raises(ConfigError, match="Did you mean 'Rare'"):
        built(settings)
    os.remove(tmp_path / "data" / "b.jsonl")
    with pytest.raises(ConfigError, match="'grade', which no row"):
        built(settings)


def test_a_schema_function_without_a_version_has_only_the_shards_measured_whose_results_differ(tmp_path, scanned):
    shard(tmp_path, "a", 0), shard(tmp_path, "b", 20)
    built(settings_in(tmp_path, schema=lambda row: row))
    scanned.clear()
    built(settings_in(tmp_path, schema=lambda row: {**row, "answer": row["answer"].replace("25", "twenty-five")}))
    assert scanned == {("index", "b"): 12}


@pytest.mark.parametrize(
    ("harm", "again"),
    [(lambda data: data[:-3], 88), (lambda data: data[:-9] + bytes(9), 88), (lambda data: b"x" + data[1:], 600)],
)
def test_damaged_results_are_made_again_and_then_kept(tmp_path, scanned, caplog, harm, again):
    shard(tmp_path, "a", 0, 600, [0])
    built(settings_in(tmp_path))
    [path] = tmp_path.glob("cache/parts/*/*")
    path.write_bytes(harm(path.read_bytes()))
    for name, cost in (("b", {("index", "a"): again}), ("c", {})):
        shard(tmp_path, name, 0)
        scanned.clear()
        found = built(settings_in(tmp_path))
        assert scanned == cost | {("index", name): 12}
    assert found == built(settings_in(tmp_path, "cold")) and caplog.text.count("is damaged from byte") == 1


def test_a_filter_that_was_stopped_goes_on(tmp_path, scanned):
    def fails_in_b(row):
        return "Question 25?" not in row["question"] or (tmp_path / "mended").read_text()

    shard(tmp_path, "a", 0), shard(tmp_path, "b", 20)
    settings = dataclasses.replace(settings_in(tmp_path, filter=f"{__name__}:keep", version=1), use_index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "keep", fails_in_b)
        with pytest.raises(DataError, match=r"b\.jsonl, row 5"):
            ChatSource(settings).entries(False)
        (tmp_path / "mended").write_text("yes")
        scanned.clear()
        assert len(ChatSource(settings).entries(False)[0]) == 24 and scanned == {("filter", "b"): 12}


def test_rebuild_uses_no_earlier_result_and_leaves_none(tmp_path, scanned):
    shard(tmp_path, "a", 0)
    image = tmp_path / "data" / "a.jsonl-0-0.png"
    image.rename(tmp_path / "away")
    settings_in(tmp_path, **CHOSEN).to_yaml(tmp_path / "a.yaml")
    command = ["index", "--config", str(tmp_path / "a.yaml")]
    assert not main(command)
    (tmp_path / "away").rename(image)
    scanned.clear()
    assert not main([*command, "--rebuild"]) and scanned == of_all_three("a", 12)
    shard(tmp_path, "b", 20)
    assert built(settings_in(tmp_path, **CHOSEN)) == built(settings_in(tmp_path, "cold", **CHOSEN))


def test_rebuild_keeps_the_index_that_it_replaces_if_that_is_whole_and_differs(tmp_path):
    shard(tmp_path, "a", 0)
    settings_in(tmp_path).to_yaml(tmp_path / "a.yaml")
    source = ChatSource(settings_in(tmp_path))
    earlier = source.planner.indexes[0]

    def indexes_after_rebuilding():
        assert not main(["index", "--rebuild", "--config", str(tmp_path / "a.yaml")])
        return len(list(tmp_path.glob("cache/index/*/index.json")))

    assert indexes_after_rebuilding() == 1
    picture(0, 400, 400).save(tmp_path / "data" / "a.jsonl-0-0.png")
    assert indexes_after_rebuilding() == 2
    [found] = find_indexes(source.reader.catalog.cache, earlier.summary.tokens_digest, 12)
    assert found.tokens.tolist() == earlier.tokens.tolist() != Index(earlier.folder).tokens.tolist()
    (earlier.folder / "index.json").write_text("{")
    assert indexes_after_rebuilding() == 2


def test_a_file_that_is_rewritten_with_its_size_and_time_gets_the_new_result(tmp_path):
    path = Path(shard(tmp_path, "a", 0))
    assert 0 in built(settings_in(tmp_path, **CHOSEN))[0][0]
    before = path.stat()
    path.write_text(path.read_text().replace('"en"', '"fr"', 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert 0 not in built(settings_in(tmp_path, **CHOSEN))[0][0]
