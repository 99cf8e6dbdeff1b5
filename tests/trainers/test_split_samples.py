"""Reasoning chats that have several rows each, and so unequally many on the ranks."""

import contextlib
import dataclasses
import io
import warnings

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from mimo_loader import DatasetConfig, OrderConfig
from mimo_loader.trainers.transformers import MimoTrainer
from support import frameworks, loading, processors
from support.models import saved_model
from support.plain_training import check, plain_loop
from support.ranks import on_ranks

pytestmark = pytest.mark.slow
ANSWERS = [3, 2, 1, 1, 1, 1, 2, 3, 2]  # in each chat; the last micro-batch leaves a rank with only filler


def chats(count):
    for number, row in enumerate(loading.rows(count, (1, 0, 0, 0, 2))):
        turns = []
        for turn in range(ANSWERS[number % len(ANSWERS)]):
            turns.append({"role": "user", "content": "<image>" * len(row["images"]) * (turn == 0) + row["question"]})
            turns.append({"role": "assistant", "reasoning_content": "Hm. " * (turn + 1), "content": row["answer"]})
        yield {"images": row["images"], "messages": turns}


def launch(rank, settings, folder):
    frameworks.as_under_torchrun(rank)
    warnings.simplefilter("ignore")
    model = AutoModelForImageTextToText.from_pretrained(settings.processor)
    plain = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 1, "logging_steps": 1}
    args = TrainingArguments(folder, use_cpu=True, report_to=[], include_for_metrics=["inputs"], **plain)

    def counts(seen):
        is_learnt = seen.label_ids != -100
        agree = (seen.inputs[is_learnt] == seen.label_ids[is_learnt]).all()
        return {"rows": len(seen.predictions), "tokens": is_learnt.sum(), "agree": agree}

    trainer = MimoTrainer(model, args, train_dataset=settings, eval_dataset=settings, compute_metrics=counts)
    with contextlib.redirect_stdout(io.StringIO()):
        return trainer.train().training_loss, trainer.evaluate(), frameworks.flat(model)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, processor = tmp_path_factory.mktemp("model"), AutoProcessor.from_pretrained(saved_model("bytes"))
    processor.chat_template = processors.trl_template("qwen3_5_think")
    for part in (processor, AutoModelForImageTextToText.from_pretrained(saved_model("bytes"))):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(thinker, tmp_path_factory):
    path = loading.write_jsonl(tmp_path_factory.mktemp("chats"), chats(48))
    dataset = DatasetConfig(path=path, holdout=0.15, holdout_by="row_number")
    settings = loading.config(dataset=dataset, processor=thinker, global_batch_size=12)
    return settings, plain_loop(settings)


@pytest.mark.parametrize(
    "framework",
    ["lightning", pytest.param("trl", marks=pytest.mark.skipif(not frameworks.has_trl(), reason="needs TRL"))],
)
def test_a_run_on_two_ranks_equals_one_process(framework, run, tmp_path):
    check([on_ranks(2, frameworks.run, framework, run[0], str(tmp_path))], run[1])


def test_trainer_has_the_loss_of_one_process_and_its_metrics_get_each_row_once(thinker, tmp_path):
    model, path = AutoModelForImageTextToText.from_pretrained(thinker), loading.write_jsonl(tmp_path, chats(9))
    options = {"processor": thinker, "order": OrderConfig(dataloader_type="single")}
    settings = loading.config(path, micro_batch_size=4, global_batch_size=8, **options)

    def whole(size, **options):
        sizes = {"micro_batch_size": size, "global_batch_size": size}
        return loading.read(dataclasses.replace(settings, batch_format="transformers", **sizes), **options)[0]

    (loss := model(**whole(8)).loss).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    held_out = whole(9, evaluation=True)
    expected = {"loss": model(**held_out).loss.item(), "rows": sum(ANSWERS), "tokens": held_out.num_supervised_tokens}
    for trained, metrics, weights in on_ranks(2, launch, settings, tmp_path):
        assert trained == pytest.approx(loss.item(), abs=1e-4) and metrics["eval_agree"]
        assert {name: metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
        torch.testing.assert_close(weights, frameworks.flat(model), atol=1e-5, rtol=0)
