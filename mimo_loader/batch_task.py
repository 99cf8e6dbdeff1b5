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
from .sources.image_files import EncodedImage

Skips = list[tuple[str, str]]  # each one's cause and message


class _Entry(NamedTuple):
    sample_id: int
    sample: Sample
    images: list[tuple[EncodedImage, images.Header]]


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
    skips: Skips = field(default_factory=list)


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
        skips = [made.skips if number in self.keep else [] for number in range(len(self.slots))]
        # All text first and then all pixels, because each image pushes the tokenizer out of the CPU's cache.
        slots = [
            [entry for sample_id in slot if (entry := self._read(maker, sample_id, progress, timer, own))]
            for slot, own in zip(self.slots, skips, strict=True)
        ]
        for slot, own in zip(slots, skips, strict=True) if self.needs.pixels else ():
            for entry in slot:
                progress(entry.sample_id)
                self._add_pixels(maker, entry, timer, own)
                made.counts["images_decoded"] += len(entry.sample.pixels)
        kept = []
        for slot in slots[self.keep.start : self.keep.stop]:
            samples = [entry.sample for entry in slot]
            kept.append(samples or [maker.processor.chat.filler()])
            made.marks.append(_mark([entry.sample_id for entry in slot], samples))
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

    def _read(self, maker: Maker, sample_id: int, progress: Progress, timer: Timer, skips: Skips) -> _Entry | None:
        """The sample without its pixels, or None if it is skipped: which every rank must decide alike."""
        progress(sample_id)
        indexed = self.indexed[sample_id] if self.indexed else None
        try:
            row = self._row(maker, sample_id)
            return _Entry(sample_id, *maker.sample(sample_id, row, timer, indexed, self._opens_images))
        except BadSample as fault:
            if indexed:  # ranks that trust the index would not see this fault
                raise DataError(
                    f"{self._where(maker, sample_id)} has changed since it was indexed: {fault}. Restore the "
                    "data, or run `mimo-loader index --rebuild`."
                ) from None
            skips.append(self._skip(maker, sample_id, fault, "Its slot holds filler."))
            return None
        except DataError as error:
            raise DataError(f"{self._where(maker, sample_id)}: {str(error).rstrip('.')}.") from error.__cause__

    def _add_pixels(self, maker: Maker, entry: _Entry, timer: Timer, skips: Skips) -> None:
        background = maker.config.image_background
        for image, header in entry.images[: len(entry.sample.images)]:
            try:
                image.read()
                timer.lap("read")
                pixels = images.decode(image, header, background)
            except SampleFault as fault:
                skips.append(self._skip(maker, entry.sample_id, fault, "A blank image takes its place."))
                pixels = images.blank(header.height, header.width, background)
            except DataError as error:
                raise DataError(f"{self._where(maker, entry.sample_id)}: {error}") from None
            timer.lap("decode")
            entry.sample.pixels.append(maker.processor.family.resize(pixels))
            timer.lap("resize")

    def _skip(self, maker: Maker, sample_id: int, fault: SampleFault, outcome: str) -> tuple[str, str]:
        """The fault's cause and message, if the config lets the run go on."""
        found = f"{self._where(maker, sample_id)}: {fault}."
        if maker.config.on_bad_sample != "skip":
            raise DataError(f"{found} To go on past such samples, set on_bad_sample='skip'.") from None
        return fault.cause, f"{found} {outcome}"

    def _where(self, maker: Maker, sample_id: int) -> str:
        return f"{maker.describe(sample_id)} (rank {self.rank})"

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
