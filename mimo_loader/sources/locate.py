"""A dataset's path -> its shards, in one fixed order on every machine."""

import dataclasses
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..config import DatasetConfig
from ..errors import ConfigError, DataError, suggest
from ..plugins import discover
from .cache import Cache
from .files import File, MissingFile, Storage, is_remote, redact
from .in_memory import open_rows
from .shard import Shard
from .unpack import split_suffix, unpacked

PRESETS: dict[str, dict[str, Any]] = {
    "cord_v2": {"path": "naver-clova-ix/cord-v2", "schema": "cord_v2"},
    "medpix": {"path": "mmoukouba/MedPix-VQA", "schema": "qa", "columns": {"image": "image_id"}},
    "raven": {"path": "HuggingFaceM4/the_cauldron", "subset": "raven", "schema": "cauldron"},
    "rdr": {"path": "quintend/rdr-items", "schema": "caption"},
}
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "/metadata.json")


def with_preset(config: DatasetConfig) -> DatasetConfig:
    """The preset's values wherever the config gives none. With a `path`, that is a local copy."""
    if config.name is None:
        return config
    if config.name not in PRESETS:
        raise ConfigError(f"name={config.name!r} is not a preset. {suggest(config.name, PRESETS)} Or set path.")
    unset = {key: value for key, value in PRESETS[config.name].items() if getattr(config, key) is None}
    folder = local_path(config.path) if config.path and os.path.exists(local_path(config.path)) else None
    if folder and not os.path.isdir(f"{folder}/{unset.get('subset')}"):  # the copy holds just that subset
        unset.pop("subset", None)
    return dataclasses.replace(config, **unset)


def open_shards(config: DatasetConfig, storage: Storage, cache: Cache) -> list[Shard]:
    if config.path is None:
        raise ConfigError("No data is named. Set the dataset's path or name, or pass source=rows.")
    given = config.path
    path = given.rstrip("/") if is_remote(given) else local_path(given)
    if _is_pattern(path):
        fixed = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        return _open_files(_of_split(_list(path, "glob", storage), fixed, config.split, given), storage, cache)
    if _format(path) and not os.path.isdir(path):
        if config.split or config.subset:
            raise ConfigError(f"{redact(given)} is one file, so it has no split or subset; leave them unset.")
        return _open_files([path], storage, cache)
    if is_remote(path) or os.path.isdir(path):
        return _open_folder(path, config, storage, cache)
    if os.path.exists(path):
        raise DataError(f"The format of {given} is not known by its name. Use one of: {', '.join(_formats())}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given) or os.path.isdir(given.partition("/")[0]):
        raise MissingFile(f"There is no file or folder {path}; check the dataset's path.")
    return [_open_with_datasets(given, config, storage)]


def local_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def _open_folder(folder: str, config: DatasetConfig, storage: Storage, cache: Cache) -> list[Shard]:
    if not is_remote(folder):
        names = set(os.listdir(folder))
        if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
            return [_open_with_datasets(folder, config, storage, saved=True)]
        if config.subset and config.subset not in names and "README.md" in names:
            return [_open_with_datasets(folder, config, storage)]
    if config.subset:
        folder = f"{folder}/{config.subset}"
    # Looking for a metadata file first saves walking a folder of a million images.
    top = [f"{folder}/metadata{suffix}" for suffix in _formats() if suffix != ".json"]
    files = [path for path in top if os.path.isfile(path)] or [
        path
        for path in _list(folder, "find", storage)
        if _format(path) and not path.endswith(_NOT_DATA) and "/." not in path[len(folder) :]
    ]
    files = [path for path in files if path.rpartition("/")[2].startswith("metadata.")] or files
    suffixes = sorted({split_suffix(path)[0] for path in files})
    if len({_format(path) for path in files}) > 1:
        raise DataError(
            f"{redact(folder)} holds {' and '.join(suffixes)} files, and it is not clear which are the data. "
            f"Name them with a pattern, such as {redact(folder)}/*{suffixes[-1]}."
        )
    return _open_files(_of_split(files, folder, config.split or "train", folder), storage, cache)


def _of_split(files: list[str], folder: str, split: str | None, shown: str) -> list[str]:
    """The files of one split, where their names mark splits: test rows must not join the training data."""
    if not files:
        raise DataError(
            f"{redact(shown)} has 0 data files, and at least 1 is needed. Data files end in "
            f"{', '.join(_formats())}; an image folder needs a metadata.jsonl or metadata.csv."
        )
    if split is None:
        return files

    marks = {path: _split_named_in(path[len(folder) :], split) for path in files}
    present = [name for name in dict.fromkeys([*_SPLITS, split]) if name in marks.values()]
    chosen = [path for path in files if marks[path] == _split_named_in(split, split)]
    unmarked = [path for path in files if marks[path] is None]
    if not chosen and (split != "train" or present):
        raise DataError(
            f"{redact(shown)} has no files of the split {split!r}; their names mark {present or 'no split'}. "
            "Set split to one of those, or name the files with a pattern."
        )
    if chosen and unmarked and split == "train":
        raise DataError(
            f"The name of {redact(chosen[0])} marks it as training data, and that of {redact(unmarked[0])} marks "
            "no split, so it is not clear whether it belongs. Name the files with a path or pattern."
        )
    return chosen or files


def _split_named_in(path: str, wanted: str) -> str | None:
    """The deepest name decides, so that `train_data/test.jsonl` is test data."""
    known = any(re.fullmatch(words, wanted) for words in _SPLITS.values())
    splits = _SPLITS if known else {wanted: re.escape(wanted), **_SPLITS}
    for name in reversed(path.split("/")):
        for split, words in sorted(splits.items(), key=lambda item: item[0] == "train"):
            if re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE):
                return split
    return None


def _open_files(paths: list[str], storage: Storage, cache: Cache) -> list[Shard]:
    def open_file(path: str) -> Shard:
        if _format(path) is None:
            raise DataError(f"{redact(path)} is no data file; narrow the pattern to {', '.join(_formats())}.")
        return _format(path).open_shard(unpacked(File(path, storage), cache), cache)

    if not is_remote(paths[0]):
        return [open_file(path) for path in paths]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(open_file, paths))


def _open_with_datasets(path: str, config: DatasetConfig, storage: Storage, saved: bool = False) -> Shard:
    import datasets

    split = config.split or "train"
    try:
        if not saved:
            return open_rows(datasets.load_dataset(path, config.subset, split=split), path, storage)
        rows = datasets.load_from_disk(path)
    except Exception as error:  # the hub client and each builder have their own kinds
        raise DataError(
            f"Hugging Face datasets cannot open {path!r} (subset {config.subset!r}, split {split!r}): "
            f"{redact(str(error))} Check the name, or give the path of a file or folder that exists."
        ) from None
    splits = rows if isinstance(rows, dict) else {str(rows.split or "train"): rows, "train": rows}
    if split not in splits:
        raise DataError(f"{path} has no split {split!r}. {suggest(split, splits)}")
    return open_rows(splits[split], path, storage)


def _list(path: str, method: str, storage: Storage) -> list[str]:
    filesystem = storage.filesystem(path)[0]
    found = storage.call(path, method)
    return sorted(map(filesystem.unstrip_protocol, found) if is_remote(path) else found)


def _is_pattern(path: str) -> bool:
    marks = "*[" if path.startswith("http") else "*[?"
    bare = path.partition("?")[0] if path.startswith("http") else path
    return any(mark in bare.rpartition("]:")[2] for mark in marks) and not os.path.exists(path)


def _formats() -> dict[str, Any]:
    return {s: module for module in discover(f"{__package__}.formats").values() for s in module.SUFFIXES}


def _format(path: str) -> Any:
    return _formats().get(split_suffix(redact(path))[0])
