"""Reasoning chats that have several rows each, and so unequally many on the ranks."""

import contextlib
import dataclasses
import io
import warnings

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from mimo_loader import OrderConfig
from mimo_loader.trainers.transformers import MimoTrainer
from support import frameworks, loading, processors
from support.models import saved_model
from support.ranks import on_ranks

ANSWERS = [3, 2, 1, 1, 1, 1, 2, 3, 2]  # in each chat; the last micro-batch leaves a rank with only filler


def chats():
    for number, row in enumerate(loading.rows(len(ANSWERS), (1, 0, 0, 0, 2))):
        turns = []
        for turn in range(ANSWERS[number]):
            turns.append({"role": "user", "content": "<image>" * len(row["images"]) * (turn == 0) + row["question"]})
            turns.append({"role": "assistant", "reasoning_content": "Hm. " * (turn + 1), "content": row["answer"]})
        yield {"images": row["images"], "messages": turns}


def launch(rank, settings, folder):
    frameworks.as_under_torchrun(rank)
    warnings.simplefilter("ignore")
    model = AutoModelForImageTextToText.from_pretrained(folder / "model")
    plain = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    args = TrainingArguments(folder, use_cpu=True, report_to=[], include_for_metrics=["inputs"], **plain)

    def counts(seen):
        is_learnt = seen.label_ids != -100
        agree = (seen.inputs[is_learnt] == seen.label_ids[is_learnt]).all()
        return {"rows": len(seen.predictions), "tokens": is_learnt.sum(), "agree": agree}

    trainer = MimoTrainer(model, args, train_dataset=settings, eval_dataset=settings, compute_metrics=counts)
    with contextlib.redirect_stdout(io.StringIO()):
        return trainer.train().training_loss, trainer.evaluate(), frameworks.flat(model)


@pytest.mark.slow
def test_two_ranks_train_and_evaluate_on_them_as_one_process_does(tmp_path):
    processor = AutoProcessor.from_pretrained(saved_model("bytes"))
    processor.chat_template = processors.trl_template("qwen3_5_think")
    model = AutoModelForImageTextToText.from_pretrained(saved_model("bytes"))
    for part in (processor, model):
        part.save_pretrained(tmp_path / "model")
    options = {"processor": str(tmp_path / "model"), "order": OrderConfig(dataloader_type="single")}
    settings = loading.config(loading.write_jsonl(tmp_path, chats()), micro_batch_size=4, global_batch_size=8, **options)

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
