"""The one form that every row schema is turned into."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadSample
from .formats.json_rows import parse_json
from .limits import MAX_NESTING, MAX_TEXT_CHARACTERS, too_deep

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2", ".ppm")
OTHER_MEDIA_SUFFIXES = {
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus"), "audio"),
}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response"), "tool"),
}
_TAG = "<image>"
_OTHER_MEDIA = re.compile("video|audio")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Conversation:
    """Messages as chat templates take them, and an image, still encoded, for each image part."""

    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None


def malformed(message: str) -> BadSample:
    return BadSample("malformed row", message)


def unsupported(what: str) -> BadSample:
    return BadSample(
        "unsupported media",
        f"the row has {what}, and video and audio are not supported; remove such rows rather than train on "
        "their text alone",
    )


def build(messages: Any, images: Sequence[Any], tools: Any = None) -> Conversation:
    """From messages in any of the common spellings, and the images that the row lists apart from them."""
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise malformed(f"the turns are {str(messages)[:60]!r}; they must be a list of {{role, content}} objects")
    turns = [_turn(message) for message in messages]
    placed = _place_images(turns, list(images))
    tools = parse_json(tools, "the tools") if isinstance(tools, str) and tools else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise malformed(f"the tools are {str(tools)[:60]!r}; they must be a list of objects")
    if (size := _measure([turns, tools or None], 0)) > MAX_TEXT_CHARACTERS:
        raise BadSample(
            "too large", f"the text has {size:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}; shorten it"
        )
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    if not any("tool_calls" in t or any(p.get("text", "").strip() for p in t["content"]) for t in answers):
        raise BadSample("no answer", "the row has no assistant text to learn from; add an answer or remove it")
    return Conversation(turns, placed, tools or None)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and math.isfinite(value)):
        return str(value)
    raise malformed(f"{what} is {str(value)[:60]}; it must be text or a number")


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    given = str(message.get("role") or message.get("from")).strip().lower()
    if given not in _ROLES:
        raise malformed(f"a turn has the role {given[:40]!r}; use one of {', '.join(_ROLES)}")
    content = next((message[key] for key in ("content", "value") if message.get(key) is not None), None)
    turn: dict[str, Any] = {"role": _ROLES[given]}
    calls = message.get("tool_calls")
    if given in ("function_call", "tool_call"):
        calls, content = content, None
    if calls:
        calls = parse_json(calls, "a tool call") if isinstance(calls, str) else calls
        turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    if message.get("weight") == 0 or message.get("loss") is False:
        raise malformed("a turn asks to be left out of the loss, but every answer is supervised; remove the turn")
    for key in ("reasoning_content", "reasoning", "thinking", "name", "tool_call_id"):
        if message.get(key):
            turn["reasoning_content" if key == "reasoning" else key] = as_text(message[key], key)
    parts = content if isinstance(content, list | tuple) and content else [content]
    turn["content"] = [_part(part, given) for part in parts]
    return turn


def _part(part: Any, role: str) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        return {"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")}
    kind = str(part.get("type") or next((key for key, value in part.items() if value is not None), ""))
    if _OTHER_MEDIA.search(kind):
        raise unsupported(f"a part of type {kind[:40]!r}")
    if kind in ("text", "input_text", "output_text"):
        return {"type": "text", "text": as_text(part.get("text"), "a text part")}
    if kind not in ("image", "image_url", "input_image"):
        raise malformed(f"a part has the type {kind[:40]!r}; use 'text', 'image' or 'image_url'")
    keys = ("image", "image_url", "url", "path")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    return {"type": "image", "source": source, "index": part.get("index")}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise malformed(f"a tool call is {str(call)[:60]!r}; it must be an object with a name and arguments")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI stores text, and templates expect an object
        arguments = parse_json(arguments, "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _place_images(turns: list[dict[str, Any]], listed: list[Any]) -> list[Any]:
    """Give each image a part, and return the images in the order of their parts."""
    if not any(part["type"] == "image" for turn in turns for part in turn["content"]):
        for turn in turns:
            if turn["role"] in ("user", "tool"):
                turn["content"] = [piece for part in turn["content"] for piece in _split_at_tags(part["text"])]
    parts = [part for turn in turns for part in turn["content"] if part["type"] == "image"]
    if listed and not parts:
        asking = next((turn for turn in turns if turn["role"] == "user"), None)
        if asking is None:
            raise malformed("the row has images but no user turn to hold them; add one")
        parts = [{"type": "image"} for _ in listed]
        asking["content"][:0] = parts
    empty = [part for part in parts if part.get("source") is None]
    if len(empty) != len(listed):
        raise BadSample(
            "image count",
            f"the user turns have {len(empty)} image tags or empty image parts, but the row lists "
            f"{len(listed)} images; make the two equal",
        )
    indices = [part.get("index") for part in empty]
    if all(isinstance(index, int) for index in indices) and sorted(indices) == list(range(len(listed))):
        listed = [listed[index] for index in indices]
    for part, image in zip(empty, listed, strict=True):
        part["source"] = image
    for part in parts:
        part.pop("index", None)
    return [part.pop("source") for part in parts]


def _split_at_tags(text: str) -> list[dict[str, Any]]:
    if _TAG not in text:
        return [{"type": "text", "text": text}]
    parts: list[dict[str, Any]] = []
    # A line break beside a tag is LLaVA's way to set it apart; each template has its own.
    for number, piece in enumerate(re.split(rf"\n?{_TAG}\n?", text)):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": piece}] * bool(piece)
    return parts


def _measure(value: Any, depth: int) -> int:
    """The characters in a nested value, which must be valid Unicode and not too deep."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise malformed("the text holds half of a surrogate pair, which is not Unicode; mend its encoding")
        return len(value)
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    return sum(_measure(item, depth + 1) for item in value) if isinstance(value, list | tuple) else 0
