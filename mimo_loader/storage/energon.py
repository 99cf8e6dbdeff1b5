"""Energon's `.nv-meta/split.yaml`: the shards of each split, and the shards and samples that are in none."""

import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from ..config.base import parse_yaml
from ..config.secrets import bare
from ..errors import ConfigError, DataError, MissingSplit, suggest
from .files import File, MissingFile, Storage, is_remote
from .limits import MAX_ROW_BYTES
from .patterns import expand_braces
from .splits import listed_as
from .unpack import split_suffix

_NAMES = (".nv-meta/split.yaml", ".nv-meta/split.json")


class SplitFile:
    """Of `folder`. `splits` has each split's shards by their paths, and `excluded` has `path` or `path/key`."""

    def __init__(self, file: File, folder: str) -> None:
        def paths(entries: list[str] | None) -> set[str]:
            if not isinstance(entries, list | None):
                raise TypeError
            return {f"{folder}/{posixpath.normpath(name)}" for entry in entries or () for name in expand_braces(entry)}

        self.name, self.folder, self.stamp = file.name, folder, file.stamp
        try:
            content = parse_yaml(file.read(0, MAX_ROW_BYTES), file.name)
            self.excluded = paths(content.get("exclude"))
            self.splits = {str(split): paths(entries) for split, entries in content["split_parts"].items()}
        except ConfigError as error:
            raise DataError(f"Cannot tell the splits of {folder}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise DataError(
                f"{file.name} must hold split_parts, with a list of shards for each split, and may hold the list "
                "exclude. Mend it."
            ) from None

    def choose(self, files: Sequence[str], split: str | None, is_wanted: Callable[[str], object]) -> list[str]:
        """With no `split`, train; unless the path was narrowed to the shards of another."""
        holding = [name for name, shards in self.splits.items() if not shards.isdisjoint(files)]
        if split is None:
            is_whole = all(map(is_wanted, self.splits.get("train", ())))
            split = holding[0] if len(holding) == 1 and not is_whole else "train"
        if (name := listed_as(split, self.splits)) is None:
            raise MissingSplit(f"{self.name} lists no split {split!r}. {suggest(split, self.splits)}")
        shards = self.splits[name] - self.excluded
        if absent := sorted(filter(is_wanted, shards.difference(files))):
            raise MissingFile(
                f"The shard {absent[0]} is missing, and {self.name} lists it. Restore it, or add it to exclude there."
            )
        if shards.isdisjoint(files):
            raise MissingSplit(
                f"{self.name} gives the split {name!r} none of these shards; set split to one of {holding}."
            )
        return [path for path in files if path in shards]

    def excluded_keys(self, shards: Sequence[str]) -> dict[str, tuple[str, ...]]:
        keys, known = defaultdict(list), set(shards)
        for entry in sorted(self.excluded):
            for at in (at for at, mark in enumerate(entry) if mark == "/" and entry[:at] in known):
                keys[entry[:at]].append(entry[at + 1 :])
        return {shard: tuple(own) for shard, own in keys.items()}


def is_tar(path: str) -> bool:
    return split_suffix(bare(path))[0] == ".tar"


def by_split_file(files: Sequence[str], top: str, storage: Storage) -> dict[SplitFile | None, list[str]]:
    """Each tar under the nearest split file above it. A remote store may deny all that lies above `top`."""

    @functools.cache
    def nearest(folder: str) -> SplitFile | None:
        for name in _NAMES:
            try:
                return SplitFile(File(f"{folder}/{name}", storage), folder)
            except MissingFile:
                continue
        is_last = len(folder) <= len(top) if is_remote(folder) else not folder
        return None if is_last else nearest(folder.rpartition("/")[0])

    groups: dict[SplitFile | None, list[str]] = defaultdict(list)
    for path in filter(is_tar, files):
        groups[nearest(path.rpartition("/")[0])].append(path)
    for found in list(filter(None, groups)):
        listed = found.excluded.union(*found.splits.values())
        if listed.isdisjoint(groups[found]) and found.folder != top:  # other data that is merely kept there
            groups[None] += groups.pop(found)
    return groups


def folders_of(files: Sequence[str], top: str, storage: Storage) -> list[str | None]:
    """The prepared folders that the tars among `files` belong to. None stands for tars that belong to none."""
    groups = by_split_file(files, top, storage)
    # A shard may be in no split. It then still has the .idx file that Energon writes beside each.
    unlisted = [tar.rpartition(".tar")[0] for tar in groups.pop(None, [])]
    above = (folder_above(stem) if os.path.exists(f"{stem}.tar.idx") else None for stem in unlisted)
    return list(dict.fromkeys([*(listing.folder for listing in groups if listing), *above]))


def folder_above(path: str) -> str | None:
    """The nearest prepared folder that a local path is in."""
    return next((str(own) for own in Path(path).parents if os.path.isdir(own / ".nv-meta")), None)
