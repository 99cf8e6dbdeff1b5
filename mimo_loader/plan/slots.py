"""The stream as a sequence of slots. A slot holds one sample, one pack, or nothing (filler)."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..order.blend import Blend, Draw

Slot = tuple[Draw, ...]
TokenCounts = Callable[[np.ndarray], np.ndarray]  # by sample id
_CHUNK, _LARGEST_CHUNK = 1024, 1 << 18  # positions that are evaluated at once: for each dataset, and in all
_KEPT_SAMPLES = 1 << 18  # whose packs stay in memory, which is more than the global batches that are planned ahead


class Cursor(NamedTuple):
    consumed: int  # slots before this one
    position: int  # of this slot's sample, or of the first sample in its pack window
    pack_offset: int = 0


class _Chunks:
    """A function of positions, evaluated for many at once. It pays for each dataset and epoch that a call reaches."""

    def __init__(self, blend: Blend, evaluate: Callable[[np.ndarray], np.ndarray]) -> None:
        self._size = size = min(_CHUNK * len(blend.parts), _LARGEST_CHUNK, blend.epoch_at(0).stop)
        self._chunk = functools.lru_cache(4)(lambda number: evaluate(np.arange(number * size, (number + 1) * size)))

    def between(self, start: int, stop: int) -> np.ndarray:
        numbers = range(start // self._size, (stop - 1) // self._size + 1)
        pieces = (self._chunk(n)[max(0, start - n * self._size) : stop - n * self._size] for n in numbers)
        return np.concatenate(list(pieces))


class SampleSlots:
    """One sample in each slot."""

    def __init__(self, blend: Blend) -> None:
        self.blend, self._draws = blend, _Chunks(blend, blend.draws)

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        return [(Draw(*row),) for row in self._draws.between(cursor.position, cursor.position + count).tolist()]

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
        def with_lengths(positions: np.ndarray) -> np.ndarray:
            draws = blend.draws(positions)
            return np.column_stack([draws, lengths(draws[:, 0])])

        self.blend, self._draws = blend, _Chunks(blend, with_lengths)
        self._capacity, self._window = capacity, window
        self._packs = functools.lru_cache(max(16, _KEPT_SAMPLES // window))(self._plan)
        self._count = functools.lru_cache(1 << 16)(lambda start: len(self._packs(start)))

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        slots: list[Slot] = []
        starts, passed = self._starts(cursor.position), cursor.pack_offset
        while len(slots) < count:
            start = next(starts)
            packs, draws = self._packs(start), self._draws.between(start, self._stop(start))
            for pack in packs[passed : passed + count - len(slots)]:
                slots.append(tuple(Draw(draws.item(index, 0), draws.item(index, 1)) for index in pack))
            passed = max(0, passed - len(packs))
        return slots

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

    def _plan(self, start: int) -> list[list[int]]:
        return fill_packs(self._draws.between(start, self._stop(start))[:, 2].tolist(), self._capacity)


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
