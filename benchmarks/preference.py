"""The CPU time for a preference pair, beside TRL's collator."""

from PIL import Image
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

import common
from families import FAMILIES
from mimo_loader import OrderConfig
from support import loading

BATCH = 4  # pairs


def as_pair(row):
    def turn(role, text):
        return [{"role": role, "content": str(text)}]

    sides = {"chosen": turn("assistant", row["answer"]), "rejected": turn("assistant", "I cannot tell.")}
    return {"image": row["image"], "prompt": turn("user", row["question"]), **sides}


def collated(pairs, processor):
    collator = DataCollatorForVisionPreference(processor)
    for start in range(0, len(pairs), BATCH):
        yield collator([{**pair, "image": Image.open(pair["image"])} for pair in pairs[start : start + BATCH]])


def compare(pairs, path, processor, runs, batches):
    def ours(layout, finish=True, **options):
        options |= {"micro_batch_size": BATCH, "seq_length": 16384, "order": OrderConfig(dataloader_type="single")}
        config = loading.config(path, processor=processor, objective="preference", **options)
        return common.fresh_loader(config, layout, finish=finish).stream().__next__

    ways = {
        "TRL": collated(pairs, processor).__next__,
        "unfinished": ours(loading.layout(1, 1), finish=False),
        "finished": ours(loading.layout(1, 1)),
        "unsplit": ours(loading.ONE, batch_format="transformers"),
    }
    cpu, last = common.in_turns(ways, runs, BATCH, batches)
    common.require_equal("pixel_values", last["unsplit"]["pixel_values"], last["TRL"]["pixel_values"])
    if not loading.pixels(last["finished"]):
        raise AssertionError("the encoder rank's batch has no pixels")
    trl = cpu.pop("TRL")
    return [common.median(trl), *(common.spread(trl / own) for own in cpu.values())]


def main(args, folder):
    names, runs, batches = (["Qwen-VL"], 1, 1) if args.tiny else (["Qwen-VL", "SmolVLM", "Gemma 3", "LLaVA"], 5, 4)
    rows = common.in_unique_sizes(common.image_rows(args, folder, (1 + runs) * batches * BATCH), folder)
    pairs = list(map(as_pair, rows))
    path = common.write_rows(folder / "pairs.jsonl", pairs)
    table = [[name, *compare(pairs, path, FAMILIES[name](), runs, batches)] for name in names]
    ratios = ["encoder rank before finishing", "encoder rank in all", "transformers' format"]
    common.show(["family", "TRL's collator, CPU ms a pair", *ratios], table)


if __name__ == "__main__":
    common.run(main, __doc__, common.DATA)
