"""What a model family knows: for each modality its markers, placeholders, resizing and finishing; and positions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..media import Shape
from .device import BatchDevice
from .sample import Span


class Expansion(NamedTuple):
    """The text that replaces an item's marker, and its grid of placeholders if positions need one."""

    text: str
    grid: Shape | None = None


class Preparer(ABC):
    """One model's way with one modality. Every reading rank expands, and only the modality's module does the rest."""

    marker: str  # what the chat template writes for an item
    argument: ClassVar[str]  # under which the processor takes the items
    encoder_key: ClassVar[str]  # the name of its encoder within the module
    megatron_names: ClassVar[dict[str, str]] = {}  # of the processor's outputs, where Megatron's encoder has others
    token_type: ClassVar[int] = 1  # of its placeholders, for processors that give token types

    proof_shapes: ClassVar[Sequence[Sequence[Shape]]]  # the items of each sample that it is proved on
    fullest_shape: ClassVar[Shape]  # its expansion has every token that can stand for an item
    cheapest_shape: ClassVar[Shape]
    extreme_shapes: ClassVar[Sequence[Shape]]  # their token counts show the processor's limits

    @abstractmethod
    def expand(self, shapes: Sequence[Shape]) -> list[Expansion]:
        """One sample's expansions. Raises `EveryRankFault` for a shape that the processor refuses."""

    @abstractmethod
    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        """The processor's own tensors, under its own names."""

    def resize(self, decoded: np.ndarray) -> Any:
        """One item's share of the work, done by a worker."""
        return decoded

    def join(self, samples: list[list[Any]]) -> Any:
        """The resized items of each sample of a share, as they travel to the trainer."""
        return [item for items in samples for item in items]

    def as_argument(self, decoded: np.ndarray) -> Any:
        """An item as the processor takes it."""
        return decoded

    def settings(self) -> Any:
        """All that the processor is configured with for this modality, as plain values."""
        return None

    def view(self, decoded: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """An item as the model sees it, in labelled RGB pictures for a person to look at."""
        return []


class Family:
    """A subclass takes the processor, and gives this constructor a preparer for each modality that the model takes."""

    # Whether it derives placeholders from shapes, and keeps media in their smallest type until the device.
    tuned: ClassVar[bool] = True

    def __init__(self, preparers: dict[str, Preparer]) -> None:
        self.preparers = preparers

    def positions(self, length: int, spans: Sequence[Span]) -> np.ndarray:
        """A sample's position ids."""
        return np.arange(length)

    def likely_layer_types(self) -> list[str]:
        """Of the language model, as far as the processor alone can tell."""
        return []


def media_fields(output: Any) -> dict[str, torch.Tensor]:
    """What a processor returns beside the fields that run along the text."""
    text = ("input_ids", "attention_mask")
    return {name: value for name, value in output.items() if name not in text and "token_type" not in name}
