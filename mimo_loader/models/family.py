"""What a model family knows: for each modality its markers, placeholders, resizing and finishing; and positions."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..config import LoaderConfig
from ..device import BatchDevice
from ..media import Shape
from ..text.sequence import Expansion, TokenSequence
from .model_config import read_model_config


class Playable(NamedTuple):
    """A clip for a person to play."""

    content_type: str
    content: bytes


class MediaAdapter(ABC):
    """One model's way with one modality. Every reading rank expands, and only the modality's module does the rest."""

    marker: str  # what the chat template writes for an item
    argument: ClassVar[str]  # under which the processor takes the items
    encoder_key: ClassVar[str]  # the name of its encoder within the module
    # Of the processor's outputs, where Megatron's encoder has other names, or None for one that it does not take.
    megatron_names: ClassVar[dict[str, str | None]] = {}
    token_type: ClassVar[int] = 1  # of its placeholders, for processors that give token types
    chat_template: str | None = None  # that the processor takes instead of its own, for a chat with such an item
    # The modality whose adapter can join and finish its items among that one's own, for an encoder that takes both.
    host: str | None = None
    needs_host = False  # whether the processor itself gives the two under the same names
    pads_less = False  # whether its tensors may be only the start of the processor's, which a mask covers
    notes: Sequence[str] = ()  # for one rank to log

    proof_shapes: Sequence[Sequence[Shape]]  # the items of each sample that it is proved on
    proved_apart: ClassVar[bool] = False  # each sample in a call of its own
    fullest_shape: Shape  # its expansion has every token that can stand for an item
    cheapest_shape: Shape
    extreme_shapes: Sequence[Shape]  # their token counts show the processor's limits

    @abstractmethod
    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        """One sample's expansions. Raises `EveryRankFault` for a shape that the processor refuses."""

    @abstractmethod
    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        """The processor's own tensors, under its own names."""

    def measure_carrying(self, shape: Shape, carried: Shape) -> Expansion:
        """For an item together with the one that it carries. It has the placeholders of both."""
        raise NotImplementedError

    def request(self, shape: Shape) -> Any:
        """What its modality is to decode of an item."""
        return None

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        """One item's share of the work, done by a worker."""
        return decoded

    def join(self, samples: list[list[Any]]) -> Any:
        """The resized items of each sample of a share, as they travel to the trainer."""
        return [item for items in samples for item in items]

    def as_arguments(self, samples: list[list[np.ndarray]], shapes: Sequence[Sequence[Shape]]) -> dict[str, Any]:
        """The examples of each sample, as the processor takes them."""
        return {self.argument: samples}

    def as_text(self, rendered: str) -> str:
        """What the chat template wrote, as the processor is to be given it."""
        return rendered

    def as_decoded(self, example: np.ndarray, shape: Shape) -> np.ndarray:
        """An example as its modality would decode it."""
        return example

    def settings(self) -> Any:
        """All that the processor is configured with for this modality, as plain values."""
        return None

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        """An item as the model gets it, in labelled RGB pictures or clips for a person."""
        return []


class Family:
    """A subclass gives a adapter for the model's first modality, and may offer some for others."""

    # Whether it is written for its models, and does not follow the processor's own code.
    tuned: ClassVar[bool] = True
    position_type: ClassVar[type | None] = None  # of positions along three axes; None where they are simply counted
    position_models: ClassVar[tuple[str, ...]] = ()  # the model types whose own positions along three axes it gives
    interleaves_sound: ClassVar[bool] = False  # whether it takes a video together with its sound
    gives_positions = False  # whether the user has written its positions

    def __init__(self, processor: Any, config: LoaderConfig) -> None:
        self.processor, self.config = processor, config  # of which it may read the keys marked `for_family`
        self.adapters: dict[str, MediaAdapter] = dict([self.first()])

    def first(self) -> tuple[str, MediaAdapter]:
        """The modality without which the family cannot be used, and its adapter."""
        raise NotImplementedError

    def offers(self) -> list[tuple[str, Callable[[], MediaAdapter]]]:
        """Ways to prepare other modalities, best first. The first of each that passes its proof joins `adapters`."""
        return []

    def positions(self, sample: TokenSequence) -> np.ndarray | None:
        """None where they are simply counted. Along three axes, text advances all of them together."""
        if self.position_type is None:
            return None
        length, spans = len(sample.ids), sample.spans
        positions: np.ndarray = np.empty((3, length), self.position_type)
        done, following = 0, 0.0
        for block in (block for span in spans for block in span.blocks):
            positions[:, done : block.start] = np.arange(block.start - done) + following
            following, done = following + block.start - done, block.start + block.positions.shape[1]
            positions[:, block.start : done] = (block.positions + following)[:, : length - block.start]
            following += block.advance
        positions[:, done:] = np.arange(length - done) + following
        return positions

    def overrules_positions(self, samples: Sequence[TokenSequence]) -> bool:
        """Whether those that transformers' model would derive for the samples could be wrong."""
        return False

    def likely_layer_types(self) -> list[str]:
        """Of the language model, as far as the processor alone can tell."""
        return []

    @functools.cached_property
    def model_config(self) -> dict[str, Any]:
        """Empty if the processor has no config.json beside it."""
        return read_model_config(self.processor, self.config)


def media_fields(output: Any) -> dict[str, torch.Tensor]:
    """What a processor returns beside the fields that run along the text."""
    other = ("input_ids", "attention_mask", "video_metadata")
    return {name: value for name, value in output.items() if name not in other and "token_type" not in name}
