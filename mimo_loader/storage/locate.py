"""A dataset's path -> its shards, in one fixed order on every machine."""

import dataclasses
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from braceexpand import braceexpand

from ..common.plugins import discover
from ..config import DatasetConfig
from ..errors import ConfigError, DataError, suggest
from .cache import Cache
from .files import File, MissingFile, Storage, is_remote
from .in_memory import open_rows
from .redaction import redact
from .shard import Shard
from .slices import split_name
from .splits import card_subset, files_of_split, files_on_card
from .unpack import split_suffix, unpacked

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "/metadata.json")
_MAX_EXPANDED = 1 << 20  # names that braces may stand for


class Location(NamedTuple):
    """Where a dataset's rows are: in `files`, or else in what Hugging Face `datasets` opens as `path`."""

    files: tuple[str, ...] = ()
    path: str = ""
    saved: bool = False  # by save_to_disk
    whole_folder: bool = False  # one metadata file stands for the folder, whatever splits that holds

    @property
    def slices_itself(self) -> bool:
        """Whether `datasets` is given the split as it is, and numbers the rows of its slices from 0."""
        return bool(self.path) and not self.saved


def locate(config: DatasetConfig, storage: Storage) -> Location:
    if config.path is None:
        raise ConfigError("No data is named. Set the dataset's path or name, or pass source=rows.")
    given, config = config.path, dataclasses.replace(config, split=split_name(config.split))
    path = given.rstrip("/") if is_remote(given) else local_path(given)
    if _is_pattern(path):
        files = _some(_matches(path, storage), given)
        fixed = re.split(r"[*?[{]", path)[0].rpartition("/")[0]
        return Location(tuple(files_of_split(files, fixed, config.split, given) if config.split else files))
    if _format(path) and not os.path.isdir(path):
        if config.split not in (None, "train") or config.subset:
            raise ConfigError(
                f"{redact(given)} is one file, so it has no split or subset but 'train'; leave them unset, or take a "
                "part of it, as in split='train[90%:]'."
            )
        return Location((path,))
    if is_remote(path) or os.path.isdir(path):
        return _locate_in_folder(path, config, storage)
    if os.path.exists(path):
        raise DataError(f"The format of {given} is not known by its name. Use one of: {', '.join(_formats())}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given) or os.path.isdir(given.partition("/")[0]):
        raise MissingFile(f"There is no file or folder {path}; check the dataset's path.")
    return Location(path=given)


def open_shards(location: Location, config: DatasetConfig, storage: Storage, cache: Cache) -> list[Shard]:
    def open_file(path: str) -> Shard:
        if _format(path) is None:
            raise DataError(f"{redact(path)} is no data file; narrow the pattern to {', '.join(_formats())}.")
        return _format(path).open_shard(unpacked(File(path, storage), cache), cache)

    if not location.files:
        return [_open_with_datasets(location, config, storage)]
    if not is_remote(location.files[0]):
        return [open_file(path) for path in location.files]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(open_file, location.files))


def local_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def _locate_in_folder(folder: str, config: DatasetConfig, storage: Storage) -> Location:
    split, subset = config.split or "train", config.subset
    names = set() if is_remote(folder) else set(os.listdir(folder))
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        return Location(path=folder, saved=True)
    if subset and subset not in names and "README.md" in names:
        return Location(path=folder)

    on_card = card_subset(_card(folder, storage), subset, folder) or {}
    if inner := on_card.get("data_dir") or (None if on_card else subset):
        folder = f"{folder}/{str(inner).strip('/')}"
    if on_card.get("data_files"):
        files = _some(_data_files(folder, storage), folder)
        files = files_on_card(files, folder, on_card["data_files"], split)
        return Location(tuple(_of_one_format(_some(_prefer_metadata(files), folder), folder)))

    # Looking for a metadata file first saves walking a folder of a million images.
    top = [f"{folder}/metadata{suffix}" for suffix in _formats() if suffix != ".json"]
    files = [path for path in top if os.path.isfile(path)] or _prefer_metadata(_data_files(folder, storage))
    files = files_of_split(_of_one_format(_some(files, folder), folder), folder, split, folder)
    return Location(tuple(files), whole_folder=files[0] in top)


def _card(folder: str, storage: Storage) -> bytes:
    try:
        return File(f"{folder}/README.md", storage).read(0, 1 << 20)
    except MissingFile:
        return b""


def _data_files(folder: str, storage: Storage) -> list[str]:
    found = _list(folder, "find", storage)
    return [
        path for path in found if _format(path) and not path.endswith(_NOT_DATA) and "/." not in path[len(folder) :]
    ]


def _prefer_metadata(files: list[str]) -> list[str]:
    return [path for path in files if path.rpartition("/")[2].startswith("metadata.")] or files


def _some(files: list[str], shown: str) -> list[str]:
    if not files:
        raise DataError(
            f"{redact(shown)} has 0 data files, and at least 1 is needed. Data files end in "
            f"{', '.join(_formats())}; a folder of media needs a metadata.jsonl or metadata.csv."
        )
    return files


def _of_one_format(files: list[str], folder: str) -> list[str]:
    if len({_format(path) for path in files}) > 1:
        suffixes = sorted({split_suffix(path)[0] for path in files})
        raise DataError(
            f"{redact(folder)} holds {' and '.join(suffixes)} files, and it is not clear which are the data. "
            f"Name them with a pattern, such as {redact(folder)}/*{suffixes[-1]}."
        )
    return files


def _open_with_datasets(location: Location, config: DatasetConfig, storage: Storage) -> Shard:
    import datasets

    path, split = location.path, config.split or "train"
    try:
        if not location.saved:
            return open_rows(datasets.load_dataset(path, config.subset, split=split), path, storage)
        rows, split = datasets.load_from_disk(path), str(split_name(split))
    except Exception as error:  # the hub client and each builder have their own kinds
        raise DataError(
            f"Hugging Face datasets cannot open {path!r} (subset {config.subset!r}, split {split!r}): "
            f"{redact(str(error))} Check the name, or give the path of a file or folder that exists."
        ) from None
    splits = rows if isinstance(rows, dict) else {str(rows.split or "train"): rows, "train": rows}
    if split not in splits:
        raise DataError(f"{path} has no split {split!r}. {suggest(split, splits)}")
    return open_rows(splits[split], path, storage)


def _matches(pattern: str, storage: Storage) -> list[str]:
    """Braces name files that must exist, in their order. Each name may hold wildcards too."""
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), _MAX_EXPANDED + 1))
    except ValueError:
        raise ConfigError(f"{redact(pattern)} has an unpaired brace; write ranges as in s-{{000..099}}.tar.") from None
    if len(names) > _MAX_EXPANDED:
        raise ConfigError(f"{redact(pattern)} stands for over {_MAX_EXPANDED:,} files; check its ranges.")
    return [path for name in names for path in (_list(name, "glob", storage) if _is_pattern(name) else [name])]


def _list(path: str, method: str, storage: Storage) -> list[str]:
    filesystem = storage.filesystem(path)[0]
    found = storage.call(path, method)
    return sorted(map(filesystem.unstrip_protocol, found) if is_remote(path) else found)


def _is_pattern(path: str) -> bool:
    marks = "*[{" if path.startswith("http") else "*[{?"
    bare = path.partition("?")[0] if path.startswith("http") else path
    return any(mark in bare.rpartition("]:")[2] for mark in marks) and not os.path.exists(path)


def _formats() -> dict[str, Any]:
    return {s: module for module in discover(f"{__package__}.formats").values() for s in module.SUFFIXES}


def _format(path: str) -> Any:
    return _formats().get(split_suffix(redact(path))[0])
