"""The stream as a sequence of slots. A slot holds one sample, one pack, or nothing (filler)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..order.blend import Blend, Draw

Slot = tuple[Draw, ...]
TokenCounts = Callable[[np.ndarray], np.ndarray]  # by sample id
_CHUNK, _LARGEST_CHUNK = 1024, 1 << 18  # positions that are evaluated at once: for each dataset, and in all


class Cursor(NamedTuple):
    consumed: int  # slots before this one
    position: int  # of this slot's sample, or of the first sample in its pack window
    pack_offset: int = 0


class Served(NamedTuple):
    """The samples from `start` on that a run had been given when their lengths changed, and so their plan.

    They are left out of the new plan. Those of the unfinished global batch leave `empty_slots` in it.
    """

    start: int = 0
    mask: int = 0  # a bit for each position
    empty_slots: int = 0

    @classmethod
    def of(cls, start: int, is_served: list[bool], empty_slots: int) -> "Served":
        return cls(start, int.from_bytes(np.packbits(is_served, bitorder="little").tobytes(), "little"), empty_slots)

    @property
    def stop(self) -> int:
        return self.start + self.mask.bit_length()

    def among(self, start: int, stop: int) -> np.ndarray:
        """Whether each of these positions is served."""
        if start >= self.stop or stop <= self.start:
            return np.zeros(stop - start, bool)
        data = np.frombuffer(self.mask.to_bytes(self.mask.bit_length() // 8 + 1, "little"), np.uint8)
        return np.isin(np.arange(start, stop), self.start + np.flatnonzero(np.unpackbits(data, bitorder="little")))


class Chunks:
    """A function of positions, evaluated for many at once. It pays for each dataset and epoch that a call reaches."""

    def __init__(self, blend: Blend, evaluate: Callable[[np.ndarray], np.ndarray]) -> None:
        self._size = size = min(_CHUNK * len(blend.datasets), _LARGEST_CHUNK, blend.epoch_at(0).stop)
        self._chunk = functools.lru_cache(4)(lambda number: evaluate(np.arange(number * size, (number + 1) * size)))

    def between(self, start: int, stop: int) -> np.ndarray:
        numbers = range(start // self._size, (stop - 1) // self._size + 1)
        pieces = (self._chunk(n)[max(0, start - n * self._size) : stop - n * self._size] for n in numbers)
        return np.concatenate(list(pieces))


class SampleSlots:
    """One sample in each slot."""

    def __init__(self, blend: Blend, served: Served) -> None:
        self.blend, self.served, self._draws = blend, served, Chunks(blend, blend.draws)

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        span = cursor.position, cursor.position + count
        rows = zip(self._draws.between(*span).tolist(), self.served.among(*span).tolist(), strict=True)
        return [() if is_served else (Draw(*row),) for row, is_served in rows]

    def advance(self, cursor: Cursor, count: int) -> Cursor:
        return Cursor(cursor.consumed + count, cursor.position + count)

    def count_until(self, cursor: Cursor, position: int) -> int:
        return position - cursor.position

    def seek(self, cursor: Cursor, position: int) -> Cursor:
        return Cursor(position, position)

    def settled_until(self, cursor: Cursor) -> int:
        """The first position whose sample no slot before the cursor depends on."""
        return cursor.position
