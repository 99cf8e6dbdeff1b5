"""Slots that each hold a pack. Packs are filled from a window of the stream, whatever the layout."""

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..order.bits import Served
from ..order.blend import LARGEST_WINDOW, Blend, Draw
from ..order.block import BlockOrder
from .slots import Chunks, Cursor, Flat, SampleSlots, Slot, TokenCounts

_KEPT_SAMPLES = 1 << 18  # whose packs stay in memory, which is more than the global batches that are planned ahead
BUFFERS_PER_LANE = 8
_PATIENCE = 64  # samples that are tried for a pack's last gap


class _Window(NamedTuple):
    draws: np.ndarray  # a row for each, pack after pack
    positions: np.ndarray  # of those
    edges: np.ndarray  # where each pack starts, and where the last one ends

    def slots(self, start: int, stop: int) -> list[Slot]:
        bounds = itertools.pairwise(self.edges[start : stop + 1].tolist())
        return [tuple(Draw(*row) for row in self.draws[low:high].tolist()) for low, high in bounds]


class PackSlots(SampleSlots):
    def __init__(self, blend: Blend, lengths: TokenCounts, capacity: int, window: int, kept: int = 16) -> None:
        """At least `kept` planned windows stay in memory."""

        def with_lengths(positions: np.ndarray) -> np.ndarray:
            draws = blend.draws(positions)
            return np.column_stack([draws, lengths(draws[:, 0])])

        self.blend, self._draws = blend, Chunks(blend, with_lengths)
        self._capacity, self._window = capacity, window
        self._packs = functools.lru_cache(max(kept, _KEPT_SAMPLES // self._window_at(0)))(self._plan)
        self._count = functools.lru_cache(1 << 16)(lambda start: len(self._packs(start).edges) - 1)

    def take(self, cursor: Cursor, count: int) -> list[Slot]:
        return [slot for window, start, stop in self._windows(cursor, count) for slot in window.slots(start, stop)]

    def flat(self, cursor: Cursor, count: int) -> Flat:
        pieces = [np.empty((3, 0), np.int64)]
        for window, start, stop in self._windows(cursor, count):
            own, sizes = slice(window.edges[start], window.edges[stop]), np.diff(window.edges[start : stop + 1])
            first = pieces[-1][2, -1] + 1 if pieces[1:] else 0
            slots = np.repeat(first + np.arange(stop - start), sizes)
            pieces.append(np.stack([window.draws[own, 0], window.positions[own], slots]))
        return Flat(*np.concatenate(pieces, axis=1))

    def served(self, cursor: Cursor, received: Sequence[int]) -> Served:
        if not (cursor.pack_offset or received):
            return Served()
        window = self._packs(cursor.position)
        _, positions, slots = self.flat(cursor, max(received, default=-1) + 1)
        # A saved cursor may lie past the window's packs, if lengths have changed.
        before = window.positions[: window.edges[: cursor.pack_offset + 1][-1]]
        return Served.of(cursor.position, np.append(before, positions[np.isin(slots, received)]))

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

    def _windows(self, cursor: Cursor, count: int) -> Iterator[tuple[_Window, int, int]]:
        """Those that hold the next `count` packs, each with its range of them."""
        starts, low, high = self._starts(cursor.position), cursor.pack_offset, cursor.pack_offset + count
        while low < high:
            packs = self._count(start := next(starts))
            if low < packs:
                yield self._packs(start), low, min(high, packs)
            low, high = max(0, low - packs), high - packs

    def _starts(self, start: int) -> Iterator[int]:
        while True:
            yield start
            start = self._stop(start)

    def _stop(self, start: int) -> int:
        """An epoch's last window takes the remainder, since a short window would fill badly."""
        window, limit = self._window_at(start), self.blend.epoch_at(start).stop
        return start + window if limit - start >= 2 * window else limit

    def _window_at(self, start: int) -> int:
        return self._window

    def _fill(self, start: int, lengths: list[int]) -> list[list[int]]:
        return fill_packs(lengths, self._capacity)

    def _plan(self, start: int) -> _Window:
        draws = self._draws.between(start, self._stop(start))
        packs = self._fill(start, draws[:, 2].tolist())
        order = np.fromiter(itertools.chain.from_iterable(packs), np.int64)
        return _Window(draws[order, :2], start + order, np.cumsum([0, *map(len, packs)]))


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


class LanePackSlots(PackSlots):
    def __init__(self, blend: Blend, lengths: TokenCounts, capacity: int, window: int, lanes: int) -> None:
        self._lanes = lanes
        super().__init__(blend, lengths, capacity, window, kept=3)

    def _window_at(self, start: int) -> int:
        """From the datasets that the blend had there, so that adding one moves no window that has begun."""
        orders = [own.passes.order for own in self.blend.datasets[: len(self.blend.segment_at(start).weights)]]
        buffers = sum(order.buffer_rows for order in orders if isinstance(order, BlockOrder))
        return max(self._window, min(LARGEST_WINDOW, self._lanes * BUFFERS_PER_LANE * buffers))

    def _stop(self, start: int) -> int:
        """All of a window is served side by side, so new weights need a new window. They only ever shorten one,
        since a resume may add a change of weights behind a window that has begun."""
        return min([super()._stop(start), *(s.start for s in self.blend.segments if s.start > start)])

    def _fill(self, start: int, lengths: list[int]) -> list[list[int]]:
        by_lane = np.argsort((start + np.arange(len(lengths))) % self.blend.lanes, kind="stable").tolist()
        filled = fill_in_order([lengths[place] for place in by_lane], self._capacity)
        packs = [[by_lane[place] for place in pack] for pack in filled]
        each, longer = divmod(len(packs), self._lanes)
        starts = [lane * each + min(lane, longer) for lane in range(self._lanes)]
        # The longer runs are first, so each run keeps its place in the micro-batch to the window's end.
        return [packs[starts[number % self._lanes] + number // self._lanes] for number in range(len(packs))]


def fill_in_order(lengths: list[int], capacity: int) -> list[list[int]]:
    """Each pack takes the oldest waiting sample, and those after it that fill it best. Returns their indices."""
    waiting, packs = deque(range(len(lengths))), []
    while waiting:
        pack = [waiting.popleft()]
        room = max(0, capacity - lengths[pack[0]])
        # Bit n of a number in `sums` tells whether some of the samples tried so far have n tokens together.
        sums, tried, mask, passed, misses = [1], [], (2 << room) - 1, 0, 0
        while waiting and not sums[-1] >> room and misses < _PATIENCE:
            tried.append(waiting.popleft())
            length = lengths[tried[-1]]
            sums.append((sums[-1] | sums[-1] << length) & mask)
            passed += length
            misses += passed > room
        left, taken = sums[-1].bit_length() - 1, []
        for index, without in zip(reversed(tried), itertools.islice(reversed(sums), 1, None), strict=True):
            if without >> left & 1:  # older samples can do it alone
                waiting.appendleft(index)
            else:
                taken.append(index)
                left -= lengths[index]
        packs.append(pack + taken[::-1])
    return packs
