"""Fine-tunes the real SmolVLM at <2,3> on VQA-RAD, and compares its first loss with the unsplit model's."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import common
from support import oracles, processors


def unsplit_loss(model_name, rows):
    """Mean loss over the answers' tokens, with nothing of the loader's."""
    processor = processors.smolvlm(do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    chats = [oracles.chat(row["question"], row["answer"], [Image.open(row["image"])]) for row in rows]
    batch = oracles.stock_batch(processor, chats)
    with torch.no_grad():
        return model(**batch, labels=oracles.stock_labels(processor, batch, "Assistant:", "<end_of_utterance>")).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the VQA-RAD folder")
    data = parser.parse_args().data
    train, held_out = common.vqa_rad(data, test=False), common.vqa_rad(data, test=True)[::18][:24]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = f"""--hf-model {processors.SMOLVLM} --processor-kwargs do_image_splitting=false --freeze-vision
            --dataset-path {common.write_rows(folder / "train.jsonl", train)} --micro-batch-size 6 --train-iters 20
            --do-validation --validation-path {common.write_rows(folder / "held_out.jsonl", held_out)}
            --eval-interval 5 --log-file {folder}/log --output-dir {folder}/model"""
        subprocess.run([sys.executable, "-m", "mimo_bridge.sft.main", *flags.split()], check=True)
        log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        steps, checks = ([r for r in log if key in r] for key in ("loss", "validation_loss"))
        expected = unsplit_loss(processors.SMOLVLM, [train[i] for i in steps[0]["sample_ids"]])
        reloaded = unsplit_loss(folder / "model", held_out)

    print(common.hardware())
    common.show(
        ["loss", "at <2,3>", "unsplit transformers model"],
        [
            ["first iteration", f"{steps[0]['loss']:.6f}", f"{expected:.6f}"],
            ["held out, before training", f"{checks[0]['validation_loss']:.6f}", ""],
            ["held out, after training", f"{checks[-1]['validation_loss']:.6f}", f"{reloaded:.6f} (saved folder)"],
        ],
    )
    picture, axes = common.figure(figsize=(6, 3))
    axes.plot([r["iteration"] for r in steps], [r["loss"] for r in steps], color=common.OTHERS, label="training batch")
    points = [r["iteration"] for r in checks], [r["validation_loss"] for r in checks]
    axes.plot(*points, "o-", color=common.OURS, label="24 held-out rows")
    axes.set(xlabel="iteration", ylabel="loss", title="SmolVLM-256M on VQA-RAD at <2,3>", xticks=points[0], ylim=0)
    axes.legend(frameon=False)
    common.save_figure(picture, "finetune")


if __name__ == "__main__":
    main()
