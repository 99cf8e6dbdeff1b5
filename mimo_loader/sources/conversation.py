"""The one form that every row schema is turned into."""

import itertools
import math
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadSample
from .formats.json_rows import parse_json
from .limits import MAX_NESTING, MAX_TEXT_CHARACTERS, too_deep
from .shard import Unread

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2", ".ppm")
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
_NAMED_TAG = re.compile(r"<img>([^<>\n]+\.\w{3,4})</img>")  # the first Qwen-VL's
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_OTHER_MEDIA = re.compile("video|audio")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Conversation:
    """Messages as chat templates take them, and an image, still encoded, for each image part."""

    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    context: Collection[int] = ()  # the answers, counted from 0, that carry no loss


def malformed(message: str) -> BadSample:
    return BadSample("malformed row", message)


def unsupported(what: str) -> BadSample:
    return BadSample(
        "unsupported media",
        f"the row has {what}, and video and audio are not supported; remove such rows rather than train on "
        "their text alone",
    )


def build(
    messages: Any, images: Sequence[Any], tools: Any = None, *, image_count: int = 0, guessed: bool = False
) -> Conversation:
    """From messages in any of the common spellings, and the images that the row lists apart from them.

    `image_count` is the sample's number of images, for when their column was left unread. `guessed`
    images come from a column that only looks like one, and give way to images inside the turns.
    """
    if isinstance(messages, Mapping) and all(isinstance(column, list) for column in messages.values()):
        messages = [dict(zip(messages, values, strict=False)) for values in zip(*messages.values(), strict=False)]
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise malformed(f"the turns are {str(messages)[:60]!r}; they must be a list of {{role, content}} objects")
    turns = _turns(messages)
    placed = _place_images(turns, list(images), image_count, guessed)
    tools = parse_json(tools, "the tools") if isinstance(tools, str) and tools else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise malformed(f"the tools are {str(tools)[:60]!r}; they must be a list of objects")
    if (size := _measure([turns, tools or None])) > MAX_TEXT_CHARACTERS:
        raise BadSample(
            "too large", f"the text has {size:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}; shorten it"
        )
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    context = {number for number, turn in enumerate(answers) if turn.pop("context", False)}
    taught = [turn for number, turn in enumerate(answers) if number not in context]
    if not any("tool_calls" in t or any(p.get("text", "").strip() for p in t["content"]) for t in taught):
        raise BadSample("no answer", "the row has no assistant text to learn from; add an answer or remove it")
    return Conversation(turns, placed, tools or None, context)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and math.isfinite(value)):
        return str(value)
    raise malformed(f"{what} is {str(value)[:60]}; it must be text or a number")


def _turns(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for turn in map(_turn, messages):
        # ms-swift gives each call of one answer a message of its own.
        if turns and turns[-1]["role"] == "assistant" and "tool_calls" in turn and not turn["content"]:
            turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
        else:
            turns.append(turn)
    return turns


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    given = str(message.get("role") or message.get("from")).strip().lower()
    if given not in _ROLES:
        raise malformed(f"a turn has the role {given[:40]!r}; use one of {', '.join(_ROLES)}")
    content = next((message[key] for key in ("content", "value") if message.get(key) is not None), None)
    turn: dict[str, Any] = {"role": _ROLES[given]}
    calls = message.get("tool_calls") or message.get("function_call")
    if given in ("function_call", "tool_call"):
        calls, content = content, None
    if calls:
        calls = parse_json(calls, "a tool call") if isinstance(calls, str) else calls
        turn["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if turn["role"] == "assistant" and any(message.get(key) == 0 for key in ("weight", "loss", "loss_scale", "train")):
        turn["context"] = True
    for key in ("reasoning_content", "reasoning", "thinking", "name", "tool_call_id"):
        if message.get(key):
            turn["reasoning_content" if key == "reasoning" else key] = as_text(message[key], key)
    own = message.get("images") or []  # as Ollama has them
    parts = [{"type": "image", "source": image} for image in (own if isinstance(own, list) else [own])]
    for part in content if isinstance(content, list | tuple) and content else [content]:
        parts += _parts(part, given) if part or not calls else []
    if turn["role"] in ("system", "assistant") and len(parts) > 1 and all("text" in part for part in parts):
        parts = [{"type": "text", "text": "".join(p["text"] for p in parts)}]  # some templates read just the first
    return {**turn, "content": parts}


def _parts(part: Any, role: str) -> list[dict[str, Any]]:
    if not isinstance(part, Mapping):
        return [{"type": "text", "text": as_text(part, f"the content of a turn by {role!r}")}]
    kinds = [part["type"]] if part.get("type") else [key for key, value in part.items() if value is not None]
    parts: list[dict[str, Any]] = []
    for kind in map(str, kinds or [None]):
        if _OTHER_MEDIA.search(kind):
            raise unsupported(f"a part of type {kind[:40]!r}")
        if kind in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": as_text(part.get("text"), "a text part")})
        elif kind in ("image", "image_url", "input_image"):
            source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
            parts.append({"type": "image", "source": source, "index": part.get("index")})
        else:
            raise malformed(f"a part has the type {kind[:40]!r}; use 'text', 'image' or 'image_url'")
    return parts


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise malformed(f"a tool call is {str(call)[:60]!r}; it must be an object with a name and arguments")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):  # OpenAI stores text, and templates expect an object
        arguments = parse_json(arguments, "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _place_images(turns: list[dict[str, Any]], listed: list[Any], image_count: int, guessed: bool) -> list[Any]:
    """Give each image a part, and return the images in the order of their parts."""
    if not any(part["type"] == "image" for turn in turns for part in turn["content"]):
        for turn in turns:
            if turn["role"] in ("user", "tool"):
                turn["content"] = [piece for part in turn["content"] for piece in _split_at_tags(part["text"])]
    parts = [part for turn in turns for part in turn["content"] if part["type"] == "image"]
    inline = sum(part.get("source") is not None for part in parts)
    if guessed and inline:
        listed = []
    elif any(isinstance(image, Unread) for image in listed):
        listed = [Unread()] * max(0, image_count - inline)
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
    named = _TAG not in text
    pieces = _NAMED_TAG.split(text) if named else re.split(f"({_TAG})", text)
    if len(pieces) == 1:
        return [{"type": "text", "text": text}]
    parts: list[dict[str, Any]] = []
    for number, piece in enumerate(pieces):
        if number % 2:
            parts.append({"type": "image", "source": piece if named else None})
            continue
        # A line break beside a tag is LLaVA's way to set it apart, and each template has its own. One
        # stays between two texts, for templates that move the images to the front.
        piece = piece.removeprefix("\n") if number and not any("text" in part for part in parts) else piece
        piece = piece.removesuffix("\n") if pieces[number + 1 :] and not "".join(pieces[number + 2 :: 2]) else piece
        parts += [{"type": "text", "text": piece}] * bool(piece)
    return parts


def _measure(value: Any) -> int:
    """The characters in a nested value, which must be valid Unicode and not too deep."""
    level, texts = [value], []
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                inner += item
                inner += item.values()
            elif isinstance(item, list | tuple):
                inner += item
        if not (level := inner):
            break
    else:
        raise too_deep()
    if any(map(_SURROGATE.search, itertools.filterfalse(str.isascii, texts))):
        raise malformed("the text holds half of a surrogate pair, which is not Unicode; mend its encoding")
    return sum(map(len, texts))
