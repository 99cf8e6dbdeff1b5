"""Builds a dataset's index once, in chunks that survive an interruption."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..batch.sample import SampleReader
from ..common.atomic import atomic_write
from ..common.hashing import digest
from ..errors import DataError
from ..storage.cache import Cache
from ..workers.pool import RunTasks
from .scan import BadRow, Measures, ScanTask, chunks
from .selection import Selection, rows_digest
from .store import REVISION, SUMMARY, VERSION, Index, write_index

logger = logging.getLogger("mimo_loader")


def open_index(
    reader: SampleReader, number: int, run: RunTasks, selection: Selection | None, *, rebuild: bool = False
) -> Index:
    """The index of the reader's dataset `number`. Of all who ask at once, one builds it."""
    config, cache, dataset = reader.config, reader.catalog.cache, reader.catalog.datasets[number]
    settings = reader.processor.settings, config.seq_length, config.verify_index
    key = digest(VERSION, REVISION, dataset.identity(), *settings)
    kept = selection.kept if selection and len(selection.kept) < dataset.rows else None
    folder = cache.folder / "index" / (key if kept is None else digest(key, rows_digest(kept)))
    if rebuild or not (folder / SUMMARY).exists():
        with cache.lock(folder):
            if rebuild and folder.exists():
                (folder / SUMMARY).unlink(missing_ok=True)
                shutil.rmtree(folder)
            if not (folder / SUMMARY).exists():
                logger.info("Indexing the %d rows of %s into %s.", dataset.rows, dataset.name, folder)
                _build(reader, number, run, folder, kept)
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


def _build(reader: SampleReader, number: int, run: RunTasks, folder: Path, kept: np.ndarray | None) -> None:
    first_id, rows = reader.catalog.first_ids[number], reader.catalog.datasets[number].rows
    paths = {ids: folder / "parts" / f"{ids.start - first_id}-{len(ids)}.npz" for ids in chunks(first_id, rows)}
    missing = [ids for ids, path in paths.items() if not _is_whole(path)]
    tasks = (ScanTask.among(ids, reader.config.verify_index, first_id, kept) for ids in missing)
    for measures, ids in zip(run(tasks, "Indexing", sum(map(len, missing))), missing, strict=True):
        _write_chunk(paths[ids], measures)
    held = {name for path in paths.values() for name, shapes in _read_chunk(path).shapes.items() if len(shapes)}
    write_index(folder, map(_read_chunk, paths.values()), held)
    shutil.rmtree(folder / "parts")


def _is_whole(chunk: Path) -> bool:
    try:
        _read_chunk(chunk)
    except Exception as error:  # a chunk is a zip with checksums, and damage shows in many kinds of error
        if not isinstance(error, FileNotFoundError):
            logger.warning("The index chunk %s is damaged (%r), so its rows are measured again.", chunk, error)
        return False
    return True


def _write_chunk(path: Path, measures: Measures) -> None:
    arrays = {f"media.{name}": array for name, array in measures.media.items()}
    arrays |= {f"shapes.{name}": array for name, array in measures.shapes.items()}
    notes = json.dumps([list(measures.media), measures.faults, measures.overlong, measures.missing])
    with atomic_write(path) as out:
        np.savez(out, text=measures.text, notes=notes, **arrays)  # type: ignore[arg-type]


def _read_chunk(path: Path) -> Measures:
    with np.load(path) as chunk:
        names, faults, overlong, missing = json.loads(chunk["notes"].item())
        media, shapes = ({name: chunk[f"{kind}.{name}"] for name in names} for kind in ("media", "shapes"))
        faults, overlong = ([BadRow(*row) for row in rows] for rows in (faults, overlong))
        return Measures(chunk["text"], media, shapes, faults, overlong, missing)
