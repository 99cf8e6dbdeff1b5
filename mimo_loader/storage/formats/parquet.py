"""Parquet, read in place, a row group at a time."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import DataError, MimoLoaderError, is_the_machines
from ..arrow import arrow_row, class_labels, unread_columns
from ..cache import Cache
from ..files import File, open_stream
from ..shard import Block, Shard

SUFFIXES = (".parquet",)


class ParquetShard(Shard):
    whole_blocks = True
    file: File

    def __init__(self, file: File, cache: Cache) -> None:
        import pyarrow.parquet as pq

        self.file, self.name = file, file.name
        with self._reading("its footer"):
            footer = cache.derived(
                file, "parquet", lambda out: pq.read_metadata(open_stream(file)).write_metadata_file(out)
            )
            self._metadata = pq.read_metadata(footer)
            self._schema = self._metadata.schema.to_arrow_schema()
            self._labels = class_labels(self._schema)
        counts = [self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)]
        starts = itertools.accumulate(counts, initial=0)
        self._groups = {start: i for i, (start, count) in enumerate(zip(starts, counts, strict=False)) if count}
        self.rows = sum(counts)

    def block_starts(self) -> Sequence[int]:
        return list(self._groups)

    def stored_bytes(self) -> int:
        return sum(self._metadata.row_group(group).total_byte_size for group in self._groups.values())

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        import pyarrow.parquet as pq

        unread = unread_columns(self._schema, omit)
        with self._reading(f"rows {start} to {stop - 1}"):
            reader = pq.ParquetFile(
                open_stream(self.file), metadata=self._metadata, pre_buffer=False, page_checksum_verification=True
            )
            columns = [name for name in self._schema.names if name not in unread]
            table = reader.read_row_group(self._groups[start], columns, use_threads=False)
        return Block(table.nbytes, functools.partial(arrow_row, table, unread=unread, labels=self._labels))

    @contextmanager
    def _reading(self, what: str) -> Iterator[Any]:
        try:
            yield
        except Exception as error:  # pyarrow reports damage as OSError, ValueError and more
            if isinstance(error, MimoLoaderError) or is_the_machines(error):
                raise
            raise DataError(f"{self.name} is damaged in {what}: {error}. Replace the file.") from error


open_shard = ParquetShard
