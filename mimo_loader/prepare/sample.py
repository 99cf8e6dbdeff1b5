"""One sample as tokens, and what the index remembers of it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..media import Shape


class Span(NamedTuple):
    """The tokens that stand for one of a sample's media."""

    item: int  # its place among the conversation's media
    modality: str
    shape: Shape
    start: int  # of its first token
    placeholders: int  # the tokens among them that its embeddings replace
    grid: Shape | None  # of the placeholders, where positions need it


@dataclass
class Sample:
    ids: np.ndarray
    weights: np.ndarray  # of each token's loss; 0 for context
    spans: list[Span] = field(default_factory=list)  # in the order of the tokens
    truncated: tuple[str, ...] = ()  # what seq_length cut off: modalities, "answers", a document's "text", or "context"
    resized: dict[str, list[Any]] = field(default_factory=dict)  # its media by modality, on the ranks that decode them

    def placeholders(self, modality: str) -> int:
        return sum(span.placeholders for span in self.spans if span.modality == modality)


class IndexedSample(NamedTuple):
    length: int  # 0 for a row that is not usable
    shapes: dict[str, list[Shape]]  # by modality, for those that it has
