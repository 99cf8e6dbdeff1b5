"""Preference pairs, as TRL, LLaMA-Factory, ms-swift and RLAIF-V store them. A schema that gives two chats."""

import itertools
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from ..errors import malformed
from ..media import modalities
from ..media.files import Clip
from ..storage.limits import parse_json
from . import reasoning, schemas
from .clips import with_frames_joined
from .conversation import Conversation
from .leftovers import PAIR_COLUMNS, refusal
from .row import Row, is_blank, listed
from .schemas import chat, qa
from .turns import role_of, turn_list, turns_of

_MEDIA = {name: tuple(f"rejected_{column}" for column in own.columns) for name, own in modalities().items()}
_CHATS, _QUESTIONS = ("messages", "conversations", "conversation"), ("prompt", "question", "query", "instruction")
_OF_REJECTED = ("rejected_response", "rejected_messages", *itertools.chain(*_MEDIA.values()))
OWN_COLUMNS = (*PAIR_COLUMNS, "rejected_tools", *itertools.chain(*_MEDIA.values()))
COLUMNS = [("chosen", "rejected"), *((column,) for column in _OF_REJECTED)]
PRIORITY = 0
# Turns as text, as a CSV file holds them: an object that starts with a turn's key, and has a role and a content.
_WRITTEN_TURNS = re.compile(
    r"""\s*+\[?\s*+\{(?=\s*+['"](role|from|content|value)['"])(?=.*['"](content|value)['"]\s*:)"""
    r""".*['"](role|from)['"]\s*:\s*\[?['"](user|human|assistant|gpt)['"]""",
    re.DOTALL,
)


def messages(row: Row) -> list[Any]:
    """The chosen side's turns."""
    if not is_blank(row.peek(*reasoning.KEYS)) and not reasoning.is_ignored(row):
        raise refusal([row.key_of(*reasoning.KEYS)], "may belong to either answer", "move it into its turn", row.ledger)
    if _has_both(row):
        return _after_prompt(row, "chosen")
    schema = schemas.match(row, schemas.by_name().values())
    if schema is None or isinstance(turns := schema.messages(row), schemas.Document):
        raise malformed(f"the row has {row.key_of(*_OF_REJECTED)!r}, but no chosen chat; give that as `messages`")
    return turns_of(turns, row.ledger)


def rejected(row: Row) -> list[Any]:
    """The other side's turns. From here on, the row's media are that side's."""
    if _has_both(row):
        turns = _after_prompt(row, "rejected")
    elif (whole := row.take_filled("rejected_messages")) is not None:
        turns = _as_turns(parse_json(whole, "rejected_messages") if isinstance(whole, str) else whole, row)
    else:
        turns = messages(row)
        if row.peek("rejected_response") not in (None, []):  # it stands for all that follows the last question
            asked = max((place for place, turn in enumerate(turns) if role_of(turn) == "user"), default=-1)
            turns = turns[: asked + 1] + _as_turns(row.take("rejected_response"), row)
    if _is_same(row.peek("rejected_tools"), row.peek("tools")):  # ms-swift wants them once more
        row.take("rejected_tools")
    for name, columns in _MEDIA.items():
        if items := listed(row.take_filled(*columns)):
            row.media[name] = with_frames_joined(items, modalities()[name])
    return turns


def join(chosen: Conversation, other: Conversation) -> None:
    """Makes a pair of them. Equal media become the same item, and answers that both begin with are context."""
    if {chosen.messages[-1]["role"], other.messages[-1]["role"]} != {"assistant"}:
        raise malformed("a side of the pair does not end with an answer; remove the turns after its last one")
    if not all(any(turn["role"] == "user" for turn in side.messages) for side in (chosen, other)):
        raise malformed("a side of the pair has no question; give its whole chat, or its answer as `rejected_response`")
    waiting = dict(enumerate(chosen.media))
    for place, item in enumerate(other.media):
        if (twin := next((number for number, own in waiting.items() if _is_same(own, item)), None)) is not None:
            other.media[place] = waiting.pop(twin)
    both = zip(chosen.messages[:-1], other.messages[:-1], strict=False)
    shared = sum(one["role"] == "assistant" for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], both))
    for side in (chosen, other):
        side.weights = [0] * shared + side.weights[shared:]
    chosen.rejected = other


def _has_both(row: Row) -> bool:
    return row.peek("chosen") is not None and row.peek("rejected") is not None


def _after_prompt(row: Row, side: str) -> list[Any]:
    turns = _as_turns(row.take(side), row)
    if turns and role_of(turns[0]) in ("system", "user"):
        _check_prompt_is_a_copy(row, turns)
        return turns
    if isinstance(_parsed(row.peek("prompt")), list | tuple | Mapping):
        prompt = _as_turns(row.take("prompt"), row)
    elif row.key_of(*_CHATS) is not None:
        prompt = turns_of(chat.messages(row), row.ledger)
    elif row.key_of(*_QUESTIONS, "input") is not None:
        question = row.take(*_QUESTIONS)
        prompt = qa.exchange(row, "" if question is None else question, "")[:-1]
    else:
        raise malformed(
            "the row has chosen and rejected answers, and nothing tells where its question ends; give that as "
            "`prompt`, or give both sides as lists of turns"
        )
    if prompt and role_of(prompt[-1]) == "assistant":
        raise malformed("the pair's prompt ends with an answer; leave that to `chosen` and `rejected`")
    # As in TRL, the prompt's own answers are context.
    return [{**turn, "weight": 0} if role_of(turn) == "assistant" else turn for turn in prompt] + turns


def _check_prompt_is_a_copy(row: Row, turns: list[Any]) -> None:
    """Datasets such as UltraFeedback give whole chats, and their question or the chosen chat once more."""
    for key in filter(None, map(row.key_of, (*_QUESTIONS, *_CHATS))):
        given = _parsed(row.values[key])
        if isinstance(given, str):
            is_copy = any(given.strip() in text for text in _strings_in(turns))
        else:
            own = _as_turns(given, row)
            is_copy = _is_same(own, turns[: len(own)]) or _is_same(given, _parsed(row.peek("chosen")))
        if not is_copy:
            raise refusal([key], "is not the start of the pair's own chats", "keep one of them", row.ledger)
        row.used.add(key)


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        return [text for own in (value.values() if isinstance(value, Mapping) else value) for text in _strings_in(own)]
    return [value] if isinstance(value, str) else []


def _parsed(value: Any) -> Any:
    is_written = isinstance(value, str) and _WRITTEN_TURNS.match(value)
    return parse_json(value, "the text of the pair's turns") if is_written else value


def _as_turns(value: Any, row: Row) -> list[Any]:
    """From an answer's text, a turn, or a list of either."""
    value = _parsed(value)
    is_turn = isinstance(value, Mapping) and not all(isinstance(column, list) for column in value.values())
    given = [value] if is_turn or not isinstance(value, Mapping | list | tuple) else value
    if isinstance(given, list | tuple) and len(given) == 1 and not isinstance(given[0], Mapping):
        return [{"role": "assistant", "content": given[0]}]
    return turns_of([chat.retagged(turn, row.turn_tags or {}) for turn in turn_list(given)], row.ledger)


def _is_same(one: Any, other: Any) -> bool:
    """Decoded media are the same only if they are one object."""
    if isinstance(one, Clip) and isinstance(other, Clip):
        return _is_same(vars(one), vars(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    is_plain = type(one) is type(other) and isinstance(one, str | bytes | numbers.Number | os.PathLike)
    return one is other or (is_plain and one == other)
