"""Fine-tunes the real SmolVLM at <2,3> on VQA-RAD, and compares its losses with the unsplit model's."""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import common
from mimo_bridge.sft.launch import launch
from mimo_bridge.sft.main import read_run
from support import models, oracles, processors, ranks


def vqa_rad(folder):
    """Its training rows, and 24 of its test rows."""
    train, test = [], []
    for row in json.loads(Path(folder, "vqa_rad.json").read_text()):
        own = {"image": f"{folder}/images/{row['image_name']}", "question": row["question"], "answer": row["answer"]}
        (test if row["phrase_type"].startswith("test") else train).append(own)
    return train, test[::18][:24]


def unsplit_loss(name, rows):
    """Mean loss over the answers' tokens, with nothing of the loader's."""
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    chats = [oracles.chat(row["question"], row["answer"], [Image.open(row["image"])]) for row in rows]
    batch = oracles.stock_batch(processor, chats)
    with torch.no_grad():
        return model(**batch, labels=oracles.stock_labels(processor, batch, "Assistant:", "<end_of_utterance>")).loss


def chart(steps, checks, args):
    picture, axes = common.figure(figsize=(6, 3))
    axes.plot(
        ranks.column(steps, "iteration"), ranks.column(steps, "loss"), color=common.OTHERS, label="training batch"
    )
    points = ranks.column(checks, "iteration"), ranks.column(checks, "validation_loss")
    axes.plot(*points, "o-", color=common.OURS, label="24 held-out rows")
    axes.set(xlabel="iteration", ylabel="loss", title="SmolVLM-256M on VQA-RAD at <2,3>", xticks=points[0], ylim=0)
    axes.legend(frameon=False)
    common.save_figure(picture, "finetune", args)


def main(args, folder):
    if args.tiny:
        model, iterations = models.saved_model("idefics3"), 2
        train = held_out = common.photographs(folder, 6, tiny=True)
    else:
        model, iterations = processors.SMOLVLM, 20
        train, held_out = vqa_rad(args.data or sys.exit("Pass VQA-RAD's folder as --data, or try --tiny."))
    flags = f"""--hf-model {model} --processor-kwargs do_image_splitting=false --freeze-vision --micro-batch-size 6
        --dataset-path {common.write_rows(folder / "train.jsonl", train)} --train-iters {iterations}
        --do-validation --validation-path {common.write_rows(folder / "held_out.jsonl", held_out)}
        --eval-interval 10 --log-file {folder}/log --output-dir {folder}/model"""
    launch(read_run(flags.split()))
    steps, checks = (ranks.read_log(folder / "log", key) for key in ("loss", "validation_loss"))
    expected = unsplit_loss(model, [train[number] for number in steps[0]["sample_ids"]])
    reloaded = unsplit_loss(folder / "model", held_out)
    common.show(
        ["loss", "at <2,3>", "unsplit transformers model"],
        [
            ["first iteration", f"{steps[0]['loss']:.6f}", f"{expected:.6f}"],
            ["held out, before training", f"{checks[0]['validation_loss']:.6f}", ""],
            ["held out, after training", f"{checks[-1]['validation_loss']:.6f}", f"{reloaded:.6f} (saved folder)"],
        ],
    )
    chart(steps, checks, args)


if __name__ == "__main__":
    common.run(main, __doc__, "VQA-RAD's folder", chart=True)
