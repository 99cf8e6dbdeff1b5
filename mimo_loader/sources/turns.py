"""Reads turns in any of the common dialects: OpenAI, ShareGPT, ms-swift, TRL, Anthropic, Ollama and pairs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..storage.json_text import parse_json
from .clips import clip_in
from .conversation import Message, malformed
from .fields import PART, TURN, Fields, Ledger, as_text, is_blank
from .media_columns import listed
from .spelling import Spelling

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
_ASKING, _ANSWERING = ("user", "human", "input"), ("assistant", "gpt", "output")  # the keys of a pair
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask")
_SWITCHES = ("loss", "train", "training")
_LOSS_KEYS = frozenset(_WEIGHTS + _SWITCHES)
_PASSED_ON = ("reasoning_content", "reasoning", "thinking", "name", "tool_call_id")
_TEXT_TYPES = ("text", "input_text", "output_text")
_BASE64_KEYS = ("base64", "data")


class TurnReader:
    """Gives messages as templates take them. Answers also have a `weight`, and media parts a `source` and `index`."""

    def __init__(self, kinds: Sequence[Spelling]) -> None:
        self._by_type = {name: kind for kind in kinds for name in _part_types(kind)}
        self._by_column = {column: kind for kind in kinds for column in kind.columns}

    def read(self, messages: Any, ledger: Ledger) -> list[Message]:
        if isinstance(messages, Mapping) and all(isinstance(column, list) for column in messages.values()):
            # As Arrow stores a sequence of objects: a list for each key.
            messages = [dict(zip(messages, values, strict=False)) for values in zip(*messages.values(), strict=False)]
        if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
            raise malformed(f"the turns are {str(messages)[:60]!r}; they must be a list of {{role, content}} objects")
        turns: list[Message] = []
        for message in messages:
            for turn in self._turns(Fields(message, ledger, TURN)):
                _append(turns, turn)
        return turns

    def parts(self, content: Any, role: str, ledger: Ledger) -> list[dict[str, Any]]:
        """A turn's content, which is text or a list of texts and typed parts."""
        parts: list[dict[str, Any]] = []
        for part in content if isinstance(content, list | tuple) and content else [content]:
            if isinstance(part, Mapping):
                parts += self._typed_parts(Fields(part, ledger, PART))
            else:
                parts.append({"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")})
        return parts

    def _turns(self, message: Fields) -> list[Message]:
        role = message.take("role", "from")
        if role is not None or message.key_of(*_ASKING, *_ANSWERING) is None:
            return [self._turn(message, str(role).strip().lower(), message.take("content", "value", "parts"))]
        system = message.take("system")
        opening = (
            [] if is_blank(system) else [{"role": "system", "content": self.parts(system, "system", message.ledger)}]
        )
        asking = self._own_media(message) + self.parts(message.take(*_ASKING), "user", message.ledger)
        answer = self._turn(message, "assistant", message.take(*_ANSWERING))
        return [*opening, {"role": "user", "content": asking}, answer]

    def _turn(self, message: Fields, given_role: str, content: Any) -> Message:
        if given_role not in _ROLES:
            raise malformed(f"a turn has the role {given_role[:40]!r}; use one of {', '.join(_ROLES)}")
        turn: Message = {"role": _ROLES[given_role]}
        if given_role in ("function_call", "tool_call"):
            calls, content = content, None
        else:
            calls = message.take("tool_calls") or message.take("function_call")
        if calls:
            calls = parse_json(calls, "a tool call") if isinstance(calls, str) else calls
            turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
            content = [part for part in (content if isinstance(content, list | tuple) else [content]) if part]
        if turn["role"] == "assistant":
            turn["weight"] = _weight(message)
        if len(message.used) == len(message.values) and isinstance(content, str) and not calls:  # the usual turn
            return {**turn, "content": [{"type": "text", "text": content}]}
        if turn["role"] != "assistant":  # it has no loss anyway, so saying so is all that it may do
            message.used.update(key for key in _LOSS_KEYS if key in message.values and _is_off(message.values[key]))
        for key in _PASSED_ON:
            if message.values.get(key):
                turn["reasoning_content" if key == "reasoning" else key] = as_text(message.take(key), key)

        parts = self._own_media(message)
        if content or not calls:
            parts += self.parts(content, given_role, message.ledger)
        if turn["role"] in ("system", "assistant") and len(parts) > 1 and all("text" in part for part in parts):
            parts = [{"type": "text", "text": "".join(p["text"] for p in parts)}]  # some templates read just the first
        return {**turn, "content": parts}

    def _own_media(self, message: Fields) -> list[dict[str, Any]]:
        """Those that stand beside a turn's content, as Ollama has them."""
        keys = [key for key in message.values if key in self._by_column and key not in message.used]
        return [
            {"type": self._by_column[key].noun, "source": item} for key in keys for item in listed(message.take(key))
        ]

    def _typed_parts(self, part: Fields) -> list[dict[str, Any]]:
        if given := part.take("type"):
            types = [str(given)]
        else:  # the keys tell, as in {"image": ..., "text": ...}
            filled = [str(key) for key, value in part.values.items() if value is not None]
            types = [key for key in filled if key in _TEXT_TYPES or key in self._by_type] or filled[:1] or ["None"]
        parts: list[dict[str, Any]] = []
        for name in types:
            if name in _TEXT_TYPES:
                parts.append({"type": "text", "text": as_text(part.take("text", "value", "content"), "a text part")})
            elif name in self._by_type:
                kind = self._by_type[name]
                source = _source(part, kind)
                if kind.is_timed and source is not None:
                    source = clip_in(part, source, kind)
                parts.append({"type": kind.noun, "source": source, "index": part.take("index")})
            else:
                known = ", ".join(map(repr, dict.fromkeys(kind.noun for kind in self._by_type.values())))
                raise malformed(f"a part has the type {name[:40]!r}; use 'text' or one of {known}")
        return parts


def _part_types(kind: Spelling) -> tuple[str, ...]:
    return kind.noun, f"{kind.noun}_url", f"input_{kind.noun}"


def _source(part: Fields, kind: Spelling) -> Any:
    """What a media part holds or points to, or None if it only marks a place."""
    keys = (*_part_types(kind), "url", "path", "value", "source", *_BASE64_KEYS)
    key = part.key_of(*keys)
    source = part.take(*keys)
    part.used.update(keys)  # any others name the same item
    if key in _BASE64_KEYS and isinstance(source, str) and not source.startswith("data:"):
        return f"data:;base64,{source}"
    if isinstance(source, Mapping) and source.keys() & {"url", *_BASE64_KEYS} and not source.get("bytes"):
        inner = Fields(source, part.ledger, PART)
        inner.used.update(("type", "media_type", "format"))
        return clip_in(inner, _source(inner, kind), kind) if kind.is_timed else _source(inner, kind)
    return source


def _append(turns: list[Message], turn: Message) -> None:
    # ms-swift gives each call of one answer a message of its own.
    if turns and turns[-1]["role"] == "assistant" and "tool_calls" in turn and not turn["content"]:
        if turn.get("weight") not in (1.0, turns[-1]["weight"]):
            raise malformed("a tool call has another weight than the answer that it belongs to; give both one")
        turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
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


def _is_off(value: Any) -> bool:
    return _as_number(value) == 0


def _as_number(value: Any) -> float:
    try:
        return float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise malformed(f"a tool call is {str(call)[:60]!r}; it must be an object with a name and arguments")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):  # OpenAI stores text, and templates expect an object
        arguments = parse_json(arguments, "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
