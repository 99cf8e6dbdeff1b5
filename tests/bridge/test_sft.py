"""The recipe, run live."""

import bisect
import contextlib
import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mimo_bridge.sft.main import read_run
from mimo_loader import ConfigError, MimoLoader, MimoLoaderError
from support import loading, processors
from support.loading import rows
from support.ranks import ENVIRONMENT, TESTS, column, needs_megatron, read_log, sft
from support.sft_runs import PIPELINE, SMALL, assert_same_run, killed_run

pytestmark = needs_megatron
THREE_TWO = "--component images=dp=3 --component language=dp=2"


@pytest.fixture(scope="module")
def uninterrupted():
    return sft("--train-iters 24")  # past the end of the demo data's first epoch


def test_the_demos_loss_falls(uninterrupted):
    assert uninterrupted[-1]["loss"] < uninterrupted[0]["loss"] / 4


@pytest.mark.slow
def test_trying_the_heaviest_batch_changes_nothing_in_the_run(uninterrupted):
    assert sft("--train-iters 3 --try-heaviest-batch") == uninterrupted[:3]


@pytest.mark.slow
def test_the_shipped_mixture_learns_each_of_its_datasets():
    log = sft(f"--config {TESTS.parent}/configs/mixture.yaml --train-iters 6 --do-validation", key="iteration")
    trained = [i for record in log for i in record.get("sample_ids", ())]
    assert {bisect.bisect([48, 48 + 240], i) for i in trained} == {0, 1, 2}  # ids run through pages, photos and clips
    before, *_, after = (record["validation_loss_by_dataset"] for record in log if "validation_loss" in record)
    assert all(after[label] < 0.8 * before[label] for label in ("pages", "photos", "clips")), (before, after)


@pytest.mark.parametrize("order", ["cyclic", "single"])
@pytest.mark.slow
def test_scalable_dp_gives_the_losses_of_full_reads_on_vqa_rad(shared_data, order):
    flags = f"--dataset-path {shared_data}/vqa_rad --dataloader-type {order} --train-iters 10 --micro-batch-size 6"
    log = sft(f"{flags} --scalable-dp")
    assert len(log) == 10 and log == sft(f"{flags} --no-scalable-dp")


@pytest.mark.parametrize("dataset", [{"path": "*.jsonl", "split": "all"}, {"path": "{train,validation}.jsonl"}])
def test_validation_refuses_files_that_are_trained_on(tmp_path, dataset):
    from mimo_bridge.sft.options import TrainOptions
    from mimo_bridge.sft.validation import Validation

    def validation(path, **options):
        training = MimoLoader(loading.config(dataset={"path": f"{tmp_path}/{path}", **options}), loading.ONE)
        return Validation(training, TrainOptions(do_validation=True), contextlib.ExitStack())

    for split in ("train", "validation"):
        loading.write_jsonl(tmp_path, rows(6, [0]), f"{split}.jsonl")
    validation("*.jsonl")
    with pytest.raises(ConfigError, match=r"validation\.jsonl is of the validation split and is trained on"):
        validation(**dataset)


@pytest.mark.slow
def test_a_killed_run_resumes_under_other_layouts(tmp_path, uninterrupted):
    saved = killed_run("--train-iters 24", tmp_path / "run")
    assert 0 < saved < 20
    for job in (THREE_TWO, f"{PIPELINE} --micro-batch-size 4"):
        log = sft(f"{job} --global-batch-size 12 --train-iters 24 --load-checkpoint {tmp_path}/run")
        assert_same_run(log, uninterrupted[saved:])


@pytest.mark.slow
def test_a_killed_run_with_every_planning_feature_resumes_to_the_same_global_batches(tmp_path):
    source = rows(90)
    source[7]["answer"] = None
    paths = [loading.write_jsonl(tmp_path, part, f"{n}.jsonl") for n, part in enumerate((source, rows(40, start=100)))]
    datasets = [{"path": path, "weight": weight} for path, weight in zip(paths, (2, 1), strict=True)]
    values = {"dataset": datasets, "packing": "full", "balance": True, "on_bad_sample": "skip", "pack_window": 32}
    (tmp_path / "a.yaml").write_text(json.dumps({**values, "seq_length": 200, "global_batch_size": 12}))
    flags = f"--config {tmp_path}/a.yaml --micro-batch-size 6 --train-iters 14"
    saved = killed_run(flags, tmp_path / "run")
    log, expected = sft(f"{flags} {THREE_TWO} --load-checkpoint {tmp_path}/run"), sft(flags)[saved:]
    assert log and list(map(sorted, column(log, "sample_ids"))) == list(map(sorted, column(expected, "sample_ids")))
    assert column(log, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


@pytest.mark.slow
def test_a_full_dataset_run_resumes_from_tensor_parallel_weights(tmp_path, uninterrupted):
    flags = f"--micro-batch-size 12 --checkpoint-dir {tmp_path}"
    sft(f"{flags} --component images=dp=1 --component language=tp=2 --train-iters 17 --load-checkpoint")
    with pytest.raises(MimoLoaderError, match="already holds a checkpoint"):
        sft(f"{flags} {SMALL}")
    with pytest.raises(MimoLoaderError, match="seed: saved 1234, now 1"):
        sft(f"{flags} {SMALL} --load-checkpoint --seed 1")
    assert_same_run(sft(f"{flags} {SMALL} --train-full-dataset --load-checkpoint"), uninterrupted[17:20])
    assert sft(f"{flags} {SMALL} --train-full-dataset --load-checkpoint") == []
    (tmp_path / "iter_0000020" / "mimo_loader_state.json").unlink()
    with pytest.raises(MimoLoaderError, match="no loader state for iteration 20"):
        sft(f"{flags} {SMALL} --train-full-dataset --load-checkpoint")


def test_the_loss_is_the_mean_over_tokens_and_filler_has_no_weight(tmp_path):
    source = [{"question": "Q", "answer": answer} for answer in ("a" * 4, "b" * 94, "c")]
    train, held_out = (loading.write_jsonl(tmp_path, source[:n], f"{n}.jsonl") for n in (2, 3))
    flags = f"--dataset-path {train} --micro-batch-size 2 --train-iters 2 --do-validation --validation-path {held_out}"
    one, two = (sft(f"{flags} --component images=dp=1 --component language=dp={dp}", "iteration") for dp in (1, 2))
    assert len(one) == 4
    for first, second in zip(one, two, strict=True):
        key = "loss" if "loss" in first else "validation_loss"
        assert first[key] == pytest.approx(second[key], abs=1e-5)


@pytest.mark.slow
def test_in_batch_packing_leaves_the_losses_on_receipts_unchanged(tmp_path):
    def receipt(number, row):
        menu = [{"nm": f"item {i}", "price": str(i * number)} for i in range(number % 4 + 1)]
        return {"images": row["images"], "ground_truth": json.dumps({"gt_parse": {"menu": menu}})}

    path = loading.write_jsonl(tmp_path, [receipt(*pair) for pair in enumerate(rows(16, [1]))])
    flags = f"{PIPELINE} --dataset-name cord_v2 --dataset-path {path} --global-batch-size 8 --train-iters 4"
    assert_same_run(sft(f"{flags} --pack-sequences-in-batch"), sft(flags))


@pytest.mark.parametrize(("kind", "frozen"), [("qwen", "vision"), ("smolvlm", "llm")])
@pytest.mark.slow
def test_a_transformers_model_trains_and_is_saved_for_from_pretrained(tmp_path, kind, frozen):
    processor = processors.qwen() if kind == "qwen" else processors.small_smolvlm()
    before = getattr(processors, f"tiny_{kind}_model")(processor)
    for part in (processor, before):
        part.save_pretrained(tmp_path / "in")
    sft(f"{PIPELINE} --hf-model {tmp_path}/in --freeze-{frozen} --lr 0.01 --train-iters 2 --output-dir {tmp_path}/out")
    after = dict(AutoModelForImageTextToText.from_pretrained(tmp_path / "out").named_parameters())
    for name, weight in before.named_parameters():
        part = "connector" if "merger" in name or "connector" in name else "vision" if ".vis" in name else "llm"
        assert torch.equal(weight, after[name]) == (part == frozen), name
    assert AutoProcessor.from_pretrained(tmp_path / "out").chat_template == processor.chat_template


@pytest.fixture
def port():
    """Held without listening, so that torchrun can take it, and no other test is given it meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.slow
def test_two_torchrun_nodes_give_the_losses_of_one(tmp_path, uninterrupted, port):
    launcher = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank"
    recipe = f"-m mimo_bridge.sft.main --component images=dp=1 --component language=dp=2 --log-file {tmp_path}/log"
    commands = [
        f"{launcher} {node} --nproc-per-node {node + 1} {recipe} --micro-batch-size 12 --train-iters 4"
        for node in (0, 1)
    ]
    agents = [
        subprocess.Popen([sys.executable, *command.split()], env=os.environ | ENVIRONMENT) for command in commands
    ]
    assert [agent.wait(240) for agent in agents] == [0, 0]
    assert_same_run(read_log(tmp_path / "log"), uninterrupted[:4])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-full-dataset --train-iters 3", "keep one"),
        ("--micro-batch-size 8", "use 6 or 12"),
        ("--dataloader-type batch", "not supported"),
        ("--checkpoint-interval 3", "without --checkpoint-dir"),
        ("--component language=dp=2", "one encoder named"),
        ("--hf-model x --component images=dp=1 --component language=tp=2", "no TP or CP"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_rank_starts(flags, message):
    with pytest.raises(ConfigError, match=message):
        read_run(flags.split())


def test_flags_override_the_config_file(tmp_path):
    (tmp_path / "a.yaml").write_text("megatron_mimo_scalable_dp: true\ntrain: {train_iters: 5, lr: 1e-4}\n")
    flags = "--no-scalable-dp --train-full-dataset --no-data-sharding --dataset-subset s --set order.shuffle=megatron"
    run = read_run([*flags.split(), "--config", str(tmp_path / "a.yaml")])
    assert not run.config.scalable_dp and not run.config.order.data_sharding and run.config.order.shuffle == "megatron"
    assert (run.options.train_iters, run.options.lr, run.config.dataset.subset) == (None, 1e-4, "s")


def test_iterations_are_skipped_and_each_datasets_holdout_is_evaluated(tmp_path):
    paths = [loading.write_jsonl(tmp_path, rows(20, start=n), f"{n}.jsonl") for n in (0, 100)]
    blend = [{"path": p, "label": k, "holdout": h} for p, k, h in zip(paths, "ab", (0.1, 0.4), strict=True)]
    blend[0]["transform"] = "support.functions:reword"
    (tmp_path / "a.yaml").write_text(json.dumps({"dataset": blend, "micro_batch_size": 2}))
    log = sft(f"--config {tmp_path}/a.yaml {SMALL} --train-iters 4 --iterations-to-skip 2 --do-validation", "iteration")
    stream = [batch.sample_ids for batch in loading.read(loading.config(dataset=blend, micro_batch_size=2), count=4)]
    assert [record.get("sample_ids") for record in log[1:5]] == [stream[0], None, *stream[2:]] and log[2]["skipped"]
    tokens = [loading.read(loading.config(dataset=d, micro_batch_size=8), evaluation=True)[0] for d in blend]
    losses, weights = log[5]["validation_loss_by_dataset"], [batch.num_supervised_tokens for batch in tokens]
    mean = (losses["a"] * weights[0] + losses["b"] * weights[1]) / sum(weights)
    assert losses["a"] != losses["b"] and log[5]["validation_loss"] == pytest.approx(mean)


@pytest.mark.parametrize(("gpus", "expected"), [(2, ("spawn", "0,1")), (1, ("forkserver", ""))])
def test_ranks_are_forked_only_where_no_gpu_can_be_touched(monkeypatch, tmp_path, gpus, expected):
    """The count of GPUs is stood in for, on a host without nvidia-smi. tests/test_cuda.py runs beside a real one."""
    from mimo_bridge.sft.launch import launch

    def stop_at(method):
        raise InterruptedError(method, os.environ["CUDA_VISIBLE_DEVICES"])

    run = read_run(SMALL.split())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("multiprocessing.get_context", stop_at)
    environment = mock.patch.dict(os.environ, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="0,1")
    with environment, pytest.raises(InterruptedError) as stopped:
        launch(run)
    assert stopped.value.args == expected
