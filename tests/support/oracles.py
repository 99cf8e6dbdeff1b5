"""Other projects' own code, to compare with."""

import importlib
import importlib.metadata
import sys
import types
from pathlib import Path

import pytest


def bridge_module(name):
    """A module of Megatron-Bridge's data package, whose `__init__` files would need a GPU."""
    if not any(importlib.metadata.distributions(name="megatron-bridge")):
        pytest.skip("needs Megatron-Bridge, and so Python 3.12")
    root = Path(importlib.metadata.distribution("megatron-bridge").locate_file("megatron/bridge"))
    for package in ("", ".data", ".data.megatron_mimo"):
        module = sys.modules.setdefault(f"megatron.bridge{package}", types.ModuleType(f"megatron.bridge{package}"))
        module.__path__ = [str(root.joinpath(*package.split(".")))]
    return importlib.import_module(f"megatron.bridge.data.{name}")


def bridge_sampler(rows, micro_batch, dp_sizes, dp, dp_rank, consumed=0, kind="cyclic", sharding=True):
    module = bridge_module("megatron_mimo.canonical_sampler")
    grid = module.canonical_grid_size(list(dp_sizes))
    return module.build_canonical_group_batch_sampler(
        dataloader_type=kind,
        dataset=range(rows),
        consumed_samples=consumed,
        micro_batch_size=micro_batch,
        grid_size=grid,
        groups=module.covered_canonical_groups(dp_rank, dp, grid),
        data_sharding=sharding,
    )


def stock_batch(processor, conversations):
    """The processor's own output for chats whose image parts hold PIL images, padded on the right."""
    images = [[p["image"] for turn in chat for p in turn["content"] if p["type"] == "image"] for chat in conversations]
    texts = processor.apply_chat_template(conversations)
    bos = processor.tokenizer.bos_token
    return processor(
        text=texts,
        images=images if any(images) else None,
        add_special_tokens=not (bos and texts[0].startswith(bos)),
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )


def stock_labels(processor, batch, opening, closing):
    """Labels for what stands between two strings, found by token ids and not by the loader's way."""
    encode = processor.tokenizer.encode
    opening, (closing,) = encode(opening, add_special_tokens=False), encode(closing, add_special_tokens=False)
    labels = batch["input_ids"].new_full(batch["input_ids"].shape, -100)
    for row, ids in enumerate(batch["input_ids"].tolist()):
        for start in range(len(opening), len(ids)):
            if ids[start - len(opening) : start] == opening:
                stop = ids.index(closing, start) + 1
                labels[row, start:stop] = batch["input_ids"][row, start:stop]
    return labels


def chat(question, answer, images=()):
    parts = [{"type": "image", "image": image} for image in images]
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": str(answer)}]},
    ]
