"""One rank's share of a micro-batch -> one batch: the pure function that every kind of worker runs."""

import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import BadSample, DataError, SampleFault
from .maker import Indexed, Maker, Progress, Timer
from .plan.slots import Slot
from .prepare import collate, images
from .prepare.chat import Sample
from .prepare.processor import filler_with_image
from .sources.dataset import Dataset


class Mark(NamedTuple):
    """What a slot turned out to hold, for ranks to compare."""

    sample_ids: tuple[int, ...]
    placeholders: tuple[int, ...]
    tokens: tuple[int, ...]  # a checksum for each sample


@dataclass
class Made:
    """A batch as it leaves a worker: NumPy arrays, with its pixels unfinished."""

    fields: dict[str, Any]
    pixels: Any = None
    marks: list[Mark] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    seconds: Counter[str] = field(default_factory=Counter)
    skips: list[tuple[str, str]] = field(default_factory=list)  # cause and message


@dataclass(frozen=True)
class BatchTask:
    slots: list[Slot]
    keep: range  # the slots that are this rank's; with scalable_dp, all that it was given
    needs: collate.Needs
    rank: int
    training: bool = True
    indexed: dict[int, Indexed] | None = None
    rows: dict[int, Any] = field(default_factory=dict)

    @property
    def sample_ids(self) -> list[int]:
        return [sample_id for slot in self.slots for sample_id in slot] if self.needs.fields else []

    def only(self, sample_id: int) -> "BatchTask":
        return BatchTask([(sample_id,)], range(1), self.needs, self.rank, self.training, self.indexed, self.rows)

    def with_rows(self, maker: Maker, progress: Progress) -> "BatchTask":
        rows = {}
        for sample_id in self.sample_ids:
            if maker.locate(sample_id)[0].cached:
                progress(sample_id)
                try:
                    rows[sample_id] = self._row(maker, sample_id)
                except DataError as error:  # judged where every other fault is
                    rows[sample_id] = error
        return BatchTask(self.slots, self.keep, self.needs, self.rank, self.training, self.indexed, rows)

    def omit(self, dataset: Dataset) -> Collection[str]:
        return () if self._opens_images else dataset.adapter.image_columns

    def run(self, maker: Maker, progress: Progress) -> Made:
        made, timer = Made(dict.fromkeys(collate.MEGATRON_FIELDS)), Timer()
        if not self.needs.fields:
            made.marks = [Mark(self.slots[number], (), ()) for number in self.keep]
            return made
        kept: list[list[Sample]] = []
        for number, slot in enumerate(self.slots):
            skips = made.skips if number in self.keep else []
            prepared = {}
            for place, sample_id in enumerate(slot):
                progress(sample_id)
                if sample := self._prepare(maker, sample_id, timer, skips):
                    prepared[place] = sample
                    made.counts["images_decoded"] += len(sample.pixels)
            if number in self.keep:
                samples = list(prepared.values())
                kept.append(samples or [maker.processor.chat.filler()])
                made.marks.append(_mark([slot[place] for place in prepared], samples))
                _count(made.counts, samples)
        self._collate(maker, kept, made)
        timer.lap("collate")
        made.seconds, made.counts["bytes_read"] = timer.seconds, maker.take_bytes_read()
        return made

    @property
    def _opens_images(self) -> bool:
        return self.needs.pixels or self.indexed is None

    def _row(self, maker: Maker, sample_id: int) -> Any:
        if isinstance(self.rows.get(sample_id), DataError):
            raise self.rows[sample_id]
        if sample_id in self.rows:
            return self.rows[sample_id]
        dataset, number = maker.locate(sample_id)
        return dataset.row(number, self.omit(dataset))

    def _prepare(self, maker: Maker, sample_id: int, timer: Timer, skips: list[tuple[str, str]]) -> Sample | None:
        """The sample, or None if it is skipped: which every rank must decide alike."""
        config, indexed = maker.config, self.indexed and self.indexed[sample_id]

        def skip(fault: SampleFault, outcome: str) -> None:
            where = f"{maker.describe(sample_id)} (rank {self.rank})"
            if config.on_bad_sample != "skip":
                raise DataError(f"{where}: {fault}. To go on past such samples, set on_bad_sample='skip'.")
            skips.append((fault.cause, f"{where}: {fault}. {outcome}"))

        try:
            row = self._row(maker, sample_id)
            sample, found = maker.sample(sample_id, row, timer, indexed or None, self._opens_images)
        except BadSample as fault:
            if indexed:  # ranks that trust the index would not see this fault
                raise DataError(
                    f"{maker.describe(sample_id)} (rank {self.rank}) has changed since it was indexed: {fault}. "
                    "Restore the data, or run `mimo-loader index --rebuild`."
                ) from None
            return skip(fault, "Its slot holds filler.")  # type: ignore[func-returns-value]
        except DataError as error:
            raise self._located(maker, sample_id, error) from error.__cause__

        for image, header in found[: len(sample.images)] if self.needs.pixels else []:
            try:
                image.read()
                timer.lap("read")
                pixels = images.decode(image, header, config.image_background)
            except SampleFault as fault:
                skip(fault, "A blank image takes its place.")
                pixels = images.blank(header.height, header.width, config.image_background)
            except DataError as error:
                raise self._located(maker, sample_id, error) from None
            timer.lap("decode")
            sample.pixels.append(maker.processor.family.resize(pixels))
            timer.lap("resize")
        return sample

    def _located(self, maker: Maker, sample_id: int, error: DataError) -> DataError:
        return DataError(f"{maker.describe(sample_id)} (rank {self.rank}): {str(error).rstrip('.')}.")

    def _collate(self, maker: Maker, slots: list[list[Sample]], made: Made) -> None:
        config, processor = maker.config, maker.processor
        stock = config.batch_format == "transformers"
        if stock and self.training and not made.counts["images"]:
            slots = [*slots, [filler_with_image(processor)]]  # or DDP would wait for the tower's gradients
        sheet = collate.Sheet(slots, config, self.needs)
        made.fields = (collate.transformers_fields if stock else collate.megatron_fields)(sheet, self.needs, processor)
        made.counts["padded_tokens"] = sheet.shape[0] * sheet.shape[1]
        if any(sample.pixels for sample in sheet.samples):
            made.pixels = processor.family.join([sample.pixels for sample in sheet.samples])


def _mark(sample_ids: list[int], samples: list[Sample]) -> Mark:
    checksums = (zlib.crc32(sample.ids.data, zlib.crc32(sample.supervised.data)) for sample in samples)
    return Mark(tuple(sample_ids), tuple(sample.placeholders for sample in samples), tuple(checksums))


def _count(counts: Counter[str], samples: list[Sample]) -> None:
    for sample in samples:
        counts["tokens"] += len(sample.ids)
        counts["supervised_tokens"] += int(sample.supervised.sum())
        counts["media_tokens"] += sample.placeholders
        counts["images"] += len(sample.images)
        counts["truncated"] += sample.truncated
