"""What a state records of each dataset, and what has become of that in today's data."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..common.hashing import digest_bytes
from ..common.packed import Packed
from ..order.bits import Bits
from ..order.dataset import Numbering
from .entries import LABELLED, BlendEntry, DatasetIdentity, Part


class PartRecord(NamedTuple):
    name: str
    rows: int
    digest: str
    spans: list[tuple[int, int]]  # its run rows: those that it came with, and those of each append
    edited: int = 0  # the last iteration that may have seen other text in its rows


@dataclass(frozen=True)
class DatasetRecord(Packed):
    label: str
    reading: str | None
    parts: list[PartRecord]
    gone: list[PartRecord]  # kept, so that a file which comes back takes up its rows
    offered: str  # a digest of the rows that the filter, the holdout and the index leave
    held_out: Bits  # the run rows that ever were
    holdout: str
    truncates: bool


class Followed(NamedTuple):
    """A dataset as it is today."""

    record: DatasetRecord
    numbering: Numbering
    size: int  # of run rows
    changes: list[str]  # a sentence for each
    has_replaced: bool  # whether a file has gone and another has come, which may hold the same rows


def parts_of(entry: BlendEntry, identity: DatasetIdentity) -> Sequence[Part]:
    return identity.parts or [Part("its data", entry.rows, identity.fingerprint)]


def first_record(entry: BlendEntry, identity: DatasetIdentity) -> DatasetRecord:
    nothing = DatasetRecord(entry.label, None, [], [], "", 0, "", entry.truncates)
    return follow(nothing, entry, identity, 0).record


def match(
    records: Sequence[DatasetRecord],
    weights: Sequence[float],
    entries: Sequence[BlendEntry],
    now: Sequence[DatasetIdentity],
) -> list[BlendEntry | None]:
    """For each record its entry, or None; and after those, the new entries. The most alike are paired first."""

    def facts(label: str, reading: str | None, parts: Sequence[Any], offered: str, weight: float) -> dict[str, Any]:
        name = reading if str(reading).startswith(LABELLED) else None
        content = tuple((own.rows, own.digest) for own in parts)
        return {
            "name": name,
            "content": content,
            "offered": offered,
            "reading": reading,
            "weight": weight,
            "label": label,
        }

    olds = [facts(r.label, r.reading, r.parts or r.gone, r.offered, w) for r, w in zip(records, weights, strict=False)]
    today = [parts_of(entry, own) for entry, own in zip(entries, now, strict=True)]
    news = [
        facts(entry.label, own.reading, parts, _offered(entry), entry.weight_at(1 << 63, len(entry)))
        for entry, own, parts in zip(entries, now, today, strict=True)
    ]
    pairing = _Pairing(olds, news)
    pairing.by(lambda own: own["name"])
    alike = ("content", "offered", "reading", "weight")
    for names in (alike, alike[:3], alike[:2], ("content", "reading"), alike[:1], ("label", "reading"), ("label",)):
        pairing.by(lambda own, names=names: tuple(own[name] for name in names), _may_be_one)  # type: ignore[misc]
    for field in ("digest", "name"):  # what is left may have both moved and changed
        for old, new in ((old, new) for old in pairing.olds_left() for new in pairing.news_left()):
            shared = {getattr(own, field) for own in records[old].parts} & {getattr(own, field) for own in today[new]}
            if shared and _may_be_one(olds[old], news[new]):
                pairing.add(old, new)
    lone = [old for old in pairing.olds_left() if records[old].parts], pairing.news_left()
    if len(lone[0]) == len(lone[1]) == 1 and _may_be_one(olds[lone[0][0]], news[lone[1][0]]):
        pairing.add(lone[0][0], lone[1][0])
    matched = [entries[pairing.new_of[old]] if old in pairing.new_of else None for old in range(len(records))]
    return [*matched, *(entries[new] for new in pairing.news_left())]


def _may_be_one(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return not (old["name"] and new["name"])


def follow(saved: DatasetRecord, entry: BlendEntry | None, identity: DatasetIdentity, iterations: int) -> Followed:
    """`iterations` have begun."""
    olds = [*saved.parts, *saved.gone]
    size = max((sum(span) for own in olds for span in own.spans), default=0)
    if entry is None:
        changes = (
            [f"the dataset is gone, with its {_rows(sum(own.rows for own in saved.parts))}"] if saved.parts else []
        )
        return Followed(dataclasses.replace(saved, parts=[], gone=olds), Numbering(0, []), size, changes, False)

    news = parts_of(entry, identity)
    pairing = _Pairing(olds, news)
    pairing.by(lambda own: own[:3])
    pairing.by(lambda own: own[1:3])
    pairing.by(lambda own: own.name, among=len(saved.parts))

    def goes_on(old: PartRecord, number: int) -> bool:
        if old.rows > news[number].rows:
            return False
        if identity.starts_with is None or old.digest == news[number].digest:
            return old.digest == news[number].digest
        return identity.starts_with(number, old.rows, old.digest)

    if len(saved.parts) == len(news) == 1 and not pairing.new_of and goes_on(olds[0], 0):  # it has another name too
        pairing.add(0, 0)

    parts, changes, kept = [], [], []
    for number, new in enumerate(news):
        place = pairing.old_of.get(number)
        old = None if place is None else olds[place]
        if old and goes_on(old, number):
            added, found = new.rows - old.rows, PartRecord(*new, old.spans, old.edited)
            change = f"has grown by {_rows(added)} at its end" if added else "is back" * (place >= len(saved.parts))  # type: ignore[operator]
        elif old and old.rows == new.rows:
            added, found, change = 0, PartRecord(*new, old.spans, iterations), "is edited, and has as many rows"
        else:
            added, found, place = new.rows, PartRecord(*new, []), None
            change = f"is new, with {_rows(new.rows)}"
            if old:
                change = f"is rewritten, from {_rows(old.rows)} to {new.rows:,}, and so counts as a new file"
        parts.append(found._replace(spans=[*found.spans, (size, added)]) if added else found)
        changes += [f"{new.name} {change}"] if change else []
        kept += [] if place is None else [place]
        size += added
    left = sorted({*range(len(olds))} - {*kept})
    lost = [olds[place] for place in left if place < len(saved.parts) and place not in pairing.new_of]
    changes += [f"{old.name} is gone, with its {_rows(old.rows)}" for old in lost]
    stayed = [place for place in kept if place < len(saved.parts)]
    if stayed != sorted(stayed):
        changes.append("its files are in another order")
    if (offered := _offered(entry)) != saved.offered and not changes:
        changes.append("its filter, holdout, slice or bad rows leave other rows")

    numbering = Numbering.joined(entry.first_id, [span for own in parts for span in own.spans])
    held_out = saved.held_out | (0 if entry.held_out is None else numbering.bits(entry.held_out))
    gone = [olds[place] for place in left]
    record = DatasetRecord(
        entry.label, identity.reading, parts, gone, offered, held_out, entry.holdout, saved.truncates
    )
    return Followed(record, numbering, size, changes, len(stayed) < len(saved.parts) and len(kept) < len(news))


def _rows(count: int) -> str:
    return f"{count:,} row" + "s" * (count != 1)


def _offered(entry: BlendEntry) -> str:
    return "" if len(entry) == entry.rows else digest_bytes(np.ascontiguousarray(entry.usable, "<i8").data)


class _Pairing:
    """Of the places in two lists."""

    def __init__(self, olds: Sequence[Any], news: Sequence[Any]) -> None:
        self._olds, self._news = olds, news
        self.new_of: dict[int, int] = {}
        self.old_of: dict[int, int] = {}

    def olds_left(self) -> list[int]:
        return [old for old in range(len(self._olds)) if old not in self.new_of]

    def news_left(self) -> list[int]:
        return [new for new in range(len(self._news)) if new not in self.old_of]

    def add(self, old: int, new: int) -> None:
        if old not in self.new_of and new not in self.old_of:
            self.new_of[old], self.old_of[new] = new, old

    def by(
        self, key: Callable[[Any], Hashable], may: Callable[[Any, Any], bool] | None = None, among: int | None = None
    ) -> None:
        """Pair those that have one key, in their order. A key of None pairs nothing."""
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for new in self.news_left():
            waiting[key(self._news[new])].append(new)
        waiting.pop(None, None)
        for old in self.olds_left():
            found = waiting.get(key(self._olds[old])) if among is None or old < among else None
            if found and (may is None or may(self._olds[old], self._news[found[0]])):
                self.add(old, found.popleft())
