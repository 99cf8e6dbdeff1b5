"""Block order, after CorgiPile (Xu et al., The VLDB Journal, 2024), made independent of the layout.

Each epoch shuffles the blocks and cuts their sequence into equal lanes. Position p draws from lane
p % lanes, and there is a lane for each slot of the micro-batch, so a rank touches only its own lanes'
blocks. A lane is served one buffer of a few blocks at a time, with the samples in it shuffled.
"""

import functools
import math

import numpy as np

from ..errors import ConfigError
from .permutation import derive, permute

_DEFAULT_LANE_BLOCKS = 4


def blocks_per_lane(buffer_blocks: int | None, lanes: int) -> int:
    if buffer_blocks is not None and buffer_blocks < lanes:
        raise ConfigError(
            f"buffer_blocks={buffer_blocks} is fewer than the {lanes} lanes (one for each slot of the "
            f"micro-batch), and each lane needs a block of its own; set it to {lanes} or more."
        )
    return buffer_blocks // lanes if buffer_blocks else _DEFAULT_LANE_BLOCKS


def share_of_buffer(lane_blocks: int, share: float) -> int:
    """The blocks that a lane holds of one dataset in a blend."""
    return max(1, math.ceil(share * lane_blocks))


class BlockOrder:
    def __init__(self, length: int, block_starts: np.ndarray, lanes: int, per_lane: int, key: np.ndarray) -> None:
        self.epoch_length = length
        self.buffer_rows = per_lane * length // max(1, len(block_starts))  # on average
        self._starts = block_starts
        self._sizes = np.diff(block_starts, append=length)
        self.lanes = lanes
        self._per_lane = per_lane
        self._key = key
        self._epoch = functools.lru_cache(2)(self._lay_out)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        epochs, index = np.divmod(positions, self.epoch_length)
        result = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            blocks, block_edges, lane_starts, buffer_edges = self._epoch(epoch)
            place = lane_starts[positions[chosen] % self.lanes] + index[chosen] // self.lanes
            buffer = np.searchsorted(buffer_edges, place, "right") - 1
            start, stop = buffer_edges[buffer], buffer_edges[buffer + 1]
            place = start + permute(place - start, stop - start, derive(derive(self._key, epoch), buffer))
            block = np.searchsorted(block_edges, place, "right") - 1
            result[chosen] = self._starts[blocks[block]] + place - block_edges[block]
        return result

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The shuffled blocks, and where blocks, lanes and buffers start in their joined sequence."""
        length, lanes, count = self.epoch_length, self.lanes, len(self._starts)
        blocks = permute(np.arange(count), count, derive(self._key, epoch))
        block_edges = np.concatenate([[0], np.cumsum(self._sizes[blocks])])
        first_index = (np.arange(lanes) - epoch * length % lanes) % lanes
        lane_edges = np.concatenate([[0], np.cumsum((length - first_index + lanes - 1) // lanes)])
        first_block = np.searchsorted(block_edges, lane_edges, "right") - 1
        inner = [
            block_edges[first_block[lane] + self._per_lane : first_block[lane + 1] + 1 : self._per_lane]
            for lane in range(lanes)
        ]
        return blocks, block_edges, lane_edges[:-1], np.unique(np.concatenate([lane_edges, *inner]))
