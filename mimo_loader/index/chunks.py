"""Reads a dataset once for a filter, a holdout or the index, and keeps the results by part.

Each part is cut into chunks, and a chunk is one task. Its result is a list of fields: bytes that can be joined to the
next chunk's, and that do not depend on the part's place in the dataset. A part has one file in the cache, to which
results are appended. They have checksums, so they need no fsync: what a stop or a crash has torn is made again.
"""

import itertools
import logging
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..common.hashing import digest
from ..sample_source.task import Task
from ..sources.dataset import Catalog
from ..workers.pool import RunTasks

logger = logging.getLogger("mimo_loader")
ChunkResult = Sequence[bytes]
_CHUNK_ROWS = 256
_JOINED_AT_ONCE = 256  # chunks
_HEADER = struct.Struct("<QQQ")  # of a result in a file: its chunk's key, its size and its checksum


class Chunk(NamedTuple):
    part: int
    start: int  # within the part
    sample_ids: range
    wanted: np.ndarray | None  # places among those ids, if not all

    @property
    def kept(self) -> frozenset[int] | None:
        return None if self.wanted is None else frozenset((self.wanted + self.sample_ids.start).tolist())

    @property
    def key(self) -> int:
        wanted = b"all" if self.wanted is None else self.wanted.tobytes()
        return xxhash.xxh3_64_intdigest(b"%d %d %s" % (self.start, len(self.sample_ids), wanted))


def chunks(catalog: Catalog, number: int, rows: np.ndarray | None) -> Iterator[Chunk]:
    """Of dataset `number`, of which `rows` are wanted, or all. Small enough to spread over workers."""
    first_id, before = catalog.first_ids[number], 0
    for part, shard in enumerate(catalog.datasets[number].stored.shards):
        size = max(_CHUNK_ROWS, min(16 * _CHUNK_ROWS, shard.rows // 4096))
        for start in range(0, shard.rows, size):
            low, high = before + start, before + min(start + size, shard.rows)
            own = None if rows is None else rows[slice(*rows.searchsorted((low, high)))]
            wanted = None if own is None or len(own) == high - low else own - low
            yield Chunk(part, start, range(first_id + low, first_id + high), wanted)
        before += shard.rows


class Scanner:
    """Of one dataset. With `rebuild`, no earlier result is used."""

    def __init__(self, catalog: Catalog, number: int, run: RunTasks, rebuild: bool) -> None:
        self._catalog, self._number, self._run, self.rebuild = catalog, number, run, rebuild
        self.dataset, self.cache, self.config = catalog.datasets[number], catalog.cache, catalog.config

    def scan(
        self,
        title: str,
        rows: np.ndarray | None,
        task: Callable[[Chunk], Task],
        settings: Any,
        part_keys: Sequence[str],
        serialize: Callable[[Any], ChunkResult] = tuple,
        inline: bool = False,
    ) -> list[bytes]:
        """Each chunk's result, for `joined`. Call it under a lock of the cache.

        A part's result must follow from its key and the `settings`. Where those are None, nothing is kept.
        """
        folder = self.cache.folder / "parts" / digest(title, settings)
        paths = [] if settings is None else [f"{folder}/{key}" for key in part_keys]
        for path in filter(os.path.exists, paths) if self.rebuild else ():
            os.remove(path)
        stored, every = list(map(_read_results, paths)), list(chunks(self._catalog, self._number, rows))
        results = [stored[chunk.part].get(chunk.key, b"") if paths else b"" for chunk in every]
        missing = {place: chunk for place, chunk in enumerate(every) if not results[place]}
        if not missing:  # and no worker is started
            return results
        if paths:
            folder.mkdir(parents=True, exist_ok=True)
        count = sum(len(chunk.sample_ids) for chunk in missing.values())
        logger.debug("%s %d of the %d rows of %s.", title, count, self.dataset.rows, self.dataset.name)
        made = self._run(map(task, missing.values()), title, count, inline)
        for result, (place, chunk) in zip(made, missing.items(), strict=True):
            results[place] = _packed(serialize(result))
            if paths:
                _append_result(paths[chunk.part], chunk.key, results[place])
        return results


def joined(results: Sequence[bytes]) -> Iterator[list[bytes]]:
    """The fields of many chunks at a time, in order. NumPy is slow on thousands of small arrays."""
    for start in range(0, len(results), _JOINED_AT_ONCE):
        some = results[start : start + _JOINED_AT_ONCE]
        yield [b"".join(field) for field in zip(*map(_unpacked, some), strict=True)]


def _packed(fields: ChunkResult) -> bytes:
    sizes = struct.pack(f"<B{len(fields)}I", len(fields), *map(len, fields))
    return zlib.compress(b"".join([sizes, *fields]), 1)


def _unpacked(result: bytes) -> ChunkResult:
    data = zlib.decompress(result)
    edges = itertools.accumulate(struct.unpack_from(f"<{data[0]}I", data, 1), initial=1 + 4 * data[0])
    return [data[start:stop] for start, stop in itertools.pairwise(edges)]


def _append_result(path: str, key: int, result: bytes) -> None:
    with open(path, "ab") as out:
        out.write(_HEADER.pack(key, len(result), xxhash.xxh3_64_intdigest(result, key)) + result)


def _read_results(path: str) -> dict[int, bytes]:
    """By their chunks' keys. The file is cut at any damage, so that results can be appended again."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
    except FileNotFoundError:
        return {}
    results, whole = {}, 0
    while (start := whole + _HEADER.size) < len(data):
        key, size, checksum = _HEADER.unpack_from(data, whole)
        if xxhash.xxh3_64_intdigest(result := data[start : start + size], key) != checksum:
            break
        results[key], whole = result, start + size
    if whole < len(data):
        logger.warning("The cache file %s is damaged from byte %d on, so those rows are read again.", path, whole)
        os.truncate(path, whole)
    return results
