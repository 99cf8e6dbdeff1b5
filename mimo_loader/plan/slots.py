"""The stream as a sequence of slots. A slot holds one sample, one pack, or nothing (filler)."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..order.blend import Blend, Draw

Slot = tuple[Draw, ...]
TokenCounts = Callable[[np.ndarray], np.ndarray]  # by sample id
_CHUNK = 1024  # positions that one call of the order evaluates


class Cursor(NamedTuple):
    consumed: int  # slots before this one
    position: int  # of this slot's sample, or of the first sample in its pack window
    pack_offset: int = 0


class SampleSlots:
    """One sample in each slot."""

    def __init__(self, blend: Blend) -> None:
        self.blend = blend
        # An order pays for each epoch that a call reaches into, so a tiny dataset gets short chunks.
        self._size = size = min(_CHUNK, blend.epoch_at(0).stop)
        self._chunk = functools.lru_cache(2)(lambda n: blend.draws(np.arange(n * size, (n + 1) * size)))

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        positions = range(cursor.position, cursor.position + count)
        return [(self._chunk(position // self._size)[position % self._size],) for position in positions]

    def advance(self, cursor: Cursor, count: int) -> Cursor:
        return Cursor(cursor.consumed + count, cursor.position + count)

    def count_until(self, cursor: Cursor, position: int) -> int:
        return position - cursor.position

    def seek(self, cursor: Cursor, position: int) -> Cursor:
        return Cursor(position, position)

    def settled_until(self, cursor: Cursor) -> int:
        """The first position whose sample no slot before the cursor depends on."""
        return cursor.position


class PackSlots(SampleSlots):
    """One pack in each slot. Packs are filled from a window of the stream, whatever the layout."""

    def __init__(self, blend: Blend, lengths: TokenCounts, capacity: int, window: int) -> None:
        self.blend = blend
        self._lengths, self._capacity, self._window = lengths, capacity, window
        self._packs = functools.lru_cache(16)(self._plan)
        self._count = functools.lru_cache(1 << 16)(lambda start: len(self._packs(start)))

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        slots: list[Slot] = []
        starts = self._starts(cursor.position)
        while len(slots) < cursor.pack_offset + count:
            slots += self._packs(next(starts))
        return slots[cursor.pack_offset : cursor.pack_offset + count]

    def advance(self, cursor: Cursor, count: int) -> Cursor:
        start, offset = cursor.position, cursor.pack_offset + count
        while offset and offset >= self._count(start):
            start, offset = self._stop(start), offset - self._count(start)
        return Cursor(cursor.consumed + count, start, offset)

    def count_until(self, cursor: Cursor, position: int) -> int:
        count, starts = -cursor.pack_offset, self._starts(cursor.position)
        while (start := next(starts)) < position:
            count += self._count(start)
        return count

    def seek(self, cursor: Cursor, position: int) -> Cursor:
        # Counting the packs that are passed over would plan them all, so the count just runs on.
        return Cursor(cursor.consumed, position)

    def settled_until(self, cursor: Cursor) -> int:
        return self._stop(cursor.position) if cursor.pack_offset else cursor.position

    def _starts(self, start: int) -> Iterator[int]:
        while True:
            yield start
            start = self._stop(start)

    def _stop(self, start: int) -> int:
        """An epoch's last window takes the remainder, since a short window would fill badly."""
        epoch_stop = self.blend.epoch_at(start).stop
        return start + self._window if epoch_stop - start >= 2 * self._window else epoch_stop

    def _plan(self, start: int) -> list[Slot]:
        draws = self.blend.draws(np.arange(start, self._stop(start)))
        lengths = self._lengths(np.array([draw.sample_id for draw in draws])).tolist()
        return [tuple(draws[index] for index in pack) for pack in fill_packs(lengths, self._capacity)]


def fill_packs(lengths: list[int], capacity: int) -> list[list[int]]:
    """Best fit, longest first. Returns each pack's indices into `lengths`."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, pack), ascending
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        fit = bisect.bisect_left(rooms, (lengths[index], 0))
        free, pack = rooms.pop(fit) if fit < len(rooms) else (capacity, len(packs))
        if pack == len(packs):
            packs.append([])
        packs[pack].append(index)
        bisect.insort(rooms, (free - lengths[index], pack))
    # In the stream order of their longest samples, so that long samples do not always come first.
    return [sorted(pack) for pack in sorted(packs)]
