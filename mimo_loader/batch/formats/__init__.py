"""Batch formats, named as their modules are. Each module has `FORMAT`, a subclass of `BatchFormat`."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from ...common import discover
from ...config import LoaderConfig
from ...layout import Layout
from ..rows import TokenRows
from ..sample import Sample, SampleReader

if TYPE_CHECKING:
    from ..routing import RankInputs


class BatchFormat(ABC):
    """The names and shapes that one kind of model takes. A subclass writes `text_fields`."""

    one_tensor_per_module = False  # whether a module takes all its modalities joined, as images and video
    shares_media = False  # whether a sample's sequences share its media, or else each has a copy
    empty_fields: tuple[str, ...] = ()  # that are None in the batch of a stage which reads nothing

    def __init__(self, reader: SampleReader, inputs: "RankInputs") -> None:
        self.reader, self.inputs, self.config, self.processor = reader, inputs, reader.config, reader.processor

    @staticmethod  # noqa: B027
    def check_layout(layout: Layout) -> None:
        """Raise `ConfigError` for one that it cannot feed."""

    def check_sample(self, sample: Sample) -> None:  # noqa: B027
        """Raise `DataError` for one that it cannot express."""

    def in_order(self, rows: list[list[Sample]]) -> list[list[Sample]]:
        """The rows of an unpacked batch, each with one sequence. They come sample by sample."""
        return rows

    def add_fillers(self, rows: list[list[Sample]], training: bool) -> None:  # noqa: B027
        """Add to a share's rows whatever samples without loss the model needs."""

    @abstractmethod
    def text_fields(self, rows: TokenRows, samples: list[Sample]) -> dict[str, Any]:
        """In a worker. Its NumPy arrays become tensors on the trainer's device."""

    def with_media(self, fields: dict[str, Any], media: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
        """The batch. `media` has the processor's tensors, under its own names, for each modality."""
        return fields | {name: tensor for tensors in media.values() for name, tensor in tensors.items()}


def format_of(config: LoaderConfig) -> type[BatchFormat]:
    return discover(__name__)[config.batch_format].FORMAT
