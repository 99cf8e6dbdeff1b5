"""A sample's way from its row to tokens and decoded media. The loader, the index, `check` and `preview` share it."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..common.generators import SeededTorch
from ..config import LoaderConfig
from ..errors import TOO_LONG, DataError, EveryRankFault
from ..media import Header, Modality, Shape, modalities
from ..media.budget import NO_LIMITS, Fit, Limits
from ..media.files import EncodedMedia, MediaItem
from ..models.processor import Processor, load_processor
from ..order.blend import Draw
from ..sample_source.task import Progress, Report
from ..sources.clips import check_not_extracted, without_listed_tracks
from ..sources.conversation import Conversation
from ..sources.dataset import Catalog, Dataset, Resolution
from ..sources.user_functions import SampleSeed, UserFunction
from ..text.sequence import ItemShape, Span, TokenSequence, overlong_of
from .budget import Fits, Item, check_settings, check_within, limits_of, shrink

FILLER = -1  # in place of a sample id
_OPENING_SECONDS = 0.01  # for the rows that are read together; some 30 small ones


class IndexedSample(NamedTuple):
    """What the index remembers of a sample."""

    length: int  # 0 for a row that is not usable
    shapes: dict[str, list[Shape]]  # by modality, for those that it has
    fits: dict[str, Fits]  # likewise, but only where an item has one


class MeasuredItem(NamedTuple):
    """One of a row's media. Where the index gave its shape, it is not opened and has no content."""

    modality: str
    shape: Shape  # as stored
    encoded: EncodedMedia = EncodedMedia("not opened")
    header: Header | None = None
    is_carried: bool = False  # by the item before it, as a video carries its sound
    limits: Limits = NO_LIMITS  # its own and its dataset's; not worked out where the index gave its fit
    fit: Fit | None = None

    @property
    def seen(self) -> Shape:
        """Its shape for the model."""
        return modalities()[self.modality].fitted(self.shape, self.fit) if self.fit else self.shape


@dataclass
class Sample:
    """Its media, and the sequences that refer to them."""

    sample_id: int
    sequences: list[TokenSequence]
    media: list[MeasuredItem] = field(default_factory=list)
    schema: str = ""  # which read its row
    unread: Sequence[str] = ()  # the columns, keys and members of its row that went unused
    seed: SampleSeed | None = None  # for its transforms
    encoded: dict[int, tuple[str, Any]] = field(default_factory=dict)  # by item: a modality, and what its adapter made
    place: int = FILLER  # among its batch's samples

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def supervised_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.weights)) for sequence in self.sequences)

    @property
    def spans(self) -> list[Span]:
        """One for each of the media that a sequence holds."""
        return list({span.item: span for sequence in self.sequences for span in sequence.spans}.values())

    @property
    def truncated(self) -> list[str]:
        return list(dict.fromkeys(cut for sequence in self.sequences for cut in sequence.truncated))

    @property
    def overlong(self) -> str:
        return overlong_of(self.sequences)

    @property
    def is_shrunk(self) -> bool:
        return any(item.fit and item.fit.is_shrunk for item in self.media)

    def placeholders(self, modality: str) -> int:
        """The embeddings that an encoder makes for it."""
        return sum(span.placeholders for span in self.spans if span.modality == modality)

    def per_sequence(self) -> list["Sample"]:
        """One for each of its sequences, with the media that this holds."""
        if len(self.sequences) == 1:
            return [self]
        held = ({s.item: self.encoded[s.item] for s in own.spans if s.item in self.encoded} for own in self.sequences)
        pairs = zip(self.sequences, held, strict=True)
        return [dataclasses.replace(self, sequences=[sequence], encoded=encoded) for sequence, encoded in pairs]

    def drop_loss(self) -> None:
        for sequence in self.sequences:
            sequence.weights[:] = 0

    def as_indexed(self) -> IndexedSample:
        shapes: dict[str, list[Shape]] = {}
        for item in self.media:
            shapes.setdefault(item.modality, []).append(item.shape)
        fitted = {item.modality for item in self.media if item.fit}
        fits = {name: [item.fit for item in self.media if item.modality == name] for name in fitted}
        return IndexedSample(self.tokens, shapes, fits)


class SampleReader:
    """The opened datasets and the processor. Threads may share one. `source` is rows in place of the config's path."""

    def __init__(self, config: LoaderConfig, source: Any = None, resolution: Resolution | None = None) -> None:
        self.config, self.modalities = config, modalities()
        self.catalog = Catalog(config, source, resolution)
        # The modality that each one's files bring along, if the config asks for that.
        self._carried = {name: other for name, kind in self.modalities.items() if (other := kind.carries(config))}

    @functools.cached_property
    def processor(self) -> Processor:
        processor = load_processor(self.config)
        for dataset in self.catalog.datasets:
            check_settings(dataset.config, dataset.name, processor)
        return processor

    def seed(self, draw: Draw, salts: Sequence[int]) -> SampleSeed | None:
        """None where nothing is transformed. `salts` has each dataset's number in the run; evaluation has none."""
        number = self.catalog.number_of(draw.sample_id) if salts else None
        if number is None or not self.catalog.datasets[number].transforms.functions:
            return None
        row = draw.sample_id - self.catalog.first_ids[number]
        return SampleSeed(self.config.order.seed, salts[number], row, draw.pass_number)

    def read(
        self,
        sample_id: int,
        row: Any,
        *,
        truncate: bool,
        seed: SampleSeed | None = None,
        indexed: IndexedSample | None = None,
        opened: Collection[str] = (),
        report: Report | None = None,
    ) -> Sample:
        """With an index, only the media of the `opened` modalities are looked at, and only those can be decoded."""
        sample = next(filter(None, self._steps(sample_id, row, seed, indexed, opened, report)))
        if sample.overlong and not truncate:
            raise EveryRankFault(TOO_LONG, sample.overlong)
        return sample

    def read_many(self, sample_ids: Iterable[int], progress: Progress) -> Iterator[tuple[int, Sample | DataError]]:
        """Each stored row's sample, truncated, or its error; in order.

        Several rows take each step in turn, which is faster since the step's code stays in the CPU's cache. They are
        as many as open in a moment, so large rows, which open slowly, do not fill the memory together.
        """
        rows_of = functools.cache(lambda dataset: dataset.stored.reader())
        outcomes: dict[int, Any] = {}

        def steps(sample_id: int) -> Iterator[None]:
            progress(sample_id)
            dataset, row = self.catalog.locate(sample_id)
            try:
                for sample in self._steps(sample_id, rows_of(dataset)(row)):
                    outcomes[sample_id] = sample
                    yield
                    progress(sample_id)
            except DataError as error:
                outcomes[sample_id] = error

        waiting = iter(sample_ids)
        while True:
            begun, deadline = {}, time.monotonic() + _OPENING_SECONDS
            for sample_id in waiting:
                begun[sample_id] = steps(sample_id)
                next(begun[sample_id], None)
                if time.monotonic() > deadline:
                    break
            if not begun:
                return
            for _ in itertools.zip_longest(*begun.values()):  # a step of each, until all are done
                pass
            for sample_id in begun:
                progress(sample_id)
                yield sample_id, outcomes.pop(sample_id)

    def _steps(
        self,
        sample_id: int,
        row: Any,
        seed: SampleSeed | None = None,
        indexed: IndexedSample | None = None,
        opened: Collection[str] = (),
        report: Report | None = None,
    ) -> Iterator[Sample | None]:
        """Yields None where `read_many` turns to other rows, and at last the sample, cut to seq_length."""
        # 1. The row, once transformed, becomes a conversation, whose media are still encoded.
        conversation = self._conversation(sample_id, row, indexed, seed)
        # 2. The media are measured, and fitted to their limits. An index has settled that for all ranks.
        media = self._measure(sample_id, conversation, indexed, opened)
        items = [Item(self.processor.family.adapters[own.modality], own.shape, own.limits) for own in media]
        if not indexed:
            media = _with_fits(media, [item.fit() for item in items])
        if report:
            report.lap("read")
        yield None
        # 3. The conversation is written out and tokenised, with placeholders for media of those shapes.
        builder, limit, shapes = self.processor.builder, self.config.seq_length, _shapes(media)
        shrinks = not indexed and self.catalog.locate(sample_id)[0].config.overlong == "shrink"
        try:
            chats = builder.write(conversation)
            yield None
            sequences = builder.tokenize(chats, shapes, limit)
            if shrinks and (overlong := overlong_of(sequences)):
                raise EveryRankFault(TOO_LONG, overlong)
        except EveryRankFault as fault:
            if not shrinks or fault.cause != TOO_LONG:
                raise
            fits, sequences = shrink(
                items,
                [item.fit for item in media],
                limit,
                lambda trial: builder.build(conversation, _shapes(_with_fits(media, trial)), limit),
            )
            media = _with_fits(media, fits)
        sample = Sample(sample_id, sequences, media, conversation.schema, conversation.unread, seed)
        check_within(sample.spans, items)
        yield sample

    def decode(self, sample: Sample, number: int, *, transform: bool = True) -> np.ndarray:
        """4. Whoever needs the content of one of its media decodes that, and transforms it."""
        item, seed = sample.media[number], sample.seed if transform else None
        modality, adapter = self.modalities[item.modality], self.processor.family.adapters[item.modality]
        function = seed and self.catalog.locate(sample.sample_id)[0].transforms.functions.get(item.modality)

        def decode(request: Any) -> np.ndarray:
            if not (seed and function):
                return modality.decode(item.encoded, item.header, self.config, request)
            decoded = modality.decode(item.encoded, item.header, self._in_full, request)
            return transformed(modality, decoded, function, seed, number)

        return adapter.decode_fitted(decode, item.seen) if item.fit else decode(adapter.request(item.shape))

    def _conversation(
        self, sample_id: int, row: Any, indexed: IndexedSample | None, seed: SampleSeed | None
    ) -> Conversation:
        counts = self._own_counts(indexed) if indexed else None
        conversation = self.catalog.locate(sample_id)[0].conversation(row, counts, seed)
        for item in conversation.all_media:
            if item.modality not in self.processor.modalities:
                raise self.unsupported(item.modality)
        return without_listed_tracks(conversation, self._carried) if self._carried else conversation

    def _own_counts(self, indexed: IndexedSample) -> dict[str, int]:
        """The items that the row itself lists, without those that others carry."""
        counts = {name: len(shapes) for name, shapes in indexed.shapes.items()}
        for name, shapes in indexed.shapes.items():
            if (carried := self.modalities[name].carries(self.config)) in counts:
                counts[str(carried)] -= sum(map(self.modalities[name].is_carrying, shapes))
        return counts

    def unsupported(self, modality: str) -> EveryRankFault:
        processor = self.processor
        reason = (
            f" (its {modality} cannot be reproduced: {processor.refused[modality]})"
            if modality in processor.refused
            else ""
        )
        return EveryRankFault(
            "unsupported media",
            f"the row has {modality}, and only {' and '.join(processor.modalities)} can be prepared for "
            f"{processor.name}{reason}; name a processor that takes {modality}, or leave it out with the dataset's "
            "ignore",
        )

    def with_carriers(self, names: Collection[str], dataset: Dataset) -> set[str]:
        """The modalities whose columns must be read to decode these, and to tell a video that is listed twice."""
        held = {*dataset.adapter.media_columns, *dataset.adapter.first_modalities}
        compared = (name for pair in self._carried.items() if held.issuperset(pair) for name in pair)
        return {*names, *compared, *(name for name, other in self._carried.items() if other in names)}

    def with_carried(self, names: Collection[str]) -> set[str]:
        """These modalities, and those that their files bring along."""
        return {*names, *(self._carried[name] for name in names if name in self._carried)}

    def _measure(
        self, sample_id: int, conversation: Conversation, indexed: IndexedSample | None, opened: Collection[str]
    ) -> list[MeasuredItem]:
        """Each item's shape: from the index if there is one, and from its header if not or if it is to be `opened`."""
        dataset, row = self.catalog.locate(sample_id)
        known = {name: iter(shapes) for name, shapes in indexed.shapes.items()} if indexed else {}
        fits = {name: iter(own) for name, own in indexed.fits.items()} if indexed else {}

        def measured(name: str, item: MediaItem) -> MeasuredItem:
            shape = next(known[name], None) if name in known else None
            fit = next(fits[name], None) if name in fits else None
            if shape is not None and name not in opened:
                return MeasuredItem(name, shape, is_carried=name != item.modality, fit=fit)
            encoded = dataset.find(row, item)
            encoded.is_carried = name != item.modality
            header = self.modalities[name].measure(encoded, self.config)
            adapter, limits = self.processor.family.adapters[name], NO_LIMITS
            if not (indexed or encoded.is_carried):
                limits = limits_of(adapter, dataset.config, item.limits, encoded.clip, header)
            return MeasuredItem(name, header.shape, encoded, header, encoded.is_carried, limits, fit)

        media = []
        for item in conversation.all_media:
            media.append(measured(item.modality, item))
            modality = self.modalities[item.modality]
            if modality.is_carrying(media[-1].shape):
                media.append(measured(str(modality.carries(self.config)), item))
        sounds = [item for item in media if item.header and item.modality in self._carried.values()]
        for track, listed in itertools.product(sounds, sounds):
            if track.is_carried and not listed.is_carried:
                check_not_extracted(track.encoded, _seconds(track), listed.encoded, _seconds(listed))
        return media

    @functools.cached_property
    def _in_full(self) -> LoaderConfig:
        """A transform is promised the stored size."""
        return dataclasses.replace(self.config, reduced_jpeg=False)

    def blank(self, modality: str, shape: Shape) -> np.ndarray:
        return self.modalities[modality].blank(
            shape, self.config, self.processor.family.adapters[modality].request(shape)
        )


def _with_fits(media: list[MeasuredItem], fits: Fits) -> list[MeasuredItem]:
    return [item if fit is item.fit else item._replace(fit=fit) for item, fit in zip(media, fits, strict=True)]


def _shapes(media: list[MeasuredItem]) -> list[ItemShape]:
    return [ItemShape(item.modality, item.seen, item.is_carried) for item in media]


def _seconds(sound: MeasuredItem) -> float:
    samples, rate = sound.shape
    return samples / rate


def transformed(
    modality: Modality, decoded: np.ndarray, function: UserFunction, seed: SampleSeed, number: int
) -> np.ndarray:
    def change(item: Any) -> Any:
        rng = seed.generator(modality.name, number)
        result = function(item, rng)
        # A transform of torchvision's v2 passes on what is no image.
        return result[0] if isinstance(result, tuple) and len(result) == 2 and result[1] is rng else result

    with SeededTorch(int(seed.generator("torch", number).integers(1 << 63))):
        return modality.transform(decoded, change)
