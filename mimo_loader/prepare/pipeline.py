"""What every worker holds: the opened datasets and the processor, and the steps that a sample takes through them."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ..config import LoaderConfig
from ..errors import EveryRankFault
from ..media import Header, Shape, modalities
from ..sources.catalog import Catalog, Resolution
from ..sources.conversation import Conversation
from ..sources.media_files import EncodedMedia
from .processor import Processor, load_processor
from .sample import IndexedSample, Sample

Progress = Callable[[int], None]  # told the id of each sample that work starts on


class MeasuredItem(NamedTuple):
    """One of a row's media. Where the index gave its shape, it is not opened and has no content."""

    modality: str
    shape: Shape
    encoded: EncodedMedia = EncodedMedia("not opened")
    header: Header | None = None


class Pipeline:
    """Threads may share one. `source` is rows in memory, which take the place of the config's dataset."""

    def __init__(self, config: LoaderConfig, source: Any = None, resolution: Resolution | None = None) -> None:
        self.config, self.source, self.modalities = config, source, modalities()
        self.catalog = Catalog(config, source, list(self.modalities.values()), resolution)

    @functools.cached_property
    def processor(self) -> Processor:
        return load_processor(self.config)

    def conversation(self, sample_id: int, row: Any, indexed: IndexedSample | None = None) -> Conversation:
        counts = {name: len(shapes) for name, shapes in indexed.shapes.items()} if indexed else None
        conversation = self.catalog.locate(sample_id)[0].conversation(row, counts)
        for item in conversation.media:
            if item.modality not in self.processor.modalities:
                raise EveryRankFault(
                    "unsupported media",
                    f"the row has {item.modality}, and only {' and '.join(self.processor.modalities)} can be "
                    f"prepared for {self.processor.name}; remove the row, or leave its {item.modality} out with the "
                    "dataset's ignore",
                )
        return conversation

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
        media = []
        for item in conversation.media:
            shape = next(known[item.modality], None) if item.modality in known else None
            if shape is not None and item.modality not in opened:
                media.append(MeasuredItem(item.modality, shape))
            else:
                encoded = dataset.find(row, item)
                header = self.modalities[item.modality].measure(encoded)
                media.append(MeasuredItem(item.modality, header.shape, encoded, header))
        return media

    def tokenize(self, conversation: Conversation, media: list[MeasuredItem]) -> Sample:
        return self.processor.builder.build(conversation, [item.shape for item in media], self.config.seq_length)

    def fetch(self, item: MeasuredItem) -> None:
        """Bring in an opened item's bytes, which `decode` would otherwise do."""
        item.encoded.read()

    def decode(self, item: MeasuredItem) -> np.ndarray:
        return self.modalities[item.modality].decode(item.encoded, item.header, self.config)


def as_indexed(sample: Sample, media: list[MeasuredItem]) -> IndexedSample:
    shapes: dict[str, list[Shape]] = {}
    for item in media:
        shapes.setdefault(item.modality, []).append(item.shape)
    return IndexedSample(len(sample.ids), shapes)
