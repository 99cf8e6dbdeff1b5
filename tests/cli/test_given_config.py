"""The commands describe the config that they are given, and make up neither data nor a layout."""

import re

import pytest

from mimo_loader import ConfigError, MimoLoader
from mimo_loader.cli import demo
from support.loading import TEXT, config, layout, read, rows, take, write_jsonl


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_samples": [3, 4, 5]},
        {"order": {"shuffle": "block", "block_size": 4}},
        {"packing": "full", "balance": True, "global_batch_size": 12},
    ],
    ids=str,
)
def test_plan_shows_the_ids_that_each_rank_is_served_first(command, tmp_path, options):
    long = [{"question": "Q", "answer": "a" * (400 if n % 4 else 4)} for n in range(8)]
    datasets = [
        {"path": write_jsonl(tmp_path, rows(60, (0, 1), (56, 56))), "weight": 2},
        {"path": write_jsonl(tmp_path, long, "b.jsonl"), "weight": 1, "overlong": "drop"},
    ]
    settings = config(dataset=datasets, seq_length=200, **options)
    settings.to_yaml(tmp_path / "a.yaml")
    plan = command(f"plan --config {tmp_path}/a.yaml --component images=dp=2 --component language=dp=3 --json")[1]
    served = [read(settings, layout(), rank, 1)[0].sample_ids for rank in range(5)]
    assert [rank["sample_ids"] for rank in plan["ranks"]] == served and plan["num_samples"] == 68


def test_plan_leaves_out_what_it_was_not_given(command, tmp_path):
    assert command("plan --component language=dp=2 --json")[1]["sample_ids"] is None
    line = f"plan --dataset-path {write_jsonl(tmp_path, rows(9, TEXT))} --micro-batch-size 8"
    text = command(line)[1]
    assert "No layout is given" in text and "9 rows" in text and "images" not in text
    assert "No layout is given, and Megatron's order depends on it" in command(f"{line} --shuffle megatron")[1]
    with pytest.raises(ConfigError, match="--num-samples 30 stands for data"):
        command(f"{line} --num-samples 30")


@pytest.mark.parametrize(
    "name", ["plan", "dry-run --steps 1", "check", "index", "describe --sample-ids 1", "preview --step 1"]
)
def test_without_a_layout_no_command_refuses_a_batch_of_8_or_clips(command, tmp_path, monkeypatch, name):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    data = f"--dataset-path {demo.mixed_dataset(None)} --dataset-split validation --num-workers 0"
    assert command(f"{name} {data} --micro-batch-size 8")[0] == 0
    assert all("Bad sample" not in page.read_text() for page in tmp_path.glob("*.html"))


def test_a_saved_state_gives_the_order_that_a_layout_began(command, tmp_path):
    settings = config(write_jsonl(tmp_path, rows(30, TEXT)), order={"shuffle": "megatron"})
    settings.to_yaml(tmp_path / "a.yaml")
    with MimoLoader(settings, layout(1, 3), 0) as loader:
        trained = take(loader, 3)[1].sample_ids
        loader.save_state(tmp_path, 3)
    command(f"preview --config {tmp_path}/a.yaml --step 2 --checkpoint-dir {tmp_path} --output {tmp_path}/p.html")
    assert list(map(int, re.findall(r"Sample (\d+)", (tmp_path / "p.html").read_text()))) == trained


def test_check_takes_the_processor_of_the_runs_model(command, tmp_path):
    data = f"--dataset-path {write_jsonl(tmp_path, rows(2, TEXT))} --num-workers 0"
    with pytest.raises(ConfigError, match="no-such-model"):
        command(f"check {data} --set train.hf_model={tmp_path}/no-such-model")


def test_preview_shows_every_dataset_under_its_label(command, tmp_path):
    sizes = {"<large>": 200, **{f"small{n}": 1 for n in range(13)}}
    paths = {size: write_jsonl(tmp_path, rows(size, TEXT), f"{size}.jsonl") for size in (1, 200)}
    config(dataset=[{"path": paths[size], "label": label} for label, size in sizes.items()]).to_yaml(
        tmp_path / "a.yaml"
    )

    def labels(flags):
        command(f"preview --config {tmp_path}/a.yaml --output {tmp_path}/p.html {flags}")
        return re.findall(r"Sample \d+ of (\S+)", (tmp_path / "p.html").read_text())

    assert labels("") == ["&lt;large&gt;", *list(sizes)[1:]] and labels("--count 20").count("&lt;large&gt;") == 7
