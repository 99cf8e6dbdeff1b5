"""Rows of Arrow tables, which Parquet files and Hugging Face datasets both are, and rows that the user hands over."""

import functools
import json
import logging
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..common import spread
from ..common.hashing import digest
from ..errors import ConfigError, DataError, EveryRankFault
from .cache import Cache
from .digests import digest_tables, digest_values
from .files import Stamp, Storage
from .limits import in_time, parse_json
from .shard import Block, Shard, Unread

logger = logging.getLogger("mimo_loader")
_BY_VERSION = "version-"  # starts a digest that takes the user's word for the rows


def unread_columns(schema: Any, omit: Collection[str]) -> list[str]:
    """Those of `omit` that hold bytes. A column of paths costs nothing to read."""
    return [field.name for field in schema if field.name in omit and "binary" in str(field.type)]


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The names behind the numbers of each `ClassLabel` column, which `datasets` keeps in the schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {}).items()
    return {name: f["names"] for name, f in features if isinstance(f, dict) and f.get("_type") == "ClassLabel"}


def arrow_row(table: Any, number: int, unread: Collection[str], labels: Mapping[str, list[str]]) -> dict[str, Any]:
    try:
        row = table.slice(number, 1).to_pylist()[0]
    except ValueError as error:
        raise EveryRankFault("unreadable row", f"the row cannot be decoded ({error}); mend or remove it") from None
    for field in table.schema:
        row[field.name] = _restore(row[field.name], field.type)
    for column in labels.keys() & row.keys():
        row[column] = labels[column][row[column]] if row[column] in range(len(labels[column])) else None
    return row | dict.fromkeys(unread, Unread())


def _restore(value: Any, kind: Any) -> Any:
    """Undo what Arrow does to ragged JSON: it stores it as text, or pads its structs with nulls."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value, "a JSON column")
    if isinstance(value, dict) and kind.num_fields:
        return {f.name: _restore(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(item, kind.value_type) for item in value]
    return value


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
    """Read through Arrow, because `datasets` would decode all media."""

    def __init__(self, dataset: Any, name: str, storage: Storage, cache: Cache) -> None:
        self.name, self.rows, self._storage, self._cache = name, len(dataset), storage, cache
        self._dataset = dataset.with_format("arrow", columns=dataset.format["columns"])
        self._labels = class_labels(dataset.features.arrow_schema)
        # Its fingerprint alone stays the same when its files are rewritten.
        paths = [own["filename"] for own in dataset.cache_files]
        if paths and all(map(os.path.exists, paths)):
            stamps = [Stamp.of(os.stat(path)) for path in paths]
            self.version = digest(dataset._fingerprint, dataset.format["columns"], paths, stamps)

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
        return arrow_row(table, 0, unread, self._labels)
