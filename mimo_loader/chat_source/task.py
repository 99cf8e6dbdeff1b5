"""One rank's work on one micro-batch of chat data: what it reads, what it decodes, and what it does about faults."""

import dataclasses
import functools
import zlib
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from ..batch.collate import BatchArrays, collate
from ..batch.formats import format_of
from ..batch.routing import RankInputs
from ..batch.sample import IndexedSample, Sample, SampleReader
from ..errors import TOO_LONG, DataError, EveryRankFault, SampleFault
from ..order.blend import Draw
from ..plan.slots import Slot
from ..sample_source import ReadAhead
from ..sample_source.task import BatchTask, Checksums, Context, Progress, Report
from ..sources.dataset import Dataset
from ..storage.rows import BlockKey
from ..storage.shard import Members
from ..workers.threads import Threads
from .start_up import new_unread_names, unread_warning

if TYPE_CHECKING:
    from .source import ChatSource

_THREADS = 8
_CACHE_SHARE = 0.6  # for the blocks of coming batches; the rest keeps those that a buffer will come back to


@dataclass(frozen=True, kw_only=True)
class ChatTask(BatchTask):
    inputs: RankInputs
    training: bool
    truncating: frozenset[int]  # the numbers of the datasets whose overlong samples are cut
    by_row: frozenset[int]  # and of those that are read past the block cache
    indexed: dict[int, IndexedSample] = field(default_factory=dict)  # by sample id; empty without an index
    rows: dict[int, Any] = field(default_factory=dict)  # that were read for it, by sample id

    @property
    def sample_ids(self) -> list[int]:
        """Those that it reads."""
        return super().sample_ids if self.inputs.fields else []

    def with_slots(self, slots: dict[int, Slot], source: "ChatSource") -> Self:
        indexed = source.planner.lookup(draw.sample_id for slot in slots.values() for draw in slot)
        return dataclasses.replace(self, slots=slots, indexed=indexed)

    def with_rows(self, reader: SampleReader, progress: Progress) -> Self:
        """Carrying those that the block cache serves."""
        rows = {}
        for sample_id in self.sample_ids:
            if self.is_cached(reader, sample_id):
                progress(sample_id)
                try:
                    rows[sample_id] = self._row(reader, sample_id)
                except DataError as error:  # judged where every other fault is
                    rows[sample_id] = error
        # Members that are still in their archive are the worker's to read.
        whole = {key: row for key, row in rows.items() if not isinstance(row, Members) or row.is_in_memory}
        return dataclasses.replace(self, rows=whole)

    def is_cached(self, reader: SampleReader, sample_id: int) -> bool:
        number = reader.catalog.number_of(sample_id)
        return reader.catalog.datasets[number].stored.cached and number not in self.by_row

    def unneeded_columns(self, reader: SampleReader, dataset: Dataset) -> Collection[str]:
        """With an index, a rank need not read the media that it does not decode."""
        if not self.indexed:
            return ()
        return dataset.unneeded_columns(reader.with_carriers(self._opened(self.shares), dataset))

    def load(self, source: "ChatSource", draw: Draw, modules: Sequence[str], context: Context) -> Sample | None:
        sample_id, reader = draw.sample_id, source.reader
        if not self.inputs.fields:  # an encoder's later stages only keep the count
            return Sample(sample_id, [])
        number, seed = source.number_of(sample_id), reader.seed(draw, self.salts)
        dataset = reader.catalog.datasets[number]
        # A transform makes the index only an estimate.
        indexed = None if seed and dataset.transforms.changes_rows else self.indexed.get(sample_id)
        try:
            sample = reader.read(
                sample_id,
                self._row(reader, sample_id),
                truncate=number in self.truncating,
                seed=seed,
                indexed=indexed,
                opened=self._opened(modules or self.shares),
                report=context.report,
            )
            if indexed and indexed != (found := sample.as_indexed()):
                raise EveryRankFault(
                    "stale index",
                    f"it has {found.length} tokens and media of {found.shapes}, not {indexed.length} and "
                    f"{indexed.shapes}",
                )
        except EveryRankFault as fault:
            if indexed and indexed.length:  # ranks that trust the index would not see this fault
                raise DataError(
                    f"it has changed since it was indexed: {fault}. Restore the data, or run "
                    "`mimo-loader index --rebuild`"
                ) from None
            if not is_dropped(fault, dataset):
                raise
            context.report.counts["dropped"] += self.main_module in modules
            return None
        self._check(reader, sample)
        context.report.warnings.update(
            unread_warning(dataset, [name]) for name in new_unread_names(dataset, sample.unread)
        )
        context.report.lap("tokenize")
        if not modules:  # without scalable_dp, a rank does the work of the others too, and keeps none of it
            self._decode_media(source, sample, self._decoded(self.shares), context, is_own=False)
        return sample

    def checksums(self, samples: Sequence[Sample]) -> Checksums:
        """Taken before decoding, which not every rank does."""
        counts = {name: tuple(sample.placeholders(name) for sample in samples) for name in self.inputs.input_keys}
        tokens = tuple(map(_checksum, samples))
        return {**{f"{name} placeholder counts": own for name, own in counts.items()}, "tokens": tokens}

    def collate(self, source: "ChatSource", shares: Mapping[str, list[list[Sample]]], context: Context) -> BatchArrays:
        reader, report, main = source.reader, context.report, shares[self.main_module]
        if self.salts and self.inputs.fields and reader.config.packing == "full":
            self._check_packs(source, [pack for share in shares.values() for pack in share])
        # Decoding waits until all the text is done, because each item pushes the tokenizer out of the CPU's cache.
        for module, share in shares.items():
            for sample in (sample for slot in share for sample in slot if self.inputs.decodes[module]):
                self._decode_media(source, sample, self.inputs.decodes[module], context)
        for sample in (sample for slot in main for sample in slot if self.inputs.verifies):
            self._verify(reader, sample, context)
        arrays = collate(shares, reader, self.inputs, self.training)
        _count(source, main, report)
        report.attributes["sequence_samples"] = list(arrays.sequence_samples)
        report.counts.update(padded_tokens=arrays.padded_tokens, bytes_read=reader.catalog.bytes_read.take())
        return arrays

    def _decoded(self, modules: Collection[str]) -> set[str]:
        return {name for module in modules for name in self.inputs.decodes[module]}

    def _opened(self, modules: Collection[str]) -> set[str]:
        return self._decoded(modules) | {*(self.inputs.verifies if self.main_module in modules else ())}

    def _row(self, reader: SampleReader, sample_id: int) -> Any:
        if self.indexed and not self.indexed[sample_id].length:
            raise EveryRankFault(
                "no longer usable", "the run began on a release that accepted the row; `mimo-loader check` says why not"
            )
        if isinstance(self.rows.get(sample_id), DataError):
            raise self.rows[sample_id]
        if sample_id in self.rows:
            return self.rows[sample_id]
        dataset, number = reader.catalog.locate(sample_id)
        read = dataset.stored.get if self.is_cached(reader, sample_id) else dataset.stored.peek
        return read(number, self.unneeded_columns(reader, dataset))

    def _check(self, reader: SampleReader, sample: Sample) -> None:
        """These depend on the job and not on the row, so they are never skipped."""
        for item in sample.media:
            if item.modality not in self.inputs.input_keys:
                raise DataError(f"the row has {item.modality}, which no module takes; add one named {item.modality!r}")
        format_of(reader.config)(reader, self.inputs).check_sample(sample)

    def _check_packs(self, source: "ChatSource", packs: list[list[Sample]]) -> None:
        room = source.config.seq_length
        for pack in packs:
            growth = [sample.tokens - self.indexed[sample.sample_id].length for sample in pack]
            is_cut = any(grown > 0 and sample.truncated for sample, grown in zip(pack, growth, strict=True))
            # A sample whose sequences are longer than a pack together has one of its own.
            if is_cut or (len(pack) > 1 and sum(sample.tokens for sample in pack) > room):
                where = source.describe(pack[growth.index(max(growth))].sample_id)
                added = f"over {max(growth)}" if is_cut else max(growth)
                raise DataError(
                    f"{where} (rank {self.rank}): the transform adds {added} tokens, so its pack outgrows "
                    f"seq_length={room}. Set the dataset's pack_margin to the most tokens that it can add, and leave "
                    "room for them in seq_length; or use packing='in_batch'."
                )

    def _verify(self, reader: SampleReader, sample: Sample, context: Context) -> None:
        """Finds what the rank that decodes the items for the model finds. That one reports it."""
        context.progress(sample.sample_id)
        modalities = {*self.inputs.verifies} - {name for name, _ in sample.encoded.values()}
        try:
            for span in sample.spans:
                if span.modality in modalities:
                    reader.decode(sample, span.item, transform=False)
        except SampleFault:
            sample.drop_loss()
        context.report.lap("decode")

    def _decode_media(
        self, source: "ChatSource", sample: Sample, modalities: Collection[str], context: Context, is_own: bool = True
    ) -> None:
        reader, report = source.reader, context.report
        context.progress(sample.sample_id)
        for span in (span for span in sample.spans if span.modality in modalities):
            name, modality = span.modality, reader.modalities[span.modality]
            try:
                modality.fetch(sample.media[span.item].encoded)
                report.lap("read")
                decoded = reader.decode(sample, span.item)
            except DataError as error:  # the other modules keep the sample, so this one must too
                outcome = f"A blank {modality.noun} takes its place."
                if self.inputs.voids_blanks:
                    sample.drop_loss()
                    outcome += " The sample has no loss."
                skip = self.judge(source, sample.sample_id, error, True, outcome)
                if is_own:
                    report.skips.append(skip)
                    report.counts[f"{name}_blank"] += 1
                decoded = reader.blank(name, span.shape)
            report.lap("decode")
            sample.encoded[span.item] = name, reader.processor.family.adapters[name].encode(decoded, span.shape)
            report.counts[f"{name}_decoded"] += 1
            report.lap("resize")


def is_dropped(error: DataError, dataset: Dataset) -> bool:
    """Whether overlong="drop" passes over the sample, which is then no bad one."""
    return isinstance(error, SampleFault) and error.cause == TOO_LONG and dataset.config.overlong == "drop"


def _checksum(sample: Sample) -> int:
    result = 0
    for sequence in sample.sequences:
        result = zlib.crc32(sequence.ids.data, zlib.crc32(sequence.weights.data, result))
    return result


def _count(source: "ChatSource", slots: list[list[Sample]], report: Report) -> None:
    counts, modalities = report.counts, source.reader.processor.modalities
    for sample in (sample for slot in slots for sample in slot):
        number = source.number_of(sample.sample_id)
        for name, count in (("tokens", sample.tokens), ("supervised_tokens", sample.supervised_tokens)):
            counts[name] += count
            counts[number, name] += count
        counts["truncated"] += bool(sample.truncated)
        counts["shrunk"] += sample.is_shrunk
        for span in sample.spans:
            counts[span.modality] += 1
            counts["media_tokens"] += span.placeholders
            counts[f"{span.modality}_tokens"] += span.placeholders
    report.attributes |= {
        "num_tokens": counts["tokens"],
        "num_supervised_tokens": counts["supervised_tokens"],
        "num_images": counts["images"],
        "num_media": {name: counts[name] for name in modalities},
        "media_tokens": {name: [sum(own.placeholders(name) for own in slot) for slot in slots] for name in modalities},
    }


class BlockReaders(ReadAhead):
    def __init__(self, reader: SampleReader) -> None:
        self._reader, self._threads = reader, Threads()
        self._queued: set[BlockKey] = set()
        self.release_all()
        for _ in range(_THREADS):
            self._threads.start()

    def fetch_for(self, task: ChatTask) -> None:
        cached = (sample_id for sample_id in task.sample_ids if task.is_cached(self._reader, sample_id))
        keys = dict.fromkeys(
            dataset.stored.block_of(row, task.unneeded_columns(self._reader, dataset))
            for dataset, row in map(self._reader.catalog.locate, cached)
        )
        self._by_task.append(Counter(keys.keys()))
        self._needed += self._by_task[-1]
        for key in keys:
            if key not in self._queued and not self._reader.catalog.blocks.touch(key):
                self._queued.add(key)
                self._threads.submit(functools.partial(self._read, key))

    def has_room(self) -> bool:
        """Whether reading further ahead would leave in the cache what earlier batches still need."""
        return len(self._needed) < _CACHE_SHARE * self._reader.catalog.blocks.capacity

    def release(self) -> None:
        self._needed -= self._by_task.popleft()

    def release_all(self) -> None:
        self._by_task: deque[Counter[BlockKey]] = deque()
        self._needed: Counter[BlockKey] = Counter()

    def close(self) -> None:
        self._queued.clear()
        self._threads.close(patience=0)

    def _read(self, key: BlockKey) -> None:
        """Nobody asks for its outcome: after a failure, the worker that needs the block tries again, and reports."""
        try:
            if key in self._queued:
                self._reader.catalog.blocks.get(key, key.read)
        finally:
            self._queued.discard(key)
