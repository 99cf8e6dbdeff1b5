"""`check`'s report as text."""

from collections.abc import Iterator
from typing import Any

from .console import printable, table

Report = dict[str, Any]
_TALLIES = {
    "schemas": "Rows by schema",
    "cut_off": "Rows by what was cut off",
    "unread": "Rows by what goes unread (if that is meant, pass --ignore)",
}
_FINDINGS = {
    "bad": "Bad rows",
    "overlong": "Overlong rows",
    "copies": "Copies, with the same tokens and media as an earlier row of their dataset",
    "shared": "Shared rows, with the same tokens and media as a row of another dataset",
}
_MESSAGES, _IDS = 3, 5  # of each cause, and of each dataset
_ALL, _TOP = 30, 5  # a larger blend shows only the datasets that are among the highest in some column


def as_text(report: Report) -> str:
    parts = [_summary(report)]
    if spread := report["spread"]:
        parts.append(table(["a sample's", *spread["tokens"]], ([name, *q.values()] for name, q in spread.items())))
    parts += [_by_dataset(report), "\n".join(map(printable, _notes(report)))]
    parts += filter(None, (_ids(report["datasets"], kind) for kind in _FINDINGS))
    for cause, fault in (report["faults"] | report["overlong"]).items():
        shown = [f"  {printable(row['message'])}" for row in fault["rows"][:_MESSAGES]]
        more = [f"  and {fault['count'] - _MESSAGES:,} more; see --json"] if fault["count"] > _MESSAGES else []
        parts.append("\n".join([f"{cause}: {fault['count']:,}", *shown, *more]))
    return "\n\n".join(parts)


def _summary(report: Report) -> str:
    text = "{rows:,} rows: {bad_rows:,} bad, and {truncated:,} cut to {seq_length} tokens.".format_map(report)
    if report["left_out"]:
        text += f" {report['left_out']:,} more are left out by the filter or the slice."
    for name, title in _TALLIES.items():
        if counts := [f"{key} {count:,}" for key, count in report[name].items()]:
            text += printable(f"\n{title}: {', '.join(counts[:20])}{', ...' if counts[20:] else '.'}")
    return text


def _numbers(dataset: Report) -> dict[str, float]:
    """By the title of their column."""
    numbers = {"rows": dataset["rows"], "held out": dataset["held_out"]}
    numbers |= {kind: dataset[kind]["count"] for kind in _FINDINGS} | {"shrunk": dataset["shrunk"]}
    numbers |= {"text tokens": dataset["text_tokens"], "media tokens": dataset["media_tokens"]}
    for name in ("epoch", "run"):
        if dataset[name]:
            numbers |= {f"{name} share": dataset[name]["token_share"], f"{name} passes": dataset[name]["passes"]}
    return numbers


def _cell(title: str, value: float) -> str:
    if title.endswith("share"):
        return "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"
    if title.endswith("passes"):
        return "<0.01" if 0 < value < 0.01 else f"{value:,.2f}"
    return f"{value:,}"


def _by_dataset(report: Report) -> str:
    numbers = {own["label"]: _numbers(own) for own in report["datasets"]}
    unused = [name for name in ("held out", "shared", "shrunk") if not any(own[name] for own in numbers.values())]
    titles = [name for name in next(iter(numbers.values())) if name not in unused]
    shown = set(numbers)
    if len(numbers) > _ALL:
        ranked = (title for title in titles if title in _FINDINGS or title.endswith(("share", "passes")))
        shown = {label for title in ranked for label in _highest(numbers, title, _TOP)}

    def row(label: str, members: list[dict[str, float]]) -> list[str]:
        sums = {name: sum(own[name] for own in members) for name in titles if len(members) == 1 or "passes" not in name}
        return [*(_cell(name, sums[name]) if name in sums else "" for name in titles), label]

    rows = [row(label, [own]) for label, own in numbers.items() if label in shown]
    if others := [own for label, own in numbers.items() if label not in shown]:
        rows.append(row(f"{len(others):,} others; see --json", others))
    if len(numbers) > 1:
        rows.append(row(f"all {len(numbers):,}", list(numbers.values())))
    return table([*titles, "dataset"], rows)


def _notes(report: Report) -> Iterator[str]:
    yield "Text and media tokens are those of one pass over the rows that are trained on."
    if report["datasets"][0]["epoch"]:
        yield "Shares are of the tokens in the first epoch" + (", and in the run." if report["run"] else ".")
    if run := report["run"]:
        yield "The run is {iterations:,} iterations of {global_batch_size:,} {unit}.".format_map(run)
        if run["estimated"]:
            yield "Its shares and passes are estimates, from the packs of a part of it."
    elif not report["refusal"]:
        yield "For the shares and passes of a whole run, give --train-iters and --global-batch-size."
    for module, own in report["heaviest"].items():
        size = f"{own['tokens']:,} tokens" + (
            f", in iteration {own['iteration']:,}" if own["iteration"] else " at most"
        )
        yield f"In the first epoch, the heaviest micro-batch for {module} gives one rank {size}."
    yield from report["assumed"]
    if report["refusal"]:
        yield f"The run would be refused: {report['refusal']}"


def _ids(datasets: list[Report], kind: str) -> str:
    found = {own["label"]: own[kind] for own in datasets if own[kind]["count"]}
    lines = [f"{_FINDINGS[kind]}, by sample id:"] if found else []
    for label in _highest(found, "count", _ALL if len(datasets) <= _ALL else _TOP):
        own = found[label]
        ids = [str(sample_id) for sample_id in own["sample_ids"][:_IDS]]
        if "same_as" in own:
            ids = [f"{sample_id} = {other}" for sample_id, other in zip(ids, own["same_as"], strict=False)]
        more = f", and {own['count'] - _IDS:,} more; see --json" if own["count"] > _IDS else ""
        lines.append(printable(f"  {label}: {', '.join(ids)}{more}"))
    if len(found) >= len(lines) > 0:
        lines.append(f"  and in {len(found) - len(lines) + 1:,} more datasets; see --json")
    return "\n".join(lines)


def _highest(datasets: dict[str, Report], key: str, count: int) -> list[str]:
    """The labels of those with the highest values above 0."""
    labels = sorted(datasets, key=lambda label: -datasets[label][key])
    return [label for label in labels[:count] if datasets[label][key]]
