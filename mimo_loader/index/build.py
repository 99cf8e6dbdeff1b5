"""Builds a dataset's index once, from the measures of its parts."""

import functools
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..batch.sample import FILLER, SampleReader
from ..common.hashing import digest, digest_file
from ..errors import DataError
from ..sources.dataset import Dataset
from ..sources.fingerprint import row_digest
from ..sources.user_functions import HOW_TO_CACHE, UserFunction, copy_of
from ..storage.cache import Cache
from ..workers.pool import RunTasks
from .chunks import Chunk, ChunkResult, Scanner, joined
from .scan import FIT_WIDTH, MEDIA_MEASURES, TEXT_MEASURES, BadRow, Measures, ScanTask
from .selection import Selection, rows_key
from .store import REVISION, SUMMARY, VERSION, Index, write_index

logger = logging.getLogger("mimo_loader")


def open_index(
    reader: SampleReader, number: int, run: RunTasks, selection: Selection | None, *, rebuild: bool = False
) -> Index:
    """The index of the reader's dataset `number`. Of all who ask at once, one builds it."""
    config, cache, dataset = reader.config, reader.catalog.cache, reader.catalog.datasets[number]
    function = dataset.adapter.function
    reading = [dataset.adapter.identity(), function and function.cache_key(dataset.config.version)]
    settings = [VERSION, REVISION, reading, reader.processor.settings, config.seq_length, config.verify_index]
    part_keys = _part_keys(dataset)
    kept = selection.kept if selection and len(selection.kept) < dataset.rows else None
    folder = cache.folder / "index" / digest(settings, part_keys, kept is not None and rows_key(kept))
    if rebuild or not (folder / SUMMARY).exists():
        with cache.lock(folder):
            if rebuild and folder.exists():
                _set_aside(folder)
            if not (folder / SUMMARY).exists():
                logger.info("Indexing the %d rows of %s into %s.", dataset.rows, dataset.name, folder)
                _build(reader, Scanner(reader.catalog, number, run, rebuild), kept, settings, part_keys, folder)
                if (same := _place_aside(folder)).exists():
                    _remove(same)
    index = Index(folder)
    # Not rebuilt unasked: the file may be on this node only, and other ranks may hold the index already.
    if found := next(filter(os.path.exists, index.summary.missing), None):
        raise DataError(f"The index is stale: it has {found} as missing. Run `mimo-loader index --rebuild`.")
    return index


def find_indexes(cache: Cache, wanted: str, rows: int) -> Iterator[Index]:
    """Those of any release in the cache that have a digest which a state holds."""
    for summary in sorted(cache.folder.glob(f"index/*/{SUMMARY}")):
        if f'"{wanted}"'.encode() in summary.read_bytes():
            index = Index(summary.parent)
            if wanted in (index.summary.tokens_digest, index.summary.usable_digest) and len(index.records) == rows:
                yield index


def _set_aside(folder: Path) -> None:
    """A run's past is replayed from the index that it had, so one that is whole stays for `find_indexes`."""
    try:
        Index(folder)
    except DataError:
        _remove(folder)
        return
    if (aside := _place_aside(folder)).exists():
        _remove(aside)
    folder.rename(aside)


def _place_aside(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-{digest_file(folder / SUMMARY)}")


def _remove(folder: Path) -> None:
    (folder / SUMMARY).unlink(missing_ok=True)  # first, since it says that the rest is whole
    shutil.rmtree(folder)


def _part_keys(dataset: Dataset) -> list[str]:
    keys, function = dataset.part_keys, dataset.adapter.function
    if function and not function.cache_key(dataset.config.version):
        return list(itertools.starmap(digest, zip(keys, _digest_results(dataset, function), strict=True)))
    return keys


def _digest_results(dataset: Dataset, function: UserFunction) -> Iterator[str]:
    """Of each part's every row, since an edit may mend just those that an index has as bad, which no batch shows."""
    if dataset.stored.shards[0].file:
        logger.warning("The schema function of %s reads every row at each start. %s", dataset.name, HOW_TO_CACHE)
    read, numbers = dataset.stored.reader(), itertools.count()

    def result(number: int) -> Any:
        row = copy_of(dataset.columns_of(read(number)))
        try:
            return function(row)
        except DataError as error:  # reported when its turn comes, unless the filter leaves the row out
            return str(error)

    for shard in dataset.stored.shards:
        rows = (row_digest(result, number, (), whole_paths=True) for number in itertools.islice(numbers, shard.rows))
        yield functools.reduce(digest, rows, "")


def _build(
    reader: SampleReader, scanner: Scanner, kept: np.ndarray | None, settings: Any, keys: Sequence[str], folder: Path
) -> None:
    def task(chunk: Chunk) -> ScanTask:
        return ScanTask(chunk.sample_ids, reader.config.verify_index, chunk.kept)

    widths = {name: len(reader.modalities[name].dimensions) for name in sorted(reader.processor.modalities)}
    results = scanner.scan("Indexing", kept, task, [settings, widths, FIT_WIDTH, TEXT_MEASURES.names], keys, _serialize)
    measures = functools.partial(_deserialize, widths)
    held, fitted = set[str](), set[str]()
    for own in map(measures, joined(results)):
        held.update(name for name, shapes in own.shapes.items() if len(shapes))
        fitted.update(name for name, fits in own.fits.items() if fits.any())
    write_index(folder, map(measures, joined(results)), held, fitted)


def _serialize(found: Measures) -> ChunkResult:
    """Without sample ids, which change with the parts before. A message names the file, and the row in that."""
    notes = [[row[1:] for row in found.faults], [row[1:] for row in found.overlong[:1]], found.missing]
    arrays = (own[name].tobytes() for name in sorted(found.media) for own in (found.media, found.shapes, found.fits))
    return [json.dumps(notes).encode() + b"\n" if any(notes) else b"", found.text.tobytes(), *arrays]


def _deserialize(widths: Mapping[str, int], fields: ChunkResult) -> Measures:
    """`widths` has the length of a shape, by modality."""
    notes, text, *arrays = fields
    found = Measures(np.frombuffer(text, TEXT_MEASURES), {})
    for (name, width), media, shapes, fits in zip(widths.items(), arrays[::3], arrays[1::3], arrays[2::3], strict=True):
        found.media[name] = np.frombuffer(media, MEDIA_MEASURES)
        found.shapes[name] = np.frombuffer(shapes, "<u4").reshape(-1, width)
        found.fits[name] = np.frombuffer(fits, "<u4").reshape(-1, FIT_WIDTH)
    for faults, overlong, missing in map(json.loads, notes.splitlines()):
        found.faults += (BadRow(FILLER, *row) for row in faults)
        found.overlong += (BadRow(FILLER, *row) for row in overlong)
        found.missing += missing
    return found
