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
        rows = [self.sequences] if packed else slots
        room = _round_up(config.seq_length, multiple)
        width = config.seq_length * (len(slots) if packed else 1) if config.pad_to_seq_length else 0
        lengths = [[_round_up(len(sequence.ids), multiple) for sequence in row] for row in rows]
        self.shape = (len(rows), _round_up(max(width, *map(sum, lengths)), multiple))
        self.starts: list[tuple[int, int]] = []  # each sequence's row and first column
        for number, own in enumerate(lengths):
            padded = _with_padding(own, self.shape[1], room)
            self.starts += [(number, column) for column in itertools.accumulate(padded[:-1], initial=0)]

    def fill(self, values: Sequence[np.ndarray], padding: float, dtype: type = np.int64) -> np.ndarray:
        result: np.ndarray = np.full((*values[0].shape[:-1], *self.shape), padding, dtype)
        for (row, column), value in zip(self.starts, values, strict=True):
            result[..., row, column : column + value.shape[-1]] = value
        return result

    def counted_positions(self) -> np.ndarray:
        """Positions that restart with each sequence and run on through its padding."""
        result = np.empty(self.shape, np.int64)
        ends = [*self.starts[1:], (-1, 0)]
        for (row, column), (next_row, next_column) in zip(self.starts, ends, strict=True):
            stop = next_column if next_row == row else self.shape[1]
            result[row, column:stop] = np.arange(stop - column)
        return result

    def input_ids(self, processor: Processor) -> np.ndarray:
        return self.fill([sequence.ids for sequence in self.sequences], processor.builder.pad_id)

    def labels(self, shift: int = 0) -> np.ndarray:
        """Each token that is learnt, `shift` columns before its own."""
        return self.fill([np.where(own.weights > 0, own.ids, IGNORED)[shift:] for own in self.sequences], IGNORED)

    def megatron_targets(self) -> dict[str, np.ndarray]:
        """Megatron's models do not shift: each column has the next token, and that token's weight."""
        loss_mask = self.fill([sequence.weights[1:] for sequence in self.sequences], 0, np.float32)
        return {"labels": self.labels(shift=1), "loss_mask": loss_mask}

    def bounds(self) -> np.ndarray:
        """Where each sequence of a packed row starts, and where the row ends."""
        return np.array([*(column for _, column in self.starts), self.shape[1]], np.int32)

    def unpadded_bounds(self) -> np.ndarray:
        return np.cumsum([0, *(len(sequence.ids) for sequence in self.sequences)], dtype=np.int32)

    def max_seqlen(self) -> np.integer:
        """Of a packed row's sequences, with their padding."""
        return np.diff(self.bounds()).max()

    def seq_idx(self) -> np.ndarray:
        """For each token of a packed row, which of its sequences it belongs to."""
        return np.repeat(np.arange(len(self.starts), dtype=np.int32), np.diff(self.bounds()))[None]

    def positions(self, processor: Processor) -> np.ndarray:
        each = [own for own in map(processor.family.positions, self.sequences) if own is not None]
        return self.fill(each, 0, each[0].dtype.type) if each else self.counted_positions()


def _with_padding(lengths: list[int], width: int, room: int) -> list[int]:
    """A row's padding goes behind its last sequences, but none may pass `room`, or its positions would too."""
    padded, spare = list(lengths), width - sum(lengths)
    for number in reversed(range(len(padded))):
        added = min(spare, max(0, room - padded[number]))
        padded[number], spare = padded[number] + added, spare - added
    return padded


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
