"""A conversation -> the chats that its sequences are made of.

A thinking template drops the reasoning of earlier turns. An answer that would lose its own is learnt in a chat that
ends before that happens, so a conversation may give several.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import EveryRankFault
from ..sources.conversation import Conversation, Message
from .template import Template
from .turn_marks import Range


class Chat(NamedTuple):
    text: str  # still escaped
    items: Sequence[int]  # the sample's media that it holds, by their places in the conversation's `all_media`
    weights: Sequence[float] = ()  # of each of its answers
    template: Template | None = None  # that wrote it; a document has none
    is_of_pair: bool = False

    def learnt(self, text: str) -> list[tuple[Range, float]]:
        """The characters that carry loss, and their weights. `text` is its own, with the media's expansions."""
        if self.template is None:
            return [((0, len(text)), 1)]
        answers = self.template.marks.answers(text, len(self.weights))
        if self.is_of_pair:  # as in TRL, a side is scored on all that follows its prompt
            answers[-1] = answers[-1][0], len(text)
        elif thoughts := self.template.empty_thoughts:  # learning one would teach the model to skip thinking
            answers = [(a + max((len(t) for t in thoughts if text.startswith(t, a)), default=0), b) for a, b in answers]
        return [(characters, weight) for characters, weight in zip(answers, self.weights, strict=True) if weight]


def chats_of(conversation: Conversation, template: Template) -> Iterable[Chat]:
    """Those of a split conversation are written only when their turn comes, since a long one may be cut."""
    if conversation.rejected is None:
        return _chats(conversation, template)
    media, pair = conversation.all_media, []
    for side in conversation.sides:
        chats = iter(_chats(side, template))
        chat = next(chats)
        if next(chats, None):
            raise EveryRankFault(
                "template",
                "a side of the pair has reasoning in several rounds, of which the chat template keeps only the last; "
                "set the dataset's learn='last'",
            )
        items = [next(place for place, own in enumerate(media) if own is side.media[item]) for item in chat.items]
        pair.append(chat._replace(items=items, is_of_pair=True))
    return pair


def _chats(conversation: Conversation, template: Template) -> Iterable[Chat]:
    template = template.with_options(conversation.options)
    messages, tools = template.escaped(conversation)
    whole = Chat(template.write(messages, tools), range(len(conversation.media)), conversation.weights, template)
    answers = [message for message in messages if message["role"] == "assistant"]
    if not any(thoughts := list(map(_reasoning_of, answers))):
        return [whole]
    written = [whole.text[start:stop] for start, stop in template.marks.answers(whole.text, len(answers))]
    if not template.writes_reasoning and not all(map(str.__contains__, written, thoughts)):
        raise _no_place()
    for answer, text, thought, weight in zip(answers, written, thoughts, whole.weights, strict=True):
        # A short thought may also be a part of the answer.
        if weight and thought and text.count(thought) <= _without_reasoning(answer).count(thought):
            return _split(messages, tools, whole.weights, template)
    return [whole]


def _split(messages: list[Message], tools: Any, weights: Sequence[float], template: Template) -> Iterator[Chat]:
    """Each answer is written as the last turn. It shares a later one's chat if that begins with the same text."""
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    chat, beginning, first = None, "", 0
    for number, place in enumerate(places):
        if not weights[number]:
            continue
        turns = messages[: place + 1]
        text = template.write(turns, tools)
        start, stop = template.marks.answers(text, number + 1)[-1]
        if _reasoning_of(turns[-1]) not in text[start:stop]:
            raise _no_place()
        if chat and not text.startswith(beginning):
            yield chat
            first = number
        items = range(sum(part["type"] != "text" for turn in turns for part in turn["content"]))
        chat, beginning = Chat(text, items, [0] * first + [*weights[first : number + 1]], template), text[:stop]
    if chat:
        yield chat


def _reasoning_of(answer: Message) -> str:
    """Whether beside its text or at the start of that."""
    thought, end, _ = _text_of(answer).partition("</think>")
    return (answer.get("reasoning_content") or (thought.rpartition("<think>")[2] if end else "")).strip()


def _without_reasoning(answer: Message) -> str:
    calls = json.dumps(answer.get("tool_calls", ""), ensure_ascii=False, default=str)
    return _text_of(answer).split("</think>", 1)[-1] + calls


def _text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def _no_place() -> EveryRankFault:
    return EveryRankFault(
        "template",
        "the row has reasoning, for which this model's chat template has no place; use another template, or train "
        "without it: ignore=['reasoning'] leaves out any that is not in an answer's own text",
    )
