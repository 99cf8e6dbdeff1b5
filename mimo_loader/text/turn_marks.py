"""Finds the answers in a chat template's output.

Few templates mark their answers, so we learn from a made-up chat what text opens an answer and what closes it.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigError, EveryRankFault
from ..sources.conversation import Message

Range = tuple[int, int]  # start and stop
_WORDS = ("QQQ1", "AAA1", "QQQ2", "AAA2")


@dataclass(frozen=True)
class TurnMarks:
    opening: str
    closing: str
    has_end_token: bool  # or else `closing` is plain text that starts the next turn
    closes_last_answer: bool  # some templates write the end token only when another turn follows
    prefill: str  # what the generation prompt writes after the opening, such as the start of a thought
    gap: str  # the space that it writes after the opening

    def answers(self, text: str, expected: int) -> list[Range]:
        """The characters of each answer, with its end-of-turn token."""
        spans: list[Range] = []
        following = text.find(self.opening)
        while following >= 0:
            start = following + len(self.opening)
            following = text.find(self.opening, start)
            limit = len(text) if following < 0 else following
            closed = text.find(self.closing, start, limit + len(self.closing))
            if self.has_end_token and closed < 0:
                break
            stop = closed + len(self.closing) if self.has_end_token else limit if closed < 0 else closed
            spans.append(self._learnt_part(text, start, stop))
        if len(spans) != expected:
            raise EveryRankFault(
                "template",
                f"the row has {expected} answers, but {len(spans)} stand between {self.opening!r} and "
                f"{self.closing!r} in the template's output; make user and assistant turns alternate",
            )
        return spans

    def _learnt_part(self, text: str, start: int, stop: int) -> Range:
        """What the generation prompt writes is not learnt. Any space after it is, as the model must write it."""
        answer = text[start:stop]
        if self.prefill and answer.startswith(self.prefill):
            learnt = answer[len(self.prefill) :].lstrip()
        else:
            learnt = answer.removeprefix(self.gap)
        return stop - len(learnt), start + len(answer.rstrip())


def turn(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def two_rounds() -> list[Message]:
    return [turn(role, word) for role, word in zip(("user", "assistant") * 2, _WORDS, strict=True)]


def learn_turn_marks(render: Callable[..., str], added_tokens: Sequence[str]) -> TurnMarks:
    """`render` takes messages, and `prompt=True` for the generation prompt."""
    chat = two_rounds()
    try:
        text = render(chat)
        _, before_first, after_first, before_second, after_second = re.split("|".join(_WORDS), text)
        before_reasoned = render([chat[0], {**chat[1], "reasoning_content": "RRR"}]).split(_WORDS[0])[1]
        generation_prompt = render(chat[:1], prompt=True).split(_WORDS[0])[1]
    except Exception as error:  # a template may raise anything
        raise _unfit(f"write out a plain chat of two rounds ({error!r})", "takes lists of typed parts") from error

    opening = _opening(text, [before_first, before_second, before_reasoned], added_tokens)
    end_tokens = [token for token in added_tokens if after_first.lstrip().startswith(token)]
    closing = max(end_tokens, key=len) if end_tokens else after_first.strip()
    if not opening or not closing or text.count(opening) != 2:
        raise _unfit(f"set answers apart from questions: it writes {text!r}", "names each turn's role")

    prompted = generation_prompt.partition(opening)[2]
    return TurnMarks(
        opening=opening,
        closing=closing,
        has_end_token=bool(end_tokens),
        closes_last_answer=not end_tokens or closing in after_second,
        prefill=prompted.rstrip(),
        gap=prompted.removesuffix(prompted.lstrip()),
    )


def _opening(text: str, before_answers: Any, added_tokens: Sequence[str]) -> str:
    """The shortest ending of what stands before every answer that tells an answer from other turns.

    It starts at a control token, since what comes before that may differ after a tool's turn.
    """
    common = os.path.commonprefix(before_answers).rstrip()  # noqa: RUF071 (no paths)
    for start in sorted((common.rfind(token) for token in added_tokens if token in common), reverse=True):
        ending = common[start:].lstrip()
        if text.count(ending) == 2 and ending not in added_tokens:
            return ending
    return common.lstrip()


def _unfit(failure: str, wanted: str) -> ConfigError:
    return ConfigError(
        f"The chat template does not {failure}. Set processor_kwargs={{'chat_template': ...}} to one that {wanted}."
    )
