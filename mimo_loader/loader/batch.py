"""A batch as the trainer gets it, and the last step that makes one."""

import copy
import time
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..batch.batch_arrays import BatchArrays, Field, of_dataset
from ..batch.pipeline import Pipeline
from ..batch.shares import Holding
from ..device import BatchDevice, tensors_in
from ..models.processor import encoder_key


class Batch(dict[str, Any]):
    """The keyword arguments of the model's `forward`, with what it holds as attributes.

        output = model(**batch)
        seen += batch.num_tokens

    The counts are of this rank's share, without filler. Ranks that decode no media count them all the same.
    A colocated rank has `modality_inputs` from its encoders' shares, and all else from its language share.
    """

    sample_ids: list[int]  # in the order of the rows, or of the packed samples
    datasets: list[str]  # for each of those, its dataset's label
    num_tokens: int
    num_supervised_tokens: int
    num_images: int
    num_media: dict[str, int]  # by modality
    media_tokens: dict[str, list[int]]  # by modality, the placeholders in each slot

    def copy(self) -> Self:
        """A shallow one, with the attributes."""
        return copy.copy(self)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """A copy whose tensors are on a device. Lightning and Accelerate move a batch through this."""

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(own) for name, own in value.items()}
            return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value

        result = self.copy()
        result.update(moved(self))
        return result


class ExactTensor(torch.Tensor):
    """Positions or seconds. Lightning, DeepSpeed and FSDP cast every float of a batch to 16 bits, where 257 is 256.

    Its own `to` moves it and leaves out that cast. All that is computed from it is a plain tensor.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def to(self, *arguments: Any, **options: Any) -> torch.Tensor:
        result = super().to(*arguments, **options)
        if result.dtype in (torch.bfloat16, torch.float16):
            result = super().to(result.device)
        return result.as_subclass(ExactTensor) if result.is_floating_point() else result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone().as_subclass(ExactTensor)


class Finished(NamedTuple):
    batch: Batch
    arrays: BatchArrays  # emptied of all but its checksums and counts


def finish(pipeline: Pipeline, holding: Holding, device: BatchDevice, arrays: BatchArrays) -> tuple[Finished, int]:
    """Arrays become tensors on the device, and media leave their smallest type. Also gives the size in bytes."""
    began, config, adapters = time.perf_counter(), pipeline.config, pipeline.processor.family.adapters
    with device.side_stream():
        batch = Batch({name: _upload(value, device) for name, value in arrays.fields.items()})
        media = {name: adapters[name].finish(joined, device) for name, joined in arrays.media.items()}
    for name, tensors in media.items():
        if config.batch_format == "transformers":
            batch.update(tensors)
            continue
        names = adapters[name].megatron_names
        renamed = {names.get(key, key): tensor for key, tensor in tensors.items() if names.get(key, key)}
        batch["modality_inputs"] = inputs = batch["modality_inputs"] or {}
        inputs.setdefault(holding.input_keys[name], {})[encoder_key(config, pipeline.processor, name)] = renamed
    if config.batch_format == "transformers":
        batch.update({name: value.as_subclass(ExactTensor) for name, value in batch.items() if _is_exact(name, value)})

    slots, counts = [arrays.checksums[place] for place in holding.text_share.places], arrays.counts
    batch.sample_ids = [sample_id for slot in slots for sample_id in slot.sample_ids]
    numbers = list(map(pipeline.catalog.number_of, batch.sample_ids))
    batch.datasets = [pipeline.catalog.labels[number] for number in numbers]
    counts.update(of_dataset(number, "samples") for number in numbers)
    batch.num_tokens, batch.num_supervised_tokens = counts["tokens"], counts["supervised_tokens"]
    batch.num_images, batch.num_media = counts["images"], {name: counts[name] for name in adapters}
    batch.media_tokens = {name: [sum(slot.placeholders.get(name, ())) for slot in slots] for name in adapters}
    arrays.fields, arrays.media = {}, {}
    arrays.seconds["finish"] = time.perf_counter() - began
    return Finished(batch, arrays), max(1, sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(batch)))


def _is_exact(name: str, value: Any) -> bool:
    """Pixels and features have more axes than a clip's seconds."""
    return torch.is_tensor(value) and value.is_floating_point() and (name == "position_ids" or value.ndim == 1)


def _upload(value: Field, device: BatchDevice) -> Any:
    if isinstance(value, dict):
        return {name: device.upload(array) for name, array in value.items()}
    return device.upload(value) if isinstance(value, np.ndarray) else value
