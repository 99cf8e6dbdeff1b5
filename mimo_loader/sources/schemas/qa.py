"""One question and its answer. Of several answers, the commonest is learnt, and the first of a tie."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...errors import malformed
from ...storage.json_text import parse_json
from ..exchange import AROUND_THE_QUESTION, exchange
from ..fields import Row, as_text

COLUMNS = [("question", "answer"), ("question", "answers")]
OPTIONAL = AROUND_THE_QUESTION
PRIORITY = 3


def messages(row: Row) -> Any:
    answer = row.take("answer")
    if answer is None and row.peek("answers") is not None:
        answer = _commonest(row.take("answers"))
    return exchange(row, row.take("question"), answer)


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
