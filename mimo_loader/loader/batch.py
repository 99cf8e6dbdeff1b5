"""A batch as the trainer gets it, and the last step that makes one."""

import copy
import time
from collections.abc import Mapping
from typing import Any, Self

import torch

from ..device import BatchDevice, map_tensors, tensors_in
from ..sample_source import SampleSource
from ..sample_source.task import Report


class Batch(dict[str, Any]):
    """The keyword arguments of the model's `forward`, with what it holds as attributes.

        output = model(**batch)
        seen += batch.num_tokens

    The counts are of this rank's share, without filler. Ranks that decode no media count them all the same.
    A colocated rank has `modality_inputs` from its encoders' shares, and all else from its language share.
    A mapping from a `collate_fn` becomes a Batch too, which has only `sample_ids` and `datasets`.
    """

    sample_ids: list[int]  # in the order of the slots
    sequence_samples: list[int]  # for each row, or each packed sequence, its sample's place among those; -1 for filler
    datasets: list[str]  # for each of those, its dataset's label
    num_tokens: int
    num_supervised_tokens: int
    num_images: int
    num_media: dict[str, int]  # by modality
    media_tokens: dict[str, list[int]]  # by modality, the embeddings that each slot needs

    def copy(self) -> Self:
        """A shallow one, with the attributes."""
        return copy.copy(self)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """A copy whose tensors are on a device. Lightning and Accelerate move a batch through this."""
        result = self.copy()
        result.update(map_tensors(dict(self), lambda tensor: tensor.to(device, non_blocking=non_blocking)))
        return result


def finish(source: SampleSource, device: BatchDevice, made: tuple[Any, Report]) -> tuple[tuple[Any, Report], int]:
    """What a worker has made becomes a batch on the device. Also gives its size in bytes."""
    collated, report = made
    report.lap_start = time.perf_counter()
    with device.side_stream():
        batch = source.finish(collated, device)
    if isinstance(batch, Mapping):
        batch = Batch(batch)
        vars(batch).update(report.attributes)
    report.lap("finish")
    return (batch, report), max(1, sum(map(_size, tensors_in(batch))))


def _size(tensor: torch.Tensor) -> int:
    """An expanded tensor holds fewer bytes than it shows, and a view of a dataset's tensor holds on to no new ones."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if tensor.layout == torch.strided else 0
