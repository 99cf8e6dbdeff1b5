"""A run's datasets: their stored rows, and how each row becomes a conversation."""

import bisect
import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..common import spread
from ..common.hashing import digest
from ..config import DatasetConfig, LoaderConfig
from ..config.derived import datasets_of
from ..config.secrets import bare, reveal
from ..errors import ConfigError, DataError, EveryRankFault
from ..media import default_modality, modality_of
from ..media.files import EncodedMedia, MediaFinder, MediaItem
from ..plan.entries import Part
from ..storage.cache import Cache
from ..storage.file_set import open_files, stamps_of
from ..storage.files import ByteCount, Stamp, Storage, is_remote
from ..storage.limits import in_time
from ..storage.locate import Location, local_path, locate, open_with_datasets
from ..storage.objects import open_rows
from ..storage.rows import BlockCache, StoredRows
from ..storage.shard import Members, Shard
from ..storage.shared_listing import this_host
from ..storage.splits import sliced_rows, split_named_in
from .adapter import Adapter, with_preset
from .archive_rows import columns_of
from .conversation import Conversation
from .fingerprint import fingerprint, other_fingerprints, row_digest
from .selector import Selector
from .user_functions import SampleSeed, Transforms

_FIRST_EXAMPLES, _SPREAD_EXAMPLES = 4, 64  # rows that a schema may be detected from


class Resolved(NamedTuple):
    """What a dataset's config stood for when the trainer opened it."""

    config: DatasetConfig  # with its preset filled in
    location: Location
    versions: list["ShardVersion"]  # none for rows in memory, which travel with the manifest
    roots: dict[str, str]  # of its storage, so that a worker reads the same commit


class ShardVersion(NamedTuple):
    name: str
    rows: int
    digest: str
    stamp: Stamp


class Dataset:
    """`source` is rows in memory, which take the place of the config's path.

    A worker passes what the trainer has `resolved`, and so opens the same files without looking for any.
    """

    def __init__(self, config: DatasetConfig, source: Any, catalog: "Catalog", resolved: Resolved | None) -> None:
        self.config = config = resolved.config if resolved else with_preset(config)
        self.name = "the source" if source is not None else bare(str(config.path))
        self._timeout, self._cache = catalog.config.workers.timeout, catalog.cache
        storage = Storage(config.storage_options, catalog.bytes_read.add, self._timeout)
        storage.roots.update(resolved.roots if resolved else {})
        if source is not None:
            _add_roots(config, storage, "image_root")
            location, shards = Location(), [open_rows(source, self.name, storage, catalog.cache, config.version)]
        else:
            location, stamps = _find_again(resolved, storage, catalog) if resolved else _find(config, storage, catalog)
            if location.files:
                shards = open_files(location, stamps, config, storage, catalog.cache)
            else:
                shards = [open_with_datasets(location, config, storage, catalog.cache)]
        self.resolved = Resolved(config, location, list(map(_version, shards)) if source is None else [], storage.roots)
        if not any(shard.rows for shard in shards):
            raise DataError(f"{self.name} has 0 rows, and at least 1 is needed; check that it is the right data.")
        self.stored = StoredRows([shard for shard in shards if shard.rows], catalog.config.order, catalog.blocks)
        self.rows = self.stored.count
        root = config.image_root and bare(config.image_root)
        self._finder = MediaFinder(dataclasses.replace(config, image_root=root), storage, catalog.here)
        self.adapter = Adapter(config, catalog.here, catalog.config.objective == "preference")
        self.slices = None if location.slices_itself else sliced_rows(config.split, self.rows)
        self.selector, self.transforms = Selector(config, catalog.here), Transforms(config, catalog.here)
        self.unread_names = self.adapter.detect(self.name, self._examples())  # in the row that told its schema
        if location.whole_folder and not resolved:
            check_one_split(self.stored, catalog.cache)

    def conversation(
        self, row: Any, counts: Mapping[str, int] | None = None, seed: SampleSeed | None = None
    ) -> Conversation:
        """Of a stored row. `counts` has its number of items by modality, for columns that were left unread."""
        columns = self.columns_of(row)
        conversation = self.adapter(self.transforms.of_row(columns, seed) if seed else columns, counts)
        return self.adapter.with_system(conversation)

    def columns_of(self, row: Any) -> Any:
        """A stored row as the user's functions get it."""
        return columns_of(row, self.config) if isinstance(row, Members) else row

    def find(self, number: int, item: MediaItem) -> EncodedMedia:
        """The bytes behind one of the media of a row."""
        return self._finder.find(item, _folder(self.stored.locate(number)[0]))

    def unneeded_columns(self, opened: Collection[str]) -> tuple[str, ...]:
        """Those that a rank may leave unread if it opens only these modalities."""
        # The sides of a pair share the media that are equal, and all ranks must find the same.
        if self.adapter.function or self.adapter.has_pairs or self.transforms.changes_rows:
            return ()
        return tuple(column for name, own in self.adapter.media_columns.items() if name not in opened for column in own)

    def describe(self, number: int) -> str:
        shard, local = self.stored.locate(number)
        return f"{shard.name}, row {local}"

    @functools.cached_property
    def parts(self) -> list[Part]:
        """One for each of its stored shards. Rows in memory are read for it."""
        parts, seen, top = [], Counter[str](), f"{self.resolved.location.top}/"
        for shard in self.stored.shards:
            name = shard.name.removeprefix(top) if shard.file else "its data"
            seen[name] += 1  # braces may name a file twice, and URLs may differ in their queries alone
            parts.append(Part(name if seen[name] == 1 else f"{name} ({seen[name]})", shard.rows, shard.digest))
        return parts

    @property
    def is_timed(self) -> bool:
        """Whether a file's time may stand in its part's digest for the rows that were not read."""
        return bool(self.resolved.location.prepared and self.config.use_tar_idx)

    def starts_with(self, part_number: int, rows: int, digest: str) -> bool:
        """Whether the first `rows` rows of a part are those that once had `digest`."""
        shard = self.stored.shards[part_number]
        if (rows, digest) == (shard.rows, shard.digest):
            return True
        if not 0 < rows <= shard.rows:
            return False
        compare = functools.partial(shard.starts_with, rows, digest)
        if shard.file or shard.version:
            return self._cache.remembered("starts", [shard.key, rows, digest], compare)
        return compare()

    def row_digests(self, rows: Sequence[int]) -> list[str]:
        """By which a resume finds these rows again in a file that has changed."""

        def read() -> list[str]:
            return [row_digest(self.peek, row, ()) for row in rows]

        return self._cache.remembered("digests", [self.part_keys, rows], read) if self.stored.shards[0].file else read()

    @functools.cached_property
    def part_keys(self) -> list[str]:
        """For what is derived from a part on this machine. One changes when its part or the media in it may have."""
        return [digest(shard.key, self._finder.identity(_folder(shard))) for shard in self.stored.shards]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Only for the states of releases up to 0.2.0, as it reads rows."""
        default = default_modality().name
        in_files = self.stored.shards[0].file and not self.adapter.function
        # Of other modalities only those that it has, so that the columns of a new modality change no old fingerprint.
        held = [
            own for name, own in self.adapter.media_columns.items() if name in {default, *self.adapter.first_modalities}
        ]
        omitted = tuple(column for own in held for column in own) if in_files else ()
        return fingerprint(self.stored.shards, functools.partial(self.peek, omit=omitted), omitted)

    def had_fingerprint(self, saved: str) -> bool:
        """Whether these rows gave a fingerprint under another schema or columns, which left other columns out."""
        read = functools.cache(self.peek)
        default = default_modality()
        return saved in other_fingerprints(self.stored.shards, read, default.columns)

    @property
    def former_reading(self) -> str:
        """For the refusal of an older state: how to get the rows that releases up to 0.2.0 found here."""
        ways = {
            "split='all', with a pattern for the files that the run read": self.resolved.location.narrowed,
            "quoted=True": any(shard.version == "literal" for shard in self.stored.shards),
        }
        needed = " and ".join(way for way, applies in ways.items() if applies)
        return needed and f"Releases up to 0.2.0 read {self.name} otherwise. To continue such a run, set {needed}"

    def stored_identity(self) -> list[Any]:
        """Tied to this machine: all that shapes its conversations, but for a schema function."""
        return [self.part_keys, self.adapter.identity()]

    @property
    def functions(self) -> str:
        """A digest of the user's functions, which every worker must have alike."""
        own = [self.adapter.function, self.selector.function, *self.transforms.functions.values()]
        return digest([function.imported for function in own if function])

    def peek(self, number: int, omit: Collection[str] = ()) -> Any:
        """A stored row for the trainer's own thread."""
        return in_time(lambda: self.stored.peek(number, omit), lambda: self.describe(number), self._timeout)

    def _examples(self) -> Iterator[Any]:
        numbers = dict.fromkeys([*range(min(self.rows, _FIRST_EXAMPLES)), *spread(self.rows, _SPREAD_EXAMPLES)])
        faults, omit = [], self.unneeded_columns(())
        for number in numbers:
            try:
                yield self.columns_of(self.peek(number, omit))
            except EveryRankFault as fault:  # judged again when its turn comes
                faults.append(f"{self.describe(number)}: {fault}.")
        if len(faults) == len(numbers):
            raise DataError(f"None of the rows tried can be read. {faults[0]}")


def _add_roots(config: DatasetConfig, storage: Storage, *keys: str) -> None:
    for key in keys:
        if url := getattr(config, key):
            reveal(url, key)
            storage.add_root(url)


def _find(config: DatasetConfig, storage: Storage, catalog: "Catalog") -> tuple[Location, list[Stamp]]:
    path = reveal(config.path or "", "path")
    place = path if is_remote(path) else [catalog.host, local_path(path)]  # each node may have its own copy
    with storage.shared_by_ranks([place, config.split, config.subset]):
        _add_roots(config, storage, "image_root", "path")
        location = locate(config, storage, catalog.cache)
        return location, stamps_of(location, config, storage)


def _find_again(resolved: Resolved, storage: Storage, catalog: "Catalog") -> tuple[Location, list[Stamp]]:
    """The trainer's stamps hold wherever the files are the very same, and every read checks them."""
    location = resolved.location
    if catalog.is_on_trainers_host or any(map(is_remote, location.files[:1])):
        return location, [own.stamp for own in resolved.versions]
    return location, stamps_of(location, resolved.config, storage)


def _version(shard: Shard) -> ShardVersion:
    return ShardVersion(shard.name, shard.rows, shard.digest, shard.file.stamp if shard.file else Stamp(0, ""))


def _folder(shard: Shard) -> str | None:
    if shard.file:
        return shard.file.folder
    return shard.name if os.path.isdir(shard.name) else None


class Resolution(NamedTuple):
    """All that opening a run's data has looked up."""

    host: str
    here: str  # the working directory
    datasets: Sequence[Resolved]


class Catalog:
    """The datasets end to end, so that a sample id counts rows through them all. Threads may share one.

    With another's `resolution`, it opens just what that one has found.
    """

    def __init__(self, config: LoaderConfig, source: Any, resolution: Resolution | None = None) -> None:
        if source is not None and len(datasets_of(config)) > 1:
            raise ConfigError("source= replaces one dataset, and the config blends several; save it to a path.")
        self.cache, self.blocks = Cache(config.cache_dir), BlockCache(config.workers.block_cache_bytes)
        self.config, self.bytes_read = config, ByteCount()
        self.here = resolution.here if resolution else os.getcwd()
        self.host = this_host()
        self.is_on_trainers_host = not resolution or resolution.host == self.host
        resolved: Sequence[Resolved | None] = resolution.datasets if resolution else [None] * len(datasets_of(config))
        pairs = zip(datasets_of(config), resolved, strict=True)
        self.datasets = [Dataset(dataset, source, self, found) for dataset, found in pairs]
        self.resolution = Resolution(self.host, self.here, [dataset.resolved for dataset in self.datasets])
        *self.first_ids, self.rows = itertools.accumulate((dataset.rows for dataset in self.datasets), initial=0)

    @functools.cached_property
    def modalities(self) -> set[str]:
        """Those that a dataset has a column for, or has in its first row."""
        return {name for d in self.datasets for name in (*d.adapter.media_columns, *d.adapter.first_modalities)}

    def number_of(self, sample_id: int) -> int:
        """Which dataset holds a sample."""
        return bisect.bisect_right(self.first_ids, sample_id) - 1

    def locate(self, sample_id: int) -> tuple[Dataset, int]:
        """The dataset that holds a sample, and its row there."""
        number = self.number_of(sample_id)
        return self.datasets[number], sample_id - self.first_ids[number]


def check_one_split(stored: StoredRows, cache: Cache) -> None:
    """Refuses a metadata file that names the media of several splits, which `datasets` would keep apart."""

    def find() -> list[str]:
        read = stored.reader()
        return sorted({mark for number in range(stored.count) for mark in _split_marks(read, number)})

    file = stored.shards[0]
    marks = cache.remembered("splits", file.key, find)
    if len({*marks} - {""}) > 1 or marks in (["test"], ["validation"]):
        raise DataError(
            f"{file.name} names media of the splits {[mark for mark in marks if mark]}, and only 'train' is asked "
            "for. Give each split's folder its own metadata file, or give this file as the path to use all rows."
        )


def _split_marks(read: Any, number: int) -> list[str]:
    try:
        row = read(number)
    except EveryRankFault:  # judged when its turn comes
        return []
    cells = [cell if isinstance(cell, list) else [cell] for cell in row.values()] if isinstance(row, dict) else []
    paths = [item for cell in cells for item in cell if isinstance(item, str) and modality_of(item)]
    relative = [path.replace("\\", "/") for path in paths if not path.startswith("/") and ":" not in path]
    return [split_named_in(path, "train") or "" for path in relative]
