"""Sets of rows and of positions, with a bit for each. A Python int holds them, so `&`, `|` and `^` combine them."""

import functools
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator

Bits = Annotated[int, BeforeValidator(lambda value: int(value, 16) if isinstance(value, str) else value)]
_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ZEROS = (8 - _BYTES.sum(axis=1)).astype(np.uint8)  # in each byte
_NTH_ZERO = np.argsort(_BYTES, axis=1, kind="stable")


def to_bits(numbers: np.ndarray) -> int:
    flags = np.zeros(int(numbers.max(initial=-1)) + 1, bool)
    flags[numbers] = True
    return from_flags(flags)


def from_flags(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def to_numbers(bits: int) -> np.ndarray:
    data = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little").view(bool))


def all_below(size: int) -> int:
    return (1 << size) - 1


class Served(NamedTuple):
    """All positions before `start`, and some from there on, as packing and balancing serve them out of turn."""

    start: int = 0
    mask: Bits = 0

    @classmethod
    def of(cls, start: int, positions: np.ndarray) -> Self:
        return cls(start, to_bits(positions - start))

    def shortest(self) -> Self:
        """The same positions, from the first that has not been served."""
        ones = (self.mask ^ (self.mask + 1)).bit_length() - 1
        return type(self)(self.start + ones, self.mask >> ones)

    @property
    def ahead(self) -> np.ndarray:
        return self.start + to_numbers(self.mask)

    @property
    def total(self) -> int:
        return self.start + self.mask.bit_count()


class RowSet:
    """The rows below `size` that are not `absent`, in ascending order."""

    def __init__(self, size: int, absent: int = 0) -> None:
        self.size, self.absent, self._length = size, absent, size - absent.bit_count()

    def __len__(self) -> int:
        return self._length

    @property
    def bits(self) -> int:
        return all_below(self.size) ^ self.absent

    def at(self, places: np.ndarray) -> np.ndarray:
        if not self.absent:
            return places
        words, before = self._words
        word = np.searchsorted(before, places, "right") - 1
        rest, data = places - before[word], words[word]
        through = _ZEROS[data].cumsum(axis=1, dtype=np.uint8)
        each, byte = np.arange(len(places)), (through <= rest[:, None]).sum(axis=1)
        found = data[each, byte]
        return 64 * word + 8 * byte + _NTH_ZERO[found, rest - through[each, byte] + _ZEROS[found]]

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        """How many of its rows lie before each of these."""
        if not self.absent:
            return rows
        words, before = self._words
        is_absent = np.unpackbits(words[rows // 64], axis=1, bitorder="little")
        return before[rows // 64] + ((is_absent == 0) & (np.arange(64) < rows[:, None] % 64)).sum(axis=1)

    @functools.cached_property
    def _words(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of each 64 rows, and how many of the set lie before them."""
        words = np.frombuffer(self.absent.to_bytes(self.size // 64 * 8 + 8, "little"), np.uint8).reshape(-1, 8)
        counts = _ZEROS[words].sum(axis=1, dtype=np.int64)
        return words, counts.cumsum() - counts
