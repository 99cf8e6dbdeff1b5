"""An Energon metadataset, V1 or V2: the datasets of one split, with their weights or repetitions."""

import dataclasses
import logging
import os
import posixpath
import re
from typing import NamedTuple

from ..config import DatasetConfig
from ..config.secrets import bare, hide
from ..errors import ConfigError, MissingSplit, suggest
from ..storage.files import is_remote
from ..storage.locate import format_of
from ..storage.splits import listed_as, split_name, with_name
from . import energon_folder
from .reading import Entry, Reader

logger = logging.getLogger("mimo_loader")
_LISTS = {"datasets": "weight", "blend": "weight", "blend_epochized": "repetitions"}
_MAX_DEPTH, _MAX_DATASETS = 16, 10_000
_FIXES = {
    "aux": "store the media in the tars, or name their folder as image_root",
    "subset": "list that dataset in the config, with a slice such as split='train[:90%]'",
    "split_config": "put its splits into split.yaml",
    "join": "write the joined samples into one set of tars",
}


def is_metadataset(path: str) -> bool:
    return bare(path).lower().endswith((".yaml", ".yml")) and not os.path.isdir(path)


def read(reader: Reader) -> list[DatasetConfig] | None:
    if not is_metadataset(reader.path):
        return None
    split, members, faults = reader.outer.split or "train", [], {}
    listed = _chosen(reader, str(split_name(split)))
    for own in listed:
        _finish(own.entry)
        sliced = with_name(split, own.split)  # the user's slices hold for each dataset
        member = reader.member(own.label, own.path, split=sliced, weight=own.weight, repeats=own.repeats)
        try:
            members.append(energon_folder.read(reader, member, own.described_in))
        except ConfigError as error:
            if len(listed) == 1:
                raise
            faults[own.name] = error
    if faults:
        (first, fault), *others = faults.items()
        sound = ",".join(dict.fromkeys(own.name for own in listed if own.name not in faults))
        raise ConfigError(
            f"{fault} A setting holds for all the datasets of {bare(reader.path)}, so "
            + (f"go on with subset={sound!r}, and " if sound else "")
            + f"to change this one alone, give the file an entry of its own in the config, with subset={first!r}."
            + (f" These are refused too: {[name for name, _ in others]}." if others else "")
        )
    if any(own.schema == "caption" for own in members):  # then the prompt is for those
        asked = ("qa", "chat", "document")
        return [
            dataclasses.replace(own, prompt=DatasetConfig.prompt) if own.schema in asked else own for own in members
        ]
    return members


class _Listed(NamedTuple):
    label: str
    path: str
    split: str
    described_in: str | None  # in the place of dataset.yaml
    entry: Entry  # what is left of it, which is checked only if the dataset is chosen
    weight: float | None = None
    repeats: float | None = None

    @property
    def name(self) -> str:
        """Its label without any `split_part`, and so the same in each split."""
        return re.sub(":[^/]*", "", self.label)


def _chosen(reader: Reader, split: str) -> list[_Listed]:
    """Those that `subset` names. It holds for each split, so it may also name the datasets of another."""
    walk, subset, file = _Walk(reader), reader.outer.subset, bare(reader.path)
    listed = walk.file((reader.path,), split)
    if not subset:
        return listed
    names = [name.strip() for name in subset.split(",")]
    for name in names:
        paths = sorted({bare(own.path) for own in listed if name in (own.name, own.label)})
        if len(paths) > 1:
            raise ConfigError(
                f"subset has {name!r}, which in {file} may mean {' or '.join(paths)}; give the one that you mean as a "
                "path in the config."
            )
        if not paths:
            splits = reader.yaml(reader.path).inner("splits").left
            known = {n for each in splits for own in walk.file((reader.path,), each) for n in (own.name, own.label)}
            if name not in known:
                raise ConfigError(f"subset has {name!r}, which {file} does not list. {suggest(name, sorted(known))}")
            logger.warning(
                "subset has %r, which the split %r of %s does not list, but another does.", name, split, file
            )
    if not (chosen := [own for own in listed if own.name in names or own.label in names]):
        raise MissingSplit(
            f"The split {split!r} of {file} lists none of subset={subset!r}; add one of {[own.name for own in listed]}."
        )
    return chosen


def _finish(entry: Entry) -> None:
    if entry.left.get("split_config") == "split.yaml":
        entry.take("split_config", str)
    entry.pass_over("subflavor", "it is for a task encoder")
    entry.pass_over("subflavors", "they are for a task encoder", usual={})
    entry.pass_over("shuffle_over_epochs_multiplier", "each pass is shuffled by itself", usual=1)
    entry.finish(**_FIXES)


class _Walk:
    """`files` are those that lead to an entry, with its own last."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._found: dict[tuple[str, str], list[_Listed]] = {}

    def file(self, files: tuple[str, ...], split: str) -> list[_Listed]:
        if (files[-1], split) in self._found:
            return self._found[files[-1], split]
        places = [bare(own) if is_remote(own) else os.path.realpath(own) for own in files]
        if places[-1] in places[:-1] or len(files) > _MAX_DEPTH:
            raise ConfigError(
                f"The metadatasets {' -> '.join(map(bare, files))} form a cycle or are nested more than {_MAX_DEPTH} "
                "deep; list the datasets themselves."
            )
        entry = self._reader.yaml(files[-1])
        kind = entry.take("__class__", str, "Metadataset")
        if kind not in ("Metadataset", "MetadatasetV2") or "splits" not in entry.left:
            raise ConfigError(
                f"{entry.where} is no Energon metadataset, which is a Metadataset or MetadatasetV2 with `splits`. For "
                "a prepared dataset, give the folder that holds .nv-meta as the path."
            )
        entry.take("__module__", str, "")
        splits = entry.inner("splits")
        entry.finish()
        if (name := listed_as(split, splits.left)) is None:
            raise MissingSplit(f"{entry.where} has no split {split!r}. {suggest(split, splits.left)}")
        return self._found.setdefault((files[-1], split), self._split(splits.inner(name), files, name))

    def _split(self, entry: Entry, files: tuple[str, ...], split: str) -> list[_Listed]:
        if (key := next((key for key in _LISTS if key in entry.left), None)) is None:
            return self._reference(entry, files, split)
        listed = enumerate(entry.take(key, list), 1)
        items = [self._reader.entry(item, f"entry {number} in {entry.where}") for number, item in listed]
        entry.finish(**_FIXES)
        amounts = [item.take(_LISTS[key], float, 1) for item in items]
        if not (total := sum(amounts)):
            raise ConfigError(f"{entry.where} has no dataset whose {_LISTS[key]} is above 0; add one.")
        found = []
        for item, amount in zip(items, amounts, strict=True):
            for own in self._reference(item, files, split):
                if key == "blend_epochized" and own.weight is None:
                    found.append(own._replace(repeats=amount * (1 if own.repeats is None else own.repeats)))
                elif key != "blend_epochized" and own.repeats is None:
                    found.append(own._replace(weight=amount * (1 if own.weight is None else own.weight) / total))
                else:
                    raise ConfigError(f"{item.where} mixes blend with blend_epochized; use one of them throughout.")
            if len(found) > _MAX_DATASETS:
                raise ConfigError(f"{entry.where} stands for over {_MAX_DATASETS:,} datasets; check its nesting.")
        return found

    def _reference(self, entry: Entry, files: tuple[str, ...], split: str) -> list[_Listed]:
        if "join" in entry.left:
            raise ConfigError(f"{entry.where} is a 'join', which mimo-loader cannot honour; {_FIXES['join']}.")
        written, part = entry.take("path", str), entry.take("split_part", str, None)
        path, label = self._reader.beside(files[-1], written), _label(written) + (f":{part}" if part else "")
        is_folder = not (is_metadataset(path) or format_of(path))
        described_in = entry.take("dataset_config", str, None) if is_folder else None
        if is_metadataset(path):
            _finish(entry)
            return [own._replace(label=f"{label}/{own.label}") for own in self.file((*files, path), part or split)]
        split = (part or split) if is_folder else "train"  # a file has no splits
        return [_Listed(label, path, split, described_in, entry)]


def _label(written: str) -> str:
    """Without what depends on where the data is mounted."""
    name = posixpath.normpath(bare(hide(written)))
    name = name.rpartition("/")[2] if "://" in written or name.startswith("/") else re.sub(r"^(\.\./)+", "", name)
    return re.sub(r"\.(ya?ml|jsonl)$", "", name)
