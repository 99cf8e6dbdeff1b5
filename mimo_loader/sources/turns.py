"""Reads turns in any of the common dialects: OpenAI, ShareGPT, ms-swift, TRL, Anthropic, Ollama, NeMo and pairs."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import malformed
from ..media import Modality, modality_of_column
from ..storage.limits import parse_json
from . import reasoning
from .columns import EXTRA_COLUMNS
from .conversation import DOCUMENT, ContentPart, Message
from .parts import TEXT_TYPES, Content, calls_in, media_part, modality_of_type, read_content, tool_definitions
from .row import TURN, Fields, Ledger, Row, as_text, is_blank, listed
from .schemas import Document

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
_QUESTION_KEYS, _ANSWER_KEYS = ("user", "human", "input"), ("assistant", "gpt", "output")  # of a pair
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask")
_SWITCHES = ("loss", "train", "training")
_LOSS_KEYS = frozenset(_WEIGHTS + _SWITCHES)
_PASSED_ON = ("name", "tool_call_id")
_CONTENT = ("content", "value", "parts")


def read_chat(content: Any, row: Row) -> tuple[list[Message], list[Any] | None]:
    """The turns of what a schema gave, with the row's system turn and reasoning; and the row's tools.

    They are as templates take them, but answers also have a `weight`, and media parts a `source` and an `index`.
    """
    if isinstance(content, Document):
        return [{"role": DOCUMENT, "content": read_content(content.parts, DOCUMENT, row.ledger).parts}], None
    turns = _with_system(_read_turns(content, row.ledger), row)
    reasoning.add_column(turns, row)
    return turns, tool_definitions(row.take_filled(*EXTRA_COLUMNS["tools"]))


def template_options(row: Row) -> dict[str, Any]:
    given = row.take_filled(*EXTRA_COLUMNS["chat_template_kwargs"])
    given = parse_json(given, "chat_template_kwargs") if isinstance(given, str) else given
    if not isinstance(given, Mapping | None):
        raise malformed(f'chat_template_kwargs is {str(given)[:60]!r}; give an object, as {{"enable_thinking": false}}')
    # Arrow fills in None for the keys that only other rows have.
    return {str(key): value for key, value in (given or {}).items() if value is not None}


def _with_system(turns: list[Message], row: Row) -> list[Message]:
    if turns and turns[0]["role"] == "system":  # the turn counts, and another text in the column is a leftover
        if [{"type": "text", "text": row.peek(*EXTRA_COLUMNS["system"])}] == turns[0]["content"]:
            row.take(*EXTRA_COLUMNS["system"])
        return turns
    system = row.take_filled(*EXTRA_COLUMNS["system"])
    return _read_turns([{"role": "system", "content": system}], row.ledger) + turns if system else turns


def turn_list(messages: Any) -> list[Any]:
    """The turns, still as the row gives them."""
    if isinstance(messages, Mapping) and all(isinstance(column, list) for column in messages.values()):
        # As Arrow stores a sequence of objects: a list for each key.
        if len({*(lengths := {key: len(column) for key, column in messages.items()}).values()}) > 1:
            raise malformed(f"the turns are lists of the lengths {lengths}; give each an entry for every turn")
        messages = [dict(zip(messages, values, strict=True)) for values in zip(*messages.values(), strict=True)]
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise malformed(f"the turns are {str(messages)[:60]!r}; they must be a list of {{role, content}} objects")
    return list(messages)


def role_of(turn: Mapping[str, Any]) -> str | None:
    """Of a turn as the row gives it. None for a pair of a question and its answer."""
    return _ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower())


def turns_of(messages: Any, ledger: Ledger) -> list[Any]:
    """As `turn_list`, with turns in place of each pair of a question and its answer, so that all have a role."""
    return [own for turn in turn_list(messages) for own in ([turn] if role_of(turn) else _unpaired(turn, ledger))]


def _unpaired(pair: Mapping[str, Any], ledger: Ledger) -> list[Any]:
    rest = {key: own for key, own in pair.items() if own is not None and f"{TURN}{key}" not in ledger.ignored}
    if rest.keys().isdisjoint(_QUESTION_KEYS + _ANSWER_KEYS) or rest.keys() & {"role", "from", "content"}:
        return [pair]  # it is none, and is refused for its role
    system = rest.pop("system", None)
    question = next((rest.pop(key) for key in _QUESTION_KEYS if key in rest), None)
    answer = next((rest.pop(key) for key in _ANSWER_KEYS if key in rest), None)
    if question is None or (answer is None and rest.keys().isdisjoint(("tool_calls", "function_call"))):
        raise malformed(f"a pair has the keys {list(pair)[:8]}; fill in one of {_QUESTION_KEYS} and of {_ANSWER_KEYS}")
    if modality_of_type(str(rest.get("type")).lower()):  # it says what the pair is about, and not what its answer is
        del rest["type"]
    media = {key: rest.pop(key) for key in list(rest) if modality_of_column(key)}
    turns = [{"role": "user", "content": question, **media}, {"role": "assistant", "content": answer, **rest}]
    return turns if is_blank(system) else [{"role": "system", "content": system}, *turns]


def _read_turns(messages: Any, ledger: Ledger) -> list[Message]:
    turns: list[Message] = []
    follows_item = False
    for message in turns_of(messages, ledger):
        fields = Fields(message, ledger, TURN)
        modality = _modality_of_item(fields) if "type" in message else None
        for turn in _read_turn(fields, modality):
            _append(turns, turn, joins=follows_item or modality is not None)
        follows_item = modality is not None
    return turns


def _modality_of_item(message: Fields) -> Modality | None:
    """NeMo gives each item a turn of its own, whose `type` says what its value is."""
    name = str(message.peek("type")).lower()
    modality = None if isinstance(message.peek(*_CONTENT), list | tuple) else modality_of_type(name)
    if modality or name in (*TEXT_TYPES, "message"):
        message.take("type")
    return modality


def _read_turn(message: Fields, modality: Modality | None) -> list[Message]:
    """With any tools' results that it holds, as turns before it."""
    given_role, given = str(message.take("role", "from")).strip().lower(), message.take(*_CONTENT)
    if given_role not in _ROLES:
        raise malformed(f"a turn has the role {given_role[:40]!r}; use one of {', '.join(_ROLES)}")
    role, calls = _ROLES[given_role], None
    turn: Message = {"role": role}
    if role == "assistant":
        turn["weight"] = _weight(message)
        if given_role in ("function_call", "tool_call"):
            calls, given = given, None
        else:
            calls = message.take("tool_calls") or message.take("function_call")
    if len(message.used) == len(message.values) and isinstance(given, str) and not (calls or modality):  # as usual
        return [{**turn, "content": [{"type": "text", "text": given}]}]

    if isinstance(given, str):  # ShareGPT's dumps give some turns' text twice
        message.used.update(key for key in (*_CONTENT, "text") if str(message.values.get(key)) == given)
    if calls:
        given = [part for part in (given if isinstance(given, list | tuple) else [given]) if part]
    if modality:
        content = Content([media_part(message, given, modality)])
    else:
        content = read_content(given, role, message.ledger) if not calls or given else Content()
    content.parts[:0] = _own_media(message)
    if role == "assistant":
        content.reasoning.insert(0, reasoning.of_turn(message))
        content.calls += calls_in(calls, message.ledger) if calls else []
    else:  # it has no loss anyway, so saying so is all that it may do
        message.used.update(key for key in _LOSS_KEYS if _as_number(message.peek(key)) == 0)
        message.used.update(reasoning.KEYS if reasoning.is_ignored(message) else ())
    turn |= {key: as_text(message.take(key), key) for key in _PASSED_ON if message.values.get(key)}
    return _with_content(turn, content)


def _own_media(message: Fields) -> list[ContentPart]:
    """Those that stand beside a turn's content, as Ollama has them."""
    parts = []
    for key in message.values:
        if key not in message.used and (modality := modality_of_column(key)):
            parts += [{"type": modality.noun, "source": item} for item in listed(message.take(key))]
    return parts


def _with_content(turn: Message, content: Content) -> list[Message]:
    parts = content.parts
    if content.results and not parts:
        return content.results
    reasoning.add(turn, content.reasoning)
    if content.calls:
        turn["tool_calls"] = content.calls
    if turn["role"] in ("system", "assistant") and (parts or not content.calls) and all("text" in p for p in parts):
        parts = [{"type": "text", "text": "".join(p["text"] for p in parts)}]  # some templates read just the first
    return [*content.results, {**turn, "content": parts}]


def _append(turns: list[Message], turn: Message, joins: bool) -> None:
    """`joins` says that it or the turn before it is a lone item."""
    last: Message = turns[-1] if turns else {"role": None}
    if joins and last["role"] == turn["role"] == "user":
        last["content"] += turn["content"]
    # ms-swift gives each call of one answer a message of its own.
    elif last["role"] == "assistant" and "tool_calls" in turn and not turn["content"]:
        if turn["weight"] not in (1.0, last["weight"]):
            raise malformed("a tool call has another weight than the answer that it belongs to; give both one")
        last.setdefault("tool_calls", []).extend(turn["tool_calls"])
        reasoning.add(last, [turn.get("reasoning_content", "")])
    else:
        turns.append(turn)


def _weight(message: Fields) -> float:
    """The product of all that a turn says of its loss."""
    weight = 1.0
    for key in sorted(_LOSS_KEYS.intersection(message.values)):
        value = message.take(key)
        if is_blank(value):
            continue
        number = _as_number(value)
        if not 0 <= number < 1e30:
            raise malformed(f"a turn has {key}={str(value)[:40]}; it must be one number from 0, or true or false")
        weight *= bool(number) if key in _SWITCHES else number
    return weight


def _as_number(value: Any) -> float:
    try:
        return float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
