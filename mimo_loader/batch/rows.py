"""Where each sequence stands in a batch's rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..config import LoaderConfig
from ..models.processor import Processor
from ..text.sequence import TokenSequence

IGNORED = -100


class TokenRows:
    """Lays sequences out in rows: each list of them in a row, or all of them in one row when packed."""

    def __init__(
        self, slots: Sequence[Sequence[TokenSequence]], config: LoaderConfig, multiple: int, packed: bool
    ) -> None:
        self.sequences, self.packed = [sequence for slot in slots for sequence in slot], packed
        rows = [self.sequences] if self.packed else slots
        room = _round_up(config.seq_length, multiple)
        width = config.seq_length * (len(slots) if self.packed else 1) if config.pad_to_seq_length else 0
        lengths = [[_round_up(len(sequence.ids), multiple) for sequence in row] for row in rows]
        self.shape = (len(rows), _round_up(max(width, *map(sum, lengths)), multiple))
        self.places: list[tuple[int, int]] = []  # each sequence's row and first column
        for number, own in enumerate(lengths):
            padded = _with_padding(own, self.shape[1], room)
            self.places += [(number, column) for column in itertools.accumulate(padded[:-1], initial=0)]

    def fill(self, values: Sequence[np.ndarray], padding: float, dtype: type = np.int64) -> np.ndarray:
        result: np.ndarray = np.full((*values[0].shape[:-1], *self.shape), padding, dtype)
        for (row, column), value in zip(self.places, values, strict=True):
            result[..., row, column : column + value.shape[-1]] = value
        return result

    def counting(self) -> np.ndarray:
        """Positions that restart with each sequence and run on through its padding."""
        result = np.empty(self.shape, np.int64)
        ends = [*self.places[1:], (-1, 0)]
        for (row, column), (next_row, next_column) in zip(self.places, ends, strict=True):
            stop = next_column if next_row == row else self.shape[1]
            result[row, column:stop] = np.arange(stop - column)
        return result

    def labels(self, shift: int = 0) -> np.ndarray:
        """Each token that is learnt, `shift` columns before its own."""
        return self.fill([np.where(own.weights > 0, own.ids, IGNORED)[shift:] for own in self.sequences], IGNORED)

    def bounds(self) -> np.ndarray:
        """Where each sequence of a packed row starts, and where the row ends."""
        return np.array([*(column for _, column in self.places), self.shape[1]], np.int32)

    def numbers(self) -> np.ndarray:
        """For each token of a packed row, which of its sequences it belongs to."""
        return np.repeat(np.arange(len(self.places), dtype=np.int32), np.diff(self.bounds()))[None]

    def positions(self, processor: Processor) -> np.ndarray:
        each = [own for own in map(processor.family.positions, self.sequences) if own is not None]
        return self.fill(each, 0, each[0].dtype.type) if each else self.counting()


def _with_padding(lengths: list[int], width: int, room: int) -> list[int]:
    """A row's padding goes behind its last sequences, but none may pass `room`, or its positions would too."""
    padded, spare = list(lengths), width - sum(lengths)
    for number in reversed(range(len(padded))):
        added = min(spare, max(0, room - padded[number]))
        padded[number], spare = padded[number] + added, spare - added
    return padded


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
