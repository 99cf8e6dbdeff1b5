"""Proves on made-up samples that a family gives its processor's own output."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..media import modalities
from ..sources.conversation import Conversation, MediaItem
from .device import BatchDevice
from .family import Preparer, media_fields
from .sample_builder import SampleBuilder


class Proof(NamedTuple):
    difference: str | None  # None if all is equal
    type_fields: tuple[str, ...] = ()  # the processor's outputs that give each token's type


def example_chat(modality: str, count: int) -> Conversation:
    """A question about `count` items, whose shapes and content are the caller's to give."""
    items = [{"type": modalities()[modality].noun}] * count
    question = {"role": "user", "content": [*items, {"type": "text", "text": "What is shown, in 2 words?"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Coloured noise."}]}
    return Conversation([question, answer], [MediaItem(modality, None)] * count)


def prove(stock: Any, builder: SampleBuilder, modality: str, preparer: Preparer) -> Proof:
    samples = [[modalities()[modality].example(shape) for shape in shapes] for shapes in preparer.proof_shapes]
    chats = [example_chat(modality, len(items)) for items in samples]
    texts, bos = [builder.template.render(chat) for chat in chats], stock.tokenizer.bos_token
    expected = stock(
        text=texts,
        **{preparer.argument: [[preparer.as_argument(item) for item in items] for items in samples]},
        add_special_tokens=not (bos and texts[0].startswith(bos)),
        padding=True,
        return_tensors="pt",
    )
    type_fields = tuple(name for name in expected if "token_type" in name)
    for row, (chat, shapes) in enumerate(zip(chats, preparer.proof_shapes, strict=True)):
        ids, real = builder.build(chat, shapes).ids, expected["attention_mask"][row].bool()
        for name, values in {"input_ids": ids, **dict.fromkeys(type_fields, builder.token_types(ids))}.items():
            if not np.array_equal(values, expected[name][row][real]):
                return Proof(f"in {name}")

    joined = preparer.join([[preparer.resize(item) for item in items] for items in samples])
    ours, theirs = preparer.finish(joined, BatchDevice()), media_fields(expected)
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs or not torch.equal(ours[name], theirs[name]):
            return Proof(f"in {name}")
    return Proof(None, type_fields)
