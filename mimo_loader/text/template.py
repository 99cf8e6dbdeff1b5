"""Writes a conversation out with the model's own chat template, or a document without it."""

import contextlib
import copy
import datetime
import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..errors import ConfigError, EveryRankFault
from ..sources.conversation import Conversation, Message
from .tokens import Escaper
from .turn_marks import learn_turn_marks, reasoned, tool_round, turn, two_rounds

_QUESTION, _ANSWER = turn("user", "QQQ"), turn("assistant", "AAA")
_FUNCTION = {"name": "FFF", "description": "", "parameters": {"type": "object", "properties": {}}}
_SWITCHES = {"enable_thinking": (False, True), "thinking": (False, True), "reasoning_effort": ("none", "high")}
THINK = ("<think>", "</think>")  # as rows spell a thought within an answer's text
_TAGGED = turn("assistant", "<think>RRR</think>AAA")
_WITH_EARLIER_THOUGHT = (
    [_QUESTION, reasoned(_TAGGED, "RRR"), _QUESTION, _ANSWER],
    [reasoned(own, "RRR") if "tool_calls" in own else own for own in tool_round()],
)
_TAG = re.compile("<[^<>]+>")
_WORD = re.compile(r"(?:AAA|QQQ|SSS|TTT|FFF)\d?")


class _Probe(NamedTuple):
    """A made-up chat. Its words must come out, each answer's within that answer and no others there."""

    messages: list[Message]
    tools: Any = None


_FEATURES = {
    "tool definitions": _Probe([_QUESTION, _ANSWER], [{"type": "function", "function": _FUNCTION}]),
    "tool calls": _Probe([*tool_round(), _QUESTION, _ANSWER]),
    "several tool calls in one answer": _Probe(tool_round(calls=2)),
    "text beside a tool call": _Probe(tool_round(text="AAA4")),
    "a system turn": _Probe([turn("system", "SSS"), _QUESTION, _ANSWER]),
    "a later system turn": _Probe([_QUESTION, _ANSWER, turn("system", "SSS"), *two_rounds()[2:]]),
    "several system turns": _Probe(
        [turn("system", "SSS1"), _QUESTION, _ANSWER, turn("system", "SSS2"), *two_rounds()[2:]]
    ),
    "two user turns in a row": _Probe([_QUESTION, *two_rounds()[:2]]),
}
_ROLES = {
    "user": two_rounds(),
    "assistant": two_rounds(),
    "system": _FEATURES["a system turn"].messages,
    "tool": tool_round(),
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
        self._options: Mapping[str, Any] = {}
        self._string_roles: Collection[str] = ()
        self._string_roles = {role for role in _ROLES if self._needs_strings(role)}
        self._learn({})
        self._variant: Callable[[str], Template] = functools.lru_cache(64)(self._make_variant)
        self._in_brackets = {noun: self._with_brackets(noun, marker, added) for noun, marker in markers.items()}
        special = [token.content for token in added if token.special]
        brackets = [token for token in special if token in "".join(self._in_brackets.values())]
        self.protected = {*always_protected, *markers.values(), *brackets, *self._chat_tokens(special)}
        if self.marks.has_end_token:
            self.protected |= self.marks.closings
        self.escaper = Escaper({*self.protected, *self.marks.prefills, *self.marks.closings})

    def with_options(self, options: Mapping[str, Any]) -> "Template":
        """As it is under `chat_template_kwargs`, which may change what stands around an answer."""
        return self._variant(json.dumps(options, default=str)) if options else self

    def with_thinking(self, options: Mapping[str, Any]) -> "Template":
        """The same for reasoning that is learnt, which must follow the prompt of inference with thinking on."""
        for key, (off, _) in _SWITCHES.items():
            if key in options and options[key] == off:
                raise EveryRankFault(
                    "template",
                    f"the row has reasoning to learn, and chat_template_kwargs turns thinking off with {key}={off!r}; "
                    "remove that, or train without reasoning: ignore=['reasoning']",
                )
        return self.with_options({**self._thinking_on, **options})

    def escaped(self, conversation: Conversation) -> tuple[list[Message], Any]:
        """A chat's messages and tools, as `write` takes them."""
        messages, tools = conversation.messages, conversation.tools
        if lost := [name for name in _features_in(messages, tools) if not self.supports(name)]:
            raise EveryRankFault(
                "template",
                f"the row has {lost[0]}, which this model's chat template would drop, refuse, mix into an answer "
                "or write otherwise than at inference; use another template, or change the row",
            )
        # Walking the row costs as much as rendering it, and is needed only if its text has a match.
        texts = [part.get("text", "") for message in messages for part in message["content"]]
        if tools or any(len(message) > 2 for message in messages) or self.escaper.is_needed(texts):
            messages, tools = self.escaper.escape(messages), self.escaper.escape(tools)
        return messages, tools

    def write(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self._closed(messages, tools)
        except Exception as error:  # a template may raise anything, and does so alike on every rank
            if isinstance(error, MemoryError) or self._can_write(messages, tools):  # such as from a signal's handler
                raise
            raise EveryRankFault("template", f"the chat template refuses the row: {error}; mend its turns") from None

    def as_prompted(self, text: str, messages: list[Message], tools: Any) -> str:
        """A written chat's last answer after its generation prompt, which may keep a thought that the chat drops."""
        opening = self.marks.opening
        if self._prompt_keeps_more and messages[-1]["role"] == "assistant":
            start, _ = self.marks.answers(text, _count_answers(messages))[-1]
            history = self._apply(messages[:-1], tools, prompt=True).rpartition(opening)[0]
            return history + text[text.rfind(opening, 0, start) :]
        return text

    def render_document(self, conversation: Conversation) -> str:
        """A document's text, still escaped, with its media written as in a chat."""
        parts, own = conversation.messages[0]["content"], _text_of(conversation.messages[0])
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
        """`thought_tags` stand around a thought. `empty_thoughts` are what an answer without one may start with.

        `doubles_tags` is whether it writes a think tag of its own before those in an answer's text.
        """
        self._options = options
        self.marks = learn_turn_marks(self._apply, self._added)
        self.supports = functools.cache(self._try_feature)
        # The generation prompt may hold a whole empty thought, which the template leaves out of a finished chat.
        prefill = self.marks.prefills[self.marks.opening]
        is_closed = THINK[1] in prefill or len(_TAG.findall(prefill)) > 1
        self.added_thought = prefill if is_closed and prefill.strip() not in self._apply(two_rounds()) else ""
        before, thought, _ = "".join(self._answers([_QUESTION, reasoned(_ANSWER, "RRR")])).partition("RRR")
        self.writes_reasoning, end = bool(thought), self.marks.thought_end.strip()
        self.thought_tags = dict([THINK])
        if thought and before.strip() and end:
            self.thought_tags.setdefault(before.strip(), end)
        self._prompt_keeps_more = any(map(self._only_prompt_keeps_thought, _WITH_EARLIER_THOUGHT))
        self.reads_tags = functools.cache(self._try_tags)
        by_tags = "".join(self._pieces([_QUESTION, _TAGGED]))
        self.doubles_tags = by_tags.rpartition("QQQ")[2].partition("RRR")[0].count("think>") > 1
        starts = (answer.partition("AAA")[0] for answer in self._answers(two_rounds()))
        self.empty_thoughts = {start for start in starts if (end or THINK[1]) in start}

    def _try_tags(self, has_calls: bool) -> bool:
        """Whether a thought in <think> tags comes out as one beside the text does, but for spaces."""
        question, call, *rest = tool_round(text="AAA") if has_calls else [_QUESTION, _ANSWER]
        by_tags, by_key = (
            "".join("".join(self._pieces([question, answer, *rest, question, answer])).split())
            for answer in (call | _TAGGED, reasoned(call, "RRR"))
        )
        return bool(by_tags) and by_tags == by_key

    def _only_prompt_keeps_thought(self, chat: list[Message]) -> bool:
        whole = "".join(self._pieces(chat))
        return bool(whole) and "RRR" not in whole and "RRR" in self._apply(chat[:-1], prompt=True)

    @functools.cached_property
    def _thinking_on(self) -> dict[str, Any]:
        """The options that turn thinking on, where it is off by default."""

        def prompt(**options: Any) -> str:
            try:
                return self.with_options(options)._apply([_QUESTION], prompt=True)
            except EveryRankFault:  # it has no such option
                return ""

        default, options = prompt(), dict[str, Any]()
        for key, (off, on) in _SWITCHES.items():
            # A template may take an effort that it does not know for its default one.
            if (not off or str(off) in default) and prompt(**{key: off}) == default:
                options |= {key: on} if prompt(**{key: on}) not in ("", default) else {}
        return options

    def _needs_strings(self, role: str) -> bool:
        """Whether it refuses a role's list of parts, drops it or prints it as Python does, and takes a string."""

        def is_sound(roles: Collection[str]) -> bool:
            try:
                text = self._apply(_with_strings(_ROLES[role], roles))
            except Exception:  # a template may raise anything
                return False
            return not re.search("""['"]text['"]:""", text) and _words(_ROLES[role]) <= _words(text)

        return not is_sound(_ROLES.keys() - {role}) and is_sound(_ROLES)

    def _make_variant(self, options_as_json: str) -> "Template":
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
            types = (part["type"] for message in messages for part in message["content"] if isinstance(part, dict))
            source = next((self._own_sources[name] for name in types if name in self._own_sources), source)
        if self._string_roles:
            messages = _with_strings(messages, self._string_roles)
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **self._options
        )

    def _closed(self, messages: list[Message], tools: Any = None) -> str:
        text = self._apply(messages, tools)
        marks, last = self.marks, messages[-1]
        if last["role"] != "assistant":
            return text
        if not marks.last_closing:
            text += marks.call_closing if "tool_calls" in last else marks.closing
        if self.added_thought and "reasoning_content" not in last:
            start, _ = marks.answers(text, _count_answers(messages))[-1]
            if text.endswith(marks.opening + marks.gap, 0, start):
                return text[: start - len(marks.gap)] + self.added_thought + text[start:]
        return text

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
            answers = self.marks.answers(text, _count_answers(messages))
        except Exception:  # the template's own refusal, which is the fault of a row that meets it
            return []
        edges = [0, *(edge for answer in answers for edge in answer), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]

    def _answers(self, messages: list[Message]) -> list[str]:
        return self._pieces(messages)[1::2]

    def _context_and_answers(self, messages: list[Message], tools: Any = None) -> tuple[str, str]:
        """A made-up chat's text outside its answers and inside them."""
        pieces = self._pieces(messages, tools)
        return " ".join(pieces[::2]), " ".join(pieces[1::2])

    def _try_feature(self, feature: str) -> bool:
        messages, tools = _FEATURES[feature]
        pieces = self._pieces(messages, tools)
        answers = [_words(message) for message in messages if message["role"] == "assistant"]
        context = _words([messages, tools]).difference(*answers)
        if list(map(_words, pieces[1::2])) != answers or not context <= _words(pieces[::2]):
            return False
        return self._unprompted(tool_round()) <= self._unprompted(two_rounds()) if feature == "tool calls" else True

    def _unprompted(self, chat: list[Message]) -> int:
        """The openings that it has, and that the generation prompt of its last answer lacks."""
        opening = self.marks.opening
        return self._apply(chat).count(opening) - self._apply(chat[:-1], prompt=True).count(opening)

    def _chat_tokens(self, special: list[str]) -> list[str]:
        """Those that the template writes around answers. Those that answers hold are the model's to write."""
        opening, prefill = self.marks.opening, self.marks.prefills[self.marks.opening].rstrip()
        plain = self._context_and_answers(two_rounds())[0].replace(opening + prefill, opening)
        probes = [self._context_and_answers(probe.messages, probe.tools) for probe in _FEATURES.values()]
        outside = " ".join(text for text, _ in probes)
        inside = " ".join([prefill, *(text for _, text in probes)])
        special = [token for token in special if token not in THINK]
        around = [token for token in special if token in plain or (token in outside and token not in inside)]
        return around + self._thinking_switches(special)

    def _thinking_switches(self, special: list[str]) -> list[str]:
        """Those before the question with thinking on, as Gemma 4's <|think|>, unless a reasoned answer has them too."""
        tokens, variant = [], copy.copy(self)
        for key, (_, on) in _SWITCHES.items():
            variant._options = {key: on}
            with contextlib.suppress(Exception):  # the template's own refusal, which a row with that option meets too
                before, _, after = variant._apply([_QUESTION, reasoned(_ANSWER, "RRR")]).partition("QQQ")
                tokens += [token for token in special if token in before and token not in after]
        return tokens

    def _with_brackets(self, noun: str, marker: str, added: list[Any]) -> str:
        """The marker, with the tokens that the template writes beside it and only for an item."""
        with_item = self._apply([{"role": "user", "content": [{"type": noun}, *_QUESTION["content"]]}])
        without = self._apply([_QUESTION])
        extra = [token.content for token in added if with_item.count(token.content) > without.count(token.content)]
        around = f"(?:{'|'.join(map(re.escape, extra))})*" if extra else ""
        found = re.search(f"{around}{re.escape(marker)}{around}", with_item)
        return found[0] if found else marker


def _features_in(messages: list[Message], tools: Any) -> list[str]:
    """Those of `_FEATURES` that a chat has."""
    roles = [message["role"] for message in messages]
    callers = [message for message in messages if "tool_calls" in message]
    present = {
        "tool definitions": tools,
        "tool calls": callers or "tool" in roles,
        "several tool calls in one answer": callers and any(len(own["tool_calls"]) > 1 for own in callers),
        "text beside a tool call": callers and any(_text_of(own).strip() for own in callers),
        "a system turn": roles[0] == "system",
        "a later system turn": "system" in roles[1:],
        "several system turns": roles.count("system") > 1,
        "two user turns in a row": ("user", "user") in itertools.pairwise(roles),
    }
    return [name for name, is_present in present.items() if is_present]


def _count_answers(messages: list[Message]) -> int:
    return sum(message["role"] == "assistant" for message in messages)


def _text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def _with_strings(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """Media in such turns get no marker, for which their row is refused."""
    return [{**own, "content": _text_of(own)} if own["role"] in roles else own for own in messages]


def _words(value: Any) -> set[str]:
    return set(_WORD.findall(str(value)))


def _fixed_clock(date: datetime.date) -> str:
    """A macro in place of transformers' function, whose clock would give ranks and a resumed run other tokens."""
    directives = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdDeFHIjmMpSTUwWyYzZ"]
    filters = "".join(f" | replace({directive!r}, {date.strftime(directive)!r})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
