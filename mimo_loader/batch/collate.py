"""A rank's samples -> arrays in a worker, and those -> tensors on the trainer's device."""

import itertools
from collections.abc import Mapping, Sequence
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
    sequence_samples: Sequence[int] = ()


def collate(
    shares: Mapping[str, list[list[Sample]]], reader: SampleReader, inputs: RankInputs, training: bool
) -> BatchArrays:
    """Each module's share gives its media, and the last one's gives the text."""
    config, processor, batch_format = reader.config, reader.processor, format_of(reader.config)(reader, inputs)
    if not inputs.fields:
        return BatchArrays(dict.fromkeys(batch_format.empty_fields), {})
    media = {}
    for module, share in shares.items():
        for place, sample in enumerate(itertools.chain(*share)):
            sample.place = place
        slots = [list(slot) or [_filler(reader)] for slot in share]
        packed = module == LANGUAGE and config.packing != "none"
        rows = [[own for sample in slot for own in sample.per_sequence()] for slot in slots]
        if module == LANGUAGE and not packed:
            rows = batch_format.in_order([[own] for row in rows for own in row])
        batch_format.add_fillers(rows, training)
        samples = list(itertools.chain(*(slots if batch_format.shares_media else rows)))
        for host in dict.fromkeys(inputs.hosts[name] for name in inputs.decodes[module]):
            items = [[item for name, item in own.encoded.values() if inputs.hosts[name] == host] for own in samples]
            if any(items):
                media[host] = processor.family.adapters[host].join(items)
    tokens = TokenRows([[own.sequences[0] for own in row] for row in rows], config, inputs.multiple, packed)
    places = [own.place for row in rows for own in (row if packed or module != LANGUAGE else row[:1])]
    return BatchArrays(batch_format.text_fields(tokens, samples), media, tokens.shape[0] * tokens.shape[1], places)


def _filler(reader: SampleReader) -> Sample:
    """For an empty slot. Among pairs it is one too, so that each sequence's partner keeps its place."""
    count = 2 if reader.config.objective == "preference" else 1
    return Sample(FILLER, [reader.processor.builder.filler() for _ in range(count)])


def finish(arrays: BatchArrays, reader: SampleReader, inputs: RankInputs, device: BatchDevice) -> dict[str, Any]:
    adapters = reader.processor.family.adapters
    media = {name: adapters[name].finish(joined, device) for name, joined in arrays.media.items()}
    return format_of(reader.config)(reader, inputs).with_media(_upload(arrays.fields, device), media)


def _upload(value: Any, device: BatchDevice) -> Any:
    if isinstance(value, dict):
        return {name: _upload(own, device) for name, own in value.items()}
    return device.upload(value) if isinstance(value, np.ndarray) else value
