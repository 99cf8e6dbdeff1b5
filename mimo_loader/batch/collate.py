"""A rank's samples -> arrays in a worker, and those -> tensors on the trainer's device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..device import BatchDevice
from ..layout import LANGUAGE
from .formats import format_of
from .routing import RankInputs
from .rows import TokenRows
from .sample import FILLER, Sample, SampleReader


class BatchArrays(NamedTuple):
    """A batch as it leaves a worker."""

    fields: dict[str, Any]  # of the text
    media: dict[str, Any]  # by modality, as its adapter joined them; still in their smallest type
    padded_tokens: int = 0


def collate(
    shares: Mapping[str, list[list[Sample]]], reader: SampleReader, inputs: RankInputs, training: bool
) -> BatchArrays:
    """Each module's share gives its media, and the last one's gives the text."""
    config, processor, batch_format = reader.config, reader.processor, format_of(reader.config)(reader, inputs)
    if not inputs.fields:
        return BatchArrays(dict.fromkeys(batch_format.empty_fields), {})
    media = {}
    for module, share in shares.items():
        slots = [list(slot) or [Sample(FILLER, [processor.builder.filler()])] for slot in share]
        batch_format.add_fillers(slots, training)
        samples = [sample for slot in slots for sample in slot]
        for host in dict.fromkeys(inputs.hosts[name] for name in inputs.decodes[module]):
            items = [[item for name, item in sample.encoded if inputs.hosts[name] == host] for sample in samples]
            if any(items):
                media[host] = processor.family.adapters[host].join(items)
    sequences = [[sequence for sample in slot for sequence in sample.sequences] for slot in slots]
    rows = TokenRows(sequences, config, inputs.multiple, packed=module == LANGUAGE and config.packing != "none")
    return BatchArrays(batch_format.text_fields(rows, samples), media, rows.shape[0] * rows.shape[1])


def finish(arrays: BatchArrays, reader: SampleReader, inputs: RankInputs, device: BatchDevice) -> dict[str, Any]:
    adapters = reader.processor.family.adapters
    media = {name: adapters[name].finish(joined, device) for name, joined in arrays.media.items()}
    return format_of(reader.config)(reader, inputs).with_media(_upload(arrays.fields, device), media)


def _upload(value: Any, device: BatchDevice) -> Any:
    if isinstance(value, dict):
        return {name: _upload(own, device) for name, own in value.items()}
    return device.upload(value) if isinstance(value, np.ndarray) else value
