"""Reads the content of a turn: texts and media, and the reasoning, tool calls and results that stand among them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import malformed
from ..media import Modality, modalities
from . import reasoning, tools
from .clips import clip_in
from .conversation import Message, Part
from .row import PART, Fields, Ledger, as_text

TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_use", "tool_call")
_BASE64_KEYS = ("base64", "data")


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)  # texts, and media with their `source` and `index`
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tools' turns, which Anthropic puts inside the user's


def read_content(content: Any, role: str, ledger: Ledger) -> Content:
    """`content` is text or a list of texts and typed parts. A tool's may also be any data."""
    found = Content()
    listed = content if isinstance(content, list | tuple) and content else [content]
    if role == "tool" and not isinstance(content, str | None) and not any(map(_is_part, listed)):
        listed = [tools.result_text(content)]
    for part in listed:
        if isinstance(part, Mapping):
            fields = Fields(part, ledger, PART)
            for name in _types_of(fields):
                _add(found, name, fields, role)
        else:
            found.parts.append({"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")})
    return found


def media_part(holder: Fields, source: Any, modality: Modality) -> Part:
    """`holder` is the part or the turn, which may give the item's times."""
    if modality.is_timed and source is not None:
        source = clip_in(holder, source, modality)
    return {"type": modality.noun, "source": source, "index": holder.take("index")}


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
        found.calls += tools.calls_in(written, part.ledger) if written else [tools.call_in(part)]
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
