"""Full packing under block order that leaves each block to one rank.

The samples come as a single lane: one buffer of blocks after another. Packs are filled from near neighbours, so
each draws on one buffer or two. A window's packs are then cut into equal runs, one for each slot of the micro-batch.
Only a buffer that a cut goes through is read twice, so a window holds several buffers for each run.
"""

import itertools
from collections import deque

from ..order.blend import Blend
from ..order.block import BlockOrder
from .packs import PackSlots
from .slots import Served, TokenCounts

BUFFERS_PER_LANE = 8
LARGEST_WINDOW = 1 << 21  # samples that are planned at once, unless pack_window asks for more
_PATIENCE = 64  # samples that are tried for a pack's last gap


class LanePackSlots(PackSlots):
    def __init__(
        self, blend: Blend, served: Served, lengths: TokenCounts, capacity: int, window: int, lanes: int
    ) -> None:
        self._lanes = lanes
        super().__init__(blend, served, lengths, capacity, window, kept=3)

    def _window_at(self, start: int) -> int:
        """From the datasets that the blend had there, so that adding one moves no window that has begun."""
        datasets = self.blend.datasets[: len(self.blend.segment_at(start).weights)]
        buffers = sum(own.order.buffer_rows for own in datasets if isinstance(own.order, BlockOrder))
        return max(self._window, min(LARGEST_WINDOW, self._lanes * BUFFERS_PER_LANE * buffers))

    def _stop(self, start: int) -> int:
        """All of a window is served side by side, so new weights need a new window. They only ever shorten one,
        since a resume may add a mark behind a window that has begun."""
        return min([super()._stop(start), *(s.start for s in self.blend.segments if s.start > start)])

    def _fill(self, lengths: list[int]) -> list[list[int]]:
        packs = fill_in_order(lengths, self._capacity)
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
