"""What every worker holds: the opened datasets and the processor, and the steps that a sample takes through them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.seeded_torch import SeededTorch
from ..config import LoaderConfig
from ..errors import TOO_LONG, EveryRankFault
from ..media import Header, Modality, Shape, modalities
from ..media.files import EncodedMedia, MediaItem
from ..models.processor import Processor, load_processor
from ..order.blend import Draw
from ..sources.catalog import Catalog, Resolution
from ..sources.conversation import Conversation
from ..sources.dataset import Dataset
from ..sources.soundtracks import check_not_extracted, without_listed_tracks
from ..sources.transforms import SampleSeed
from ..sources.user_functions import UserFunction
from ..text.sequence import IndexedSample, ItemShape, TokenSequence

Progress = Callable[[int], None]  # told the id of each sample that work starts on


class MeasuredItem(NamedTuple):
    """One of a row's media. Where the index gave its shape, it is not opened and has no content."""

    modality: str
    shape: Shape
    encoded: EncodedMedia = EncodedMedia("not opened")
    header: Header | None = None
    is_carried: bool = False  # by the item before it, as a video carries its sound


class Pipeline:
    """Threads may share one. `source` is rows in memory, which take the place of the config's dataset."""

    def __init__(self, config: LoaderConfig, source: Any = None, resolution: Resolution | None = None) -> None:
        self.config, self.source, self.modalities = config, source, modalities()
        self.catalog = Catalog(config, source, resolution)
        # The modality that each one's files bring along, if the config asks for that.
        self._carried = {name: other for name, kind in self.modalities.items() if (other := kind.carries(config))}

    @functools.cached_property
    def processor(self) -> Processor:
        return load_processor(self.config)

    def seed(self, draw: Draw, salts: Sequence[int]) -> SampleSeed | None:
        """None where nothing is transformed. `salts` has each dataset's number in the run; evaluation has none."""
        number = self.catalog.number_of(draw.sample_id) if salts else None
        if number is None or not self.catalog.datasets[number].transforms.functions:
            return None
        row = draw.sample_id - self.catalog.first_ids[number]
        return SampleSeed(self.config.order.seed, salts[number], row, draw.pass_number)

    def conversation(
        self, sample_id: int, row: Any, indexed: IndexedSample | None = None, seed: SampleSeed | None = None
    ) -> Conversation:
        counts = self._own_counts(indexed) if indexed else None
        conversation = self.catalog.locate(sample_id)[0].conversation(row, counts, seed)
        for item in conversation.media:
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

    def measure(
        self,
        sample_id: int,
        conversation: Conversation,
        indexed: IndexedSample | None = None,
        opened: Collection[str] = (),
    ) -> list[MeasuredItem]:
        """Each item's shape: from the index if there is one, and from its header if not or if it is to be `opened`."""
        dataset, row = self.catalog.locate(sample_id)
        known = {name: iter(shapes) for name, shapes in indexed.shapes.items()} if indexed else {}

        def measured(name: str, item: MediaItem) -> MeasuredItem:
            shape = next(known[name], None) if name in known else None
            if shape is not None and name not in opened:
                return MeasuredItem(name, shape, is_carried=name != item.modality)
            encoded = dataset.find(row, item)
            encoded.is_carried = name != item.modality
            header = self.modalities[name].measure(encoded, self.config)
            return MeasuredItem(name, header.shape, encoded, header, encoded.is_carried)

        media = []
        for item in conversation.media:
            media.append(measured(item.modality, item))
            modality = self.modalities[item.modality]
            if modality.is_carrying(media[-1].shape):
                media.append(measured(str(modality.carries(self.config)), item))
        sounds = [item for item in media if item.header and item.modality in self._carried.values()]
        for track, listed in itertools.product(sounds, sounds):
            if track.is_carried and not listed.is_carried:
                check_not_extracted(track.encoded, _seconds(track), listed.encoded, _seconds(listed))
        return media

    def tokenize(self, conversation: Conversation, media: list[MeasuredItem], *, truncate: bool) -> TokenSequence:
        shapes = [ItemShape(item.modality, item.shape, item.is_carried) for item in media]
        sample = self.processor.builder.build(conversation, shapes, self.config.seq_length)
        if sample.overlong and not truncate:
            raise EveryRankFault(TOO_LONG, sample.overlong)
        return sample

    def decode(self, item: MeasuredItem) -> np.ndarray:
        request = self.processor.family.adapters[item.modality].request(item.shape)
        return self.modalities[item.modality].decode(item.encoded, item.header, self.config, request)

    def decode_drawn(self, sample_id: int, item: MeasuredItem, number: int, seed: SampleSeed | None) -> np.ndarray:
        """As `decode`, and then transformed. `number` is the item's place among its sample's."""
        function = seed and self.catalog.locate(sample_id)[0].transforms.functions.get(item.modality)
        if not (seed and function):
            return self.decode(item)
        modality, request = self.modalities[item.modality], self.processor.family.adapters[item.modality].request
        decoded = modality.decode(item.encoded, item.header, self._in_full, request(item.shape))
        return transformed(modality, decoded, function, seed, number)

    @functools.cached_property
    def _in_full(self) -> LoaderConfig:
        """A transform is promised the stored size."""
        return dataclasses.replace(self.config, reduced_jpeg=False)

    def blank(self, modality: str, shape: Shape) -> np.ndarray:
        return self.modalities[modality].blank(
            shape, self.config, self.processor.family.adapters[modality].request(shape)
        )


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


def as_indexed(sample: TokenSequence, media: list[MeasuredItem]) -> IndexedSample:
    shapes: dict[str, list[Shape]] = {}
    for item in media:
        shapes.setdefault(item.modality, []).append(item.shape)
    return IndexedSample(len(sample.ids), shapes)
