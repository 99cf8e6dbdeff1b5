"""CORD-v2 receipts. The answer is the first parse, written in Donut's tags with keys in reverse order."""

from typing import Any

from ...errors import malformed
from ...storage.limits import MAX_NESTING, parse_json, too_deep
from ..row import Row
from . import MEDIA

COLUMNS = [(MEDIA, "ground_truth")]
PRIORITY = 4


def messages(row: Row) -> Any:
    truth = row.take("ground_truth")
    truth = parse_json(truth, "ground_truth") if isinstance(truth, str) else truth
    parses = truth.get("gt_parses") or [truth.get("gt_parse")] if isinstance(truth, dict) else None
    if not row.media or not isinstance(parses, list) or parses[0] is None:
        raise malformed("the row needs a receipt, and a ground_truth that holds gt_parse or gt_parses")
    question, answer = row.take_prompt(), _tagged(parses[0], 0)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _tagged(value: Any, depth: int) -> str:
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, list):
        return "<sep/>".join(_tagged(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return str(value)
    if list(value) == ["text_sequence"]:
        return str(value["text_sequence"])
    return "".join(f"<s_{key}>{_tagged(value[key], depth + 1)}</s_{key}>" for key in sorted(value, reverse=True))
