"""What `check` says of each dataset, against what a loader serves."""

from collections import Counter

import numpy as np
import pytest

from mimo_loader import ConfigError, MimoLoader
from mimo_loader.cli import copies, shares
from support.loading import ONE, TEXT, config, encoded, picture, rows, take, write_jsonl

SHORT = {"seq_length": 200, "on_bad_sample": "skip"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """The first has a bad, an overlong and an undecodable row. The second's rows are longer."""
    first, folder = rows(20, (0, 0, 1), (56, 56)), tmp_path_factory.mktemp("blend")
    first[1]["answer"], first[3]["answer"] = None, "a" * 300
    first[4]["images"] = [encoded(picture(0, 112, 112), "JPEG")[:-200]]
    second = [{**row, "answer": "b" * (60 + 3 * n), "odd": n % 2} for n, row in enumerate(rows(26, TEXT))]
    return write_jsonl(folder, first, "a.jsonl"), write_jsonl(folder, second, "b.jsonl")


@pytest.fixture
def check(command, tmp_path):
    def run(settings, flags="--json", more=""):
        settings.to_yaml(path := tmp_path / "a.yaml")
        path.write_text(path.read_text() + more)
        return command(f"check --config {path} {flags}")[1]

    return run


def blend(paths, first, second, **options):
    datasets = [
        {"path": paths[0], "label": "a", **first},
        {"path": paths[1], "label": "b", "ignore": ["odd"], **second},
    ]
    return config(dataset=datasets, **SHORT | options)


def served(settings, batches):
    with MimoLoader(settings, ONE, 0) as loader:
        take(loader, batches)
        stats = loader.stats()
    return [(stats["datasets"][label]["tokens"], own["passes"]) for label, own in stats["run"].items()]


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ({"overlong": "drop"}, {}, {"exclude_samples": [0, 22]}),
        ({"weight": 1, "weight_schedule": {30: 9}, "overlong": "truncate"}, {"weight": 3}, {"use_index": True}),
        ({"repeats": 2.5}, {"filter": {"odd": 1}, "holdout": 0.25}, {"balance": True}),
        ({"weight": 1}, {"weight": 1}, {"blend_by": "tokens", "packing": "full", "pack_window": 8}),
        ({"weight": 1}, {"weight": 2}, {"order": {"shuffle": "block", "block_size": 4}, "verify_index": True}),
    ],
    ids=["dropped and excluded", "a schedule", "repeats and a holdout", "packs by tokens", "block order"],
)
def test_a_runs_tokens_and_passes_are_those_that_a_loader_serves(paths, check, first, second, options):
    settings = blend(paths, first, second, global_batch_size=12, **options)
    report = check(settings, "--train-iters 7 --json")
    assert [(own["run"]["tokens"], own["run"]["passes"]) for own in report["datasets"]] == served(settings, 14)
    assert not report["run"]["estimated"] and (report["run"]["unit"] == "packs") == ("packing" in options)


def test_an_epochs_shares_and_the_tokens_of_a_pass_are_those_that_a_loader_serves(paths, check):
    settings = blend(paths, {"repeats": 2}, {"holdout": 0.25, "holdout_by": "row_number"}, micro_batch_size=1)
    with MimoLoader(settings, ONE, 0) as loader:
        list(loader)
        stats = loader.stats()
    a, b = check(settings)["datasets"]
    assert a["epoch"]["token_share"] == stats["datasets"]["a"]["tokens"] / stats["tokens"]
    assert (a["epoch"]["passes"], b["epoch"]["passes"], a["run"], b["held_out"]) == (2, 1, None, 6)
    assert 2 * a["media_tokens"] == stats["media_tokens"] and b["text_tokens"] == stats["datasets"]["b"]["tokens"]
    assert (a["bad"]["sample_ids"], a["overlong"]["sample_ids"], b["bad"]["count"]) == ([1, 3, 4], [3], 0)


def test_a_long_packed_run_is_estimated_under_each_set_of_weights(paths, check, monkeypatch):
    settings = blend(paths, {"weight": 9, "weight_schedule": {3000: 0.1}}, {"weight": 1}, packing="full")
    exact = check(settings, "--train-iters 700 --json")
    monkeypatch.setattr(shares, "_PACKED", 500)
    rough = check(settings, "--train-iters 700 --json")
    assert (exact["run"]["estimated"], rough["run"]["estimated"]) == (False, True)
    for found, due in zip(rough["datasets"], exact["datasets"], strict=True):
        assert found["run"]["passes"] == pytest.approx(due["run"]["passes"], rel=0.03)


@pytest.mark.parametrize(
    ("train", "flags", "iterations"),
    [
        ("{train_iters: 9}", "", 9),
        ("{train_iters: 9}", "--train-full-dataset", 4),
        ("{train_full_dataset: true}", "--train-iters 2", 2),
        ("{lr: 0.1}", "", 40),
    ],
)
def test_the_runs_length_is_a_flags_or_else_the_train_sections(paths, check, train, flags, iterations):
    report = check(config(paths[1]), f"{flags} --json", f"train: {train}")
    assert report["run"]["iterations"] == iterations and bool(report["assumed"]) == (iterations == 40)
    assert report["datasets"][0]["run"]["passes"] == pytest.approx(iterations * 6 / 26)


def test_a_run_that_cannot_be_is_explained_beside_the_scan(paths, command):
    status, text = command(f"check --dataset-path {paths[1]} --num-workers 0 --dataloader-type single --train-iters 3")
    assert status == 1 and "26 rows: 0 bad" in text and "ends at iteration 2" in text and "of 12 is assumed" in text
    with pytest.raises(ConfigError, match="train_iters"):
        command("check --train-iters -1")


def test_a_copy_has_the_same_tokens_and_the_same_pixels(tmp_path, check):
    def row(seed, answer="A", **options):
        return {"question": "Q", "answer": answer, "images": [encoded(picture(seed, 56, 56), **options)]}

    long = [row(0, "a" * 300 + end) for end in "xy"]
    first = [row(0), row(1), row(0, compress_level=0), row(0, "B"), row(0), *long]
    both = write_jsonl(tmp_path, first, "a.jsonl"), write_jsonl(tmp_path, [row(2), row(1), row(1)], "b.jsonl")
    settings = blend(both, {"overlong": "drop"}, {"label": "b\x1b[2J"})
    a, b = check(settings)["datasets"]
    assert a["copies"] == {"count": 2, "sample_ids": [2, 4], "same_as": [0, 0]} and b["copies"]["sample_ids"] == [9]
    assert [(own["shared"]["sample_ids"], own["shared"]["same_as"]) for own in (a, b)] == [([1], [8]), ([8], [1])]
    assert "a: 2 = 0, 4 = 0" in (text := check(settings, "")) and "\x1b" not in text


def test_copies_are_found_across_what_has_gone_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BUFFERED", 500)
    digests = (np.random.default_rng(0).integers(1500, size=6000) * 0x1234567890123).tolist()
    finder = copies.Copies(tmp_path, [0, 4000])
    for start in range(0, 6000, 100):
        finder.add(dict(enumerate(digests[start : start + 100], start)))
    finder.finish()
    found, repeats = finder.within.of(0), [n for n in range(4000) if digests.index(digests[n]) < n]
    assert (found["count"], found["sample_ids"]) == (len(repeats), repeats[:1000])
    assert all(b < a and digests[a] == digests[b] for a, b in zip(found["sample_ids"], found["same_as"], strict=True))
    assert finder.shared.of(1)["count"] == len(Counter(digests[:4000]) & Counter(digests[4000:]))


def test_a_large_blend_shows_the_datasets_that_stand_out(tmp_path, check):
    sources = [rows(2, TEXT, start=2 * n) + [{"question": "Q", "answer": None}] * (n == 17) for n in range(40)]
    datasets = [{"path": write_jsonl(tmp_path, own, f"{n}.jsonl"), "label": f"set{n}"} for n, own in enumerate(sources)]
    lines = check(config(dataset=datasets), "").splitlines()
    assert len(lines) < 35 and any(line.endswith("set17") for line in lines) and "others; see --json" in "".join(lines)
