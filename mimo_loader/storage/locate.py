"""A dataset's path -> its files, in one fixed order on every machine."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

from ..common import discover
from ..common.hashing import digest
from ..config import DatasetConfig
from ..config.derived import says_how_to_read
from ..config.secrets import bare, hide, reveal, scrub
from ..errors import ConfigError, DataError, MissingSplit, suggest
from .cache import Cache
from .energon import by_split_file, folders_of, is_tar
from .files import File, MissingFile, Storage, is_remote
from .objects import ArrowShard
from .patterns import check_complete, expand_braces, fixed_folder, is_pattern, matcher
from .shard import Shard
from .splits import card_subset, files_of_split, files_on_card, holds_several_splits, split_name, split_named_in
from .unpack import split_suffix

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "/metadata.json")


class Location(NamedTuple):
    """Where a dataset's rows are: in `files`, or else in what Hugging Face `datasets` opens as `path`."""

    files: tuple[str, ...] = ()
    path: str = ""
    top: str = ""  # the folder that the files are named from
    saved: bool = False  # by save_to_disk
    whole_folder: bool = False  # one metadata file stands for the folder, whatever splits that holds
    excluded: Mapping[str, tuple[str, ...]] = {}  # the keys that are left out of a tar
    prepared: str = ""  # set where Energon has prepared its tars; it changes when that is done again
    narrowed: bool = False  # whether the path has further rows, which a pattern's split or a split file leaves out

    @property
    def slices_itself(self) -> bool:
        """Whether `datasets` is given the split as it is, and numbers the rows of its slices from 0."""
        return bool(self.path) and not self.saved


def locate(config: DatasetConfig, storage: Storage, cache: Cache) -> Location:
    if config.path is None:
        raise ConfigError("No data is named. Set the dataset's path or name, or pass source=rows.")
    given, config = config.path, dataclasses.replace(config, split=split_name(config.split))
    path = absolute(given)
    if is_pattern(path):
        if config.subset and not config.name:  # a preset's is the one that its local copy holds
            raise ConfigError(
                f"subset={config.subset!r} cannot choose among the files of the pattern {given}. Remove it and narrow "
                "the pattern, or give the folder as the path."
            )
        return _locate_by_pattern(path, config.split, storage, cache)._replace(top=fixed_folder(path))
    if format_of(path) and not os.path.isdir(path):
        if config.split not in (None, "train") or config.subset:
            raise MissingSplit(
                f"{given} is one file, so it has no split or subset but 'train'; leave them unset, or take a "
                "part of it, as in split='train[90%:]'."
            )
        return Location((path,), top=bare(path).rpartition("/")[0])
    if is_remote(path) or os.path.isdir(path):
        location = _locate_in_folder(bare(path), config, storage, cache)._replace(top=bare(path))
        if not says_how_to_read(config):
            _refuse_inner_field_maps(location, storage)
        return location
    if os.path.exists(path):
        raise DataError(f"The format of {given} is not known by its name. Use one of: {', '.join(formats())}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given) or os.path.isdir(given.partition("/")[0]):
        raise MissingFile(f"There is no file or folder {path}; check the dataset's path.")
    return Location(path=given)


def absolute(path: str) -> str:
    """A path or URL of the config's, without a slash at its end."""
    path = reveal(path, "path")
    return hide(path.rstrip("/")) if is_remote(path) else local_path(path)


def local_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def _locate_by_pattern(pattern: str, split: str | None, storage: Storage, cache: Cache) -> Location:
    """Braces name files that must exist, in their order. Wildcards keep splits apart, as a folder does."""
    names, found, files = _matches(pattern, storage)
    top, is_wanted = fixed_folder(pattern), matcher(list(found))

    def by_name(files: list[str]) -> list[str]:
        if split:
            return files_of_split(files, top, split, pattern, cache)
        left_out: set[str] = set()
        for name, own in found.items():
            if holds_several_splits(own, fixed_folder(name)):
                left_out |= set(own) - set(files_of_split(own, fixed_folder(name), "train", name, cache))
        left_out.difference_update(names)
        return [path for path in files if path not in left_out]

    _at_least_one(files, pattern)
    # A store that was not listed may refuse to say whether it has a split file.
    location = _of_split(files, top, split, by_name, is_wanted, storage if found or not is_remote(pattern) else None)
    others = (path for path in files if format_of(path) and not is_tar(path) and "/.nv-meta/" not in path)
    if location.prepared and (other := next(others, None)):
        raise ConfigError(
            f"{pattern} names the shards of a prepared Energon folder, and also {other}. End the pattern in .tar, and "
            "make any other data a dataset of its own in the config."
        )
    return location._replace(narrowed=location.narrowed or (not split and len(location.files) < len(files)))


def _matches(pattern: str, storage: Storage) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """The names that the braces give, the files of each name that has a wildcard, and all files in order."""
    names = expand_braces(pattern)
    if not is_pattern(names[-1]):
        File(names[-1], storage)  # so that a range that is far too long fails at once
    found = {name: storage.list_files(bare(name), "glob") for name in names if is_pattern(name)}
    return names, found, [path for name in names for path in found.get(name, [name])]


def prepared_folders(path: str, storage: Storage) -> list[str | None]:
    """`folders_of` the files that an absolute path names."""
    if is_pattern(path):
        _, _, files = _matches(path, storage)
        top = fixed_folder(path)
    elif os.path.isdir(path):
        files, top = _data_files(path, storage), path
    else:
        files, top = [path], path.rpartition("/")[0]
    return folders_of(files, top, storage)


def _of_split(
    files: list[str],
    top: str,
    split: str | None,
    by_name: Callable[[list[str]], list[str]],
    is_wanted: Callable[[str], object],
    storage: Storage | None,
) -> Location:
    """Energon's split file decides for the shards under it, and `by_name` for other files."""
    if split == "all" and not any(split_named_in(path[len(top) :], split) == split for path in files):
        check_complete(files, is_wanted)
        return Location(tuple(files))
    groups = by_split_file(files, top, storage) if storage else {}
    if not any(groups):
        files = by_name(files)
        check_complete(files, is_wanted)
        return Location(tuple(files))
    chosen: set[str] = set()
    excluded: dict[str, tuple[str, ...]] = {}
    for listing, own in groups.items():
        if listing:
            chosen.update(listing.choose(own, split, is_wanted))
            excluded |= listing.excluded_keys(own)
        else:
            chosen.update(by_name(own))
    prepared = digest([listing.stamp[:2] for listing in groups if listing])
    return Location(tuple(filter(chosen.__contains__, files)), excluded=excluded, prepared=prepared, narrowed=True)


def _locate_in_folder(folder: str, config: DatasetConfig, storage: Storage, cache: Cache) -> Location:
    split, subset = config.split or "train", config.subset
    names = set() if is_remote(folder) else set(os.listdir(folder))
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        if subset and not config.name:
            raise ConfigError(f"{folder} is from save_to_disk, which keeps no subsets; remove subset={subset!r}.")
        return Location(path=folder, saved=True)
    is_unknown = subset and "dataset_info.json" in names and not os.path.isdir(f"{folder}/{subset}")
    if is_unknown and not card_subset(_head(f"{folder}/README.md", storage), subset, folder):
        raise ConfigError(
            f"subset={subset!r} is no subfolder of {folder}, and no dataset card there lists it. For LLaMA-Factory's "
            f"datasets, give {folder}/dataset_info.json as the path."
        )
    if subset and subset not in names and "README.md" in names:
        return Location(path=folder)

    on_card = card_subset(_head(f"{folder}/README.md", storage), subset, folder) or {}
    if inner := on_card.get("data_dir") or (None if on_card else subset):
        folder = f"{folder}/{str(inner).strip('/')}"
    is_wanted = matcher([f"{glob.escape(folder)}/**"])
    if on_card.get("data_files"):
        files = _at_least_one(_data_files(folder, storage), folder)
        files, is_wanted = files_on_card(files, folder, on_card["data_files"], split, cache)
        files = _of_one_format(_at_least_one(_prefer_metadata(files), folder), folder)
        check_complete(files, is_wanted)
        return Location(tuple(files))

    def by_name(files: list[str]) -> list[str]:
        return files_of_split(_of_one_format(files, folder), folder, split, folder, cache)

    # Looking for a metadata file first saves walking a folder of a million images.
    top = [f"{folder}/metadata{suffix}" for suffix in formats() if suffix != ".json"]
    files = [path for path in top if os.path.isfile(path)] or _prefer_metadata(_data_files(folder, storage))
    location = _of_split(_at_least_one(files, folder), folder, config.split, by_name, is_wanted, storage)
    _of_one_format(list(location.files), folder)
    return location._replace(whole_folder=files[0] in top and split != "all")


def _refuse_inner_field_maps(location: Location, storage: Storage) -> None:
    """A field_map is applied before a folder is listed, so one that lies further down would go unread."""
    for inner in folders_of(location.files, top := location.top, storage):
        if inner and len(inner) > len(top) and _head(f"{inner}/.nv-meta/dataset.yaml", storage):
            raise ConfigError(
                f"{top} holds the prepared Energon folder {inner}, whose field_map would go unread. Give that folder "
                f"or the pattern '{glob.escape(top)}/**/*.tar' as the path, with no subset. To read the tars' own "
                "columns, set the dataset's schema."
            )


def _head(path: str, storage: Storage) -> bytes:
    """Of a file that may not be there."""
    try:
        return File(path, storage).read(0, 1 << 20)
    except MissingFile:
        return b""


def _data_files(folder: str, storage: Storage) -> list[str]:
    def is_data(path: str) -> bool:
        return bool(format_of(path)) and not path.endswith(_NOT_DATA) and "/." not in path[len(folder) :]

    return storage.list_files(folder, "find", is_data)


def _prefer_metadata(files: list[str]) -> list[str]:
    return [path for path in files if path.rpartition("/")[2].startswith("metadata.")] or files


def _at_least_one(files: list[str], shown: str) -> list[str]:
    if not files:
        raise DataError(
            f"{shown} has 0 data files, and at least 1 is needed. Data files end in "
            f"{', '.join(formats())}; a folder of media needs a metadata.jsonl or metadata.csv."
        )
    return files


def _of_one_format(files: list[str], folder: str) -> list[str]:
    if len({format_of(path) for path in files}) > 1:
        suffixes = sorted({split_suffix(path)[0] for path in files})
        raise DataError(
            f"{folder} holds {' and '.join(suffixes)} files, and it is not clear which are the data. "
            f"Name them with a pattern, such as {folder}/*{suffixes[-1]}."
        )
    return files


def open_with_datasets(location: Location, config: DatasetConfig, storage: Storage, cache: Cache) -> Shard:
    import datasets
    from pyarrow.dataset import ParquetFragmentScanOptions

    path, split = location.path, config.split or "train"
    try:
        if not location.saved:
            builder = datasets.load_dataset_builder(path, config.subset)
            # Set afterwards, since as an argument it would name another cache, and fetch all the data again.
            builder.config.fragment_scan_options = ParquetFragmentScanOptions(page_checksum_verification=True)
            builder.download_and_prepare()
            rows = builder.as_dataset(split)
            is_csv = rows.info.builder_name == "csv"  # offline, the builder itself is only a cache
            cells = _csv_cells(rows, path, config.subset, split, cache) if is_csv else None
            return ArrowShard(rows, path, storage, cache, cells)
        rows, split = datasets.load_from_disk(path), str(split_name(split))
    except Exception as error:  # the hub client and each builder have their own kinds
        raise (MissingSplit if str(error).startswith("Unknown split") else DataError)(
            f"Hugging Face datasets cannot open {path!r} (subset {config.subset!r}, split {split!r}): "
            f"{scrub(error.__cause__ or error)} Check the name, or give the path of a file or folder that exists."
        ) from None
    splits = rows if isinstance(rows, dict) else {str(rows.split or "train"): rows, "train": rows}
    if split == "all" and split not in splits:
        splits["all"] = datasets.concatenate_datasets(list(rows.values())) if isinstance(rows, dict) else rows
    if split not in splits:
        raise MissingSplit(f"{path} has no split {split!r}. {suggest(split, splits)}")
    return ArrowShard(splits[split], path, storage, cache)


def _csv_cells(rows: Any, path: str, subset: str | None, split: str, cache: Cache) -> Any:
    """The same rows with no type guessed. They are kept in our cache, since `datasets` would not find them offline."""
    import datasets
    import pyarrow as pa

    def write(out: BinaryIO) -> None:
        as_text = datasets.Features(dict.fromkeys(rows.column_names, datasets.Value("string")))
        table = datasets.load_dataset(path, subset, split=split, features=as_text, na_filter=False).data.table
        with pa.ipc.new_stream(out, table.schema) as stream:
            stream.write_table(table)

    return datasets.Dataset.from_file(str(cache.kept("csv", digest(rows.cache_files, split), write, bulky=True)))


@functools.cache
def formats() -> dict[str, Any]:
    return {s: module for module in discover(f"{__package__}.formats").values() for s in module.SUFFIXES}


def format_of(path: str) -> Any:
    return formats().get(split_suffix(bare(path))[0])
