"""What the schemas with one question and one answer share: earlier rounds, a context and an input."""

from typing import Any

from ..errors import malformed
from ..storage.json_text import parse_json
from .fields import Row, as_text

AROUND_THE_QUESTION = ("history", "context", "article", "passage", "input")


def exchange(row: Row, question: Any, answer: Any) -> list[Any]:
    context, more = row.take_filled("context", "article", "passage"), row.take_filled("input")
    text = as_text(question, "the question")
    if more is not None:
        text = "\n".join(filter(None, [text, as_text(more, "the input")]))
    if context is not None:
        passages = context if isinstance(context, list) else [context]
        text = "\n\n".join([*(as_text(passage, "the context") for passage in passages), text])
    row.exchange = text, as_text(answer, "the answer")
    last = [{"role": "user", "content": text}, {"role": "assistant", "content": row.exchange[1]}]
    return _earlier_turns(row.take_filled("history")) + last


def _earlier_turns(history: Any) -> list[Any]:
    """From [question, answer] pairs, or from turns in any dialect."""
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = parse_json(history, "the history")
    if history is None:
        return []
    if isinstance(history, list | tuple):
        pairs = [isinstance(entry, list | tuple) and len(entry) == 2 for entry in history]
        if all(pair or isinstance(entry, dict) for pair, entry in zip(pairs, history, strict=True)):
            return [{"user": e[0], "assistant": e[1]} if pair else e for pair, e in zip(pairs, history, strict=True)]
    raise malformed(
        f"the history is {str(history)[:60]!r}; it must be a list of [question, answer] pairs, or be left out with "
        "the dataset's ignore=['history']"
    )
