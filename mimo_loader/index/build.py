"""Builds a dataset's index once, in parts that survive an interruption."""

import hashlib
import io
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..atomic import atomic_write
from ..errors import DataError
from ..hashing import digest
from ..maker import Maker
from .scan import RECORD, Measured, chunks, scan
from .store import SUMMARY, VERSION, Index

logger = logging.getLogger("mimo_loader")
_WATCHED_PATHS = 4096


def open_index(maker: Maker, number: int, rank: int = 0, *, rebuild: bool = False) -> Index:
    """The index of the maker's dataset `number`. Of all who ask at once, one builds it."""
    config, dataset = maker.config, maker.datasets[number]
    key = digest(VERSION, dataset.identity(), maker.processor.settings, config.seq_length, config.verify_index)
    folder = maker.cache.folder / "index" / key
    if rebuild or not (folder / SUMMARY).exists():
        with maker.cache.lock(folder):
            if rebuild and folder.exists():
                (folder / SUMMARY).unlink(missing_ok=True)
                shutil.rmtree(folder)
            if not (folder / SUMMARY).exists():
                logger.info("Indexing the %d rows of %s into %s.", dataset.rows, dataset.name, folder)
                _build(maker, number, folder, rank)
    index = Index(folder)
    # Not rebuilt unasked: the file may be on this node only, and other ranks may hold the index already.
    for path in filter(os.path.exists, index.missing):
        raise DataError(f"The index is stale: it has {path} as missing. Run `mimo-loader index --rebuild`.")
    return index


def _build(maker: Maker, number: int, folder: Path, rank: int) -> None:
    first_id, rows = maker.first_ids[number], maker.datasets[number].rows
    parts = {ids: folder / "parts" / f"{ids.start - first_id}-{len(ids)}.npz" for ids in chunks(first_id, rows)}
    missing = [ids for ids, path in parts.items() if not path.exists()]
    done = rows - sum(map(len, missing))
    with tqdm(total=rows, initial=done, unit="row", desc="Indexing", disable=None, leave=False) as bar:
        for measured, ids in zip(scan(maker, missing, maker.config.verify_index, rank), missing, strict=True):
            with atomic_write(parts[ids]) as out:
                np.savez(out, records=measured.records, sizes=measured.sizes, faults=json.dumps(measured[2:]))
            bar.update(len(ids))
    _merge(list(parts.values()), folder)
    shutil.rmtree(folder / "parts")


def _merge(paths: list[Path], folder: Path) -> None:
    def parts() -> Iterator[Measured]:
        for path in paths:
            with np.load(path) as part:
                yield Measured(part["records"], part["sizes"], *json.loads(part["faults"].item()))

    faults: Counter[str] = Counter()
    examples: dict[str, str] = {}
    missing: list[str] = []
    tokens_digest, usable_digest = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    rows = images = 0
    with (
        atomic_write(folder / "records.npy") as records,
        atomic_write(folder / "sizes.npy") as sizes,
        atomic_write(folder / "usable.npy") as usable,
    ):
        layouts: tuple[Any, ...] = (
            (records, RECORD, ()),
            (sizes, np.dtype("<u4"), (2,)),
            (usable, np.dtype("<i8"), ()),
        )
        for out, dtype, shape in layouts:
            out.write(_header(dtype, (0, *shape)))
        for part in parts():
            part.records["first_image"] += images
            good = (np.flatnonzero(part.records["tokens"]) + rows).astype("<i8")
            for (out, _, _), array in zip(layouts, (part.records, part.sizes, good), strict=True):
                out.write(array.tobytes())
            tokens_digest.update(np.stack([part.records["tokens"], part.records["media_tokens"]], 1).tobytes())
            usable_digest.update(good.tobytes())
            rows, images = rows + len(part.records), images + len(part.sizes)
            missing += part.missing[: _WATCHED_PATHS - len(missing)]
            for _, cause, message in part.faults:
                faults[cause] += 1
                examples.setdefault(cause, message)
        for (out, dtype, shape), length in zip(layouts, (rows, images, rows - faults.total()), strict=True):
            out.seek(0)  # NumPy leaves room in a header for the first dimension to grow
            out.write(_header(dtype, (length, *shape)))
    summary = {"version": VERSION, "faults": faults, "examples": examples, "missing": missing}
    digests = {"tokens_digest": tokens_digest.hexdigest(), "usable_digest": usable_digest.hexdigest()}
    with atomic_write(folder / SUMMARY) as out:
        out.write(json.dumps(summary | digests, indent=1).encode())


def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    out = io.BytesIO()
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out, header)
    return out.getvalue()
