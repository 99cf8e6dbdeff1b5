"""Renders a conversation with the model's own chat template, and finds the answers in the result.

Few templates mark their answers, so we learn from a made-up chat what text opens an answer and what
closes it. A row's own text cannot fake either, or any control token, because such strings are escaped
while the template runs: their first character becomes a lone surrogate, which valid text never holds.
"""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

from ..errors import BadSample, ConfigError
from ..sources.conversation import Conversation

ESCAPED = re.compile("[\ud800-\udfff]")
_FIRST_ESCAPE = 0xD800


class Template:
    def __init__(self, processor: Any, control_strings: Iterable[str]) -> None:
        self._tokenizer = processor.tokenizer
        source: Any = processor.chat_template or self._tokenizer.chat_template
        self.source: str = source.get("default", "") if isinstance(source, dict) else source
        if not self.source:
            raise ConfigError(
                "The processor has no chat template, so conversations cannot be written out. Use an "
                "instruction-tuned model's processor, or set processor_kwargs={'chat_template': ...}."
            )
        self._learn_turns()
        self._supports = functools.cache(self._probe)
        strings = sorted({*control_strings, self._opening, self._closing}, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, strings)))
        firsts = sorted({string[0] for string in strings})
        self._escapes = {first: chr(_FIRST_ESCAPE + number) for number, first in enumerate(firsts)}
        self._unescapes = {ord(escape): first for first, escape in self._escapes.items()}

    def render(self, conversation: Conversation) -> str:
        """The conversation's text, still escaped."""
        messages = conversation.messages
        used = {
            "tool definitions": conversation.tools,
            "tool calls": any("tool_calls" in message or message["role"] == "tool" for message in messages),
            "a system turn": messages[0]["role"] == "system",
            "a later system turn": any(message["role"] == "system" for message in messages[1:]),
        }
        for name in (name for name, present in used.items() if present and not self._supports(name)):
            raise BadSample(
                "template",
                f"the row has {name}, which this model's chat template would drop, refuse or mix into an answer; "
                "use another template, or change the row",
            )
        try:
            # Walking the row costs as much as rendering it, and is needed only if its text has a match.
            texts = "".join(part.get("text", "") for message in messages for part in message["content"])
            if conversation.tools or any(len(message) > 2 for message in messages) or self._control.search(texts):
                return self._render(self._escape(messages), self._escape(conversation.tools))
            return self._render(messages)
        except Exception as error:  # a template may raise anything, and does so alike on every rank
            raise BadSample("template", f"the chat template refuses the row: {error}; mend its turns") from None

    def _probe(self, feature: str) -> bool:
        """Whether what a row says in this way comes out, with just the right part of it supervised."""
        question, answer = _turn("user", "QQQ"), _turn("assistant", "AAA")
        function = {"name": "FFF", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "AAA1", "arguments": {}}}
        calling = {"role": "assistant", "content": [], "tool_calls": [call]}
        messages, tools, words = {
            "tool definitions": ([question, answer], [{"type": "function", "function": function}], ["FFF"]),
            "tool calls": ([question, calling, _turn("tool", "TTT"), answer], None, ["AAA1", "TTT"]),
            "a system turn": ([_turn("system", "SSS"), question, answer], None, ["SSS"]),
            "a later system turn": ([question, answer, _turn("system", "SSS"), question, answer], None, ["SSS"]),
        }[feature]
        try:
            text = self._render(messages, tools)
            spans = self.answers(text, sum(message["role"] == "assistant" for message in messages))
        except Exception:  # the template's own refusal, which is then the row's fault
            return False
        supervised = "".join(text[start:stop] for start, stop in spans)
        return all(word in text and (word in supervised) == word.startswith("AAA") for word in words)

    def lead_in(self, text: str, start: int) -> int:
        """The characters at an answer's start that the template itself wrote, such as an empty thought."""
        return len(self._lead_in) if text.startswith(self._lead_in, start) else 0

    def unescape(self, text: str) -> str:
        return text.translate(self._unescapes)

    def answers(self, text: str, expected: int) -> list[tuple[int, int]]:
        """The character span of each answer, with its end-of-turn token."""
        spans: list[tuple[int, int]] = []
        at = text.find(self._opening)
        while at >= 0:
            start = at + len(self._opening)
            at, stop = text.find(self._opening, start), text.find(self._closing, start)
            if not self._has_end_token:
                stop = min(edge for edge in (at, stop, len(text)) if edge >= 0)
            elif stop < 0 or 0 <= at < stop:
                break
            else:
                stop += len(self._closing)
            # What the generation prompt writes is not learnt. Any space after it is, as the model must write it.
            answer = text[start:stop]
            prefilled = self._prefill and answer.startswith(self._prefill)
            learnt = answer[len(self._prefill) :].lstrip() if prefilled else answer.removeprefix(self._gap)
            spans.append((stop - len(learnt), start + len(answer.rstrip())))
        if len(spans) != expected:
            raise BadSample(
                "template",
                f"the row has {expected} answers, but {len(spans)} stand between {self._opening!r} and "
                f"{self._closing!r} in the template's output; make user and assistant turns alternate",
            )
        return spans

    def _render(self, messages: Any, tools: Any = None, prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=self.source, tokenize=False, add_generation_prompt=prompt
        )

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            at = 0
            while found := self._control.search(value, at):
                at = found.start() + 1
                value = value[: at - 1] + self._escapes[value[at - 1]] + value[at:]
            return value
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in (self._join_if_needed(value) if len(value) > 1 else value)]
        return value

    def _join_if_needed(self, parts: list[Any]) -> list[Any]:
        """Join neighbouring text parts that spell a control string between them."""
        joined = parts[:1]
        for part in parts[1:]:
            texts = [p.get("text") if isinstance(p, dict) else None for p in (joined[-1], part)]
            if isinstance(texts[0], str) and isinstance(texts[1], str):
                whole = texts[0] + texts[1]
                seam = len(texts[0])
                if any(found.start() < seam < found.end() for found in self._control.finditer(whole)):
                    joined[-1] = {**part, "text": whole}
                    continue
            joined.append(part)
        return joined

    def _learn_turns(self) -> None:
        words = ("QQQ1", "AAA1", "QQQ2", "AAA2")
        chat = [_turn(("user", "assistant")[number % 2], word) for number, word in enumerate(words)]
        try:
            text = self._render(chat)
            reasoned = self._render([chat[0], {**chat[1], "reasoning_content": "RRR"}]).split(words[0])[1]
            cue = self._render(chat[:1], prompt=True).split(words[0])[1]
            _, before_first, after_first, before_second, _ = re.split("|".join(words), text)
        except Exception as error:
            raise ConfigError(
                f"The chat template does not write out a plain chat of two rounds ({error!r}). Set "
                "processor_kwargs={'chat_template': ...} to one that takes lists of typed parts."
            ) from error
        added = [t.content for t in self._tokenizer.added_tokens_decoder.values() if t.content.strip()]
        common = os.path.commonprefix([before_first, before_second, reasoned]).rstrip()  # noqa: RUF071 (no paths)
        # From the last control token that still tells an answer from other turns, since what comes
        # before it may differ after a tool's turn.
        starts = sorted({0, *(common.rfind(token) for token in added if token in common)}, reverse=True)
        openings = [common[start:].lstrip() for start in starts]
        self._opening = next((o for o in openings if o and text.count(o) == 2 and o not in added), openings[-1])
        cued = cue.partition(self._opening or "\0")[2]
        self._prefill, self._gap = cued.rstrip(), cued.removesuffix(cued.lstrip())
        self._lead_in = before_second.partition(self._opening or "\0")[2].removeprefix(self._prefill).lstrip()
        ends = [token for token in added if after_first.lstrip().startswith(token)]
        self._has_end_token = bool(ends)
        self._closing = max(ends, key=len) if ends else after_first.strip()
        if not self._opening or not self._closing or text.count(self._opening) != 2:
            raise ConfigError(
                f"The chat template does not set answers apart from questions: it writes {text!r}. Set "
                "processor_kwargs={'chat_template': ...} to one that names each turn's role."
            )

    @property
    def end_token(self) -> str | None:
        return self._closing if self._has_end_token else None


def _turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}
