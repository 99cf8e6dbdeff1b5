"""Reads the content of a turn: texts and media, and the reasoning, tool calls and results that stand among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import malformed
from ..media.spelling import Spelling
from . import reasoning, tools
from .clips import clip_in
from .conversation import Message
from .fields import PART, Fields, Ledger, as_text

Part = dict[str, Any]
TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_use", "tool_call")
_BASE64_KEYS = ("base64", "data")


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)  # texts, and media with their `source` and `index`
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tools' turns, which Anthropic puts inside the user's


class PartReader:
    def __init__(self, kinds: Sequence[Spelling]) -> None:
        self.kind_by_type = {name: kind for kind in kinds for name in _part_types(kind)}
        self._plain_types = {*TEXT_TYPES, *self.kind_by_type}

    def read(self, content: Any, role: str, ledger: Ledger) -> Content:
        """`content` is text or a list of texts and typed parts. A tool's may also be any data."""
        found = Content()
        listed = content if isinstance(content, list | tuple) and content else [content]
        if role == "tool" and not isinstance(content, str | None) and not any(map(self._is_part, listed)):
            listed = [tools.result_text(content)]
        for part in listed:
            if isinstance(part, Mapping):
                fields = Fields(part, ledger, PART)
                for name in self._types_of(fields):
                    self._add(found, name, fields, role)
            else:
                found.parts.append({"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")})
        return found

    def media_part(self, holder: Fields, source: Any, kind: Spelling) -> Part:
        """`holder` is the part or the turn, which may give the item's times."""
        if kind.is_timed and source is not None:
            source = clip_in(holder, source, kind)
        return {"type": kind.noun, "source": source, "index": holder.take("index")}

    def _is_part(self, value: Any) -> bool:
        if not isinstance(value, Mapping):
            return False
        if value.get("type") is not None:
            return str(value["type"]) in self._plain_types
        return bool(value) and self._plain_types.issuperset(value)

    def _types_of(self, part: Fields) -> list[str]:
        if given := part.take("type"):
            return [str(given)]
        if isinstance(part.peek("thought"), bool) and part.take("thought"):  # Gemini's
            return ["reasoning"]
        # The keys tell, as in {"image": ..., "text": ...}.
        filled = [str(key) for key, value in part.values.items() if value is not None]
        return [key for key in filled if key in self._plain_types] or filled[:1] or ["None"]

    def _add(self, found: Content, name: str, part: Fields, role: str) -> None:
        is_reasoning = name in reasoning.PART_TYPES or (
            name == reasoning.HIDDEN_PART_TYPE and reasoning.is_ignored(part)
        )
        if name in TEXT_TYPES:
            found.parts.append({"type": "text", "text": as_text(part.take("text", "value", "content"), "a text part")})
        elif kind := self.kind_by_type.get(name):
            found.parts.append(self.media_part(part, _source(part, kind), kind))
        elif role == "assistant" and is_reasoning:
            found.reasoning += reasoning.of_part(part)
        elif role == "assistant" and name in _CALL_TYPES:
            written = part.take("value")  # LLaMA-Factory's, as JSON text
            found.calls += tools.calls_in(written, part.ledger) if written else [tools.call_in(part)]
        elif role == "user" and name == "tool_result":
            found.results.append(self._result(part))
        elif name == reasoning.HIDDEN_PART_TYPE:
            raise malformed("the reasoning is redacted; to learn without it, add 'reasoning' to the dataset's ignore")
        else:
            nouns = dict.fromkeys(kind.noun for kind in self.kind_by_type.values())
            own = {"assistant": ["reasoning", "tool_use"], "user": ["tool_result"]}.get(role, [])
            raise malformed(f"a part by {role!r} has the type {name[:40]!r}; use one of {['text', *nouns, *own]}")

    def _result(self, part: Fields) -> Message:
        content, call = part.take("content"), part.take("tool_use_id")
        parts = self.read("" if content is None else content, "tool", part.ledger).parts
        return {"role": "tool", **({"tool_call_id": as_text(call, "tool_use_id")} if call else {}), "content": parts}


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
