"""CORD-v2 receipts. The answer is the first parse, written in Donut's tags with keys in reverse order."""

from collections.abc import Mapping
from typing import Any

from ..conversation import malformed
from ..formats.json_rows import parse_json
from ..limits import MAX_NESTING, too_deep

COLUMNS = [("image", "ground_truth")]
PRIORITY = 4


def messages(row: Mapping[str, Any], prompt: str) -> Any:
    truth = row.get("ground_truth")
    truth = parse_json(truth, "ground_truth") if isinstance(truth, str) else truth
    parses = truth.get("gt_parses") or [truth.get("gt_parse")] if isinstance(truth, dict) else None
    if not row["image"] or not isinstance(parses, list) or parses[0] is None:
        raise malformed("the row needs an image, and a ground_truth that holds gt_parse or gt_parses")
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": _tagged(parses[0], 0)}]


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
