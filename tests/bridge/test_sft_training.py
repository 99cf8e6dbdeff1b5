"""The recipe's optimizer, adapters, logs and checkpoints."""

import json
import math

import pytest
import torch
from transformers import AutoModelForImageTextToText

from mimo_bridge.sft.main import read_run
from mimo_loader import ConfigError, MimoLoaderError, WorkerError
from support import loading
from support.loading import config, read, rows
from support.models import saved_model
from support.ranks import column, needs_megatron, sft
from support.sft_runs import PIPELINE, SMALL, assert_same_run

pytestmark = needs_megatron
COLOCATED = "--component images=dp=4,rank_offset=0 --component language=tp=2,dp=2,rank_offset=0"
RECIPE = "--lr 0.01 --lr-warmup-iters 2 --lr-decay-style cosine --min-lr 0.001 --weight-decay 0.5 --clip-grad 0.5"


def weights_of(folder):
    return dict(AutoModelForImageTextToText.from_pretrained(folder).named_parameters())


def test_schedule_decay_and_clipping_give_the_weights_of_a_plain_torch_loop(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, path = saved_model("bytes"), loading.write_jsonl(tmp_path, rows(24))
    outputs = f"--output-dir {tmp_path}/out --tensorboard-dir {tmp_path}/board"
    log = sft(f"{PIPELINE} {RECIPE} --hf-model {folder} --dataset-path {path} --train-iters 6 {outputs}")

    model = AutoModelForImageTextToText.from_pretrained(folder)
    groups = [
        {"params": [w for w in model.parameters() if (w.ndim > 1) == on], "weight_decay": on / 2} for on in (1, 0)
    ]
    optimizer, expected = torch.optim.AdamW(groups, 0.01), []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: done / 2 if done < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (done - 2) / 4))
    )
    for batch in read(config(path, micro_batch_size=4, batch_format="transformers")):
        model.zero_grad()
        (loss := model(**batch).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected.append([loss.item(), norm.item(), schedule.get_last_lr()[0]])
        optimizer.step()
        schedule.step()
    found = [[record[key] for key in ("loss", "grad_norm", "lr")] for record in log]
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
    assert min(norm for _, norm, _ in expected) > 0.5
    name = "model.language_model.layers.1.mlp.up_proj.weight"
    torch.testing.assert_close(weights_of(tmp_path / "out")[name], model.get_parameter(name), rtol=0, atol=1e-4)

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in board.Scalars("lm loss")] == pytest.approx(column(log, "loss"))
    assert [event.value for event in board.Scalars("loader/samples")] == [4, 8, 12, 16, 20, 24]


@pytest.mark.slow
def test_a_run_moves_to_colocated_ranks_and_back_and_keeps_its_global_batch(tmp_path, caplog):
    flags = f"{RECIPE} --lr-decay-iters 9 --checkpoint-dir {tmp_path} --load-checkpoint --checkpoint-interval 1"
    expected = sft(f"{RECIPE} --lr-decay-iters 9 --train-iters 9")
    log = sft(f"{flags} --train-iters 3") + sft(f"{flags} {COLOCATED} --train-iters 6 --recompute-granularity full")
    log += sft(f"{flags} --component images=pp=2,dp=1 --component language=dp=2 --train-iters 9 --most-recent-k 2")
    assert_same_run(log, expected)
    assert column(log, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["iter_0000008", "iter_0000009", "latest.json"]
    read_run(f"--load-checkpoint {tmp_path} --lr 0.5".split())
    assert "--lr was 0.01 before this resume, and is now 0.5." in caplog.text


@pytest.mark.slow
def test_a_run_goes_back_to_an_earlier_checkpoint_to_skip_an_iteration(tmp_path):
    flags, old, new = f"{SMALL} --micro-batch-size 2 --checkpoint-interval 1", tmp_path / "old", tmp_path / "new"
    first = sft(f"{flags} --train-iters 4 --checkpoint-dir {old}")
    flags += " --train-iters 4 --iterations-to-skip 3"
    with pytest.raises(WorkerError, match="has 3, which the checkpoint of iteration 4 has trained on"):
        sft(f"{flags} --checkpoint-dir {old} --load-checkpoint")
    second = sft(f"{flags} --checkpoint-dir {new} --load-checkpoint {old}/iter_0000001/")
    assert_same_run(second[:1], first[1:2])
    assert column(second, "sample_ids") == column(first[1::2], "sample_ids")
    assert column(sft(f"{flags} --checkpoint-dir {new} --load-checkpoint --train-iters 5"), "iteration") == [5]
    (old / "latest.json").unlink()
    with pytest.raises(WorkerError, match="already holds a checkpoint"):
        sft(f"{flags} --checkpoint-dir {old} --load-checkpoint {old}/iter_0000001")


@pytest.mark.slow
def test_the_tiny_model_learns_in_bfloat16():
    exact, narrow = (column(sft(f"{PIPELINE} --train-iters 4 {flag}"), "loss") for flag in ("", "--bf16"))
    assert narrow != exact and narrow == pytest.approx(exact, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "qwen3_5"])
def test_lora_resumes_under_another_layout_and_its_export_has_the_trained_loss(tmp_path, kind):
    folder, path = saved_model(kind), loading.write_jsonl(tmp_path, rows(8))
    flags = f"--hf-model {folder} --dataset-path {path} --micro-batch-size 4 --lr 0.01 --lora --lora-dim 4"
    saving = f"--checkpoint-dir {tmp_path}/run --load-checkpoint"
    expected = sft(f"{flags} {SMALL} --train-iters 4")
    assert_same_run(sft(f"{flags} {SMALL} {saving} --train-iters 2"), expected[:2])
    with pytest.raises(MimoLoaderError, match="written with --lora --lora-dim 4 --lora-alpha 32"):
        sft(f"{flags} {SMALL} {saving} --lora-alpha 8")
    ending = f"--train-iters 4 --do-validation --validation-path {path} --output-dir {tmp_path}/out"
    log = sft(f"{flags} {PIPELINE} {saving} {ending}", "iteration")
    assert_same_run(log[1:3], expected[2:])

    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    batch = read(config(path, processor=folder, micro_batch_size=8, batch_format="transformers"))[0]
    assert merged(**batch).loss.item() == pytest.approx(log[-1]["validation_loss"], abs=1e-4)
    changes = {name: own - merged.get_parameter(name) for name, own in weights_of(folder).items()}
    assert torch.linalg.matrix_rank(changes["model.language_model.layers.1.mlp.up_proj.weight"], atol=1e-5) == 4
    assert not changes["model.language_model.embed_tokens.weight"].any()
    assert all(change.any() for name, change in changes.items() if "merger" in name)


def test_the_jobs_stats_count_each_dropped_sample_once():
    from mimo_bridge.sft.report import job_stats

    source = [{"question": "Q", "answer": "a" * length} for length in (1, 99, 1, 1, 99, 1)]
    settings, by_rank = config(dataset={"overlong": "drop"}, seq_length=50), []
    for rank in range(5):
        with loading.MimoLoader(settings, loading.layout(), rank, source=source) as loader:
            list(loader)
            by_rank.append(loader.stats())
    assert [job_stats(loader, by_rank)[name] for name in ("samples", "dropped", "skips")] == [4, 2, 0]


@pytest.mark.parametrize("version", [1, 2])
def test_a_resume_keeps_the_global_batch_size_unless_a_flag_changes_it(tmp_path, version):
    with loading.MimoLoader(config(micro_batch_size=4), loading.ONE, source=rows(12, [0])) as loader:
        loading.take(loader, 2)
        for iteration in (2, 3):
            loader.save_state(tmp_path, iteration)

    def sizes(flags, iteration=2):
        recorded = {"micro_batch_size": 4, "global_batch_size": 4} if version == 2 else {}
        summary = {"version": version, "iteration": iteration, "files": [], **recorded}
        (tmp_path / "latest.json").write_text(json.dumps(summary))
        resumed = read_run(f"{flags} --load-checkpoint {tmp_path}".split()).config
        return resumed.micro_batch_size, resumed.global_batch_size

    seven = "--component images=dp=1 --component language=dp=7"
    assert sizes(SMALL) == (2, 4)
    assert sizes("--component images=dp=4 --component language=dp=1") == (4, 4)
    assert sizes(f"{SMALL} --micro-batch-size 1") == (1, 4)
    assert sizes(f"{seven} --global-batch-size 28") == (14, 28)
    assert sizes(f"{seven} --train-iters 0") == (14, None)  # an export
    with pytest.raises(ConfigError, match=r"DP sizes, 7, does not divide 4.*--global-batch-size"):
        sizes(seven)
    with pytest.raises(ConfigError, match="micro_batch_size=3 does not divide 4"):
        sizes(f"{SMALL} --micro-batch-size 3")
    if version == 1:  # 8 samples in 3 iterations
        with pytest.raises(ConfigError, match="has had several"):
            sizes(SMALL, 3)
        assert sizes(f"{SMALL} --global-batch-size 4", 3) == (2, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-lr 0.001", "pass --lr-decay-style"),
        ("--min-lr 1 --lr-decay-style linear", "above the rate"),
        ("--lr-decay-style WSD", "cosine"),
        ("--lora", "without --hf-model"),
        ("--most-recent-k 2", "without --checkpoint-dir"),
        ("--hf-model x --component images=pp=2 --component language=dp=1", "one stage"),
    ],
)
def test_training_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        read_run(flags.split())


@pytest.mark.slow
def test_a_run_goes_on_with_appended_rows_once_they_are_accepted(tmp_path):
    path = loading.write_jsonl(tmp_path, loading.rows(24, [1]))
    flags = f"{SMALL} --dataset-path {path} --micro-batch-size 6 --checkpoint-dir {tmp_path}/run --load-checkpoint"
    served = sft(f"{flags} --train-iters 2")
    loading.write_jsonl(tmp_path, loading.rows(36, [1]))
    served += sft(f"{flags} --train-iters 3 --accept-changes") + sft(f"{flags} --train-iters 6")
    assert sorted(loading.flat(column(served, "sample_ids"))) == list(range(36))
