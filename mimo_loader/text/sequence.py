"""A sequence of tokens, and how media stand in it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..media import Shape


class GridPositions(NamedTuple):
    """Tokens whose positions run along time, rows and columns."""

    start: int  # in an expansion, the number of its first run of placeholders; in a span, that of its first token
    positions: np.ndarray  # 3 x tokens, counted from the position that text would have there
    advance: float  # by which the following text's position is later
    lead: int = 0  # the tokens before that run that it covers too


class Expansion(NamedTuple):
    """The text that replaces an item's marker."""

    text: str
    grids: tuple[GridPositions, ...] = ()  # where its positions are not simply counted
    is_cut: bool = False  # whether it stands for only the first part of the item


class MediaText(ABC):
    """How one modality's items stand in the text."""

    marker: str  # what the chat template writes for an item
    token_type = 1  # of its placeholders, for processors that give token types
    chat_template: str | None = None  # that the processor takes instead of its own, for a chat with such an item

    @abstractmethod
    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        """One sample's expansions. Raises `EveryRankFault` for a shape that the processor refuses."""

    def measure_carrying(self, shape: Shape, carried: Shape) -> Expansion:
        """For an item together with the one that it carries. It has the placeholders of both."""
        raise NotImplementedError


class Span(NamedTuple):
    """The tokens that stand for one of a sample's media."""

    item: int  # its place among the sample's measured media
    modality: str
    shape: Shape
    placeholders: int  # the tokens among them that its embeddings replace
    grids: tuple[GridPositions, ...] = ()


@dataclass
class TokenSequence:
    ids: np.ndarray
    weights: np.ndarray  # of each token's loss; 0 for context
    spans: list[Span] = field(default_factory=list)  # in the order of the tokens
    truncated: tuple[str, ...] = ()  # what seq_length cut off: modalities, "answers", a document's "text", or "context"
    overlong: str = ""  # if it was cut to seq_length, what to tell a user who has not asked for that

    def placeholders(self, modality: str) -> int:
        return sum(span.placeholders for span in self.spans if span.modality == modality)


def overlong_of(sequences: Sequence[TokenSequence]) -> str:
    return next((sequence.overlong for sequence in sequences if sequence.overlong), "")


class ItemShape(NamedTuple):
    """All that tokenising needs of an item."""

    modality: str
    shape: Shape
    is_carried: bool = False  # by the item before it, as a video carries its sound; it has no marker of its own
