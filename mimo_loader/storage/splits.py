"""Which files and rows make a split, such as `train[:90%]`. Hugging Face `datasets` decides, by names and counts.

Its rule is narrowed in one way: a file whose own name marks another split stays out, so that
`train_data/test.jsonl` is no training data.
"""

import contextlib
import functools
import glob
import importlib.metadata
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from ..common.hashing import digest
from ..config.secrets import hide
from ..errors import ConfigError, DataError, MissingSplit, suggest
from .cache import Cache
from .files import MissingFile
from .patterns import matcher

logger = logging.getLogger("mimo_loader")
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_SPLIT_OF_SHARD = re.compile(r"data/.*(?=-\d{5}-of-\d{5})|")
_HASH = re.compile(r"(?<![^-_./])(?=\d*[a-f])[0-9a-f]{4,}(?![^-_./])", re.ASCII)
_AS_ZEROS, _AS_ONES = (str.maketrans("0123456789", digit * 10) for digit in "01")
_CARD_HEADER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)


def files_of_split(files: list[str], folder: str, split: str, shown: str, cache: Cache) -> list[str]:
    """Those of `files`, which lie under `folder`, that make `split`."""
    names = {path: path[len(folder) :].lstrip("/") for path in files}
    marks = {path: split_named_in(name, split) for path, name in names.items()}
    wanted, found = split_named_in(split, split), _splits_by_name(list(names.values()), cache)
    own = found.get(split) or found.get(str(wanted), set())
    placed = set().union(*found.values())
    chosen = [path for path in files if names[path] in own and (marks[path] in (wanted, None) or split not in _SPLITS)]
    if left_out := sorted({path for path in files if names[path] in own}.difference(chosen)):
        logger.warning(
            "%d files such as %s are left out of the split %r, since their own names mark another. To use them, set "
            "split='all'.",
            len(left_out),
            left_out[0],
            split,
        )
    # Names that only we take for a mark, such as Train.jsonl or holdout.jsonl.
    if not own:
        free = files if split not in _SPLITS else [path for path in files if names[path] not in placed]
        chosen = [path for path in free if marks[path] == wanted]
    present = list(found) or [name for name in _SPLITS if name in marks.values()]
    if not chosen and (split != "train" or present):
        raise MissingSplit(
            f"{shown} has no files of the split {split!r}; their names mark {present or 'no split'}. "
            "Set split to one of those, or to 'all' for every file."
        )
    unclear = [path for path in files if marks[path] is None and names[path] not in placed]
    if chosen and unclear and split == "train":
        raise DataError(
            f"The name of {chosen[0]} marks it as training data, and that of {unclear[0]} marks "
            "no split, so it is not clear whether it belongs. Narrow the path, or set split='all' for every file."
        )
    return chosen or files


def holds_several_splits(files: list[str], folder: str) -> bool:
    """Whether the names of some mark them as held out, and those of others do not, or mark another split."""
    marks = {split_named_in(path[len(folder) :], "train") for path in files}
    return len(marks) > 1 and not marks <= {"train", None}


def usual_name(split: str) -> str:
    return next((name for name, words in _SPLITS.items() if re.fullmatch(words, split)), split)


def listed_as(split: str, names: Collection[str]) -> str | None:
    """The one of a file's names that means `split`, as `val` means `validation`."""
    return split if split in names else {usual_name(own): own for own in names}.get(usual_name(split))


def split_named_in(path: str, wanted: str) -> str | None:
    """The split that a path's deepest marked name speaks of."""
    marks = _marks(wanted)
    return next((split for name in reversed(path.split("/")) for split, mark in marks if mark.search(name)), None)


@functools.cache
def _marks(wanted: str) -> list[tuple[str, re.Pattern[str]]]:
    known = any(re.fullmatch(words, wanted) for words in _SPLITS.values())
    splits = _SPLITS if known else {wanted: re.escape(wanted), **_SPLITS}
    in_turn = sorted(splits.items(), key=lambda item: item[0] == "train")
    return [(split, re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)) for split, words in in_turn]


def split_name(split: str | None) -> str | None:
    """Without its slices."""
    return split and re.split(r"\s*\[", split)[0]


def with_name(split: str, name: str) -> str:
    """The same slices of another split."""
    return re.sub(r"(^|\+)[^\[+]+", lambda found: found[1] + name, split)


def sliced_rows(split: str | None, rows: int) -> list[tuple[int, int]] | None:
    """The start and stop of each slice, or None for the whole split."""
    if split is None or "[" not in split:
        return None
    from datasets import ReadInstruction

    try:
        slices = ReadInstruction.from_spec(split).to_absolute({split_name(split): rows})
    except ValueError as error:
        raise ConfigError(
            f"split={split!r} is not valid: {str(error).rstrip('.')}. Write slices of one split, as in train[:90%] or "
            "train[:100]+train[-100:]."
        ) from None
    ranges = sorted((own.from_, own.to) for own in slices if own.from_ < own.to)
    if any(earlier[1] > later[0] for earlier, later in itertools.pairwise(ranges)):
        raise ConfigError(f"The slices of split={split!r} overlap; to repeat rows, blend them as two datasets.")
    return ranges


def card_subset(card: bytes, subset: str | None, shown: str) -> dict[str, Any] | None:
    """What a dataset card says of a subset, or of its default one. None if it does not list that subset."""
    header = _CARD_HEADER.match(card.decode("utf-8-sig", errors="replace"))
    try:
        metadata = yaml.safe_load(header[1]) if header else None
        entries = metadata.get("configs") or [] if isinstance(metadata, dict) else []
        subsets = {str(entry["config_name"]): entry for entry in entries}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise DataError(
            f"The header of the dataset card in {shown} cannot be read: {error}. Mend it, or name the "
            "files with a pattern."
        ) from None
    if subset is not None or not subsets:
        return subsets.get(str(subset))
    defaults = [entry for name, entry in subsets.items() if entry.get("default") or name == "default"]
    if not defaults and len(subsets) > 1:
        raise ConfigError(f"{shown} has the subsets {list(subsets)} and no default; set the dataset's subset.")
    return (defaults or list(subsets.values()))[0]


def files_on_card(
    files: list[str], folder: str, patterns: Any, split: str, cache: Cache
) -> tuple[list[str], Callable[[str], object]]:
    """Those of `files` that a card's `data_files` give to `split`, and a test of whether it would give another."""

    def sanitized() -> dict[str, list[str]]:
        from datasets.data_files import sanitize_patterns

        try:
            return sanitize_patterns(patterns)
        except (ValueError, TypeError) as error:
            raise DataError(f"The card in {folder} has wrong data_files: {error}. Mend it.") from None

    def match(new: set[str]) -> dict[str, bool]:
        with _mirror(list(new)) as mirror:
            found = _matching(by_split[split], mirror)
        return {name: name in found for name in new}

    by_split = cache.remembered("splits", [_datasets_version(), repr(patterns)], sanitized)
    if split not in by_split:
        raise MissingSplit(f"The card in {folder} lists no split {split!r}. {suggest(split, by_split)}")
    names = {path: path[len(folder) :].lstrip("/") for path in files}
    table = cache.table(
        "splits", digest(_datasets_version(), folder, by_split[split]), set(names.values()).difference, match
    )
    matched = set(filter(table.get, names.values()))
    suffixes = {os.path.splitext(name)[1] for name in matched}
    for name in (os.path.normpath(name) for name in by_split[split] if not glob.has_magic(name)):
        if name not in matched and os.path.splitext(name)[1] in suffixes:
            raise MissingFile(
                f"The card in {folder} lists {name}, which is missing. Restore it, or take it off the card to "
                "train or resume without it."
            )
    wildcards = [f"{glob.escape(folder)}/{os.path.normpath(name)}" for name in by_split[split]]
    return [path for path in files if names[path] in matched], matcher(wildcards)


@functools.cache
def _datasets_version() -> str:
    """The key of its cached answers, since importing and asking it takes seconds."""
    return importlib.metadata.version("datasets")


def _splits_by_name(names: list[str], cache: Cache) -> dict[str, set[str]]:
    """The splits that `datasets` finds, or none where it would take all files for one."""
    representatives = {name: _representative(name) for name in names}
    asked = sorted(set(representatives.values()))
    found = cache.remembered("splits", [_datasets_version(), asked], lambda: _ask_for_splits(asked))
    splits = {split: set(own) for split, own in found.items()}
    return {split: {name for name in names if representatives[name] in own} for split, own in splits.items()}


def _representative(name: str) -> str:
    """A name that `datasets` treats alike. Numbers and hashes mean nothing to it, so one shard stands for a series."""
    split = _SPLIT_OF_SHARD.match(name)[0]  # type: ignore[index]
    folder, slash, base = _HASH.sub("aaaa", name[len(split) :]).rpartition("/")
    return split + folder.translate(_AS_ONES) + slash + base.translate(_AS_ZEROS)  # so that no file is also a folder


def _ask_for_splits(names: list[str]) -> dict[str, list[str]]:
    from datasets.data_files import DEFAULT_PATTERNS_ALL, EmptyDatasetError, get_data_patterns

    with _mirror(names) as mirror:
        try:
            patterns = get_data_patterns(mirror)
        except EmptyDatasetError:  # it passes over hidden files and folders such as __pycache__
            return {}
        except ValueError as error:
            raise DataError(f"The files' names give no valid splits: {error} Set split='all' for every file.") from None
        if patterns == DEFAULT_PATTERNS_ALL:
            return {}
        return {str(split): sorted(_matching(own, mirror)) for split, own in patterns.items()}


@contextlib.contextmanager
def _mirror(names: list[str]) -> Iterator[str]:
    """Empty files under the same names, so that `datasets` walks neither the media nor a remote store."""
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            path = Path(folder, os.path.normpath(f"/{name}")[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        yield folder


def _matching(patterns: list[str], mirror: str) -> set[str]:
    from datasets.data_files import resolve_pattern

    found: set[str] = set()
    for pattern in patterns:
        if "://" in pattern or "::" in pattern or os.path.isabs(pattern):
            raise DataError(f"The dataset card names {hide(pattern)}, outside its folder; give that as the path.")
        with contextlib.suppress(FileNotFoundError):  # its word for a pattern that matches nothing
            found.update(os.path.relpath(path, mirror) for path in resolve_pattern(pattern, mirror))
    return found
