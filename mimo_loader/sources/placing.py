"""Gives each of a row's media a part in its turns: at a typed part, at a tag, or before the first question."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import EveryRankFault, malformed
from ..media.files import MediaItem
from ..media.spelling import Spelling
from .conversation import DOCUMENT, Message

Part = dict[str, Any]
_ASKING = ("user", "tool", DOCUMENT)  # the roles whose text may hold tags


def place_media(
    turns: list[Message],
    listed: Mapping[str, list[Any]],
    kinds: Sequence[Spelling],
    tagged: Collection[str],
    numbered: bool,
) -> list[MediaItem]:
    """Changes the turns, and returns the media in the order of their parts.

    `listed` has the items in the row's columns. The tags of the modalities in `tagged` count even if it has none.
    Without `numbered`, tags such as <image1> are text.
    """
    typed = {part["type"] for turn in turns for part in turn["content"]}
    if any("<" in text for text in _asking_texts(turns)):
        patterns = []
        for kind in (kind for kind in kinds if numbered and kind.name in listed and kind.noun not in typed):
            _adopt_other_tags(turns, kind, typed | {other.noun for other in kinds if other.name in listed})
        for kind in kinds:
            has_items = kind.name in listed
            if kind.noun in typed:
                _drop_doubled_tags(turns, kind)
            elif pattern := _tag_pattern(turns, kind, has_items and numbered, has_items or kind.name in tagged):
                patterns.append(pattern)
        if patterns:
            _split_at_tags(turns, re.compile("|".join(patterns)))
            typed = {part["type"] for turn in turns for part in turn["content"]}
    for kind in reversed(kinds):  # each goes in front of the last
        if kind.noun in typed or kind.name in listed:
            _fill_parts(turns, kind, listed.get(kind.name, []))
    names = {kind.noun: kind.name for kind in kinds}
    parts = [part for turn in turns for part in turn["content"] if part["type"] != "text"]
    return [MediaItem(names[part["type"]], part.pop("source")) for part in parts]


def drop_tags(turns: list[Message], kind: Spelling) -> None:
    """Those of a modality whose column is ignored."""
    for part in (part for turn in turns if turn["role"] in _ASKING for part in turn["content"] if "text" in part):
        part["text"] = re.sub(f"<{kind.noun}>\n?(?![^<>]*</{kind.noun}>)", "", part["text"])


def has_tags(text: str, starts: Sequence[str]) -> bool:
    """Whether a text has a plain or numbered tag that begins with one of `starts`."""
    return any(re.search(rf"{start}([ _]?\d+)?>", text) for start in starts)


def count_inline(turns: list[Message], kind: Spelling) -> int:
    """The parts that hold their own item, and those that tags with a path will add."""
    parts = [part for turn in turns for part in turn["content"] if part["type"] == kind.noun]
    if parts or not kind.path_tag or _tag_pattern(turns, kind, False, True) != _patterns(kind)[1]:
        return sum(part.get("source") is not None for part in parts)
    return sum(len(re.findall(_patterns(kind)[1], text)) for text in _asking_texts(turns))


@functools.cache
def _patterns(kind: Spelling) -> tuple[str, str, str]:
    """Its plain tag, its tag with a path and its numbered tag. A group's name tells the noun and the form."""
    noun, holder = kind.noun, kind.path_tag
    return (
        f"(?P<{noun}_plain><{noun}>)",
        rf"<{holder}>(?P<{noun}_path>[^<>\n]+\.\w{{3,4}})</{holder}>" if holder else "(?!)",
        rf"<\|?{noun}[ _]?(?P<{noun}_number>\d{{1,4}})\|?>",
    )


def _tag_pattern(turns: list[Message], kind: Spelling, numbers_count: bool, plain_counts: bool) -> str | None:
    """The form of tag that the row uses for a modality, if any."""
    plain, with_path, numbered = _patterns(kind)
    texts = [text for text in _asking_texts(turns) if "<" in text]
    for pattern, counts in ((plain, plain_counts), (with_path, True), (numbered, numbers_count)):
        if counts and any(re.search(pattern, text) for text in texts):
            return pattern
    return None


def _adopt_other_tags(turns: list[Message], kind: Spelling, claimed: Collection[str]) -> None:
    others = [f"<{word}>" for word in kind.other_tags if word not in claimed]
    if others and not has_tags("".join(_asking_texts(turns)), [f"<{kind.noun}"]):
        for part in (part for turn in turns if turn["role"] in _ASKING for part in turn["content"] if "text" in part):
            part["text"] = re.sub("|".join(others), f"<{kind.noun}>", part["text"])


def _drop_doubled_tags(turns: list[Message], kind: Spelling) -> None:
    """Conversions of LLaVA's data add a typed part, and leave its tag on a line of its own in the same turn."""
    for turn in turns:
        if turn["role"] in _ASKING and any(part["type"] == kind.noun for part in turn["content"]):
            for part in turn["content"]:
                if "text" in part:
                    part["text"] = part["text"].removeprefix(f"<{kind.noun}>\n").removesuffix(f"\n<{kind.noun}>")


def _asking_texts(turns: list[Message]) -> list[str]:
    return [part["text"] for turn in turns if turn["role"] in _ASKING for part in turn["content"] if "text" in part]


def _split_at_tags(turns: list[Message], tags: re.Pattern[str]) -> None:
    for turn in turns:
        if turn["role"] in _ASKING:
            pieces = [_split_part(part, tags) for part in turn["content"]]
            if turn["role"] != DOCUMENT:
                pieces = [_without_separators(own) for own in pieces]
            turn["content"] = [piece for own in pieces for piece in own]


def _split_part(part: Part, tags: re.Pattern[str]) -> list[Part]:
    """Texts and media in turn, without empty texts."""
    pieces: list[Part] = []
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


def _without_separators(pieces: list[Part]) -> list[Part]:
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


def _fill_parts(turns: list[Message], kind: Spelling, items: list[Any]) -> None:
    """Put the listed items of one modality into the parts that wait for them."""
    parts = [part for turn in turns for part in turn["content"] if part["type"] == kind.noun]
    if items and not parts:
        asking = next((turn for turn in turns if turn["role"] in ("user", DOCUMENT)), None)
        if asking is None:
            raise malformed(f"the row has {kind.name} but no user turn to hold them; add one")
        parts = [{"type": kind.noun} for _ in items]
        asking["content"][:0] = parts
    waiting = [part for part in parts if part.get("source") is None]
    for part, item in zip(waiting, _in_order_of(waiting, items, kind), strict=True):
        part["source"] = item
    for part in parts:
        part.pop("index", None)
        part.pop("number", None)


def _in_order_of(parts: list[Part], items: list[Any], kind: Spelling) -> list[Any]:
    numbers = [part["number"] for part in parts if "number" in part]
    if numbers:
        first = min(1, *numbers)
        if sorted(numbers) != list(range(first, first + len(items))):
            raise EveryRankFault(
                f"{kind.noun} count",
                f"the row's {kind.noun} tags have the numbers {numbers[:20]}, and it lists {len(items)}; give each "
                "item exactly one tag, or set the dataset's stray_tags='text' to keep numbered tags as text",
            )
        return [items[number - first] for number in numbers]
    if len(parts) != len(items):
        may_be_text = kind.is_default and not items
        as_text = ", or set the dataset's stray_tags='text' if such tags are only text" if may_be_text else ""
        raise EveryRankFault(
            f"{kind.noun} count",
            f"the user turns have {len(parts)} {kind.noun} tags or empty {kind.noun} parts, but the row lists "
            f"{len(items)} {kind.name}; make the two equal{as_text}",
        )
    indices: list[Any] = [part.get("index") for part in parts]
    if all(isinstance(index, int) for index in indices):
        for first in (0, 1):
            if sorted(indices) == list(range(first, first + len(items))):
                return [items[index - first] for index in indices]
    return items
