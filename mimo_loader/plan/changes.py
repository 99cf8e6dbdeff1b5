"""What a state records of each dataset, and what has become of that in today's data."""

import dataclasses
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..common.hashing import digest_bytes
from ..common.packed import Packed
from ..order.bits import Bits
from ..order.dataset import Numbering
from .entries import LABELLED, BlendEntry, DatasetIdentity, Part

_OR_COPIED = " or only has another modification time or ETag (`cp -p` and `rsync -a` keep times)"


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
    choosing: str
    parts: list[PartRecord]
    gone: list[PartRecord]  # kept, so that a file which comes back takes up its rows
    offered: str  # a digest of the rows that the filter, the holdout and the index leave
    held_out: Bits  # the run rows that ever were
    holdout: str
    truncates: bool
    excluded: list[str]  # the digests of the rows in exclude_samples


class Followed(NamedTuple):
    """A dataset as it is today."""

    record: DatasetRecord
    numbering: Numbering
    size: int  # of run rows
    changes: list[str]  # a sentence for each, which names the dataset
    has_new_files: bool = False


def parts_of(entry: BlendEntry, identity: DatasetIdentity) -> Sequence[Part]:
    return identity.parts or [Part("its data", entry.rows, identity.fingerprint)]


def first_record(entry: BlendEntry, identity: DatasetIdentity) -> DatasetRecord:
    nothing = DatasetRecord(entry.label, None, "", [], [], "", 0, "", entry.truncates, [])
    return follow(nothing, entry, identity, 0).record


def excluded_digests(entry: BlendEntry, identity: DatasetIdentity, ids: Sequence[int]) -> dict[int, str]:
    """By sample id, for those of this dataset. Empty if its source has no digests of rows."""
    own = sorted({each for each in ids if 0 <= each - entry.first_id < entry.rows})
    if not (own and identity.row_digests):
        return {}
    return dict(zip(own, identity.row_digests([each - entry.first_id for each in own]), strict=True))


class _Likeness(NamedTuple):
    """By which a saved dataset is found in today's config."""

    name: str | None  # that a user has given to samples of their own, and that outranks all else
    content: tuple[tuple[int, str], ...]
    path: str  # or its label
    rule: tuple[str, str | None]  # how its rows are chosen and read
    offered: str
    weight: float

    @classmethod
    def of(
        cls, label: str, own: DatasetRecord | DatasetIdentity, parts: Sequence[Any], offered: str, weight: float
    ) -> "_Likeness":
        name, content = own.reading if str(own.reading).startswith(LABELLED) else None, tuple(p[1:3] for p in parts)
        return cls(name, content, _path(label), (own.choosing, own.reading), offered, weight)

    @property
    def tie_breakers(self) -> tuple[object, ...]:
        return *self.rule, self.offered, self.weight


def match(
    records: Sequence[DatasetRecord],
    weights: Sequence[float],
    entries: Sequence[BlendEntry],
    now: Sequence[DatasetIdentity],
) -> list[BlendEntry | None]:
    """For each record its entry, or None; and after those, the new entries. The most alike are paired first."""
    today = [parts_of(entry, own) for entry, own in zip(entries, now, strict=True)]
    olds = [_Likeness.of(r.label, r, r.parts or r.gone, r.offered, w) for r, w in zip(records, weights, strict=False)]
    news = [
        _Likeness.of(entry.label, own, parts, _offered(entry), entry.last_weight)
        for entry, own, parts in zip(entries, now, today, strict=True)
    ]

    def score(old: int, new: int) -> tuple[bool, ...]:
        """Any of the first four shows that they may be one dataset, and the others break ties."""
        then, own, first = olds[old], news[new], (records[old].parts or records[old].gone)[0]
        names = [part.name for part in today[new]]
        has_grown = _goes_on(first, names.index(first.name) if first.name in names else 0, today[new], now[new])
        shares_rows = has_grown or not {*then.content}.isdisjoint(own.content)
        ties = (a == b for a, b in zip(then.tie_breakers, own.tie_breakers, strict=True))
        return then.content == own.content, shares_rows, then.path == own.path, first.name in names, *ties

    # Keys settle most, so that a large blend is not compared pair by pair.
    pairing = _Pairing(olds, news)
    pairing.by(lambda own: own.name)
    pairing.by(lambda own: own._replace(path=""))
    elsewhere = {(own.content, own.path) for own in olds} ^ {(own.content, own.path) for own in news}
    moved = {content for content, count in Counter(content for content, _ in elsewhere).items() if count > 1}
    pairing.by(lambda own: None if own.content in moved else (own.name, own.path, own.rule))
    left = [(old, new) for old in pairing.olds_left() for new in pairing.news_left()]
    scores = {(old, new): score(old, new) for old, new in left if not (olds[old].name and news[new].name)}
    for pair in sorted(scores, key=scores.__getitem__, reverse=True):
        if any(scores[pair][:4]):
            pairing.add(*pair)
    matched = [entries[pairing.new_of[old]] if old in pairing.new_of else None for old in range(len(records))]
    return [*matched, *(entries[new] for new in pairing.news_left())]


def _goes_on(old: PartRecord, number: int, parts: Sequence[Part], identity: DatasetIdentity) -> bool:
    """Whether one of today's parts starts with the rows of an old one."""
    if old.rows > parts[number].rows:
        return False
    is_same = old.digest == parts[number].digest
    return is_same or bool(identity.starts_with and identity.starts_with(number, old.rows, old.digest))


def follow(saved: DatasetRecord, entry: BlendEntry | None, identity: DatasetIdentity, iterations: int) -> Followed:
    """`iterations` have begun."""
    olds = [*saved.parts, *saved.gone]
    size = max((sum(span) for own in olds for span in own.spans), default=0)
    if entry is None:
        rows = _rows(sum(own.rows for own in saved.parts))
        changes = [f"{saved.label}: the dataset is gone, with its {rows}"] if saved.parts else []
        return Followed(dataclasses.replace(saved, parts=[], gone=olds), Numbering(0, []), size, changes)

    news = parts_of(entry, identity)
    pairing = _Pairing(olds, news)
    pairing.by(lambda own: own[:3])
    pairing.by(lambda own: own[1:3])
    pairing.by(lambda own: own.name, among=len(saved.parts))

    renamed = [old for old in pairing.olds_left() if old < len(saved.parts)], pairing.news_left()
    for before, number in zip(*renamed, strict=False):
        if _goes_on(olds[before], number, news, identity):
            pairing.add(before, number)

    parts, changes, kept = [], [], []
    for number, new in enumerate(news):
        place = pairing.old_of.get(number)
        old, is_back = (None, False) if place is None else (olds[place], place >= len(saved.parts))
        if old and _goes_on(old, number, news, identity):
            added, found = new.rows - old.rows, PartRecord(*new, old.spans, old.edited)
            change = f"has grown by {_rows(added)} at its end" if added else "is back" if is_back else ""
        elif old and old.rows == new.rows:
            added, found = 0, PartRecord(*new, old.spans, iterations)
            cause = _OR_COPIED if identity.timed else ""
            change = f"is edited{cause}, and has as many rows as before; each is assumed to keep its place"
        else:
            added, found, place = new.rows, PartRecord(*new, []), None
            change = f"is new, with {_rows(new.rows)}"
            if old:
                change = f"is rewritten, from {_rows(old.rows)} to {new.rows:,}, so the pass may serve its rows again"
        parts.append(found._replace(spans=[*found.spans, (size, added)]) if added else found)
        changes += [f"{_named(entry.label, new.name)} {change}"] if change else []
        kept += [] if place is None else [place]
        size += added
    left = sorted({*range(len(olds))} - {*kept})
    lost = [olds[place] for place in left if place < len(saved.parts) and place not in pairing.new_of]
    changes += [f"{_named(entry.label, old.name)} is gone, with its {_rows(old.rows)}" for old in lost]
    stayed = [place for place in kept if place < len(saved.parts)]
    if stayed != sorted(stayed):
        changes.append(f"{entry.label}: its files are in another order")
    if (offered := _offered(entry)) != saved.offered and not changes:
        changes.append(f"{entry.label}: its filter, holdout, slice or bad rows leave other rows")

    numbering = Numbering.joined(entry.first_id, [span for own in parts for span in own.spans])
    held_out = saved.held_out | (0 if entry.held_out is None else numbering.bits(entry.held_out))
    record = dataclasses.replace(
        saved,
        label=entry.label,
        reading=identity.reading,
        choosing=identity.choosing,
        parts=parts,
        gone=[olds[place] for place in left],
        offered=offered,
        held_out=held_out,
        holdout=entry.holdout,
    )
    return Followed(record, numbering, size, changes, len(kept) < len(news))


def _path(label: str) -> str:
    """Without the number that tells datasets of one name apart."""
    return re.sub(r" \(\d+\)$", "", label)


def _named(label: str, part: str) -> str:
    """The label of a dataset that is one file names that file already."""
    return label if f"/{_path(label)}".endswith(f"/{part}") else f"{label}: {part}"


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

    def by(self, key: Callable[[Any], Hashable], among: int | None = None) -> None:
        """Pair those that have one key, in their order. A key of None pairs nothing."""
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for new in self.news_left():
            waiting[key(self._news[new])].append(new)
        waiting.pop(None, None)
        for old in self.olds_left():
            found = waiting.get(key(self._olds[old])) if among is None or old < among else None
            if found:
                self.add(old, found.popleft())
