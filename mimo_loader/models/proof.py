"""Proves on made-up samples that an adapter gives its processor's own output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..device import BatchDevice
from ..media import Shape, modalities
from ..media.files import MediaItem
from ..sources.conversation import Conversation
from ..text.builder import SequenceBuilder
from ..text.sequence import ItemShape, TokenSequence
from .by_processor import widened
from .family import MediaAdapter, Shapes, media_fields


class Proof(NamedTuple):
    difference: str | None  # None if all is equal
    type_fields: tuple[str, ...] = ()  # the processor's outputs that give each token's type


def example_chat(modality: str, count: int) -> Conversation:
    """A question about `count` items, whose shapes and content are the caller's to give."""
    items = [{"type": modalities()[modality].noun}] * count
    question = {"role": "user", "content": [*items, {"type": "text", "text": "What is shown, in 2 words?"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Coloured noise."}]}
    return Conversation([question, answer], [MediaItem(modality, None)] * count, weights=[1])


def example_sequence(builder: SequenceBuilder, modality: str, shapes: Sequence[Shape]) -> TokenSequence:
    return builder.build(example_chat(modality, len(shapes)), [ItemShape(modality, shape) for shape in shapes])[0]


def prove(builder: SequenceBuilder, adapter: MediaAdapter) -> Proof:
    examples = adapter.examples
    batches = [[shapes] for shapes in examples.proof] if examples.proved_apart else [examples.proof]
    proofs = [_prove_batch(builder, adapter, batch) for batch in batches]
    return next((proof for proof in proofs if proof.difference), proofs[0])


def _prove_batch(builder: SequenceBuilder, adapter: MediaAdapter, batch: Shapes) -> Proof:
    stock, modality = adapter.processor, adapter.modality
    samples = [[modalities()[modality].example(shape, adapter.request(shape)) for shape in shapes] for shapes in batch]
    texts = [builder.template.write(example_chat(modality, len(shapes)).messages) for shapes in batch]
    bos = stock.tokenizer.bos_token
    built = [example_sequence(builder, modality, shapes) for shapes in batch]  # first, since its errors are the clearer
    expected = stock(
        **adapter.as_arguments(texts, samples, batch),
        add_special_tokens=not (bos and texts[0].startswith(bos)),
        padding=True,
        return_tensors="pt",
    )
    type_fields = tuple(name for name in expected if "token_type" in name)
    for row, sample in enumerate(built):
        ids, real = sample.ids, expected["attention_mask"][row].bool()
        for name, values in {"input_ids": ids, **dict.fromkeys(type_fields, builder.token_types(ids))}.items():
            if not np.array_equal(values, expected[name][row][real]):
                return Proof(f"in {name}")

    encoded = [
        [adapter.encode(adapter.as_decoded(item, shape), shape) for item, shape in zip(items, shapes, strict=True)]
        for items, shapes in zip(samples, batch, strict=True)
    ]
    ours, theirs = adapter.finish(adapter.join(encoded), BatchDevice()), media_fields(expected)
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            return Proof(f"in {name}")
        other = widened(theirs[name])
        if not torch.equal(ours[name], other[..., : ours[name].shape[-1]] if adapter.pads_less else other):
            return Proof(f"in {name}")
    return Proof(None, type_fields)
