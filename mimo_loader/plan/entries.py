"""What the plan knows of a source: its datasets' lengths, their identity, and what a sample costs each module."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..config import OrderConfig
from ..config.derived import order_kind, weight_at
from ..errors import ConfigError
from ..layout import Layout
from .slots import TokenCounts

BY_ROW_NUMBER = "row_number"  # the holdout that is drawn anew when rows come or go
LABELLED = "labelled "  # starts a reading that is a user's name for the data, and so outranks length and fingerprint
_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class BlendEntry:
    """One dataset. Its length is that of its usable rows."""

    rows: int
    number: int = 0  # its place in the config
    first_id: int = 0
    label: str = ""
    weight: float | None = None
    weight_schedule: Mapping[int, float] = field(default_factory=dict)
    repeats: float | None = None
    row_tokens: float = 1  # on average, where weights are shares of tokens
    usable: np.ndarray | None = None  # the rows that the stream holds, if not all
    block_starts: np.ndarray | None = None  # only under block order
    held_out: np.ndarray | None = None
    holdout: str = ""  # the rule that chose those
    index_digest: str | None = None  # of whatever in the index shapes the stream
    selection: str | None = None  # a digest of the rows that slices, the filter and the holdout leave
    truncates: bool = False  # whether its run began when overlong="error" did not exist, and so cuts such samples

    def __len__(self) -> int:
        return self.rows if self.usable is None else len(self.usable)

    def sample_ids(self, places: np.ndarray) -> np.ndarray:
        """Of the usable rows at these places."""
        return self.first_id + (places if self.usable is None else self.usable[places]).astype(np.int64)

    def all_ids(self) -> Iterator[np.ndarray]:
        """In pieces, so that a large dataset needs little memory."""
        for start in range(0, len(self), _AT_ONCE):
            yield self.sample_ids(np.arange(start, min(start + _AT_ONCE, len(self))))

    @property
    def last_weight(self) -> float:
        return self.weight_at(max(self.weight_schedule, default=0), len(self))

    def weight_at(self, position: int, rows: int) -> float:
        """In samples. A dataset without a weight has its draws in an epoch, given its usable `rows`."""
        if (weight := weight_at(position, self.weight, self.weight_schedule)) is not None:
            return weight / self.row_tokens
        draws = rows * (1 if self.repeats is None else self.repeats)
        return float(draws and max(1, round(draws)))


def shares_of(entries: Sequence[BlendEntry]) -> list[float]:
    """Of the samples, by the highest weight that each dataset will have."""
    highest = [max(own.weight_at(start, len(own)) for start in [0, *own.weight_schedule]) for own in entries]
    total = math.fsum(highest)
    return [weight / total for weight in highest]


def even_blocks(order: OrderConfig, rows: int) -> np.ndarray | None:
    """The block starts of a dataset that tells nothing of how it is stored."""
    if order_kind(order) != "block":
        return None
    if order.block_size is None:
        raise ConfigError(
            "shuffle='block' finds no stored blocks in samples of your own; set OrderConfig's block_size."
        )
    return np.arange(0, rows, order.block_size)


class Part(NamedTuple):
    """A stretch of a dataset that changes as one, which is usually a file."""

    name: str  # within its dataset, so that a move keeps it
    rows: int
    digest: str  # of those rows


class DatasetIdentity(NamedTuple):
    fingerprint: str = ""  # of its rows, if it gives no parts. Earlier releases' states have only this
    reading: str | None = None  # tells it from another entry with the same rows
    parts: Sequence[Part] = ()
    starts_with: Callable[[int, int, str], bool] | None = None  # whether a part's first so many rows have a digest
    row_digests: Callable[[Sequence[int]], list[str]] | None = None
    choosing: str = ""  # a digest of its filter and slice
    former: frozenset[str] = frozenset()  # those of a state's fingerprints that its rows gave under other settings
    timed: bool = False  # whether its parts' digests may hold their files' times


class Identity(NamedTuple):
    """By which a resume tells that the source is the same. It is equal on all ranks."""

    datasets: Sequence[DatasetIdentity]  # in the config's order
    settings: Mapping[str, Any] = {}  # the source's own that shape the stream, as plain JSON


class Load(NamedTuple):
    """The work that samples give one module of the layout, or a tower inside an unsplit model."""

    module: str
    tokens: TokenCounts


class Costs(NamedTuple):
    layout: Layout
    loads: Sequence[Load]  # for tokens, of each module that takes media, and then of the language model
    lengths: TokenCounts | None = None  # that a pack keeps free; None where the loads are no tokens, but plain work
    digest: int | None = None  # of the loads, where the identity does not cover them
    tokens: TokenCounts | None = None  # that a run's totals count
    sequences: TokenCounts | None = None  # among which each sample's tokens are divided
    longest: TokenCounts | None = None  # of those sequences
    passed_over: Sequence[int] = ()  # ids that the stream holds, and that are left out once they are read
    # From an earlier `index_digest`, its rows and its seq_length: each row's length then, or None if that is lost.
    recall: Callable[[str, int, int], np.ndarray | None] | None = None
