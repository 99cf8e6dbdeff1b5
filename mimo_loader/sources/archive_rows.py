"""The files of one archive row -> its columns. Nothing in them is run or unpacked."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from ..config import DatasetConfig
from ..errors import EveryRankFault, malformed
from ..media import Modality, modalities, modality_by_content, modality_by_name, modality_of_column
from ..storage.limits import check_bytes, parse_json
from ..storage.shard import Member, Members
from .leftovers import LABEL_NAME
from .pickled_lists import unpickled
from .row import MEMBER, listed

TEXT_SUFFIXES = (".json", ".txt", ".cls")
_ABSENT = object()
_PICKLED = {".jpgs": ("images", 1), ".videos": ("video", 2), ".mp4s": ("video", 2)}  # with the depth of their lists


def columns_of(members: Members, config: DatasetConfig) -> dict[str, Any]:
    """Text files give their fields, media their modality's column, and any other file a column `member.SUFFIX`.

    `columns` may pick members as Energon's field_map does: `member.jpg,png` or `member.json[qa][0]`. Each such name is
    then a column, and the media that it does not pick are other files.
    """
    row: dict[str, Any] = {}
    givers: dict[str, Member] = {}
    media: dict[Modality, dict[str, Member]] = {}
    picked, used = _pick_all(members, config)
    picks = picks_members(config)
    members = Members(member for member in members if MEMBER + member.suffix not in config.ignore)
    for member in members:
        ending = last_suffix(member)
        if (member.suffix,) in used:
            continue
        if ending in TEXT_SUFFIXES:
            for key, value in text_fields(member).items():
                if (member.suffix, key) in used:
                    continue
                conflicts = key in row and row[key] != value and not LABEL_NAME.fullmatch(str(key))
                if conflicts or (key in row and _stand_apart(givers[key], member, members)):
                    raise _two_samples(givers[key], member, key)
                row[key], givers[key] = value, member
            continue
        modality = None if picks else _modality_in(member)
        if modality is None:
            row[MEMBER + member.suffix] = member
        elif media.setdefault(modality, {}).setdefault(member.suffix, member) is not member:
            raise EveryRankFault("unreadable row", f"{member.name} stands twice; store it once")
    for modality, found in media.items():
        named = next(filter(None, [row.pop(column, None) for column in modality.columns]), None)
        if isinstance(named, list) and len({*map(str, named)}) > len(found):
            stored = [member.name for member in found.values()]
            raise EveryRankFault(
                f"{modality.noun} count",
                f"the row lists the {modality.name} {named[:8]}, and has only {stored}; add the others",
            )
        row[modality.columns[0]] = [cell for suffix in in_order(found, named) for cell in _cells(found[suffix])]
    row |= picked
    if picks and isinstance(row.get(answers := str((config.columns or {}).get("answers"))), str | int | float):
        row[answers] = [row[answers]]  # or a box such as "[1, 2, 3, 4]" would be taken for four answers
    return row


def picks_members(config: DatasetConfig) -> bool:
    return any(modality_of_column(name) for name, _ in _picking(config))


def _picking(config: DatasetConfig) -> Iterator[tuple[str, str]]:
    """The entries of `columns` that name members."""
    for name, given in (config.columns or {}).items():
        yield from ((name, column) for column in listed(given) if column.startswith(MEMBER))


def _pick_all(members: Members, config: DatasetConfig) -> tuple[dict[str, Any], set[tuple[str, ...]]]:
    """Those columns, and the suffixes and keys that they have used up."""
    picked, used = dict[str, Any](), set()
    for name, column in _picking(config):
        for choice in column.removeprefix(MEMBER).split(","):
            suffix, *keys = re.findall(r"[^\[\]]+", choice) or [""]
            found = [member for member in members if member.suffix == suffix.lower()]
            if len(found) > 1:
                raise EveryRankFault("unreadable row", f"{found[0].name} stands twice; store it once")
            if MEMBER + suffix.lower() in config.ignore:
                picked[column] = None
            elif found and (value := _inside(_value(found[0], name), keys)) is not _ABSENT:
                picked[column] = value
                used.add((suffix.lower(), *keys))
                break
        if column not in picked:
            raise malformed(
                f"the row has no {column.removeprefix(MEMBER)}, which should give its {name}; its files are "
                f"{[member.name for member in members[:8]]}. Add that, or mend the field_map or columns"
            )
    return picked, used


def _value(member: Member, name: str) -> Any:
    if last_suffix(member) in (".json", ".jsn"):
        check_bytes(member.size, member.name)
        return parse_json(member.read(), member.name)
    if last_suffix(member) in (".txt", ".text", ".transcript", ".cls"):
        return _text(member)
    if not modality_of_column(name):
        raise malformed(f"{member.name} should give the row's {name}, and is no .json or .txt file; store it as one")
    return _cells(member)


def _inside(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            return _ABSENT
    return value


def _modality_in(member: Member) -> Modality | None:
    if (ending := last_suffix(member)) in _PICKLED:
        return modalities()[_PICKLED[ending][0]]
    return modality_by_name(ending) or modality_by_content(member.read(16))


def _cells(member: Member) -> list[Any]:
    if (ending := last_suffix(member)) in _PICKLED:
        return unpickled(member, _PICKLED[ending][1])
    return [{"bytes": member.content, "path": member.name}]


def last_suffix(member: Member) -> str:
    return "." + member.suffix.rpartition(".")[2]


def text_fields(member: Member) -> dict[str, Any]:
    name, suffix = member.name, member.suffix
    if suffix.endswith("json"):
        check_bytes(member.size, name)
        value = parse_json(member.read(), name)
        if isinstance(value, dict):
            return value
        return {"conversations" if suffix == "json" else suffix.removesuffix(".json"): value}
    return {"text" if suffix == "txt" else suffix.removesuffix(".txt"): _text(member)}


def _text(member: Member) -> str:
    check_bytes(member.size, member.name)
    try:
        return member.read().decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise EveryRankFault("unreadable row", f"{member.name} is not UTF-8 ({error}); save it as UTF-8") from None


def in_order(suffixes: Collection[str], named: object) -> list[str]:
    """As the row's JSON lists them, if it names them all; otherwise by name, with 2 before 10."""
    if isinstance(named, list):
        names = [str(name).lower().rpartition("/")[2] for name in named]
        listed = [name if name in suffixes else name.partition(".")[2] for name in names]
        if set(listed) == set(suffixes):
            return listed
    return sorted(suffixes, key=lambda suffix: re.sub(r"\d+", lambda number: number[0].zfill(20), suffix))


def _stand_apart(first: Member, second: Member, members: Members) -> bool:
    """Whether each of two text files has another file of its own name, as shot.01.json has shot.01.png."""
    stems = [member.name.rpartition(".")[0] for member in members]
    own = {member.name.rpartition(".")[0] for member in (first, second)}
    return len(own) == 2 and all(stems.count(stem) > 1 for stem in own)


def _two_samples(first: Member, second: Member, key: str) -> EveryRankFault:
    return EveryRankFault(
        "merged samples",
        f"{first.name} and {second.name} both give {key!r}, and are one row, because a row's key ends at the first "
        f"dot; take the dots out of the keys, or leave one out with the dataset's ignore=['{MEMBER}{second.suffix}']",
    )
