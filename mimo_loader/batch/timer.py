"""Where a task's time goes."""

import time
from collections import defaultdict


class Timer:
    """`seconds` has the time of each step, counted from the lap before it."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, step: str) -> None:
        now = time.perf_counter()
        self.seconds[step] += now - self._last
        self._last = now
