"""Tells an encoder's last pipeline stage how many rows each canonical group has. Only the first stage sees text."""

import math
from collections import deque
from typing import Any

import torch
import torch.distributed as dist


def size_of(grid: Any, dimension: str) -> int:
    return dict(zip(grid.dim_names, grid.shape, strict=True)).get(dimension, 1)


class SizeRelay:
    """All ranks must make it. It has gloo groups of its own, so that it never meets the pipeline's messages."""

    def __init__(self, encoder: Any, language: Any) -> None:
        ends = [[stages[0], stages[-1]] for stages in encoder.get_rank_enum(["pp"])]
        self._group: Any = dist.new_subgroups_by_enumeration(ends, backend="gloo")[0]
        self._first, self._last = next((pair for pair in ends if dist.get_rank() in pair), ends[0])
        dp = size_of(encoder, "dp")
        self._groups = math.lcm(dp, size_of(language, "dp")) // dp
        self._sending: deque[Any] = deque()
        self._in_flight = 2 * size_of(encoder, "pp")  # more than the first stage can be ahead of the last

    def send(self, rows_per_slot: list[int]) -> None:
        rows = torch.tensor(rows_per_slot, device="cpu").view(self._groups, -1).sum(dim=1)
        self._sending.append(dist.isend(rows, self._last, self._group))
        if len(self._sending) > self._in_flight:
            self._sending.popleft().wait()

    def receive(self) -> list[int]:
        rows = torch.empty(self._groups, dtype=torch.int64, device="cpu")
        dist.recv(rows, self._first, self._group)
        return rows.tolist()
