"""Measures rows, for the index and for `mimo-loader check`."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..batch.sample import Sample, SampleReader
from ..errors import TOO_LONG, DataError, SampleFault
from ..media import Shape
from ..media.budget import Fit
from ..media.files import MissingMedia
from ..sample_source.task import Progress

# Over all of a sample's sequences. A row with no tokens is not usable.
TEXT_MEASURES = np.dtype(
    [*((name, "<u4") for name in ("tokens", "supervised", "placeholders", "sequences", "longest")), ("truncated", "u1")]
)
OVERLONG = 2  # in `truncated`, for a sample that was cut to seq_length; 1 is for any other cut
MEDIA_MEASURES = np.dtype([("tokens", "<u4"), ("items", "<u4")])
FIT_WIDTH = len(Fit._fields)


class BadRow(NamedTuple):
    sample_id: int
    cause: str
    message: str


@dataclass
class Measures:
    """Of consecutive rows. `text`, and each modality's array in `media`, have an entry for each row."""

    text: np.ndarray
    media: dict[str, np.ndarray]
    shapes: dict[str, np.ndarray] = field(default_factory=dict)  # by modality, one for each item
    fits: dict[str, np.ndarray] = field(default_factory=dict)  # likewise; zeros for an item without limits
    faults: list[BadRow] = field(default_factory=list)
    overlong: list[BadRow] = field(default_factory=list)  # measured as if truncated, whatever the config says
    missing: list[str] = field(default_factory=list)  # paths at which a file was looked for in vain
    # Usable rows, counted by their schema, by what was cut off, and by each name in them that went unused.
    schemas: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    unread: Counter[str] = field(default_factory=Counter)
    shrunk: int = 0  # usable rows that overlong="shrink" has made to fit
    digests: dict[int, int] = field(default_factory=dict)  # of the usable rows' content, by id, if it was decoded


@dataclass(frozen=True)
class ScanTask:
    sample_ids: range
    verify: bool  # whether to decode too
    kept: frozenset[int] | None = None  # the ids to measure, if not all; the others are neither usable nor bad

    def only(self, sample_id: int) -> "ScanTask":
        return dataclasses.replace(self, sample_ids=range(sample_id, sample_id + 1))

    def run(self, source: Any, progress: Progress) -> Measures:
        reader: SampleReader = source.reader
        catalog, names, count = reader.catalog, reader.processor.modalities, len(self.sample_ids)
        found = Measures(np.zeros(count, TEXT_MEASURES), {name: np.zeros(count, MEDIA_MEASURES) for name in names})
        shapes: dict[str, list[Shape]] = {name: [] for name in names}
        fits: dict[str, list[Shape]] = {name: [] for name in names}
        wanted = (sample_id for sample_id in self.sample_ids if self.kept is None or sample_id in self.kept)
        for sample_id, sample in reader.read_many(wanted, progress):
            number, (dataset, row) = sample_id - self.sample_ids.start, catalog.locate(sample_id)
            try:
                if isinstance(sample, DataError):
                    raise sample
                if self.verify:
                    found.digests[sample_id] = _decoded_digest(reader, sample)
            except (SampleFault, MissingMedia) as fault:
                message = f"{dataset.describe(row)}: {str(fault).rstrip('.')}."
                found.faults.append(BadRow(sample_id, fault.cause, message))
                found.missing += getattr(fault, "places", ())
                continue
            except DataError as error:
                raise DataError(f"{dataset.describe(row)}: {error}") from error.__cause__
            if sample.overlong:
                found.overlong.append(BadRow(sample_id, TOO_LONG, f"{dataset.describe(row)}: {sample.overlong}."))
            cut = OVERLONG if sample.overlong else bool(sample.truncated)
            placeholders = sum(span.placeholders for own in sample.sequences for span in own.spans)
            sequences = len(sample.sequences), max(len(own.ids) for own in sample.sequences)
            found.text[number] = sample.tokens, sample.supervised_tokens, placeholders, *sequences, cut
            for name in names:
                own = [item for item in sample.media if item.modality == name]
                found.media[name][number] = sample.placeholders(name), len(own)
                shapes[name] += (item.shape for item in own)
                fits[name] += (item.fit or Fit(0, 0) for item in own)
            found.shrunk += sample.is_shrunk
            found.schemas[sample.schema] += 1
            if not sample.overlong or dataset.config.overlong == "truncate":
                found.truncated.update(sample.truncated)
            found.unread.update(sample.unread)
        for name in names:
            found.shapes[name] = np.array(shapes[name], "<u4").reshape(-1, len(reader.modalities[name].dimensions))
            found.fits[name] = np.array(fits[name], "<u4").reshape(-1, FIT_WIDTH)
        return found


def _decoded_digest(reader: SampleReader, sample: Sample) -> int:
    """Of its tokens and its decoded media, so that neither a file's name nor its place matters."""
    hashed = xxhash.xxh3_64(repr([item.shape for item in sample.media]).encode())
    for sequence in sample.sequences:
        hashed.update(sequence.ids.tobytes())
    for item in range(len(sample.media)):
        hashed.update(np.ascontiguousarray(reader.decode(sample, item)).data)
    return hashed.intdigest()
