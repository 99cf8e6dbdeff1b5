"""Rows that are in no file of ours: a Hugging Face dataset, or any sequence that the user hands over."""

import functools
import logging
import os
import sys
from collections.abc import Collection, Iterable
from typing import Any

from ..common import spread
from ..common.hashing import digest
from ..errors import ConfigError, DataError
from .arrow import arrow_row, as_written, class_labels, features_of, unread_columns
from .cache import Cache
from .digests import digest_tables, digest_values
from .files import Stamp, Storage
from .limits import in_time
from .shard import Block, Shard

logger = logging.getLogger("mimo_loader")
_BY_VERSION = "version-"  # starts a digest that takes the user's word for the rows


def open_rows(rows: Any, name: str, storage: Storage, cache: Cache, version: object = None) -> Shard:
    """`version` is the user's name for the rows."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return ArrowShard(rows, name, storage, cache)
    if isinstance(rows, dict | str | bytes) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise ConfigError(
            f"The source is a {type(rows).__name__}, but rows are fetched by number. Pass a list of rows or a "
            "datasets.Dataset: one split, and not streaming."
        )
    return SequenceShard(rows, name, version, storage.timeout)


class SequenceShard(Shard):
    def __init__(self, rows: Any, name: str, version: object, timeout: float) -> None:
        self.name, self.rows, self._rows, self._timeout = name, len(rows), rows, timeout
        self._is_list = type(rows) in (list, tuple)  # any other object may do work for each row
        self._named = "" if self._is_list or version is None else _BY_VERSION + digest(str(version), self.rows)

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        return self._named or self._digests[0]

    @property
    def key(self) -> str:
        # A version may be another source's too, so it is not all that keeps their indexes apart.
        return digest(self._named, self._read_digests(spread(self.rows, 16))) if self._named else self._digests[1]

    def digest_of(self, rows: int) -> str:
        return self._read_digests(range(rows))[0]

    def starts_with(self, rows: int, digest: str) -> bool:
        return not digest.startswith(_BY_VERSION) and super().starts_with(rows, digest)

    @functools.cached_property
    def _digests(self) -> tuple[str, str]:
        if not self._is_list:
            logger.warning(
                "All %d rows of %s are read at each start, to tell whether they have changed. To skip that, set the "
                "dataset's version, and change it whenever the rows change.",
                self.rows,
                self.name,
            )
        return self._read_digests(range(self.rows))

    def _read_digests(self, numbers: Iterable[int]) -> tuple[str, str]:
        current = 0

        def row(number: int) -> Any:
            nonlocal current
            current = number
            try:
                return self._fetch(number)
            except DataError:  # reported when its turn comes
                return None

        return in_time(lambda: digest_values(map(row, numbers)), lambda: f"{self.name}, row {current}", self._timeout)

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return Block(0, lambda number: self._fetch(start + number))

    def _fetch(self, number: int) -> Any:
        try:
            return self._rows[number]
        except Exception as error:  # the user's code: it is not tried again, and its traceback is the cause
            raise DataError(f"the source raised {error!r}; mend its __getitem__") from error


class ArrowShard(Shard):
    """Read through Arrow, because `datasets` would decode all media. `cells` has a CSV file's rows as plain text."""

    def __init__(self, dataset: Any, name: str, storage: Storage, cache: Cache, cells: Any = None) -> None:
        self._cells = cells
        self.name, self.rows, self._storage, self._cache = name, len(dataset), storage, cache
        columns = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
        self._dataset = dataset.with_format("arrow", columns=columns)
        self._features = features_of(dataset.features.arrow_schema)
        self._labels = class_labels(self._features)
        # Its fingerprint alone stays the same when its files are rewritten.
        paths = [own["filename"] for own in dataset.cache_files]
        if paths and all(map(os.path.exists, paths)):
            stamps = [Stamp.of(os.stat(path)) for path in paths]
            self.version = digest(dataset._fingerprint, columns, paths, stamps)

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        find = functools.partial(self.digest_of, self.rows)
        return self._cache.remembered("digest", self.version, find) if self.version else find()

    @functools.cached_property
    def key(self) -> str:
        return self.version or digest_tables(self._dataset.iter(1024), self.rows, self._labels, with_bytes=True)

    def digest_of(self, rows: int) -> str:
        return digest_tables(self._dataset.iter(1024), rows, self._labels)

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return Block(0, lambda number: self._fetch(start + number, omit))

    def _fetch(self, number: int, omit: Collection[str]) -> dict[str, Any]:
        table = self._dataset[number]
        unread = unread_columns(table.schema, omit)
        table = table.drop_columns(unread)
        self._storage.on_read(table.nbytes)
        row = arrow_row(table, 0, unread, self._features)
        return row if self._cells is None else as_written(row, self._cells[number], self._labels)
