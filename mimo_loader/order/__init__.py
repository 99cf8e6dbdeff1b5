"""Position -> sample id, with integer arithmetic and no I/O.

An order is endless: positions [e*N, (e+1)*N) hold every row once. What these modules compute is part
of the state format, so it may never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..config import OrderConfig
from ..config.derived import order_kind
from .block import BlockOrder
from .megatron import MegatronOrder
from .permutation import FullOrder, seed_key


class Order(Protocol):
    epoch_length: int

    def rows(self, positions: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Origin:
    """The geometry that a run began with. The block order and Megatron's keep computing on it."""

    framework: str
    dp_size: int
    micro_batch_size: int  # under block order, the number of lanes
    lane_blocks: int  # in each lane's buffer


class SequentialOrder:
    def __init__(self, length: int) -> None:
        self.epoch_length = length

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.epoch_length


def make_order(
    config: OrderConfig, origin: Origin, number: int, length: int, blocks: np.ndarray | None, salt: Sequence[int]
) -> Order:
    """`number` keeps the datasets of a blend from sharing one permutation, and `salt` the revisions of one."""
    key = seed_key(config.seed, number, *salt)
    if order_kind(config) == "single":
        return SequentialOrder(length)
    if order_kind(config) == "megatron":
        return MegatronOrder(length, origin.framework, origin.dp_size, origin.micro_batch_size, config.data_sharding)
    if blocks is not None:
        return BlockOrder(length, blocks, origin.micro_batch_size, origin.lane_blocks, key)
    return FullOrder(length, key)
