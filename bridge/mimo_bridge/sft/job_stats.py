"""All ranks' loader stats as those of one job, in which each sample counts once."""

from collections.abc import Sequence
from typing import Any

from mimo_loader import MimoLoader
from mimo_loader.batch.shares import routes_of
from mimo_loader.layout import LANGUAGE, leads
from mimo_loader.models.processor import load_processor


def job_stats(loader: MimoLoader, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Flat, and since the launch."""
    layout, modules = loader.layout, routes_of(loader.config, loader.layout, load_processor(loader.config))
    leaders: dict[str, list[dict[str, Any]]] = {name: [] for name in layout.modules}
    for rank, stats in enumerate(by_rank):
        for role in filter(leads, layout.roles(rank)):
            leaders[role.module].append(stats)

    def total(name: str, ranks: Sequence[dict[str, Any]]) -> Any:
        return sum(stats[name] for stats in ranks)

    text = leaders[LANGUAGE]
    counts = ("samples", "tokens", "supervised_tokens", "truncated", "dropped", *modules)
    job = {name: total(name, text) for name in counts}
    job |= {
        name: total(name, by_rank) for name in ("bytes_read", "worker_restarts", *(f"{m}_decoded" for m in modules))
    }
    # Every module sees a sample that is skipped, and only its own encoder sees media that cannot be decoded.
    job["skips"] = sum(sum(stats["skips"].values()) for stats in text)
    for name, module in modules.items():
        job["skips"] += total(f"{name}_blank", leaders[module]) - total(f"{name}_blank", text)
    job["token_fill"] = total("token_fill", text) / len(text)
    for name, ranks in leaders.items():
        job[f"waiting_seconds/{name}"] = max(stats["waiting_seconds"] for stats in ranks)
    if len(text[0]["datasets"]) > 1:
        for label in text[0]["datasets"]:
            job[f"samples/{label}"] = sum(stats["datasets"][label]["samples"] for stats in text)
    return job
