"""A conversation -> the chats that its sequences are made of.

A thinking template drops the reasoning of earlier turns. An answer that would lose its own is learnt in a chat that
ends before that happens, so a conversation may give several.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import EveryRankFault, malformed
from ..sources.conversation import Conversation, Message
from .template import THINK, Template
from .turn_marks import Range, reasoned, turn

# It stands in each thought while the template runs, since a short thought's own text may also stand elsewhere.
_TRACER = "\udfff"
_FIRST_TAG = re.compile(r"\s*<[^<>\s/]+>")  # of an answer's text, which may open a thought in the model's own way
_THINK_TAG = re.compile("(</?think>)")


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
    sides = conversation.sides
    thinks = any(_has_thought_to_learn(side, template) for side in sides)
    template = (template.with_thinking if thinks else template.with_options)(conversation.options)
    for answer in _learnt_answers(conversation.messages, conversation.weights):  # a rejected one may well be cut off
        _check_thought_ends(answer, template)
    if conversation.rejected is None:
        return _chats(conversation, template)
    media, pair = conversation.all_media, []
    for side in sides:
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
    weights = conversation.weights
    if template.writes_reasoning or template.doubles_tags:  # or else tags are just text
        turns = [_as_template_reads(message, template) for message in conversation.messages]
        conversation = dataclasses.replace(conversation, messages=turns)
    messages, tools = template.escaped(conversation)
    for answer in _learnt_answers(messages, weights):
        _check_text_is_kept(answer, template)
    traced = list(map(_traced, messages))
    thoughts = [new is not old for new, old in zip(traced, messages, strict=True) if old["role"] == "assistant"]
    if not any(thoughts):
        return [Chat(template.write(messages, tools), range(len(conversation.media)), weights, template)]
    text = template.write(traced, tools)
    for thought, weight, span in zip(thoughts, weights, template.marks.answers(text, len(weights)), strict=True):
        if weight and thought and text.find(_TRACER, *span) < 0:
            return _split(traced, thoughts, tools, weights, template)
    text = template.as_prompted(text, traced, tools).replace(_TRACER, "")
    return [Chat(text, range(len(conversation.media)), weights, template)]


class _Draft(NamedTuple):
    """A chat that ends with some answer."""

    last: int  # that answer's number
    text: str
    stop: int  # where that answer ends
    lost: set[int]  # the answers whose thoughts it lacks


def _split(
    messages: list[Message], thoughts: list[bool], tools: Any, weights: Sequence[float], template: Template
) -> Iterator[Chat]:
    """Each answer is written as the last turn. It shares a later one's chat if that begins with the same text."""
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    learnt = [number for number, weight in enumerate(weights) if weight]

    def write(last: int) -> _Draft:
        turns = messages[: places[last] + 1]
        text = template.as_prompted(template.write(turns, tools), turns, tools)
        spans = template.marks.answers(text, last + 1)
        lost = {number for number, span in enumerate(spans) if thoughts[number] and text.find(_TRACER, *span) < 0}
        if last in lost:
            raise _no_place()
        return _Draft(last, text, spans[-1][1], lost)

    def end_of_round(first: int) -> int:
        """The last learnt answer before a question follows a thought, which is where templates drop that."""
        thought = next((places[own] for own in range(first, len(places)) if thoughts[own]), len(messages))
        questions = (own for own in range(thought, len(messages)) if messages[own]["role"] == "user")
        question = next(questions, len(messages))
        return max(own for own in learnt if places[own] < question)

    def finish(first: int, draft: _Draft) -> Chat:
        turns = messages[: places[draft.last] + 1]
        items = range(sum(part["type"] != "text" for own in turns for part in own["content"]))
        return Chat(draft.text.replace(_TRACER, ""), items, [0] * first + [*weights[first : draft.last + 1]], template)

    first, draft = learnt[0], write(learnt[0])
    for number in learnt:
        if number <= draft.last:
            continue
        before, draft = draft, write(number)
        if not draft.text.startswith(before.text[: before.stop]):
            yield finish(first, before)
            first = number
        elif before.last == first and (end := end_of_round(first)) > number:
            # Writing the chat again for each of a long run of tool calls would take quadratic time.
            far = write(end)
            if far.text.startswith(draft.text[: draft.stop]) and far.lost <= draft.lost:
                draft = far
    yield finish(first, draft)


def _learnt_answers(messages: list[Message], weights: Sequence[float]) -> Iterator[Message]:
    return itertools.compress((message for message in messages if message["role"] == "assistant"), weights)


def _check_thought_ends(answer: Message, template: Template) -> None:
    text = _only_text(answer).lstrip()
    for start, end in template.thought_tags.items():
        if text.startswith(start) and end not in text:
            raise malformed(
                f"an answer opens a thought with {start} and has no {end}, so the model would learn to stop before it "
                "has answered; close the thought, or remove the row if it was cut off"
            )


def _check_text_is_kept(answer: Message, template: Template) -> None:
    """Templates that read <think> tags expect one thought, at the start. Many drop what stands around any other."""
    text = _only_text(answer)
    if len(_THINK_TAG.findall(text.lstrip().removeprefix(THINK[0]))) <= 1:
        return
    pieces = _THINK_TAG.split(text)
    traced = "".join(own if own in THINK or not own.strip() else _TRACER for own in pieces)
    written = template.write([turn("user", "?"), answer | turn("assistant", traced)])
    if written.count(_TRACER) < traced.count(_TRACER):
        raise EveryRankFault(
            "template",
            "an answer has text before its <think>, or several such tags, and the chat template would drop some of "
            "that text; give the answer one thought, at its start or as its reasoning_content",
        )


def _has_thought_to_learn(conversation: Conversation, template: Template) -> bool:
    for answer in _learnt_answers(conversation.messages, conversation.weights):
        if "reasoning_content" not in answer and (untagged := _untagged(answer, template)) is not answer:
            answer = untagged if template.with_thinking({}).writes_reasoning else answer  # or else tags are just text
        if answer.get("reasoning_content", "").strip():
            return True
    return False


def _as_template_reads(message: Message, template: Template) -> Message:
    """A template that reads <think> tags gets a thought in them as it is, with the row's own spaces."""
    untagged = _untagged(message, template)
    is_only_in_tags = "reasoning_content" in untagged and "reasoning_content" not in message
    return message if is_only_in_tags and template.reads_tags("tool_calls" in message) else untagged


def _untagged(message: Message, template: Template) -> Message:
    """A thought at the start of an answer's text goes beside it, so that the template writes it in its own way."""
    text = _only_text(message).lstrip()
    for start, end in template.thought_tags.items():
        if text.startswith(start) and end in text:
            thought, _, rest = text.removeprefix(start).partition(end)
            both = dict.fromkeys(filter(None, [message.get("reasoning_content", "").strip(), thought.strip()]))
            rest = rest.lstrip("\n")
            content = [{"type": "text", "text": rest}] if rest or "tool_calls" not in message else []
            return {**message, "content": content, **({"reasoning_content": "\n\n".join(both)} if both else {})}
    return message


def _traced(message: Message) -> Message:
    """An answer with the tracer in its thought, whether that is beside its text or ends within it."""
    if (thought := message.get("reasoning_content", "")).strip():
        at = len(thought.rstrip())
        return reasoned(message, thought[:at] + _TRACER + thought[at:])
    thought, end, _ = (text := _only_text(message)).partition(THINK[1])
    if end:
        at = len(thought.rstrip()) if thought.replace(THINK[0], "").strip() else 0
    else:
        at = tag.end() if (tag := _FIRST_TAG.match(text)) else 0
    return {**message, "content": [{"type": "text", "text": text[:at] + _TRACER + text[at:]}]} if at else message


def _only_text(message: Message) -> str:
    """An answer's, which is one part unless it has media."""
    parts = message["content"]
    return parts[0].get("text", "") if message["role"] == "assistant" and len(parts) == 1 else ""


def _no_place() -> EveryRankFault:
    return EveryRankFault(
        "template",
        "the row has reasoning, for which this model's chat template has no place; use another template, or train "
        "without it: ignore=['reasoning'] leaves out any that is not in an answer's own text",
    )
