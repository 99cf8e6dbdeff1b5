"""A dataset's files as shards. A start needs only one cached table of them all; each is opened when first read."""

import functools
import logging
import os
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ..common.hashing import digest
from ..config import DatasetConfig
from ..config.secrets import bare
from ..errors import ConfigError, DataError
from .cache import Cache
from .files import File, Stamp, Storage, for_each, is_remote
from .locate import Location, format_of, formats
from .shard import Block, Shard
from .tar_index import IndexedTarShard
from .unpack import split_suffix, unpacked

logger = logging.getLogger("mimo_loader")


class FileSummary(NamedTuple):
    """What a start needs to know of a file."""

    rows: int
    digest: str
    version: str
    size: int  # once unpacked
    stored_bytes: int
    whole_blocks: bool
    blocks: list[int] | int  # their starts, or the rows of each

    @classmethod
    def of(cls, shard: Shard) -> "FileSummary":
        starts = shard.block_starts()
        blocks = starts.step if isinstance(starts, range) else list(starts)
        return cls(
            shard.rows, shard.digest, shard.version, shard.size, shard.stored_bytes(), shard.whole_blocks, blocks
        )


class FileShard(Shard):
    """Stands for the shard of a file's format. Its `file` is the user's own, and never a copy in the cache."""

    file: File

    def __init__(self, file: File, summary: FileSummary, open_file: Callable[[File], Shard]) -> None:
        self.file, self.name, self._summary, self._open = file, file.name, summary, open_file
        self.rows, self.digest, self.version, self.size, _, self.whole_blocks, _ = summary
        file.has_same_rows = functools.partial(_has_rows, summary, open_file)

    @functools.cached_property
    def _opened(self) -> Shard:
        return self._open(self.file)

    @property
    def key(self) -> str:
        # Without the inode, which a mount may renumber: the digest has the text, and the times have the media.
        return digest(self.file.key, self.file.stamp._replace(inode=0), self.version, self.digest)

    def read(self, start: int, stop: int, omit: Collection[str]) -> Block:
        return self._opened.read(start, stop, omit)

    def digest_of(self, rows: int) -> str:
        return self._opened.digest_of(rows)

    def starts_with(self, rows: int, digest: str) -> bool:
        return self._opened.starts_with(rows, digest)

    def block_starts(self) -> Sequence[int]:
        blocks = self._summary.blocks
        return range(0, self.rows, blocks) if isinstance(blocks, int) else blocks

    def stored_bytes(self) -> int:
        return self._summary.stored_bytes


def _has_rows(summary: FileSummary, open_file: Callable[[File], Shard], file: File) -> bool:
    return FileSummary.of(open_file(file)) == summary


def stamps_of(location: Location, config: DatasetConfig, storage: Storage) -> list[Stamp]:
    stamps = for_each(storage.stamp, location.files, any(map(is_remote, location.files[:1])))
    if not (unversioned := [number for number, stamp in enumerate(stamps) if stamp.size and not stamp.version]):
        return stamps

    def for_this_start() -> str:
        logger.warning(
            "The server of %s tells no ETag or time, so its files are read anew at each start. To skip that, set the "
            "dataset's version, and change it whenever the files change.",
            location.files[unversioned[0]],
        )
        return uuid.uuid4().hex

    mark = storage.once("start", "", for_this_start) if config.version is None else str(config.version)
    return [stamp if stamp.version else stamp._replace(changed=mark) for stamp in stamps]


def open_files(
    location: Location, stamps: Sequence[Stamp], config: DatasetConfig, storage: Storage, cache: Cache
) -> list[Shard]:
    def prepared(file: File) -> str:
        """Empty for a file that is scanned. An .idx file has no keys to exclude by, and its digest needs a version."""
        may_use_idx = config.use_tar_idx and file.url not in location.excluded and file.stamp.version
        return location.prepared if may_use_idx and file.name.endswith(".tar") else ""

    def open_file(file: File) -> Shard:
        module = format_of(file.name)
        if module is None:
            raise DataError(f"{file.url} is no data file; narrow the pattern to {', '.join(formats())}.")
        options: dict[str, Any] = {"excluded": location.excluded[file.url]} if file.url in location.excluded else {}
        if config.quoted is not None:
            if split_suffix(file.name)[0] not in (".csv", ".tsv"):
                raise ConfigError(
                    f"quoted={config.quoted} is for TSV and CSV files, and {file.url} is none; remove it."
                )
            options["quoted"] = config.quoted
        if prepared(file):
            return IndexedTarShard(file, cache, location.prepared)
        return module.open_shard(unpacked(file, cache), cache, **options)

    files = [File(path, storage, stamp) for path, stamp in zip(location.files, stamps, strict=True)]
    # A file has one entry for each way to read it, which holds while the stamp does.
    names = [
        f"{file.key} {digest(own) if (own := location.excluded.get(file.url)) else prepared(file)}" for file in files
    ]

    def unknown(table: dict[str, Any]) -> dict[str, File]:
        return {n: f for n, f in zip(names, files, strict=True) if n not in table or table[n][0] != [*f.stamp]}

    def summarise(new: dict[str, File]) -> dict[str, Any]:
        entries = for_each(
            lambda file: [[*file.stamp], FileSummary.of(open_file(file))], [*new.values()], files[0].remote
        )
        return dict(zip(new, entries, strict=True))

    # It is still the same table with one file more, and another for each node's own copy of the files.
    oldest = min((stamp.changed, stamp.inode) for stamp in stamps)
    common = os.path.commonprefix([bare(path) for path in location.files]).rstrip("0123456789")  # noqa: RUF071
    table = cache.table("files", digest(common, oldest, config.quoted), unknown, summarise)
    return [FileShard(file, FileSummary(*table[name][1]), open_file) for name, file in zip(names, files, strict=True)]
