"""A rank's slots of a micro-batch -> one batch: the pure function that every kind of worker runs."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import TOO_LONG, DataError, EveryRankFault, SampleFault
from ..order.blend import Draw
from ..plan.slots import Slot
from ..sources.dataset import Dataset
from ..sources.transforms import SampleSeed
from ..storage.shard import Members
from ..text.sequence import IndexedSample, TokenSequence
from .batch_arrays import BatchArrays, Skip, SlotChecksums
from .collate import MEGATRON_FIELDS, collate
from .pipeline import MeasuredItem, Pipeline, Progress, as_indexed
from .shares import Holding
from .timer import Timer


class _Entry(NamedTuple):
    place: int  # of its slot
    draw: Draw
    sample: TokenSequence
    media: list[MeasuredItem]
    seed: SampleSeed | None


@dataclass(frozen=True)
class BatchTask:
    slots: dict[int, Slot]  # by their place in the micro-batch; without scalable_dp, those of other ranks too
    holding: Holding
    training: bool = True
    indexed: dict[int, IndexedSample] = field(default_factory=dict)  # by sample id; empty without an index
    salts: tuple[int, ...] = ()  # by dataset, for the seeds of transforms; empty where none apply
    truncating: frozenset[int] = frozenset()  # the numbers of the datasets whose overlong samples are cut
    rows: dict[int, Any] = field(default_factory=dict)  # that were read for it, by sample id

    def run(self, pipeline: Pipeline, progress: Progress) -> BatchArrays:
        """A sample's whole way, from its draw to the arrays of a batch."""
        if not self.holding.text_share.fields:
            return self._nothing_read()
        arrays, timer, entries = BatchArrays(), Timer(), []
        for place, draw in self._draws():
            sample_id, seed = draw.sample_id, pipeline.seed(draw, self.salts)
            indexed, dataset_number = self._trusted(pipeline, sample_id), pipeline.catalog.number_of(sample_id)
            progress(sample_id)
            try:
                # 1. The draw gives a row.
                row = self._row(pipeline, sample_id)
                # 2. The row, once transformed, becomes a conversation, whose media are still encoded.
                conversation = pipeline.conversation(sample_id, row, indexed, seed)
                # 3. Every reading rank measures the media, and tokenises.
                opened = {*self._decoded_at(pipeline, place), *self._verified_at(place)}
                media = pipeline.measure(sample_id, conversation, indexed, opened)
                timer.lap("read")
                sample = pipeline.tokenize(conversation, media, truncate=dataset_number in self.truncating)
                self._check(pipeline, sample, media, indexed)
                timer.lap("tokenize")
            except DataError as error:
                self._skip_or_raise(pipeline, arrays, place, sample_id, error)
                continue
            entries.append(_Entry(place, draw, sample, media, seed))
            arrays.unread.update(itertools.product([dataset_number], conversation.unread))

        if self.salts and pipeline.config.packing == "full":
            self._check_packs(pipeline, entries)

        samples: dict[int, list[tuple[int, TokenSequence]]] = {place: [] for place in self.slots}
        for entry in entries:
            samples[entry.place].append((entry.draw.sample_id, entry.sample))
        for place in self.holding.places:  # before decoding, which not every rank does
            arrays.checksums[place] = SlotChecksums.of(samples[place], self.holding.input_keys)

        # 4. Only the module that owns a modality decodes it. That waits until all the text is done, because each
        # item pushes the tokenizer out of the CPU's cache.
        if self.holding.decodes or self.holding.verifies:
            for entry in entries:
                progress(entry.draw.sample_id)
                for span in entry.sample.spans:
                    if span.modality in self._decoded_at(pipeline, entry.place):
                        self._decode(pipeline, arrays, entry, span.item, timer)
                    elif span.modality in self._verified_at(entry.place):
                        self._verify(pipeline, entry, span.item, timer)

        # 5. The rank's shares are collated.
        collate(arrays, samples, self.holding, pipeline, self.training)
        timer.lap("collate")
        arrays.seconds, arrays.counts["bytes_read"] = dict(timer.seconds), pipeline.catalog.bytes_read.take()
        return arrays

    @property
    def sample_ids(self) -> list[int]:
        """Those that it reads."""
        return [draw.sample_id for _, draw in self._draws()] if self.holding.text_share.fields else []

    def only(self, sample_id: int) -> "BatchTask":
        draw = next(draw for _, draw in self._draws() if draw.sample_id == sample_id)
        shares = tuple(dataclasses.replace(share, places=range(1)) for share in self.holding.shares)
        return dataclasses.replace(self, slots={0: (draw,)}, holding=dataclasses.replace(self.holding, shares=shares))

    def with_rows(self, pipeline: Pipeline, progress: Progress) -> "BatchTask":
        rows = {}
        for sample_id in self.sample_ids:
            if pipeline.catalog.locate(sample_id)[0].stored.cached:
                progress(sample_id)
                try:
                    rows[sample_id] = self._row(pipeline, sample_id)
                except DataError as error:  # judged where every other fault is
                    rows[sample_id] = error
        # Members that are still in their archive are the worker's to read.
        whole = {key: row for key, row in rows.items() if not isinstance(row, Members) or row.is_in_memory}
        return dataclasses.replace(self, rows=whole)

    def unneeded_columns(self, pipeline: Pipeline, dataset: Dataset) -> Collection[str]:
        """With an index, a rank need not read the media that it does not decode."""
        opened = {*self.holding.decodes, *self.holding.verifies}
        return dataset.unneeded_columns(pipeline.with_carriers(opened, dataset)) if self.indexed else ()

    def _draws(self) -> Iterator[tuple[int, Draw]]:
        return ((place, draw) for place, slot in self.slots.items() for draw in slot)

    def _nothing_read(self) -> BatchArrays:
        """An encoder's later stages only keep the count."""
        ids = {place: tuple(draw.sample_id for draw in self.slots[place]) for place in self.holding.places}
        checksums = {place: SlotChecksums(own, {}, ()) for place, own in ids.items()}
        counts = Counter(samples=sum(map(len, ids.values())))
        return BatchArrays(dict.fromkeys(MEGATRON_FIELDS), checksums=checksums, counts=counts)

    def _trusted(self, pipeline: Pipeline, sample_id: int) -> IndexedSample | None:
        """What the index has of a sample, unless a transform makes that only an estimate."""
        is_changed = self.salts and pipeline.catalog.locate(sample_id)[0].transforms.changes_rows
        return None if is_changed else self.indexed.get(sample_id)

    def _check_packs(self, pipeline: Pipeline, entries: list[_Entry]) -> None:
        room = pipeline.config.seq_length
        for _, group in itertools.groupby(entries, lambda entry: entry.place):
            pack = list(group)
            growth = [len(entry.sample.ids) - self.indexed[entry.draw.sample_id].length for entry in pack]
            is_cut = any(grown > 0 and entry.sample.truncated for entry, grown in zip(pack, growth, strict=True))
            if is_cut or sum(len(entry.sample.ids) for entry in pack) > room:
                where = self._where(pipeline, pack[growth.index(max(growth))].draw.sample_id)
                added = f"over {max(growth)}" if is_cut else max(growth)
                raise DataError(
                    f"{where}: the transform adds {added} tokens, so its pack outgrows "
                    f"seq_length={room}. Set the dataset's pack_margin to the most tokens that it can add, and leave "
                    "room for them in seq_length; or use packing='in_batch'."
                )

    def _row(self, pipeline: Pipeline, sample_id: int) -> Any:
        if self.indexed and not self.indexed[sample_id].length:
            raise EveryRankFault(
                "no longer usable", "the run began on a release that accepted the row; `mimo-loader check` says why not"
            )
        if isinstance(self.rows.get(sample_id), DataError):
            raise self.rows[sample_id]
        if sample_id in self.rows:
            return self.rows[sample_id]
        dataset, number = pipeline.catalog.locate(sample_id)
        return dataset.stored.get(number, self.unneeded_columns(pipeline, dataset))

    def _check(
        self, pipeline: Pipeline, sample: TokenSequence, media: list[MeasuredItem], indexed: IndexedSample | None
    ) -> None:
        """The last two depend on the job and not on the row, so they are never skipped."""
        if indexed and indexed != (found := as_indexed(sample, media)):
            raise EveryRankFault(
                "stale index",
                f"it has {found.length} tokens and media of {found.shapes}, not {indexed.length} and {indexed.shapes}",
            )
        for item in media:
            if item.modality not in self.holding.input_keys:
                raise DataError(f"the row has {item.modality}, which no module takes; add one named {item.modality!r}")
        if pipeline.config.batch_format == "transformers" and (odd := {*sample.weights.tolist()} - {0, 1}):
            raise DataError(
                f"an answer has the weight {min(odd):g}, and transformers' labels can only count a token or leave it "
                "out; use batch_format='megatron', whose loss_mask carries weights, or give only 0 and 1"
            )

    def _decoded_at(self, pipeline: Pipeline, place: int) -> set[str]:
        """The modalities that this rank decodes for a slot."""
        whole = not pipeline.config.scalable_dp
        return {name for share in self.holding.shares if whole or place in share.places for name in share.decodes}

    def _verified_at(self, place: int) -> tuple[str, ...]:
        return self.holding.verifies if place in self.holding.text_share.places else ()

    def _verify(self, pipeline: Pipeline, entry: _Entry, number: int, timer: Timer) -> None:
        """Finds what the rank that decodes the item for the model finds. That one reports it."""
        try:
            pipeline.decode(entry.media[number])
        except SampleFault:
            entry.sample.weights[:] = 0
        timer.lap("decode")

    def _decode(self, pipeline: Pipeline, arrays: BatchArrays, entry: _Entry, number: int, timer: Timer) -> None:
        item = entry.media[number]
        modality = pipeline.modalities[item.modality]
        try:
            modality.fetch(item.encoded)
            timer.lap("read")
            decoded = pipeline.decode_drawn(entry.draw.sample_id, item, number, entry.seed)
        except SampleFault as fault:  # the other modules keep the sample, so this one must too
            outcome = f"A blank {modality.noun} takes its place."
            if self.holding.voids_blanks:
                entry.sample.weights[:] = 0
                outcome += " The sample has no loss."
            skip = self._skip(pipeline, entry.draw.sample_id, fault, outcome)
            if entry.place in self.holding.places:
                arrays.skips.append(skip)
                arrays.counts[f"{item.modality}_blank"] += 1
            decoded = pipeline.blank(item.modality, item.shape)
        except DataError as error:
            where = self._where(pipeline, entry.draw.sample_id)
            raise DataError(f"{where}: {str(error).rstrip('.')}.") from error.__cause__
        timer.lap("decode")
        resized = pipeline.processor.family.adapters[item.modality].encode(decoded, item.shape)
        entry.sample.resized.append((item.modality, resized))
        arrays.counts[f"{item.modality}_decoded"] += 1
        timer.lap("resize")

    def _skip_or_raise(
        self, pipeline: Pipeline, arrays: BatchArrays, place: int, sample_id: int, error: DataError
    ) -> None:
        """A sample may be skipped only if every rank decides alike."""
        where = self._where(pipeline, sample_id)
        if not isinstance(error, EveryRankFault):
            raise DataError(f"{where}: {str(error).rstrip('.')}.") from error.__cause__
        indexed = self._trusted(pipeline, sample_id)
        if indexed and indexed.length:  # ranks that trust the index would not see this fault
            raise DataError(
                f"{where} has changed since it was indexed: {error}. Restore the data, or run "
                "`mimo-loader index --rebuild`."
            ) from None
        if error.cause == TOO_LONG and pipeline.catalog.locate(sample_id)[0].config.overlong == "drop":
            arrays.counts["dropped"] += place in self.holding.text_share.places
            return
        skip = self._skip(pipeline, sample_id, error, "Its slot holds filler.")
        if place in self.holding.text_share.places:
            arrays.skips.append(skip)

    def _skip(self, pipeline: Pipeline, sample_id: int, fault: SampleFault, outcome: str) -> Skip:
        found = f"{self._where(pipeline, sample_id)}: {fault}."
        if pipeline.config.on_bad_sample != "skip":
            raise DataError(f"{found} To go on past such samples, set on_bad_sample='skip'.") from None
        return Skip(fault.cause, f"{found} {outcome}")

    def _where(self, pipeline: Pipeline, sample_id: int) -> str:
        return f"{pipeline.catalog.describe(sample_id)} (rank {self.holding.rank})"
