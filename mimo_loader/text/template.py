"""Writes a conversation out with the model's own chat template, or a document without it."""

import copy
import datetime
import functools
import inspect
import itertools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from ..errors import ConfigError, EveryRankFault
from ..sources.conversation import Conversation, Message
from .tokens import Escaper
from .turn_marks import learn_turn_marks, turn, two_rounds

_QUESTION, _ANSWER = turn("user", "QQQ"), turn("assistant", "AAA")
_FUNCTION = {"name": "FFF", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "AAA1", "arguments": {}}}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read


class _Trial(NamedTuple):
    """A made-up chat. Its words must come out, and just those that start with AAA must be learnt."""

    messages: list[Message]
    words: list[str]
    tools: Any = None


_FEATURES = {
    "tool definitions": _Trial([_QUESTION, _ANSWER], ["FFF"], [{"type": "function", "function": _FUNCTION}]),
    "tool calls": _Trial(
        [_QUESTION, {"role": "assistant", "content": [], "tool_calls": [_CALL]}, turn("tool", "TTT"), _ANSWER],
        ["AAA1", "TTT"],
    ),
    "a system turn": _Trial([turn("system", "SSS"), _QUESTION, _ANSWER], ["SSS"]),
    "a later system turn": _Trial([_QUESTION, _ANSWER, turn("system", "SSS"), _QUESTION, _ANSWER], ["SSS"]),
}


class Template:
    """`markers` has what stands for an item of each part type, and `always_protected` are BOS, placeholders and such.

    `own_sources` has the template that takes the processor's place in a chat with a part of some type.
    `protected` has the tokens that stay text when a row spells them: those, and all that build the chat.
    """

    def __init__(
        self,
        processor: Any,
        markers: Mapping[str, str],
        always_protected: Collection[str],
        date: datetime.date,
        own_sources: Mapping[str, str],
    ) -> None:
        self._tokenizer, self._own_sources = processor.tokenizer, own_sources
        source: Any = processor.chat_template or self._tokenizer.chat_template
        self.source: str = source.get("default", "") if isinstance(source, dict) else source
        if not self.source:
            raise ConfigError(
                "The processor has no chat template, so conversations cannot be written out. Use an "
                "instruction-tuned model's processor, or set processor_kwargs={'chat_template': ...}."
            )
        self.writes_date = "strftime_now" in self.source
        self._dated_source = _fixed_clock(date) + self.source if self.writes_date else self.source
        added = [token for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._added = [token.content for token in added]
        self._learn({})
        self._variant = functools.lru_cache(64)(self._make_variant)
        self._in_brackets = {noun: self._with_brackets(noun, marker, added) for noun, marker in markers.items()}
        special = [token.content for token in added if token.special]
        brackets = [token for token in special if token in "".join(self._in_brackets.values())]
        self.protected = {*always_protected, *markers.values(), *brackets, *self._chat_tokens(special)}
        if self.marks.has_end_token:
            self.protected.add(self.marks.closing)
        self.escaper = Escaper({*self.protected, self.marks.opening, self.marks.closing})

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """As it is under `chat_template_kwargs`, which may change what stands around an answer."""
        return self._variant(json.dumps(options, default=str)) if options else self

    def escaped(self, conversation: Conversation) -> tuple[list[Message], Any]:
        """A chat's messages and tools, as `write` takes them."""
        messages, tools = conversation.messages, conversation.tools
        used = {
            "tool definitions": tools,
            "tool calls": any("tool_calls" in message or message["role"] == "tool" for message in messages),
            "a system turn": messages[0]["role"] == "system",
            "a later system turn": any(message["role"] == "system" for message in messages[1:]),
        }
        if lost := [name for name, present in used.items() if present and not self.supports(name)]:
            raise EveryRankFault(
                "template",
                f"the row has {lost[0]}, which this model's chat template would drop, refuse or mix into an answer; "
                "use another template, or change the row",
            )
        # Walking the row costs as much as rendering it, and is needed only if its text has a match.
        texts = [part.get("text", "") for message in messages for part in message["content"]]
        if tools or any(len(message) > 2 for message in messages) or self.escaper.is_needed(texts):
            messages, tools = self.escaper.escape(messages), self.escaper.escape(tools)
        return list(map(_with_reasoning_keys, messages)), tools

    def write(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self._closed(messages, tools)
        except Exception as error:  # a template may raise anything, and does so alike on every rank
            if isinstance(error, MemoryError) or self._can_write(messages, tools):  # such as from a signal's handler
                raise
            raise EveryRankFault("template", f"the chat template refuses the row: {error}; mend its turns") from None

    def render_document(self, conversation: Conversation) -> str:
        """A document's text, still escaped, with its media written as in a chat."""
        parts = conversation.messages[0]["content"]
        own = "".join(part.get("text", "") for part in parts)
        if self.marks.has_end_token and self.marks.opening in own and self.marks.closing in own:
            raise EveryRankFault(
                "template",
                f"the text is a chat that is written out already, with {self.marks.opening!r}, and those markers "
                "would be learnt as plain text; give its turns in a column named `messages`",
            )
        return "".join(
            part.get("text") or self._in_brackets.get(part["type"], "") for part in self.escaper.escape(parts)
        )

    def brackets(self, noun: str, marker: str) -> tuple[str, str]:
        """What stands before and after an item's marker."""
        before, _, after = self._in_brackets[noun].partition(marker)
        return before, after

    def starts_with(self, token: str) -> bool:
        """Whether the token starts a chat, and is no turn's marker."""
        text = self._apply(two_rounds())
        return text.startswith(token) and text.count(token) == 1

    def _learn(self, options: Mapping[str, Any]) -> None:
        """`empty_thoughts` are what it writes at the start of an answer only if that has no reasoning."""
        self._options = options
        self.marks = learn_turn_marks(self._apply, self._added)
        self.supports = functools.cache(self._try_feature)
        reasoned = self._answers([_QUESTION, _with_reasoning_keys({**_ANSWER, "reasoning_content": "RRR"})])
        self.writes_reasoning = any("RRR" in answer for answer in reasoned)
        starts = (answer.partition("AAA")[0] for answer in self._answers(two_rounds()) if self.writes_reasoning)
        self.empty_thoughts = {start for start in starts if not reasoned[0].startswith(start)}

    def _make_variant(self, options_as_json: str) -> Self:
        options, variant = json.loads(options_as_json), copy.copy(self)
        taken = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        taken |= {"messages", "strftime_now", "raise_exception", *self._tokenizer.special_tokens_map}
        for key in options:
            if key in taken or not key.isidentifier() or not re.search(rf"\b{key}\b", self.source):
                raise EveryRankFault(
                    "template",
                    f"chat_template_kwargs has {key[:60]!r}, which is no option of this model's chat template; remove "
                    "it, or leave a row's own out with the dataset's ignore=['chat_template_kwargs']",
                )
        try:
            variant._learn(self.escaper.escape(options))
        except ConfigError as error:
            raise EveryRankFault(
                "template",
                f"the chat template fails with chat_template_kwargs={options_as_json[:200]} "
                f"({error.__cause__ or 'it marks no answers'}); give it other values",
            ) from None
        return variant

    def _apply(self, messages: Any, tools: Any = None, prompt: bool = False) -> str:
        source = self._dated_source
        if self._own_sources:
            types = (part["type"] for message in messages for part in message["content"])
            source = next((self._own_sources[name] for name in types if name in self._own_sources), source)
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **self._options
        )

    def _closed(self, messages: list[Message], tools: Any = None) -> str:
        text = self._apply(messages, tools)
        is_open = not self.marks.closes_last_answer and messages[-1]["role"] == "assistant"
        return text + self.marks.closing if is_open else text

    def _can_write(self, messages: list[Message], tools: Any) -> bool:
        try:
            self._closed(messages, tools)
        except Exception:  # the caller has the first error
            return False
        return True

    def _pieces(self, messages: list[Message], tools: Any = None) -> list[str]:
        """A made-up chat's text, cut around each answer; or nothing, if the template refuses it."""
        try:
            text = self._closed(messages, tools)
            answers = self.marks.answers(text, sum(message["role"] == "assistant" for message in messages))
        except Exception:  # the template's own refusal, which is the fault of a row that meets it
            return []
        edges = [0, *(edge for answer in answers for edge in answer), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]

    def _answers(self, messages: list[Message]) -> list[str]:
        return self._pieces(messages)[1::2]

    def _split(self, messages: list[Message], tools: Any = None) -> tuple[str, str]:
        """A made-up chat's text outside its answers and inside them."""
        pieces = self._pieces(messages, tools)
        return " ".join(pieces[::2]), " ".join(pieces[1::2])

    def _try_feature(self, feature: str) -> bool:
        trial = _FEATURES[feature]
        outside, inside = self._split(trial.messages, trial.tools)
        learnt = [word for word in trial.words if word.startswith("AAA")]
        context = [word for word in trial.words if word not in learnt]
        return all(word in inside for word in learnt) and all(
            word in outside and word not in inside for word in context
        )

    def _chat_tokens(self, special: list[str]) -> list[str]:
        """Those that the template writes around answers. Those that answers hold are the model's to write."""
        plain = self._split(two_rounds())[0].replace(self.marks.opening + self.marks.prefill, self.marks.opening)
        trials = [self._split(trial.messages, trial.tools) for trial in _FEATURES.values()]
        outside = " ".join(text for text, _ in trials)
        inside = " ".join([self.marks.prefill, *(text for _, text in trials)])
        return [token for token in special if token in plain or (token in outside and token not in inside)]

    def _with_brackets(self, noun: str, marker: str, added: list[Any]) -> str:
        """The marker, with the tokens that the template writes beside it and only for an item."""
        with_item = self._apply([{"role": "user", "content": [{"type": noun}, *_QUESTION["content"]]}])
        without = self._apply([_QUESTION])
        extra = [token.content for token in added if with_item.count(token.content) > without.count(token.content)]
        around = f"(?:{'|'.join(map(re.escape, extra))})*" if extra else ""
        found = re.search(f"{around}{re.escape(marker)}{around}", with_item)
        return found[0] if found else marker


def _with_reasoning_keys(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    return {**message, **dict.fromkeys(_REASONING_KEYS, reasoning)} if reasoning else message


def _fixed_clock(date: datetime.date) -> str:
    """A macro in place of transformers' function, whose clock would give ranks and a resumed run other tokens."""
    directives = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdDeFHIjmMpSTUwWyYzZ"]
    filters = "".join(f" | replace({directive!r}, {date.strftime(directive)!r})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
