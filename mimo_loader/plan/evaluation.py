"""The micro-batches of an evaluation: every row once, in its stored order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import StateError
from ..order.blend import Draw
from .entries import BlendEntry
from .schedule import Step
from .slots import Slot


class PassPlace(NamedTuple):
    passes: int  # that are complete
    done: int  # micro-batches of the current pass that the trainer has received


class EvaluationSchedule:
    """It answers what a loader asks of a `Schedule`. An epoch is a pass, and there is no last one."""

    spent = False

    def __init__(self, entries: Sequence[BlendEntry], micro_batch_size: int, consumed: int = 0, group: int = 1) -> None:
        """It starts at the micro-batch in which `consumed` slots, counted over all passes, end.

        Filler makes the micro-batches of a pass a multiple of `group`.
        """
        self.entries, self._size = entries, micro_batch_size
        self.epoch_length = -(-sum(map(len, entries)) // (micro_batch_size * group)) * group
        self.place = PassPlace(*divmod(consumed // micro_batch_size, self.epoch_length))

    @property
    def consumed(self) -> int:
        return (self.place.passes * self.epoch_length + self.place.done) * self._size

    @property
    def epoch(self) -> int:
        return self.place.passes

    def __len__(self) -> int:
        return self.epoch_length

    def check_not_spent(self) -> None:
        """It never is."""

    def set_epoch(self, epoch: int) -> None:
        """Every pass is the same."""

    def skip(self, count: int) -> None:
        raise StateError("An evaluation loader serves every row, so it cannot skip; leave the call out.")

    def begin_iteration(self) -> None:
        """An iteration is a whole pass, so one that was broken off is not taken up again."""
        if self.place.done:
            self.place = PassPlace(0, 0)

    def steps(self) -> Iterator[Step]:
        """The micro-batches from the current place on. Taking one does not move the place."""
        passes, done = self.place
        while True:
            ids = (own for entry in self.entries for piece in entry.all_ids() for own in piece.tolist())
            rest = itertools.islice(ids, done * self._size, None)
            for number in range(done + 1, self.epoch_length + 1):
                slots: list[Slot] = [(Draw(sample_id),) for sample_id in itertools.islice(rest, self._size)]
                filler: list[Slot] = [() for _ in range(self._size - len(slots))]
                after = PassPlace(passes, number) if number < self.epoch_length else PassPlace(passes + 1, 0)
                yield Step(slots + filler, after)
            passes, done = passes + 1, 0
