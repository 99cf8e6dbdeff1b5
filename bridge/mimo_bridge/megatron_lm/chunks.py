"""One loader's batches for all chunks of a virtual pipeline, so that a rank reads and decodes each sample once."""

import itertools
from collections import deque
from collections.abc import Iterator

from mimo_loader import Batch, StateError

from ..adapter import Batches


class SharedBatches:
    """Each chunk draws every batch, at its own time. `batches` may be replaced between two steps."""

    def __init__(self, batches: Batches, chunks: int) -> None:
        self.batches = batches
        self._waiting: list[deque[Batch]] = [deque() for _ in range(chunks)]

    def of_chunk(self, chunk: int) -> Iterator[Batch]:
        return map(self._draw, itertools.repeat(chunk))

    def _draw(self, chunk: int) -> Batch:
        if not self._waiting[chunk]:
            batch = next(self.batches)
            for waiting in self._waiting:
                waiting.append(batch.copy())  # a forward step may take keys out
        return self._waiting[chunk].popleft()

    def check_all_drawn(self) -> None:
        if any(behind := [len(waiting) for waiting in self._waiting]):
            raise StateError(
                f"The chunks of the virtual pipeline are {behind} batches behind the loader, so their inputs and "
                "labels would be of different samples. Draw one batch in each forward step, in every chunk."
            )
