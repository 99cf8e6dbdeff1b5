"""Paths with braces or wildcards, and the shards that such a path should have found."""

import functools
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from ..config.secrets import Secret, bare, hide, reveal
from ..errors import ConfigError
from .files import MissingFile

_MAX_FILES = 1 << 20
_BRACE_TOKEN = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]")
_MARK = re.compile(r"[*[{?]")
_NUMBERED = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(?P<of>[-_]of[-_](?P<total>\d+))(?P<rest>.*)")


def is_pattern(path: str) -> bool:
    return bool(_MARK.search(bare(path).rpartition("]:")[2])) and not os.path.exists(path)


def has_wildcard(path: str) -> bool:
    """Whether it takes a listing to find the files."""
    return is_pattern(re.sub("[{}]", "", bare(path)))


def fixed_folder(pattern: str) -> str:
    """The deepest folder that a pattern names outright."""
    return re.split(r"[*?[{]", bare(pattern))[0].rpartition("/")[0]


def matcher(wildcards: Sequence[str]) -> Callable[[str], object]:
    @functools.cache  # seldom needed, and slow for many
    def compiled() -> re.Pattern[str]:
        return re.compile("|".join(glob_translate(bare(pattern)) for pattern in wildcards) or "(?!)")

    return lambda path: compiled().match(path)


def expand_braces(pattern: str) -> list[str]:
    try:
        count = _count(reveal(pattern))  # first, because braceexpand holds all of a range before it gives one name
        names = list(braceexpand(reveal(pattern), escape=False)) if count <= _MAX_FILES else []
    except (ValueError, IndexError):
        raise ConfigError(f"{pattern} has an unpaired brace; write ranges as in s-{{000..099}}.tar.") from None
    if not names:
        raise ConfigError(f"{pattern} stands for {count:,} files, and the limit is {_MAX_FILES:,}; check its ranges.")
    return list(map(hide, names)) if isinstance(pattern, Secret) else names


def _count(pattern: str) -> int:
    groups = [[1]]  # for each open brace, the count of each of its choices so far
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            groups[-1][-1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            groups.append([1])
        elif token[0] == "}":
            choices = sum(groups.pop())
            groups[-1][-1] *= choices
        elif len(groups) > 1:
            groups[-1].append(1)
    return math.prod(map(sum, groups))


def check_complete(files: Sequence[str], is_wanted: Callable[[str], object]) -> None:
    """Shards such as train-00002-of-00004 state how many they are. `is_wanted` tells whether a path was asked for."""
    series: dict[tuple[str, str], dict[str, dict[int, re.Match[str]]]] = defaultdict(lambda: defaultdict(dict))
    for folder, _, name in (bare(path).rpartition("/") for path in files):
        if (found := _NUMBERED.fullmatch(name)) and int(found["number"]) <= int(found["total"]) <= _MAX_FILES:
            series[found["stem"], found["of"]][folder][int(found["number"])] = found
    for by_folder in series.values():
        numbers = [number for own in by_folder.values() for number in own]
        is_spread = len(set(numbers)) == len(numbers)  # one series over several folders, and not one in each
        for folder, own in by_folder.items():
            present, like = set(numbers if is_spread else own), own[min(own)]
            first, width = int(int(like["total"]) in present and 0 not in present), len(like["number"])
            absent = (number for number in range(first, first + int(like["total"])) if number not in present)
            start = f"{folder}/{like['stem']}"
            names = [name for n in absent if is_wanted((name := f"{start}{n:0{width}}{like['of']}") + like["rest"])]
            if names:
                rest = like["rest"] if all(other["rest"] == like["rest"] for other in own.values()) else "*"
                raise MissingFile(
                    f"The shard {names[0]} is missing ({len(names)} of {int(like['total'])} are). Restore it. To "
                    "train or resume without it, name the others in the path, in quotes: "
                    f"'{start}{_in_braces(sorted(own), width)}{like['of']}{rest}'"
                )


def _in_braces(numbers: list[int], width: int) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    ranges = [f"{{{run[0]:0{width}}..{run[-1]:0{width}}}}" if run[1:] else f"{run[0]:0{width}}" for run in runs]
    return ranges[0] if len(ranges) == 1 else f"{{{','.join(ranges)}}}"
