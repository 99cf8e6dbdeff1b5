"""Preference pairs beside TRL: the CPU time for a pair, and the images that the vision tower encodes in a DPO step."""

import argparse
import contextlib
import gc
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

# These are read at import. TRL's trainers would report each run to the Hub.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

import datasets
import torch
import trl
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

import common
from families import cropped
from mimo_loader import MimoLoader, OrderConfig
from mimo_loader.models.processor import _loaded
from mimo_loader.trainers.transformers import MimoTrainer
from support import families, loading, processors
from support.models import saved_model

BATCH, PAIRS = 4, 24  # in a micro-batch, and in a run
FAMILIES = {
    "Qwen-VL": processors.qwen,
    "SmolVLM": processors.smolvlm,
    "Gemma 3": families.gemma3,
    "LLaVA": families.llava,
}


class MimoDPOTrainer(MimoTrainer, trl.DPOTrainer): ...


def as_pair(row):
    def turn(role, text):
        return [{"role": role, "content": str(text)}]

    sides = {"chosen": turn("assistant", row["answer"]), "rejected": turn("assistant", "I cannot tell.")}
    return {"image": row["image"], "prompt": turn("user", row["question"]), **sides}


def config_for(path, processor, **options):
    sizes = {"micro_batch_size": BATCH, "seq_length": 16384, "order": OrderConfig(dataloader_type="single")}
    return loading.config(path, processor=processor, objective="preference", **sizes, **options)


def collated(pairs, processor):
    collator = DataCollatorForVisionPreference(processor)
    for start in range(0, len(pairs), BATCH):
        yield collator([{**pair, "image": Image.open(pair["image"])} for pair in pairs[start : start + BATCH]])


def cpu_times(pairs, path, processor, repeats):
    """TRL's milliseconds for a pair, and that over each of ours."""

    def ours(layout, finish=True, **options):
        _loaded.clear()  # or the loaders would share their adapters, and the sizes that those have met
        loader = MimoLoader(config_for(path, processor, **options), layout, 0)
        if not finish:
            common.leave_out_finishing(loader)
        return loader.stream()

    split = loading.layout(1, 1)
    ways = [collated(pairs, processor), ours(split, False), ours(split), ours(loading.ONE, batch_format="transformers")]
    cpu = [[] for _ in ways]
    gc.collect()
    gc.freeze()  # as in a worker process
    for _ in range(repeats + 1):  # in turn, so that a slow spell of the machine falls on all alike
        last = []
        for batches, own in zip(ways, cpu, strict=True):
            began = time.process_time()
            for _ in range(PAIRS // BATCH):
                batch = next(batches)
            own.append(1e3 * (time.process_time() - began) / PAIRS)
            last.append(batch)
    if not torch.equal(last[0]["pixel_values"], last[3]["pixel_values"]):
        raise AssertionError("pixel_values differs from that of TRL's collator")
    if not loading.pixels(last[2]):
        raise AssertionError("the encoder rank's batch has no pixels")
    ratios = [[stock / own for stock, own in zip(cpu[0], runs, strict=True)][1:] for runs in cpu[1:]]
    return [f"{statistics.median(cpu[0][1:]):.1f}", *map(common.spread, ratios)]


def tower_passes(kind, data, processor, folder):
    """The images for each pair that the policy's tower and the reference's encode in one step, and its loss."""
    models = [AutoModelForImageTextToText.from_pretrained(saved_model("qwen3_vl")) for _ in range(2)]
    torch.manual_seed(0)
    for weight in models[1].parameters():  # or the loss would be log 2, whatever the images
        weight.data += 0.02 * torch.randn_like(weight)
    images = [[], []]
    for model, seen in zip(models, images, strict=True):
        model.model.visual.register_forward_pre_hook(
            lambda _, __, named, seen=seen: seen.append(len(named["grid_thw"])), with_kwargs=True
        )
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = trl.DPOConfig(folder, max_steps=1, per_device_train_batch_size=BATCH, **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        loss = kind(*models, args, train_dataset=data, processing_class=processor).train().training_loss
    return [*(f"{sum(seen) / BATCH:g}" for seen in images), f"{loss:.5f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="VQA-RAD's folder")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(common.hardware(), f"TRL {trl.__version__}", sep=", ", end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIMO_LOADER_CACHE"] = folder
        pairs = list(map(as_pair, cropped(common.vqa_rad(args.data), Path(folder), PAIRS * (args.repeats + 1))))
        path = common.write_rows(Path(folder, "pairs.jsonl"), pairs)
        table = [[name, *cpu_times(pairs, path, make(), args.repeats)] for name, make in FAMILIES.items()]
        ours = ["encoder rank before finishing", "encoder rank in all", "transformers' format"]
        common.show(["family", "TRL's collator, CPU ms a pair", *ours], table)

        processor = AutoProcessor.from_pretrained(saved_model("qwen3_vl"))
        first = datasets.Dataset.from_list(pairs[:BATCH]).cast_column("image", datasets.Image())
        trainers = {trl.DPOTrainer: first, MimoDPOTrainer: config_for(path, processor)}
        table = [[kind.__name__, *tower_passes(kind, data, processor, folder)] for kind, data in trainers.items()]
        common.show(["trainer", "policy's tower, passes a pair", "reference's", "loss"], table)


if __name__ == "__main__":
    main()
