"""Parquet, read in place, a row group at a time."""

import functools
import hashlib
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from ...common.hashing import digest
from ...errors import DataError, MimoLoaderError, is_the_machines
from ..arrow import arrow_row, class_labels, features_of, unread_columns
from ..cache import Cache
from ..digests import digest_tables
from ..files import File, open_stream
from ..shard import Block, Shard

SUFFIXES = (".parquet",)
_BY_FOOTER = "footer-"  # starts a digest of a remote file, whose rows would cost a request for each column and group
_MD5 = "-md5-"
_BATCH_ROWS, _BATCH_BYTES = 4096, 32 << 20


class ParquetShard(Shard):
    whole_blocks = True
    file: File

    def __init__(self, file: File, cache: Cache) -> None:
        import pyarrow.parquet as pq

        def write(out: BinaryIO) -> None:
            metadata = pq.read_metadata(io.BytesIO(footer := _footer(file)))
            if file.remote and file.stamp.version:
                own = _by_footer(footer, file.stamp.version)
            else:
                own = self._by_values(metadata, metadata.num_rows)
            out.write(own.encode() + b"\n" + footer)  # which is read from its end

        self.file, self.name, self.size = file, file.name, file.size
        with self._reading("its footer"):
            path = cache.derived(file, "parquet", write)
            with path.open("rb") as kept:
                self.digest = kept.readline().decode().strip()
            self._metadata = pq.read_metadata(path)
            self._schema = self._metadata.schema.to_arrow_schema()
            self._features = features_of(self._schema)
        if len(set(names := self._schema.names)) < len(names):
            raise DataError(f"{self.name} has the columns {names}, with one name twice; rename or drop one of them.")
        counts = [self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)]
        starts = itertools.accumulate(counts, initial=0)
        self._groups = {start: i for i, (start, count) in enumerate(zip(starts, counts, strict=False)) if count}
        self.rows = sum(counts)

    def digest_of(self, rows: int) -> str:
        return self._by_values(self._metadata, rows)

    def starts_with(self, rows: int, digest: str) -> bool:
        if not digest.startswith(_BY_FOOTER):
            return super().starts_with(rows, digest)
        # It may be a copy. What was uploaded in one piece has its MD5 as its version, in most stores.
        if rows < self.rows or not digest.startswith(_footer_digest(footer := _footer(self.file)) + _MD5):
            return False
        content = hashlib.md5(usedforsecurity=False)
        for chunk in self.file.chunks():
            content.update(chunk)
        return digest == _by_footer(footer, content.hexdigest())

    def _by_values(self, metadata: Any, rows: int) -> str:
        schema = metadata.schema.to_arrow_schema()
        leaves = map(metadata.schema.column, range(metadata.num_columns))
        paths = [own.path for own in leaves if (own.physical_type, own.logical_type.type) != ("BYTE_ARRAY", "NONE")]
        # Arrow reads these only whole.
        paths += [field.name for field in schema if "extension<" in str(field.type) or "map<" in str(field.type)]
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        at_once = max(1, min(_BATCH_ROWS, _BATCH_BYTES * metadata.num_rows // max(size, 1)))
        with self._reading("its rows"):
            batches = self._reader(metadata).iter_batches(at_once, columns=paths, use_threads=False)
            return digest_tables(batches if paths and rows else (), rows, class_labels(features_of(schema)))

    def _reader(self, metadata: Any) -> Any:
        import pyarrow.parquet as pq

        return pq.ParquetFile(
            open_stream(self.file), metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )

    def block_starts(self) -> Sequence[int]:
        return list(self._groups)

    def stored_bytes(self) -> int:
        return sum(self._metadata.row_group(group).total_byte_size for group in self._groups.values())

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        unread = unread_columns(self._schema, omit)
        with self._reading(f"rows {start} to {stop - 1}"):
            columns = [name for name in self._schema.names if name not in unread]
            table = self._reader(self._metadata).read_row_group(self._groups[start], columns, use_threads=False)
        size = table.get_total_buffer_size()  # `nbytes` fails on string views in pyarrow 21
        return Block(size, functools.partial(arrow_row, table, unread=unread, features=self._features))

    @contextmanager
    def _reading(self, what: str) -> Iterator[Any]:
        try:
            yield
        except Exception as error:  # pyarrow reports damage as OSError, ValueError and more
            if isinstance(error, MimoLoaderError) or is_the_machines(error):
                raise
            raise DataError(f"{self.name} is damaged in {what}: {error}. Replace the file.") from error


def _footer(file: File) -> bytes:
    """Mostly in one request. Of a file that is no Parquet it gives the end, which pyarrow then refuses."""
    tail = file.read(max(file.size - (64 << 10), 0), file.size)
    length = int.from_bytes(tail[-8:-4], "little") + 8 if tail.endswith(b"PAR1") else len(tail)
    return file.read(max(file.size - length, 0), file.size - len(tail)) + tail[-length:]


def _by_footer(footer: bytes, version: str) -> str:
    """Frozen, as all in `digests`."""
    version = version.strip('"')
    return _footer_digest(footer) + (_MD5 if re.fullmatch("[0-9a-f]{32}", version) else "-") + digest(version)


def _footer_digest(footer: bytes) -> str:
    return _BY_FOOTER + digest(footer)[:8]


open_shard = ParquetShard
