"""The stream as a sequence of slots. A slot holds one sample, one pack, or nothing (filler)."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..order.bits import Served
from ..order.blend import Blend, Draw

Slot = tuple[Draw, ...]
TokenCounts = Callable[[np.ndarray], np.ndarray]  # by sample id
_CHUNK, _LARGEST_CHUNK = 1024, 1 << 18  # positions that are evaluated at once: for each dataset, and in all


class Cursor(NamedTuple):
    consumed: int  # slots before this one
    position: int  # of this slot's sample, or of the first sample in its pack window
    pack_offset: int = 0


class Flat(NamedTuple):
    """Consecutive slots, with an entry in each array for each of their samples."""

    ids: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # counted from the first


class Chunks:
    """A function of positions, evaluated for many at once. It pays for each dataset and epoch that a call reaches."""

    def __init__(self, blend: Blend, evaluate: Callable[[np.ndarray], np.ndarray]) -> None:
        epoch = blend.epoch_at(0)
        self._size = size = min(_CHUNK * len(blend.datasets), _LARGEST_CHUNK, epoch.stop - epoch.start)
        self._first = first = blend.segments[0].start
        self._chunk = functools.lru_cache(4)(lambda number: evaluate(first + number * size + np.arange(size)))

    def between(self, start: int, stop: int) -> np.ndarray:
        start, stop = start - self._first, stop - self._first
        numbers = range(start // self._size, (stop - 1) // self._size + 1)
        pieces = (self._chunk(n)[max(0, start - n * self._size) : stop - n * self._size] for n in numbers)
        return np.concatenate(list(pieces))


class SampleSlots:
    """One sample in each slot."""

    def __init__(self, blend: Blend) -> None:
        self.blend, self._draws = blend, Chunks(blend, blend.draws)

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        return [(Draw(*row),) for row in self._draws.between(cursor.position, cursor.position + count).tolist()]

    def flat(self, cursor: Cursor, count: int) -> Flat:
        slots = np.arange(count)
        return Flat(self.blend.ids(cursor.position + slots), cursor.position + slots, slots)

    def served(self, cursor: Cursor, received: Sequence[int]) -> Served:
        """The positions of the slots before a cursor, and of those `received` of the slots from there on.

        It is empty if those are just the positions before the cursor's.
        """
        return Served.of(cursor.position, cursor.position + np.array(received)) if received else Served()

    def advance(self, cursor: Cursor, count: int) -> Cursor:
        return Cursor(cursor.consumed + count, cursor.position + count)

    def count_until(self, cursor: Cursor, position: int) -> int:
        return position - cursor.position

    def seek(self, cursor: Cursor, position: int) -> Cursor:
        return Cursor(position, position)

    def settled_until(self, cursor: Cursor) -> int:
        """The first position whose sample no slot before the cursor depends on."""
        return cursor.position
