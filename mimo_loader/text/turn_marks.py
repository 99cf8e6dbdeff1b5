"""Finds the answers in a chat template's output.

Few templates mark their answers, so we learn from made-up chats what text opens an answer and what closes it.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

from ..errors import ConfigError, EveryRankFault
from ..sources.conversation import Message

Range = tuple[int, int]  # start and stop
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_WORDS = ("QQQ1", "AAA1", "QQQ2", "AAA2")


@dataclasses.dataclass(frozen=True)
class TurnMarks:
    opening: str
    closing: str
    has_end_token: bool  # or else `closing` is plain text that starts the next turn
    last_closing: str  # of a chat's last answer; some templates write one only when another turn follows
    call_closing: str  # of an answer with tool calls
    prefills: dict[str, str]  # what the generation prompt writes after `opening`, and after a tool's result
    user_token: str  # the token that opens a question, if any
    thought_end: str  # what stands between a thought and its answer, if the template writes thoughts

    @property
    def closings(self) -> set[str]:
        return {self.closing, self.last_closing or self.closing, self.call_closing}

    @property
    def gap(self) -> str:
        """The space that the generation prompt writes after `opening`."""
        prefill = self.prefills[self.opening]
        return prefill.removesuffix(prefill.lstrip())

    def answers(self, text: str, expected: int) -> list[Range]:
        """The characters of each answer, with its end-of-turn token."""
        spans: list[Range] = []
        starts, ends = self._patterns
        start = starts.search(text)
        while start and (end := ends.search(text, start.end())):
            # What follows a tool's result may be another result, or a question.
            later = start[0] != self.opening and starts.search(text, start.end(), end.start())
            if not later:
                spans.append(self._learnt_part(text, start, end.end() if self.has_end_token else end.start()))
            start = later or starts.search(text, end.start())
        if len(spans) != expected:
            raise EveryRankFault(
                "template",
                f"the row has {expected} answers, but {len(spans)} stand between {self.opening!r} and "
                f"{self.closing!r} in the template's output; make user and assistant turns alternate, or use "
                "another template",
            )
        return spans

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        opening, ends = re.escape(self.opening), "|".join(map(re.escape, self.closings))
        if not self.has_end_token:
            ends += rf"|{opening}|\Z"
        elif self.thought_end.startswith(self.closing + self.opening):  # a thought is a message of its own
            ends = f"(?!{re.escape(self.closing)}{opening})(?:{ends})"
        no_answer = f"{ends}|{re.escape(self.user_token or self.closing)}"
        after_results = (f"{re.escape(own)}(?!{no_answer})" for own in self.prefills if own != self.opening)
        return re.compile("|".join([opening, *after_results])), re.compile(ends)

    def _learnt_part(self, text: str, opening: re.Match[str], stop: int) -> Range:
        """What the generation prompt writes is not learnt. Any space after it is, as the model must write it."""
        answer, prefill = text[opening.end() : stop], self.prefills[opening[0]]
        if not answer.startswith(prefill):
            gap = prefill.removesuffix(prefill.lstrip())
            prefill = prefill.rstrip() if prefill.strip() and answer.startswith(prefill.rstrip()) else gap
        return stop - len(answer.removeprefix(prefill)), opening.end() + len(answer.rstrip())


def turn(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def reasoned(answer: Message, thought: str) -> Message:
    return {**answer, **dict.fromkeys(REASONING_KEYS, thought)}


def two_rounds() -> list[Message]:
    return [turn(role, word) for role, word in zip(("user", "assistant") * 2, _WORDS, strict=True)]


def tool_round(calls: int = 1, text: str = "") -> list[Message]:
    functions = {f"12345678{number}": {"name": f"AAA{number + 5}", "arguments": {}} for number in range(calls)}
    made = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
    call = turn("assistant", text) if text else {"role": "assistant", "content": []}
    results = [{**turn("tool", f"TTT{number}"), "tool_call_id": key} for number, key in enumerate(functions)]
    return [turn("user", "QQQ3"), {**call, "tool_calls": made}, *results, turn("assistant", "AAA3")]


def learn_turn_marks(render: Callable[..., str], added_tokens: Sequence[str]) -> TurnMarks:
    """`render` takes messages, and `prompt=True` for the generation prompt."""
    chat = two_rounds()
    try:
        text = render(chat)
        _, before_first, after_first, before_second, after_second = re.split("|".join(_WORDS), text)
        with_thought = render([chat[0], reasoned(chat[1], "RRR")]).split(_WORDS[0])[1]
        question_end, prompt = (render(chat[:1], prompt=prompt).split(_WORDS[0])[1] for prompt in (False, True))
    except Exception as error:  # a template may raise anything
        raise _unfit(f"write out a plain chat of two rounds ({error!r})", "takes lists of typed parts") from error

    # <think> and </think> begin alike, and an opening must not end within either.
    common = _common(before_first, before_second, with_thought).removesuffix("<")
    if prompt != question_end and common.startswith(prompt):  # the rest is the model's to write
        common = prompt
    opening = _opening(text, common.rstrip(), added_tokens)
    thought_end = with_thought.partition("RRR")[2].partition(_WORDS[1])[0]
    end_token = _first_token(after_first, added_tokens)
    if end_token and thought_end.startswith(end_token):  # it ends a thought too, and a further token may end the turn
        end_token = _last_token(_common(after_first, after_second), added_tokens) or end_token
    closing = end_token or after_first.strip()
    if opening and opening in after_second:
        raise _unfit("end a chat with its last answer: it always opens another", "reads add_generation_prompt")
    if not opening or not closing or text.count(opening) != 2:
        raise _unfit(f"set answers apart from questions: it writes {text!r}", "names each turn's role")

    last = closing if not end_token or closing in after_second else _first_token(after_second, added_tokens)
    user_token = _first_token(after_first.partition(closing)[2], added_tokens)
    prefills = {opening: prompt.partition(opening)[2]}
    marks = TurnMarks(opening, closing, bool(end_token), last, closing, prefills, user_token, thought_end)
    return _with_tool_marks(marks, render, added_tokens) if end_token else marks


def _with_tool_marks(marks: TurnMarks, render: Callable[..., str], added_tokens: Sequence[str]) -> TurnMarks:
    """A call may end with a token of its own, and the next answer may follow the result with no opening."""
    chat = tool_round()
    try:
        called, prompt, text = render(chat[:2]), render(chat[:3], prompt=True), render(chat)
    except Exception:  # the template's refusal of tools, which is the fault of a row that has some
        return marks
    called, (call, _, result_end) = called.partition("AAA5")[2], text.partition("AAA5")[2].partition("TTT0")
    closing, prefills, prompt = marks.closing, marks.prefills, prompt.partition("TTT0")[2]
    if closing not in call and call.startswith(called):
        own = _last_token(called, added_tokens) if marks.last_closing else ""
        closing = own or _first_token(call.removeprefix(called), added_tokens) or closing
    if marks.opening not in result_end and (token := _last_token(_common(prompt, result_end), added_tokens)):
        prefills = {token: prompt.rpartition(token)[2], **prefills}
    return dataclasses.replace(marks, call_closing=closing, prefills=prefills)


def _opening(text: str, common: str, added_tokens: Sequence[str]) -> str:
    """The shortest ending of what stands before every answer that tells an answer from other turns.

    It starts at a control token, since what comes before that may differ after a tool's turn.
    """
    endings = (common[common.rfind(token) :].lstrip() for token in added_tokens if token in common)
    telling = [ending for ending in endings if text.count(ending) == 2]
    return min(telling, key=lambda ending: (ending in added_tokens, len(ending)), default=common.lstrip())


def _common(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (no paths)


def _first_token(text: str, tokens: Sequence[str]) -> str:
    return max(filter(text.lstrip().startswith, tokens), key=len, default="")


def _last_token(text: str, tokens: Sequence[str]) -> str:
    return max(filter(text.rstrip().endswith, tokens), key=len, default="")


def _unfit(failure: str, wanted: str) -> ConfigError:
    return ConfigError(
        f"The chat template does not {failure}. Set processor_kwargs={{'chat_template': ...}} to the text of one "
        f"that {wanted}."
    )
