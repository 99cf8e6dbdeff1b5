"""An index on disk: a folder of NumPy arrays, whole once its `index.json` exists.

`records.npy` has an entry for each row, with its text's measures and its images', and `sizes.npy` has each image's
shape. Any other modality that the data holds adds `NAME.records.npy` and `NAME.shapes.npy`.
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

from ..common.atomic import atomic_write
from ..common.hashing import digest_bytes, digest_file
from ..errors import DataError
from ..text.sequence import IndexedSample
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


class Index:
    def __init__(self, folder: Path) -> None:
        def load(name: str) -> np.ndarray:
            path = folder / f"{name}.npy"
            if "checksums" in summary and summary["checksums"][path.name] != digest_file(path):
                raise ValueError(f"{path.name} is damaged")
            return _mapped(path)

        self.folder = folder
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            if summary["version"] != VERSION:
                raise ValueError(f"it has version {summary['version']}, and this release reads {VERSION}")
            self.records, self.usable = load("records"), load("usable")
            self.tokens = self.records["tokens"]
            columns = (self.records[name] for name in ("media_tokens", "images", "first_image"))
            self.media = {_IN_RECORDS: MediaArrays._make([*columns, load("sizes")])}
            for name in summary.get("modalities", ()):
                own = load(f"{name}.records")
                self.media[name] = MediaArrays(own["tokens"], own["items"], own["first"], load(f"{name}.shapes"))
            self.faults: dict[str, int] = summary["faults"]  # rows by cause
            self.examples: dict[str, str] = summary["examples"]  # the first message of each cause
            self.first_overlong: str = summary.get("first_overlong", "")  # its message
            self.revision: int = summary.get("revision", 0)
            self.missing: list[str] = summary["missing"]  # the first paths at which no file was found
            self.tokens_digest: str = summary["tokens_digest"]
            self.usable_digest: str = summary["usable_digest"]
            if len(self.usable) + sum(self.faults.values()) + summary.get("left_out", 0) != len(self.records):
                raise ValueError(f"{SUMMARY} does not fit its arrays")
            if "checksums" not in summary:
                self._check_by_digests()
        except (OSError, ValueError, KeyError, EOFError, TypeError, AttributeError) as error:
            raise DataError(
                f"The index in {folder} cannot be read: {error}. Run `mimo-loader index --rebuild`."
            ) from error

    @functools.cached_property
    def overlong(self) -> np.ndarray:
        """The usable rows that fit `seq_length` only if they are truncated."""
        return np.flatnonzero(self.records["truncated"] == OVERLONG) if self.first_overlong else self.usable[:0]

    def lookup(self, row: int) -> IndexedSample:
        shapes = {}
        for name, arrays in self.media.items():
            if count := arrays.items.item(row):
                first = arrays.first.item(row)
                shapes[name] = list(map(tuple, arrays.shapes[first : first + count].tolist()))
        return IndexedSample(self.tokens.item(row), shapes)

    def _check_by_digests(self) -> None:
        """Release 0.1.0 wrote no checksums, but its digests cover all that shapes a stream."""
        counts = np.stack([self.tokens, self.media[_IN_RECORDS].tokens], 1)
        if (digest_bytes(counts.data), digest_bytes(self.usable.data)) != (self.tokens_digest, self.usable_digest):
            raise ValueError("its arrays are damaged")


def _mapped(path: Path) -> np.ndarray:
    """Through Arrow, because NumPy's own map holds a descriptor, and a blend may have hundreds of indexes."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(file.read_buffer(), dtype).reshape(shape)


def write_index(folder: Path, parts: Iterable[Measures], modalities: Iterable[str]) -> None:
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

        records, usable = array_file("records"), array_file("usable")
        media = {name: array_file(f"{name}.records") for name in others}
        shapes = {_IN_RECORDS: array_file("sizes")} | {name: array_file(f"{name}.shapes") for name in others}
        for part in parts:
            by_modality = {name: _media_records(part, name, shapes[name].length) for name in shapes}
            good = (np.flatnonzero(part.text["tokens"]) + records.length).astype("<i8")
            records.append(_records(part.text, by_modality[_IN_RECORDS]))
            usable.append(good)
            for name in others:
                media[name].append(by_modality[name])
            for name in shapes:
                shapes[name].append(part.shapes.get(name, np.empty((0, 2), "<u4")))

            counts = [part.text["tokens"], *(own["tokens"] for own in by_modality.values())]
            tokens_digest.update(np.stack(counts, 1).tobytes())
            usable_digest.update(good.tobytes())
            missing += part.missing[: _WATCHED_PATHS - len(missing)]
            first_overlong = first_overlong or next((row.message for row in part.overlong), "")
            for fault in part.faults:
                faults[fault.cause] += 1
                examples.setdefault(fault.cause, fault.message)
    summary = {"version": VERSION, "faults": faults, "examples": examples, "missing": missing, "modalities": others}
    summary |= {"first_overlong": first_overlong, "revision": REVISION}
    if left_out := records.length - usable.length - faults.total():  # by a filter or a slice
        summary["left_out"] = left_out
    digests = {"tokens_digest": tokens_digest.hexdigest(), "usable_digest": usable_digest.hexdigest()}
    checksums = {path.name: digest_file(path) for path in sorted(folder.glob("*.npy"))}
    with atomic_write(folder / SUMMARY) as out:
        out.write(json.dumps({**summary, **digests, "checksums": checksums}, indent=1).encode())


def _media_records(part: Measures, modality: str, items_before: int) -> np.ndarray:
    result = np.zeros(len(part.text), _MEDIA_RECORD)
    if modality in part.media:
        result["tokens"], result["items"] = part.media[modality]["tokens"], part.media[modality]["items"]
    firsts = items_before + np.cumsum(result["items"], dtype=np.uint64) - result["items"]
    result["first"] = np.where(part.text["tokens"], firsts, items_before)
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
