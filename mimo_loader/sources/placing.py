"""Gives each of a row's media a part in its turns: at a typed part, at a tag, or before the first question."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import EveryRankFault, malformed
from ..media import Modality, modalities
from ..media.budget import NO_LIMITS
from ..media.files import MediaItem
from ..storage.shard import Unread
from .conversation import DOCUMENT, ContentPart, Message
from .row import Row, RowMapping

_ROLES_WITH_TAGS = ("user", "tool", DOCUMENT)


def place_media(turns: list[Message], row: Row, counts: Mapping[str, int], strict: bool) -> list[MediaItem]:
    """Changes the turns, and returns the media in the order of their parts.

    Unless `strict`, tags such as <image1> are text, and so are the tags of a modality of which the row has no item.
    """
    listed = _listed_items(turns, row, counts)
    if any("<" in part["text"] for part in _asking_parts(turns)):
        _tags_to_parts(turns, row.mapping, listed, strict)
    typed = part_types(turns)
    for modality in reversed(modalities().values()):  # each goes in front of the last
        if modality.noun in typed or modality.name in listed:
            _fill_parts(turns, modality, listed.get(modality.name, []))
    names = {modality.noun: name for name, modality in modalities().items()}
    parts = [part for turn in turns for part in turn["content"] if part["type"] != "text"]
    return [MediaItem(names[part["type"]], part.pop("source"), part.pop("limits", NO_LIMITS)) for part in parts]


def part_types(turns: list[Message]) -> set[str]:
    return {part["type"] for turn in turns for part in turn["content"]}


def _listed_items(turns: list[Message], row: Row, counts: Mapping[str, int]) -> dict[str, list[Any]]:
    """Those in the row's columns, by modality. A column that was only guessed gives way to media inside the turns."""
    listed = {}
    for name, items in row.media.items():
        is_unread = any(isinstance(item, Unread) for item in items)
        inline = _count_inline(turns, modalities()[name]) if is_unread or name in row.guessed else 0
        if inline and name in row.guessed:
            row.used.discard(row.guessed[name])
            row.passed_over.add(str(row.guessed[name]))
        elif not is_unread:
            listed[name] = items
        elif counts.get(name, 0) > inline:
            listed[name] = [Unread()] * (counts[name] - inline)
    return listed


def _tags_to_parts(turns: list[Message], mapping: RowMapping, listed: Collection[str], strict: bool) -> None:
    typed, patterns = part_types(turns), []
    if strict:
        for name, modality in modalities().items():
            if name in mapping.ignored and name not in listed:
                _replace(turns, f"<{modality.noun}>\n?(?![^<>]*</{modality.noun}>)", "")
        claimed = typed | {modalities()[name].noun for name in listed}
        for modality in (modalities()[name] for name in listed):
            if modality.noun not in typed:
                _adopt_other_tags(turns, modality, claimed)
    for name, modality in modalities().items():
        plain_counts = name in listed or (strict and name in mapping.tagged)
        if modality.noun in typed:
            _drop_doubled_tags(turns, modality)
        elif pattern := _tag_pattern(turns, modality, strict and name in listed, plain_counts):
            patterns.append(pattern)
    if patterns:
        _split_at_tags(turns, re.compile("|".join(patterns)))


def has_tags(text: str, starts: Sequence[str]) -> bool:
    """Whether a text has a plain or numbered tag that begins with one of `starts`."""
    return any(re.search(rf"{start}([ _]?\d+)?>", text) for start in starts)


def _count_inline(turns: list[Message], modality: Modality) -> int:
    """The parts that hold their own item, and those that tags with a path will add."""
    parts = [part for turn in turns for part in turn["content"] if part["type"] == modality.noun]
    if parts or not modality.path_tag or _tag_pattern(turns, modality, False, True) != _patterns(modality)[1]:
        return sum(part.get("source") is not None for part in parts)
    return sum(len(re.findall(_patterns(modality)[1], part["text"])) for part in _asking_parts(turns))


@functools.cache
def _patterns(modality: Modality) -> tuple[str, str, str]:
    """Its plain tag, its tag with a path and its numbered tag. A group's name tells the noun and the form."""
    noun, holder = modality.noun, modality.path_tag
    return (
        f"(?P<{noun}_plain><{noun}>)",
        rf"<{holder}>(?P<{noun}_path>[^<>\n]+\.\w{{3,4}})</{holder}>" if holder else "(?!)",
        rf"<\|?{noun}[ _]?(?P<{noun}_number>\d{{1,4}})\|?>",
    )


def _tag_pattern(turns: list[Message], modality: Modality, numbers_count: bool, plain_counts: bool) -> str | None:
    """The form of tag that the row uses for a modality, if any."""
    plain, with_path, numbered = _patterns(modality)
    texts = [part["text"] for part in _asking_parts(turns) if "<" in part["text"]]
    for pattern, counts in ((plain, plain_counts), (with_path, True), (numbered, numbers_count)):
        if counts and any(re.search(pattern, text) for text in texts):
            return pattern
    return None


def _adopt_other_tags(turns: list[Message], modality: Modality, claimed: Collection[str]) -> None:
    others = [f"<{word}>" for word in modality.other_tags if word not in claimed]
    if others and not has_tags("".join(part["text"] for part in _asking_parts(turns)), [f"<{modality.noun}"]):
        _replace(turns, "|".join(others), f"<{modality.noun}>")


def _replace(turns: list[Message], pattern: str, replacement: str) -> None:
    for part in _asking_parts(turns):
        part["text"] = re.sub(pattern, replacement, part["text"])


def _drop_doubled_tags(turns: list[Message], modality: Modality) -> None:
    """Conversions of LLaVA's data add a typed part, and leave its tag on a line of its own in the same turn."""
    for turn in turns:
        if modality.noun in part_types([turn]):
            for part in _asking_parts([turn]):
                part["text"] = part["text"].removeprefix(f"<{modality.noun}>\n").removesuffix(f"\n<{modality.noun}>")


def _asking_parts(turns: list[Message]) -> list[ContentPart]:
    """The texts that may hold tags."""
    return [part for turn in turns if turn["role"] in _ROLES_WITH_TAGS for part in turn["content"] if "text" in part]


def _split_at_tags(turns: list[Message], tags: re.Pattern[str]) -> None:
    for turn in turns:
        if turn["role"] in _ROLES_WITH_TAGS:
            pieces = [_split_part(part, tags) for part in turn["content"]]
            if turn["role"] != DOCUMENT:
                pieces = [_without_separators(own) for own in pieces]
            turn["content"] = [piece for own in pieces for piece in own]


def _split_part(part: ContentPart, tags: re.Pattern[str]) -> list[ContentPart]:
    """Texts and media in turn, without empty texts."""
    pieces: list[ContentPart] = []
    text, done = part.get("text", ""), 0
    for tag in tags.finditer(text):
        if tag.start() > done:
            pieces.append({"type": "text", "text": text[done : tag.start()]})
        group = str(tag.lastgroup)
        noun, _, form = group.rpartition("_")
        pieces.append({"type": noun, "source": tag[group] if form == "path" else None})
        if form == "number":
            pieces[-1]["number"] = int(tag[group])
        done = tag.end()
    if not pieces:
        return [part]
    return [*pieces, {"type": "text", "text": text[done:]}] if text[done:] else pieces


def _without_separators(pieces: list[ContentPart]) -> list[ContentPart]:
    """A line break beside a tag is LLaVA's way to set it apart, and each template has its own.

    So one goes after the leading tags and one before the trailing tags. Those between two texts stay, for
    templates that move the media to the front.
    """
    if len(pieces) == 1:
        return pieces
    texts = [piece for piece in pieces if "text" in piece]
    for piece in texts:
        if piece is not pieces[0]:
            piece["text"] = piece["text"].removeprefix("\n")
        if piece["text"]:
            break
    if texts and texts[-1] is not pieces[-1]:
        texts[-1]["text"] = texts[-1]["text"].removesuffix("\n")
    return [piece for piece in pieces if piece.get("text") != ""]


def _fill_parts(turns: list[Message], modality: Modality, items: list[Any]) -> None:
    """Put the listed items of one modality into the parts that wait for them."""
    parts = [part for turn in turns for part in turn["content"] if part["type"] == modality.noun]
    if items and not parts:
        asking = next((turn for turn in turns if turn["role"] in ("user", DOCUMENT)), None)
        if asking is None:
            raise malformed(f"the row has {modality.name} but no user turn to hold them; add one")
        parts = [{"type": modality.noun} for _ in items]
        asking["content"][:0] = parts
    waiting = [part for part in parts if part.get("source") is None]
    for part, item in zip(waiting, _in_order_of(waiting, items, modality), strict=True):
        part["source"] = item
    for part in parts:
        part.pop("index", None)
        part.pop("number", None)


def _in_order_of(parts: list[ContentPart], items: list[Any], modality: Modality) -> list[Any]:
    numbers = [part["number"] for part in parts if "number" in part]
    if numbers:
        first = min(1, *numbers)
        if sorted(numbers) != list(range(first, first + len(items))):
            raise EveryRankFault(
                f"{modality.noun} count",
                f"the row's {modality.noun} tags have the numbers {numbers[:20]}, and it lists {len(items)}; give each "
                "item exactly one tag, or set the dataset's stray_tags='text' to keep numbered tags as text",
            )
        return [items[number - first] for number in numbers]
    if len(parts) != len(items):
        may_be_text = modality.is_default and not items
        as_text = ", or set the dataset's stray_tags='text' if such tags are only text" if may_be_text else ""
        raise EveryRankFault(
            f"{modality.noun} count",
            f"the user turns have {len(parts)} {modality.noun} tags or empty {modality.noun} parts, but the row lists "
            f"{len(items)} {modality.name}; make the two equal{as_text}",
        )
    indices: list[Any] = [part.get("index") for part in parts]
    if all(isinstance(index, int) for index in indices):
        for first in (0, 1):
            if sorted(indices) == list(range(first, first + len(items))):
                return [items[index - first] for index in indices]
    return items
