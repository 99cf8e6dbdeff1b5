"""An index on disk: a folder of NumPy arrays, whole once its `index.json` exists.

`records.npy` has an entry for each row, with its text's measures and its images', and `sizes.npy` has each image's
shape. Any other modality that the data holds adds `NAME.records.npy` and `NAME.shapes.npy`. Where any of a
modality's items has limits, `NAME.fits.npy` has a `Fit` beside each shape. `sequences.npy` has each row's count of
sequences, and `longest.npy` the longest one's tokens; an index without them has one sequence for each row.
"""

import contextlib
import functools
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow
from pydantic import BaseModel, ValidationError

from ..batch.sample import IndexedSample
from ..common.atomic import atomic_write
from ..common.hashing import digest_bytes, digest_file
from ..errors import DataError
from ..media.budget import Fit
from .scan import OVERLONG, Measures

VERSION = 1
REVISION = 1  # of how rows are read. Raising it has every index built anew
SUMMARY = "index.json"
_IN_RECORDS = "images"
_RECORD = np.dtype(
    [
        ("tokens", "<u4"),  # 0 for a row that is not usable
        ("supervised", "<u4"),
        ("media_tokens", "<u4"),
        ("images", "<u4"),
        ("first_image", "<u8"),  # in the array of shapes
        ("truncated", "u1"),
    ]
)
_MEDIA_RECORD = np.dtype([("tokens", "<u4"), ("items", "<u4"), ("first", "<u8")])
_WATCHED_PATHS = 4096


class MediaArrays(NamedTuple):
    """One modality's. The first three have an entry for each row."""

    tokens: np.ndarray
    items: np.ndarray
    first: np.ndarray  # of the row's items in `shapes`
    shapes: np.ndarray


class Summary(BaseModel):
    """What `index.json` holds. The defaults are for the indexes of releases that did not write a key."""

    version: int
    faults: dict[str, int]  # rows by cause
    examples: dict[str, str]  # the first message of each cause
    missing: list[str]  # the first paths at which no file was found
    tokens_digest: str
    usable_digest: str
    modalities: list[str] = []  # beside images
    first_overlong: str = ""  # its message
    revision: int = 0
    left_out: int = 0  # by a filter or a slice
    checksums: dict[str, str] | None = None  # by file

    @property
    def read_rows_otherwise(self) -> bool:
        return self.revision < REVISION


def _upgrade(stored: bytes) -> Summary:
    values = json.loads(stored)
    if values["version"] != VERSION:
        raise ValueError(f"it has version {values['version']}, and this release reads {VERSION}")
    try:
        return Summary.model_validate(values)
    except ValidationError as error:
        raise ValueError(f"{SUMMARY} has no valid {error.errors()[0]['loc'][0]!r}") from None


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.summary = _upgrade((folder / SUMMARY).read_bytes())
            self.records, self.usable = self._load("records"), self._load("usable")
            self.tokens = self.records["tokens"]
            columns = (self.records[name] for name in ("media_tokens", "images", "first_image"))
            self.media = {_IN_RECORDS: MediaArrays._make([*columns, self._load("sizes")])}
            for name in self.summary.modalities:
                own, shapes = self._load(f"{name}.records"), self._load(f"{name}.shapes")
                self.media[name] = MediaArrays(own["tokens"], own["items"], own["first"], shapes)
            fitted = (name for name in self.media if f"{name}.fits.npy" in (self.summary.checksums or ()))
            self.fits = {name: self._load(f"{name}.fits") for name in fitted}
            has_counts = "sequences.npy" in (self.summary.checksums or ())
            self.sequences = self._load("sequences") if has_counts else np.broadcast_to(1, len(self.records))
            self.longest = self._load("longest") if has_counts else self.tokens
            if len(self.usable) + sum(self.summary.faults.values()) + self.summary.left_out != len(self.records):
                raise ValueError(f"{SUMMARY} does not fit its arrays")
            if self.summary.checksums is None:
                self._check_by_digests()
        except (OSError, ValueError, KeyError, EOFError, TypeError) as error:
            raise DataError(
                f"The index in {folder} cannot be read: {error}. Run `mimo-loader index --rebuild`."
            ) from error

    @functools.cached_property
    def overlong(self) -> np.ndarray:
        """The usable rows that fit `seq_length` only if they are truncated."""
        return np.flatnonzero(self.records["truncated"] == OVERLONG) if self.summary.first_overlong else self.usable[:0]

    def lookup(self, row: int) -> IndexedSample:
        shapes, fits = {}, {}
        for name, arrays in self.media.items():
            if count := arrays.items.item(row):
                first = arrays.first.item(row)
                shapes[name] = list(map(tuple, arrays.shapes[first : first + count].tolist()))
                if name in self.fits and (stored := self.fits[name][first : first + count]).any():
                    fits[name] = [Fit(*own) if any(own) else None for own in stored.tolist()]
        return IndexedSample(self.tokens.item(row), shapes, fits)

    def _load(self, name: str) -> np.ndarray:
        path, checksums = self.folder / f"{name}.npy", self.summary.checksums
        if checksums is not None and checksums[path.name] != digest_file(path):
            raise ValueError(f"{path.name} is damaged")
        return _mapped(path)

    def _check_by_digests(self) -> None:
        """Release 0.1.0 wrote no checksums, but its digests cover all that shapes a stream."""
        counts = np.stack([self.tokens, self.media[_IN_RECORDS].tokens], 1)
        found = digest_bytes(counts.data), digest_bytes(self.usable.data)
        if found != (self.summary.tokens_digest, self.summary.usable_digest):
            raise ValueError("its arrays are damaged")


def _mapped(path: Path) -> np.ndarray:
    """Through Arrow, because NumPy's own map holds a descriptor, and a blend may have hundreds of indexes."""
    with pyarrow.memory_map(str(path)) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(file.read_buffer(), dtype).reshape(shape)


def write_index(
    folder: Path, chunks: Iterable[Measures], modalities: Iterable[str], fitted: Iterable[str] = ()
) -> None:
    """Join the measures of all rows, in order, without holding them. `modalities` are those that the rows have."""
    others = sorted({*modalities} - {_IN_RECORDS})
    faults: Counter[str] = Counter()
    examples: dict[str, str] = {}
    missing: list[str] = []
    first_overlong = ""
    tokens_digest, usable_digest = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    with contextlib.ExitStack() as stack:

        def array_file(name: str) -> _GrowingArray:
            return _GrowingArray(stack.enter_context(atomic_write(folder / f"{name}.npy")))

        records, usable, sequences, longest = map(array_file, ("records", "usable", "sequences", "longest"))
        media = {name: array_file(f"{name}.records") for name in others}
        shapes = {_IN_RECORDS: array_file("sizes")} | {name: array_file(f"{name}.shapes") for name in others}
        fits = {name: array_file(f"{name}.fits") for name in fitted}
        for chunk in chunks:
            by_modality = {name: _media_records(chunk, name, shapes[name].length) for name in shapes}
            good = (np.flatnonzero(chunk.text["tokens"]) + records.length).astype("<i8")
            records.append(_records(chunk.text, by_modality[_IN_RECORDS]))
            usable.append(good)
            sequences.append(chunk.text["sequences"])
            longest.append(chunk.text["longest"])
            for name in others:
                media[name].append(by_modality[name])
            for name in shapes:
                shapes[name].append(chunk.shapes.get(name, np.empty((0, 2), "<u4")))
            for name in fits:
                fits[name].append(chunk.fits[name])

            counts = [chunk.text["tokens"], *(own["tokens"] for own in by_modality.values())]
            tokens_digest.update(np.stack(counts, 1).tobytes())
            usable_digest.update(good.tobytes())
            missing += chunk.missing[: _WATCHED_PATHS - len(missing)]
            first_overlong = first_overlong or next((row.message for row in chunk.overlong), "")
            for fault in chunk.faults:
                faults[fault.cause] += 1
                examples.setdefault(fault.cause, fault.message)
    summary = Summary(
        version=VERSION,
        faults=faults,
        examples=examples,
        missing=missing,
        tokens_digest=tokens_digest.hexdigest(),
        usable_digest=usable_digest.hexdigest(),
        modalities=others,
        first_overlong=first_overlong,
        revision=REVISION,
        left_out=records.length - usable.length - faults.total(),
        checksums={path.name: digest_file(path) for path in sorted(folder.glob("*.npy"))},
    )
    with atomic_write(folder / SUMMARY) as out:
        out.write(json.dumps(summary.model_dump(), indent=1).encode())


def _media_records(chunk: Measures, modality: str, items_before: int) -> np.ndarray:
    result = np.zeros(len(chunk.text), _MEDIA_RECORD)
    if modality in chunk.media:
        result["tokens"], result["items"] = chunk.media[modality]["tokens"], chunk.media[modality]["items"]
    firsts = items_before + np.cumsum(result["items"], dtype=np.uint64) - result["items"]
    result["first"] = np.where(chunk.text["tokens"], firsts, 0)
    return result


def _records(text: np.ndarray, images: np.ndarray) -> np.ndarray:
    result = np.zeros(len(text), _RECORD)
    for name in ("tokens", "supervised", "truncated"):
        result[name] = text[name]
    result["media_tokens"], result["images"], result["first_image"] = images["tokens"], images["items"], images["first"]
    return result


class _GrowingArray:
    """A .npy file that is whole after each `append`. NumPy leaves room in a header for the first dimension to grow."""

    def __init__(self, out: BinaryIO) -> None:
        self._out, self.length = out, 0

    def append(self, array: np.ndarray) -> None:
        self.length += len(array)
        header = {**np.lib.format.header_data_from_array_1_0(array), "shape": (self.length, *array.shape[1:])}
        self._out.seek(0)
        np.lib.format.write_array_header_1_0(self._out, header)
        self._out.seek(0, io.SEEK_END)
        self._out.write(array.tobytes())
