"""A rank's samples -> the text fields that its model stage takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config import LoaderConfig
from ..layout import IMAGES, LANGUAGE, Layout, Role
from .chat import Sample
from .processor import Processor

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


@dataclass(frozen=True)
class Needs:
    """What one rank's batches hold."""

    fields: tuple[str, ...]
    language: bool
    pixels: bool
    modality: str
    encoders: tuple[str, ...]
    multiple: int  # of every sequence's padded length

    @classmethod
    def of(cls, config: LoaderConfig, layout: Layout, role: Role) -> "Needs":
        module = layout.modules[LANGUAGE]
        return cls(
            fields=role.fields(packed=config.packing != "none", mtp=config.mtp),
            language=role.module == LANGUAGE,
            pixels=role.reads_media,
            modality=layout._media_module if layout._encoders else IMAGES,
            encoders=tuple(layout._encoders),
            # CP cuts a sequence into 2 x CP pieces, and sequence parallelism cuts each by TP.
            multiple=module.tp * (2 * module.cp if module.cp > 1 else 1),
        )


class Sheet:
    """Lays samples out in rows: one slot a row, or all of them in one row when packed."""

    def __init__(self, slots: Sequence[Sequence[Sample]], config: LoaderConfig, needs: Needs) -> None:
        self.samples = [sample for slot in slots for sample in slot]
        self.packed = needs.language and config.packing != "none"
        rows = [self.samples] if self.packed else slots
        self.places: list[tuple[int, int]] = []  # each sample's row and first column
        width = config.seq_length * (len(slots) if self.packed else 1) if config.pad_to_seq_length else 0
        for number, row in enumerate(rows):
            column = 0
            for sample in row:
                self.places.append((number, column))
                column += _round_up(len(sample.ids), needs.multiple)
            width = max(width, column)
        self.shape = (len(rows), _round_up(width, needs.multiple))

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
        each = [processor.family.positions(len(sample.ids), sample.images) for sample in self.samples]
        return self.fill(each, 0) if each[0].ndim > 1 else self.counting()


def megatron_fields(sheet: Sheet, needs: Needs, processor: Processor) -> dict[str, Any]:
    samples, chat = sheet.samples, processor.chat
    fields: dict[str, Any] = {"input_ids": sheet.fill([sample.ids for sample in samples], chat.pad_id)}
    if "position_ids" in needs.fields:
        fields["position_ids"] = sheet.positions(processor)
    if "labels" in needs.fields:
        fields["labels"] = sheet.fill([_labels(sample)[1:] for sample in samples], IGNORED)
        fields["loss_mask"] = (fields["labels"] != IGNORED).astype(np.float32)
    if sheet.packed:
        padded = np.array([[*(column for _, column in sheet.places), sheet.shape[1]]], np.int32)
        fields["cu_seqlens"] = np.cumsum([[0, *(len(sample.ids) for sample in samples)]], axis=1, dtype=np.int32)
        fields["cu_seqlens_padded"] = padded
        fields["max_seqlen"] = np.diff(padded).max(axis=1)
    if "modality_token_indices" in needs.fields:
        media = fields["input_ids"].ravel() == chat.placeholder_id
        # MimoModel wants an entry for every encoder that sends to it, even one that sends no rows.
        indices = {name: np.empty(0, np.int64) for name in needs.encoders}
        if media.any():
            indices[needs.modality] = np.flatnonzero(media)
        fields["modality_token_indices"] = {**indices, "text": np.flatnonzero(~media)}
    return {name: fields.get(name) if name in needs.fields else None for name in MEGATRON_FIELDS}


def transformers_fields(sheet: Sheet, needs: Needs, processor: Processor) -> dict[str, Any]:
    """Labels are not shifted here, because the model does that."""
    samples = sheet.samples
    ids = sheet.fill([sample.ids for sample in samples], processor.chat.pad_id)
    fields: dict[str, Any] = {"input_ids": ids, "labels": sheet.fill([_labels(s) for s in samples], IGNORED)}
    fields |= {name: (ids == processor.chat.placeholder_id).astype(np.int64) for name in processor.type_fields}
    if not sheet.packed:
        return {**fields, "attention_mask": sheet.fill([np.ones_like(sample.ids) for sample in samples], 0)}
    # transformers keeps packed samples apart by their restarting positions, if it has no mask and no cache.
    positions = sheet.positions(processor)
    if positions.ndim == 3:
        positions = np.concatenate([sheet.counting()[None], positions])
    return {**fields, "position_ids": positions, "use_cache": False}


def _labels(sample: Sample) -> np.ndarray:
    return np.where(sample.supervised, sample.ids, IGNORED)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
