"""Reads the content of a turn: texts and media, and the reasoning, tool calls and results that stand among them."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import malformed
from ..media import Modality, modalities
from ..storage.limits import parse_json
from . import reasoning
from .clips import clip_in
from .conversation import ContentPart, Message, check_text
from .item_limits import limits_in
from .row import PART, TOOL_CALL, Fields, Ledger, as_text, is_blank

TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_use", "tool_call")
_BASE64_KEYS = ("base64", "data")
_ARGUMENTS = ("arguments", "args", "input", "parameters")  # of OpenAI, LangChain, Anthropic and Llama


@dataclass
class Content:
    parts: list[ContentPart] = field(default_factory=list)  # texts, and media with their `source`, `index` and `limits`
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tools' turns, which Anthropic puts inside the user's


def read_content(content: Any, role: str, ledger: Ledger) -> Content:
    """`content` is text or a list of texts and typed parts. A tool's may also be any data."""
    found = Content()
    listed = content if isinstance(content, list | tuple) and content else [content]
    if role == "tool" and not isinstance(content, str | None) and not any(map(_is_part, listed)):
        listed = [result_text(content)]
    for part in listed:
        if isinstance(part, Mapping):
            fields = Fields(part, ledger, PART)
            for name in _types_of(fields):
                _add(found, name, fields, role)
        else:
            found.parts.append({"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")})
    return found


def media_part(holder: Fields, source: Any, modality: Modality) -> ContentPart:
    """`holder` is the part or the turn, which may give the item's times and limits."""
    if modality.is_timed and source is not None:
        source = clip_in(holder, source, modality)
    return {
        "type": modality.noun,
        "source": source,
        "index": holder.take("index"),
        "limits": limits_in(holder, modality),
    }


def modality_of_type(name: Any) -> Modality | None:
    return next((modality for modality in modalities().values() if name in _part_types(modality)), None)


def _is_plain_type(name: Any) -> bool:
    return name in TEXT_TYPES or modality_of_type(name) is not None


def _is_part(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if value.get("type") is not None:
        return _is_plain_type(str(value["type"]))
    return bool(value) and all(map(_is_plain_type, value))


def _types_of(part: Fields) -> list[str]:
    if given := part.take("type"):
        return [str(given)]
    if isinstance(part.peek("thought"), bool) and part.take("thought"):  # Gemini's
        return ["reasoning"]
    # The keys tell, as in {"image": ..., "text": ...}.
    filled = [str(key) for key, value in part.values.items() if value is not None]
    return [key for key in filled if _is_plain_type(key)] or filled[:1] or ["None"]


def _add(found: Content, name: str, part: Fields, role: str) -> None:
    is_reasoning = name in reasoning.PART_TYPES or (name == reasoning.HIDDEN_PART_TYPE and reasoning.is_ignored(part))
    if name in TEXT_TYPES:
        found.parts.append({"type": "text", "text": as_text(part.take("text", "value", "content"), "a text part")})
    elif modality := modality_of_type(name):
        found.parts.append(media_part(part, _source(part, modality), modality))
    elif role == "assistant" and is_reasoning:
        found.reasoning += reasoning.of_part(part)
    elif role == "assistant" and name in _CALL_TYPES:
        written = part.take("value")  # LLaMA-Factory's, as JSON text
        found.calls += calls_in(written, part.ledger) if written else [call_in(part)]
    elif role == "user" and name == "tool_result":
        found.results.append(_result(part))
    elif name == reasoning.HIDDEN_PART_TYPE:
        raise malformed("the reasoning is redacted; to learn without it, add 'reasoning' to the dataset's ignore")
    else:
        nouns = [modality.noun for modality in modalities().values()]
        own = {"assistant": ["reasoning", "tool_use"], "user": ["tool_result"]}.get(role, [])
        raise malformed(f"a part by {role!r} has the type {name[:40]!r}; use one of {['text', *nouns, *own]}")


def _result(part: Fields) -> Message:
    content, call = part.take("content"), part.take("tool_use_id")
    parts = read_content("" if content is None else content, "tool", part.ledger).parts
    return {"role": "tool", **({"tool_call_id": as_text(call, "tool_use_id")} if call else {}), "content": parts}


@functools.cache
def _part_types(modality: Modality) -> tuple[str, ...]:
    return modality.noun, f"{modality.noun}_url", f"input_{modality.noun}"


def _source(part: Fields, modality: Modality) -> Any:
    """What a media part holds or points to, or None if it only marks a place."""
    keys = (*_part_types(modality), "url", "path", "value", "source", *_BASE64_KEYS)
    key = part.key_of(*keys)
    source = part.take(*keys)
    part.used.update(keys)  # any others name the same item
    if key in _BASE64_KEYS and isinstance(source, str) and not source.startswith("data:"):
        return f"data:;base64,{source}"
    if isinstance(source, Mapping) and source.keys() & {"url", *_BASE64_KEYS} and not source.get("bytes"):
        inner = Fields(source, part.ledger, PART)
        inner.used.update(("type", "media_type", "format"))
        return clip_in(inner, _source(inner, modality), modality) if modality.is_timed else _source(inner, modality)
    return source


def tool_definitions(tools: Any) -> list[Any] | None:
    tools = parse_json(tools, "the tools") if isinstance(tools, str) else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise malformed(f"the tools are {str(tools)[:60]!r}; they must be a list of objects")
    return tools or None


def calls_in(value: Any, ledger: Ledger) -> list[dict[str, Any]]:
    """From one call or a list of them, perhaps as JSON text."""
    value = parse_json(value, "a tool call") if isinstance(value, str) else value
    return [call_in(_opened(call, ledger)) for call in (value if isinstance(value, list) else [value])]


def call_in(call: Fields) -> dict[str, Any]:
    call.used.update(("type", "index"))
    function = _opened(inner, call.ledger) if (inner := call.take("function")) else call
    if not isinstance(name := function.take("name"), str):
        raise _no_call(call.values)
    arguments: Any = next((function.take(key) for key in _ARGUMENTS if not is_blank(function.peek(key))), {})
    if isinstance(arguments, str):  # OpenAI stores text, and templates expect an object
        arguments = parse_json(arguments, "a tool call's arguments")
    identity = {"id": given} if (given := call.take("id")) else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result_text(result: Any) -> str:
    """A result that is data, as the JSON that the tool would send."""
    check_text(result)
    try:
        return json.dumps(result, ensure_ascii=False)
    except TypeError as error:
        raise malformed(f"a tool's result cannot be written as JSON ({error}); give it as text") from None


def _opened(call: Any, ledger: Ledger) -> Fields:
    if not isinstance(call, Mapping):
        raise _no_call(call)
    return Fields(call, ledger, TOOL_CALL)


def _no_call(value: Any) -> Exception:
    return malformed(f"a tool call is {str(value)[:60]!r}; it must be an object with a name and arguments")
