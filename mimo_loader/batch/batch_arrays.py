"""A batch as it leaves a worker."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ..text.sequence import TokenSequence

Field = np.ndarray | dict[str, np.ndarray] | int | None


class SlotChecksums(NamedTuple):
    """What a slot turned out to hold, for ranks to compare. Each tuple has an entry for each of its samples."""

    sample_ids: tuple[int, ...]
    placeholders: dict[str, tuple[int, ...]]  # by modality
    tokens: tuple[int, ...]  # a checksum of the ids and their weights

    @classmethod
    def of(cls, slot: Sequence[tuple[int, TokenSequence]], modalities: Iterable[str]) -> Self:
        sample_ids, samples = [sample_id for sample_id, _ in slot], [sample for _, sample in slot]
        placeholders = {name: tuple(sample.placeholders(name) for sample in samples) for name in modalities}
        tokens = tuple(zlib.crc32(sample.ids.data, zlib.crc32(sample.weights.data)) for sample in samples)
        return cls(tuple(sample_ids), placeholders, tokens)


class Skip(NamedTuple):
    cause: str
    message: str


@dataclass
class BatchArrays:
    fields: dict[str, Field] = field(default_factory=dict)  # of the text
    media: dict[str, Any] = field(default_factory=dict)  # by modality, as its adapter joined them; still unfinished
    checksums: dict[int, SlotChecksums] = field(default_factory=dict)  # by place, for all of the rank's shares
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)
    unread: set[tuple[int, str]] = field(default_factory=set)  # a dataset's number, and a name in it that went unused


def of_dataset(number: int, name: str) -> str:
    """The key of one dataset's part in a count."""
    return f"{name} of {number}"
