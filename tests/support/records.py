"""What a loader gives on the data in fixtures/release_0_1, in a form that can be stored and compared.

`records.json` there was written by running `record` on release 0.1.0. The images are PNGs that need no resizing, so
their pixels are the same on every machine.
"""

import hashlib
import itertools
import json
from pathlib import Path

import torch

from mimo_loader import Layout, LoaderConfig, MimoLoader

FOLDER = Path(__file__).parents[1] / "fixtures" / "release_0_1"
SPLIT, UNSPLIT = ["images=dp=2", "language=dp=3,pp=2"], ["language=dp=2"]
BEFORE, AFTER = 3, 7  # micro-batches on each side of the saved state; together they pass an epoch's end

BLOCK = {"shuffle": "block", "block_size": 4}
BLEND = [{"path": "chats.jsonl", "weight": 2}, {"path": "qa.parquet", "weight": 1}, {"path": "qa.tar", "weight": 1}]
PLANNED = {"packing": "full", "pack_window": 20, "seq_length": 200, "balance": True, "global_batch_size": 12}
CASES = {
    "full": {},
    "single": {"order": {"dataloader_type": "single"}, "dataset": {"path": "chats.jsonl"}},
    "block": {"order": BLOCK, "dataset": {"path": "qa.tar"}},
    "row groups": {"order": {"shuffle": "block"}, "dataset": {"path": "qa.parquet"}},
    "megatron": {"order": {"shuffle": "megatron"}},
    "whole reads": {"scalable_dp": False, "pad_to_seq_length": True, "seq_length": 200, "mtp": True},
    "in-batch packing": {"packing": "in_batch", "dataset": {"path": "captions.csv"}},
    "full packing": {"packing": "full", "seq_length": 200, "pack_window": 20},
    "balance": {"balance": True, "global_batch_size": 12},
    "index": {"use_index": True, "dataset": {"path": "qa.tar"}},
    "blend": {"dataset": BLEND},
    "everything": {"dataset": BLEND, "order": BLOCK, **PLANNED},
    "transformers": {"batch_format": "transformers"},
    "packed transformers": {"batch_format": "transformers", "packing": "in_batch"},
}


def open_loader(case, processor, rank, cache_dir=None):
    options = {"dataset": {"path": "chats.jsonl"}, "micro_batch_size": 6, "on_bad_sample": "skip", **CASES[case]}
    datasets = options["dataset"] if isinstance(options["dataset"], list) else [options["dataset"]]
    options["dataset"] = [{**dataset, "path": str(FOLDER / "data" / dataset["path"])} for dataset in datasets]
    config = LoaderConfig(processor=processor, cache_dir=cache_dir, workers={"num_workers": 0}, **options)
    return MimoLoader(config, layout_of(case), rank)


def layout_of(case):
    return Layout.parse(UNSPLIT if "batch_format" in CASES[case] else SPLIT)


def plain(value):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), hashlib.sha256(value.numpy().tobytes()).hexdigest()]
    return sorted((key, plain(item)) for key, item in value.items()) if isinstance(value, dict) else value


def summarise(loader, count):
    """A line for each batch: its ids, its counts and a digest of all its tensors."""
    return [
        f"{batch.sample_ids} {batch.num_tokens} {batch.num_supervised_tokens} {batch.num_images} "
        + hashlib.sha256(repr(plain(batch)).encode()).hexdigest()[:12]
        for batch in itertools.islice(loader.stream(), count)
    ]


def record(case, processor, cache_dir=None):
    ranks = []
    for rank in range(layout_of(case).world_size):
        with open_loader(case, processor, rank, cache_dir) as loader:
            before, state = summarise(loader, BEFORE), loader.state_dict()
            ranks.append(before + summarise(loader, AFTER))
    return {"state": state, "ranks": ranks}


RECORDS = json.loads((FOLDER / "records.json").read_text())
