"""A rank's samples -> the arrays that its model stage takes."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..config import LoaderConfig
from ..errors import ConfigError, EveryRankFault
from ..layout import LANGUAGE
from ..models.packed_models import needs_bounds
from ..models.processor import Processor
from ..models.proof import example_sequence
from ..text.sequence import TokenSequence
from .batch_arrays import BatchArrays, Field, of_dataset
from .pipeline import Pipeline
from .shares import Holding

IGNORED = -100
MEGATRON_FIELDS = (
    "input_ids",
    "position_ids",
    "attention_mask",
    "labels",
    "loss_mask",
    "modality_inputs",
    "cu_seqlens",
    "cu_seqlens_padded",
    "max_seqlen",
    "modality_token_indices",
)


def collate(
    arrays: BatchArrays,
    by_place: Mapping[int, list[tuple[int, TokenSequence]]],
    holding: Holding,
    pipeline: Pipeline,
    training: bool,
) -> None:
    """Fill in `arrays`. `by_place` has each slot's sample ids and samples."""
    config, processor = pipeline.config, pipeline.processor
    for share in holding.shares:
        slots = [[sample for _, sample in by_place[place]] or [processor.builder.filler()] for place in share.places]
        if config.batch_format == "transformers" and (training or holding.has_peers):
            # Behind a sample, which cannot see them. A row of their own would be padded to the longest.
            host_row = slots[-1] if config.packing != "none" else min(slots, key=lambda slot: len(slot[0].ids))
            host_row += _fillers_for_idle_towers(slots, holding, pipeline)
        samples = [sample for slot in slots for sample in slot]
        for host in dict.fromkeys(holding.hosts[name] for name in share.decodes):
            items = [[item for name, item in sample.resized if holding.hosts[name] == host] for sample in samples]
            if any(items):
                arrays.media[host] = processor.family.adapters[host].join(items)
        if share is holding.text_share:
            rows = TokenRows(slots, config, holding.multiple, share.module == LANGUAGE and config.packing != "none")
            lay_out = _transformers_fields if config.batch_format == "transformers" else _megatron_fields
            arrays.fields = lay_out(rows, holding, processor)
            arrays.counts["padded_tokens"] = rows.shape[0] * rows.shape[1]
            for place in share.places:
                _count(arrays.counts, by_place[place], pipeline)


class TokenRows:
    """Lays samples out in rows: one slot a row, or all of them in one row when packed."""

    def __init__(
        self, slots: Sequence[Sequence[TokenSequence]], config: LoaderConfig, multiple: int, packed: bool
    ) -> None:
        self.samples, self.packed = [sample for slot in slots for sample in slot], packed
        rows = [self.samples] if self.packed else slots
        room = _round_up(config.seq_length, multiple)
        width = config.seq_length * (len(slots) if self.packed else 1) if config.pad_to_seq_length else 0
        lengths = [[_round_up(len(sample.ids), multiple) for sample in row] for row in rows]
        self.shape = (len(rows), _round_up(max(width, *map(sum, lengths)), multiple))
        self.places: list[tuple[int, int]] = []  # each sample's row and first column
        for number, own in enumerate(lengths):
            padded = _with_padding(own, self.shape[1], room)
            self.places += [(number, column) for column in itertools.accumulate(padded[:-1], initial=0)]

    def fill(self, values: Sequence[np.ndarray], padding: float, dtype: type = np.int64) -> np.ndarray:
        result: np.ndarray = np.full((*values[0].shape[:-1], *self.shape), padding, dtype)
        for (row, column), value in zip(self.places, values, strict=True):
            result[..., row, column : column + value.shape[-1]] = value
        return result

    def counting(self) -> np.ndarray:
        """Positions that restart with each sample and run on through its padding."""
        result = np.empty(self.shape, np.int64)
        ends = [*self.places[1:], (-1, 0)]
        for (row, column), (next_row, next_column) in zip(self.places, ends, strict=True):
            stop = next_column if next_row == row else self.shape[1]
            result[row, column:stop] = np.arange(stop - column)
        return result

    def positions(self, processor: Processor) -> np.ndarray:
        each = [own for own in map(processor.family.positions, self.samples) if own is not None]
        return self.fill(each, 0, each[0].dtype.type) if each else self.counting()


def _with_padding(lengths: list[int], width: int, room: int) -> list[int]:
    """A row's padding goes behind its last samples, but none may pass `room`, or its positions would too."""
    padded, spare = list(lengths), width - sum(lengths)
    for number in reversed(range(len(padded))):
        added = min(spare, max(0, room - padded[number]))
        padded[number], spare = padded[number] + added, spare - added
    return padded


def _megatron_fields(rows: TokenRows, holding: Holding, processor: Processor) -> dict[str, Field]:
    samples, wanted = rows.samples, holding.text_share.fields
    ids = rows.fill([sample.ids for sample in samples], processor.builder.pad_id)
    fields: dict[str, Any] = {"input_ids": ids}
    if "position_ids" in wanted:
        fields["position_ids"] = rows.positions(processor)
    if "labels" in wanted:
        fields["labels"] = rows.fill([_labels(sample)[1:] for sample in samples], IGNORED)
        fields["loss_mask"] = rows.fill([sample.weights[1:] for sample in samples], 0, np.float32)
    if rows.packed:
        padded = np.array([[*(column for _, column in rows.places), rows.shape[1]]], np.int32)
        fields["cu_seqlens"] = np.cumsum([[0, *(len(sample.ids) for sample in samples)]], axis=1, dtype=np.int32)
        fields["cu_seqlens_padded"] = padded
        fields["max_seqlen"] = np.diff(padded).max(axis=1)
    # An encoder counts its rows by its own placeholder, and must be told where it also takes another.
    has_guests = any(holding.hosts[name] != name for sample in samples for name, _ in sample.resized)
    if has_guests and "modality_token_indices" not in wanted:
        wanted += ("modality_token_indices",)
    if "modality_token_indices" in wanted:
        fields["modality_token_indices"] = _token_indices(ids.ravel(), holding, processor)
    return {name: fields.get(name) if name in wanted else None for name in MEGATRON_FIELDS}


def _token_indices(ids: np.ndarray, holding: Holding, processor: Processor) -> dict[str, np.ndarray]:
    # MimoModel wants an entry for every encoder that sends to it, even one that sends no rows.
    masks = {name: np.zeros(len(ids), bool) for name in holding.encoders}
    text = np.ones(len(ids), bool)
    for modality, key in holding.input_keys.items():
        own = ids == processor.builder.placeholder_ids[modality]
        if own.any():
            masks[key] = own | masks.get(key, False)
            text &= ~own
    return {key: np.flatnonzero(mask) for key, mask in {**masks, "text": text}.items()}


def _transformers_fields(rows: TokenRows, holding: Holding, processor: Processor) -> dict[str, Field]:
    """Labels are not shifted here, because the model does that."""
    samples = rows.samples
    ids = rows.fill([sample.ids for sample in samples], processor.builder.pad_id)
    fields: dict[str, Field] = {"input_ids": ids, "labels": rows.fill([_labels(s) for s in samples], IGNORED)}
    fields |= {name: processor.builder.token_types(ids) for name in processor.type_fields}
    if not rows.packed:
        if processor.family.overrules_positions(samples):
            fields["position_ids"] = rows.positions(processor)
        return {**fields, "attention_mask": rows.fill([np.ones_like(sample.ids) for sample in samples], 0)}
    # transformers keeps packed samples apart by their restarting positions, if it has no mask and no cache.
    positions = rows.positions(processor)
    if positions.ndim == 3:
        positions = np.concatenate([rows.counting()[None].astype(positions.dtype), positions])
    if needs_bounds(processor.family.model_config):
        bounds = np.array([*(column for _, column in rows.places), rows.shape[1]], np.int32)
        fields |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds)
        fields |= dict.fromkeys(("max_length_q", "max_length_k"), int(np.diff(bounds).max()))
    return {**fields, "position_ids": positions, "use_cache": False}


def _fillers_for_idle_towers(
    slots: list[list[TokenSequence]], holding: Holding, pipeline: Pipeline
) -> list[TokenSequence]:
    """A sample without loss for each call of a tower that this share would not make.

    DDP waits for the gradients of a tower that was not called. FSDP and ZeRO-3 gather a tower's weights in every call,
    so all ranks must make as many, and a model calls its vision tower once for images and once for video.
    """
    towers, adapters = holding.input_keys, pipeline.processor.family.adapters
    calls = holding.hosts if holding.has_peers else towers
    # A tower that the data never uses has no gradients on any rank, and is the model's to freeze.
    used = pipeline.with_carried(pipeline.catalog.modalities) & towers.keys()
    if towers[first := pipeline.processor.modalities[0]] not in map(towers.get, used):
        used.add(first)
    if holding.is_sharded:  # the first rows do not show all that a dataset holds
        used = {name for name in towers if towers[name] in map(towers.get, used)}
    made, fillers = {calls[span.modality] for slot in slots for sample in slot for span in sample.spans}, []
    for name in towers:
        if calls[name] in made or name not in used:
            continue
        made.add(calls[name])
        shape = adapters[name].cheapest_shape
        try:
            sample = example_sequence(pipeline.processor.builder, name, [shape])
        except EveryRankFault as fault:
            raise ConfigError(
                f"A shard without {name} needs a blank one, to keep in step with other ranks, but {fault}."
            ) from None
        sample.weights[:] = 0
        sample.resized = [(name, adapters[name].encode(pipeline.blank(name, shape), shape))]
        fillers.append(sample)
    return fillers


def _count(counts: Counter[str], slot: list[tuple[int, TokenSequence]], pipeline: Pipeline) -> None:
    counts["samples"] += len(slot)
    for sample_id, sample in slot:
        number = pipeline.catalog.number_of(sample_id)
        for name, count in (("tokens", len(sample.ids)), ("supervised_tokens", int(np.count_nonzero(sample.weights)))):
            counts[name] += count
            counts[of_dataset(number, name)] += count
        counts["truncated"] += bool(sample.truncated)
        for span in sample.spans:
            counts[span.modality] += 1
            counts["media_tokens"] += span.placeholders
            counts[f"{span.modality}_tokens"] += span.placeholders


def _labels(sample: TokenSequence) -> np.ndarray:
    return np.where(sample.weights > 0, sample.ids, IGNORED)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
