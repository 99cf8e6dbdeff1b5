"""The one form that every row is turned into, and what it must satisfy."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import EveryRankFault, malformed
from ..media.files import MediaItem
from ..storage.limits import MAX_NESTING, MAX_TEXT_CHARACTERS, too_deep

ContentPart = dict[str, Any]  # a text, or the place of one of the media
Message = dict[str, Any]  # as chat templates take it: a role, and a list of typed parts as its content
DOCUMENT = "document"  # the role of the only message of a text that is no chat
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Conversation:
    messages: list[Message]
    media: list[MediaItem] = field(default_factory=list)  # one for each part that is no text, in their order
    tools: list[Any] | None = None
    weights: list[float] = field(default_factory=list)  # of each answer's loss
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
    rejected: "Conversation | None" = None  # of a pair, whose chosen side this is. Shared media are the same objects
    schema: str = ""  # which read it
    unread: Sequence[str] = ()  # the columns, keys and members of its row that went unused

    @property
    def is_document(self) -> bool:
        return self.messages[0]["role"] == DOCUMENT

    @property
    def sides(self) -> list["Conversation"]:
        return [self, self.rejected] if self.rejected else [self]

    @property
    def all_media(self) -> list[MediaItem]:
        """Of both sides, each once."""
        others = self.rejected.media if self.rejected else ()
        return self.media + [item for item in others if not any(item is own for own in self.media)]


def check_something_to_learn(turns: list[Message], weights: Sequence[float], may_be_empty: bool = False) -> None:
    def says_something(turn: Message) -> bool:
        return may_be_empty or "tool_calls" in turn or any(part.get("text", "").strip() for part in turn["content"])

    if turns and turns[0]["role"] == DOCUMENT:
        if not says_something(turns[0]):
            raise EveryRankFault("no answer", "the document has no text to learn from; remove it")
        return
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    learnt = (part for turn, weight in zip(answers, weights, strict=True) if weight for part in turn["content"])
    if noun := next((part["type"] for part in learnt if part["type"] != "text"), None):
        raise malformed(
            f"an answer has a part of the type {noun!r}, of which the model would learn only the empty brackets; move "
            "it to a user's or a tool's turn, or give that answer weight=0"
        )
    if not any(weight and says_something(turn) for turn, weight in zip(answers, weights, strict=True)):
        raise EveryRankFault("no answer", "the row has no assistant text to learn from; add an answer or remove it")
    if len(answers) == len(turns):
        raise malformed(
            "the row has only assistant turns, so nothing asks for its answer; add a user turn, or give text for "
            "pre-training in a column named `text`"
        )


def check_text(value: Any) -> None:
    """Refuses what is too large, too deep or no valid Unicode, before anything renders it."""
    texts = _texts_in(value)
    if any(map(_SURROGATE.search, itertools.filterfalse(str.isascii, texts))):
        raise malformed("the text holds half of a surrogate pair, which is not Unicode; mend its encoding")
    if (size := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise EveryRankFault(
            "too large", f"the text has {size:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}; shorten it"
        )


def _texts_in(value: Any) -> list[str]:
    level, texts = [value], []
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                inner += item
                inner += item.values()
            elif isinstance(item, (list, tuple)):
                inner += item
        if not (level := inner):
            return texts
    raise too_deep()
