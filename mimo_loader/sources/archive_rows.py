"""The files of one archive row -> its columns. Nothing is ever unpickled or unpacked."""

import re
from collections.abc import Collection
from typing import Any

from ..errors import EveryRankFault
from ..media import Modality, modality_by_content, modality_by_name
from ..storage.limits import check_bytes, parse_json
from ..storage.shard import Member, Members
from .leftovers import LABEL_NAME
from .row import MEMBER

TEXT_SUFFIXES = (".json", ".txt", ".cls")


def columns_of(members: Members, ignored: Collection[str]) -> dict[str, Any]:
    """Text files give their fields, media their modality's column, and any other file a column `member.SUFFIX`."""
    row: dict[str, Any] = {}
    givers: dict[str, Member] = {}
    media: dict[Modality, dict[str, Member]] = {}
    members = Members(member for member in members if MEMBER + member.suffix not in ignored)
    for member in members:
        ending = last_suffix(member)
        if ending in TEXT_SUFFIXES:
            for key, value in text_fields(member).items():
                conflicts = key in row and row[key] != value and not LABEL_NAME.fullmatch(str(key))
                if conflicts or (key in row and _stand_apart(givers[key], member, members)):
                    raise _two_samples(givers[key], member, key)
                row[key], givers[key] = value, member
            continue
        modality = modality_by_name(ending) or modality_by_content(member.read(16))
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
        ordered = [found[suffix] for suffix in in_order(found, named)]
        row[modality.columns[0]] = [{"bytes": member.content, "path": member.name} for member in ordered]
    return row


def last_suffix(member: Member) -> str:
    return "." + member.suffix.rpartition(".")[2]


def text_fields(member: Member) -> dict[str, Any]:
    name, suffix = member.name, member.suffix
    check_bytes(len(member.content) if isinstance(member.content, bytes) else member.content.size, name)
    if suffix.endswith("json"):
        value = parse_json(member.read(), name)
        if isinstance(value, dict):
            return value
        return {"conversations" if suffix == "json" else suffix.removesuffix(".json"): value}
    try:
        return {"text" if suffix == "txt" else suffix.removesuffix(".txt"): member.read().decode("utf-8-sig").strip()}
    except UnicodeDecodeError as error:
        raise EveryRankFault("unreadable row", f"{name} is not UTF-8 ({error}); save it as UTF-8") from None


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
