"""One question and its answer. Of several answers, the commonest is learnt, and the first of a tie."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...errors import malformed
from ...storage.limits import parse_json
from ..row import Row, as_text

COLUMNS = [("question", "answer"), ("question", "answers")]
OPTIONAL = ("history", "context", "article", "passage", "input")
PRIORITY = 3


def messages(row: Row) -> Any:
    answer = row.take("answer")
    if answer is None and row.peek("answers") is not None:
        answer = _commonest(row.take("answers"))
    return exchange(row, row.take("question"), answer)


def exchange(row: Row, question: Any, answer: Any) -> list[Any]:
    """Turns for one question and its answer, with the earlier rounds, context and input that the row has."""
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


def _commonest(answers: Any) -> str:
    if isinstance(answers, Mapping):  # a list for each key, as in SQuAD
        answers = _text_of(answers)
    if isinstance(answers, str):
        if not answers.startswith("["):
            return answers
        answers = parse_json(answers, "the list of answers")
    if not isinstance(answers, list | tuple) or not answers:
        raise malformed(f"answers is {str(answers)[:60]!r}; it must be a list of texts or of {{answer}} objects")
    texts = [as_text(_text_of(entry) if isinstance(entry, Mapping) else entry, "an answer") for entry in answers]
    return Counter(texts).most_common(1)[0][0]


def _text_of(entry: Mapping[str, Any]) -> Any:
    return entry.get("answer", entry.get("text"))
