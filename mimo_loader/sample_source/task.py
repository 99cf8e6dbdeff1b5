"""A rank's slots of a micro-batch -> one batch: the pure function that every kind of worker runs."""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from ..errors import DataError, EveryRankFault, SampleFault
from ..order.blend import Draw
from ..plan.slots import Slot

if TYPE_CHECKING:
    from . import SampleSource

Progress = Callable[[int], None]  # told the id of each sample that work starts on
Checksums = dict[str, tuple[int, ...]]  # of one slot, by what they cover; each has an entry for each sample
SAMPLE_IDS = "sample ids"


class Task(Protocol):
    """It holds all that its result depends on but the source, so any worker may run or repeat it."""

    @property
    def sample_ids(self) -> Sequence[int]: ...

    def run(self, source: Any, progress: Progress) -> Any: ...

    def only(self, sample_id: int) -> "Task":
        """The same work for one of its samples."""


class Skip(NamedTuple):
    cause: str
    message: str


@dataclass
class Report:
    """What a task tells the trainer beside the batch."""

    attributes: dict[str, Any] = field(default_factory=dict)  # that the batch gets
    checksums: dict[int, Checksums] = field(default_factory=dict)  # by place, for all of the rank's shares
    counts: Counter[Any] = field(default_factory=Counter)  # by name, or by a dataset's number and a name
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    skips: list[Skip] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)  # each is logged once in a run
    lap_start: float = field(default_factory=time.perf_counter)

    def lap(self, stage: str) -> None:
        """The time since the last lap counts for this stage."""
        now = time.perf_counter()
        self.seconds[stage] += now - self.lap_start
        self.lap_start = now


class Context(NamedTuple):
    """Of one run of a task."""

    task: Any  # as the source's `task` made it
    report: Report
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class BatchTask:
    rank: int
    shares: dict[str, range]  # each module's places in the micro-batch; the last module gives the batch its ids
    salts: tuple[int, ...] = ()  # each dataset's number in the run, which seeds what is random; none in evaluation
    slots: dict[int, Slot] = field(default_factory=dict)  # by place; without scalable_dp, those of other ranks too

    def run(self, source: "SampleSource", progress: Progress) -> tuple[Any, Report]:
        context = Context(self, report := Report(), progress)
        ids: dict[int, list[int]] = {place: [] for place in self.slots}
        samples: dict[int, list[Any]] = {place: [] for place in self.slots}
        for place, draw in self._draws():
            progress(draw.sample_id)
            if (sample := self._load(source, place, draw, context)) is not None:
                ids[place].append(draw.sample_id)
                samples[place].append(sample)
        for place in self.places:
            report.checksums[place] = {SAMPLE_IDS: tuple(ids[place]), **source.checksums(samples[place], self)}
        shares = {module: [samples[place] for place in places] for module, places in self.shares.items()}
        collated = source.collate(shares, context)

        own = [sample_id for place in self.shares[self.main_module] for sample_id in ids[place]]
        numbers = list(map(source.number_of, own))
        report.attributes |= {"sample_ids": own, "datasets": [source.labels[number] for number in numbers]}
        report.counts.update([(number, "samples") for number in numbers], samples=len(own))
        report.lap("collate")
        return collated, report

    @property
    def main_module(self) -> str:
        """The language model, if the rank runs that."""
        return next(reversed(self.shares))

    @property
    def places(self) -> list[int]:
        return sorted({place for places in self.shares.values() for place in places})

    @property
    def sample_ids(self) -> list[int]:
        return [draw.sample_id for _, draw in self._draws()]

    def with_slots(self, slots: dict[int, Slot], source: Any) -> Self:
        return dataclasses.replace(self, slots=slots)

    def only(self, sample_id: int) -> Self:
        draw = next(draw for _, draw in self._draws() if draw.sample_id == sample_id)
        return dataclasses.replace(self, slots={0: (draw,)}, shares=dict.fromkeys(self.shares, range(1)))

    def judge(self, source: "SampleSource", sample_id: int, error: DataError, may_skip: bool, outcome: str) -> Skip:
        """Raises, unless the sample is to be skipped. `outcome` says what happens then."""
        found = f"{source.describe(sample_id)} (rank {self.rank}): {str(error).rstrip('.')}."
        if not (may_skip and isinstance(error, SampleFault)):
            raise DataError(found) from error.__cause__
        if source.config.on_bad_sample != "skip":
            raise DataError(f"{found} To go on past such samples, set on_bad_sample='skip'.") from None
        return Skip(error.cause, f"{found} {outcome}")

    def _load(self, source: "SampleSource", place: int, draw: Draw, context: Context) -> Any:
        modules = [module for module, places in self.shares.items() if place in places]
        try:
            return source.load(draw, modules, context)
        except DataError as error:
            # One module skipping a sample alone would mispair everything after it.
            is_alike = isinstance(error, EveryRankFault)
            skip = self.judge(source, draw.sample_id, error, is_alike, "It is left out of its batch.")
            if self.main_module in modules:
                context.report.skips.append(skip)
            return None
        finally:
            context.report.lap(source.stages[0])

    def _draws(self) -> Iterator[tuple[int, Draw]]:
        return ((place, draw) for place, slot in self.slots.items() for draw in slot)
