"""An answer's reasoning. However a row spells it, it becomes the turn's `reasoning_content`, unless it is ignored."""

from collections.abc import Iterable, Mapping
from typing import Any

from .conversation import Message
from .leftovers import refusal
from .row import PART, Fields, Row, as_text

KEYS = ("reasoning_content", "reasoning", "thinking")  # of a turn or a row
PART_TYPES = ("reasoning", "thinking")
HIDDEN_PART_TYPE = "redacted_thinking"  # it has no text, so it can only be ignored
_COPIES = ("reasoning_details", "thinking_blocks")  # OpenRouter and LiteLLM give the same text again
_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")  # a column of these is a label


def is_ignored(fields: Fields) -> bool:
    return "reasoning" in fields.ledger.ignored


def of_turn(turn: Fields) -> str:
    """A second key with another text is left over."""
    text = next((value for key in KEYS if isinstance(value := turn.peek(key), str) and value), "")
    if is_ignored(turn):
        turn.used.update(KEYS + _COPIES)
        return ""
    turn.used.update(key for key in KEYS if turn.peek(key) in (text, False))
    turn.used.update(_COPIES if text else ())
    return text


def of_part(part: Fields) -> list[str]:
    if is_ignored(part):
        part.used.update(part.values)
        return []
    keys = (*PART_TYPES, "text", "value", "content", "summary")
    value: Any = next((part.take(key) for key in keys if part.peek(key)), [])
    part.used.update(("summary", "encrypted_content"))
    pieces = value if isinstance(value, list) else [value]  # Mistral and OpenAI nest text parts in it
    return [as_text(_text_in(piece, part), "a reasoning part") for piece in pieces]


def add(turn: Message, texts: Iterable[str]) -> None:
    if filled := dict.fromkeys(filter(None, [turn.get("reasoning_content"), *texts])):
        turn["reasoning_content"] = "\n\n".join(filled)


def add_column(turns: list[Message], row: Row) -> None:
    """Give the row's own answer the reasoning that stands in a column."""
    keys = [key for name in KEYS if (key := row.key_of(name)) is not None and key not in row.used]
    answers = [turn for turn in turns if turn["role"] == "assistant" and turn["weight"]]
    for key in keys if answers else ():
        text = row.values[key]
        if not is_ignored(row):
            if not isinstance(text, (str, list)) or str(text).strip().lower() in _MODES:
                continue
            text = "\n".join(as_text(step, "the reasoning") for step in text) if isinstance(text, list) else text
            _add_unless_held(answers, text, str(key), row)
        row.used.add(key)


def _add_unless_held(answers: list[Message], text: str, column: str, row: Row) -> None:
    held, last = [_all_text(answer) for answer in answers], answers[-1]
    if any(text.strip() in own for own in held):
        return
    if "reasoning_content" in last or "</think>" in held[-1]:
        raise refusal([column], "differs from the reasoning in the answer", "keep one of them", row.ledger)
    if len(answers) > 1 and row.peek("history") is None:
        raise refusal([column], "may belong to any of the answers", "move it into its turn", row.ledger)
    add(last, [text])


def _all_text(turn: Message) -> str:
    return turn.get("reasoning_content", "") + "".join(part.get("text", "") for part in turn["content"])


def _text_in(piece: Any, holder: Fields) -> Any:
    if not isinstance(piece, Mapping):
        return piece
    inner = Fields(piece, holder.ledger, PART)
    inner.used.add("type")
    return inner.take("text")
