"""Draw a layout's ranks, groups, fields and routes, or with --gpus suggest layouts for a model."""

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import Any

from ..config import LoaderConfig
from ..layout import LANGUAGE, Layout, Role, check_micro_batch, colocated_pairs, encoders, routes
from ..sampler import CanonicalGroupBatchSampler
from .console import span, table
from .flags import read_settings


def run(args: argparse.Namespace) -> None:
    if args.gpus is not None or args.hf_model:
        from . import suggest  # which imports torch

        suggest.run(args)
        return
    settings = read_settings(args)
    plan = describe(settings.config, settings.layout, args.num_samples)
    print(json.dumps(plan, indent=1) if args.json else draw(plan, settings.layout))


def describe(config: LoaderConfig, layout: Layout, num_samples: int) -> dict[str, Any]:
    dp_sizes = [module.dp for module in layout.modules.values()]
    check_micro_batch(config.micro_batch_size, dp_sizes)
    # One rank that holds the whole micro-batch changes neither the grid nor the order.
    sampler = CanonicalGroupBatchSampler(num_samples, config.micro_batch_size, [*dp_sizes, 1], 1, 0, config.order)
    ids, window = next(iter(sampler)), config.micro_batch_size // layout.grid_size
    roles = [role for rank in range(layout.world_size) for role in layout.roles(rank)]
    if layout.colocated:
        roles.sort(key=lambda role: list(layout.modules).index(role.module))
    ranks = [
        {
            **{name: getattr(role, name) for name in ("rank", "module", "tp_rank", "cp_rank", "dp_rank", "pp_rank")},
            "groups": list(role.groups),
            "fields": list(role.fields(packed=config.packing != "none", mtp=config.mtp)),
            "sample_ids": ids[role.groups.start * window : role.groups.stop * window] if role.reads_text else [],
        }
        for role in roles
    ]
    bridges = [route for name in encoders(layout) for route in _routes(layout, roles, name)]
    sizes = {"world_size": layout.world_size, "grid_size": layout.grid_size, "num_samples": num_samples}
    return {**sizes, "micro_batch_size": len(ids), "sample_ids": ids, "ranks": ranks, "routes": bridges}


def _routes(layout: Layout, roles: list[Role], name: str) -> Iterator[dict[str, Any]]:
    encoder, language = ([role for role in roles if role.module == own] for own in (name, LANGUAGE))
    senders, receivers = _replicas(encoder), _replicas(language)
    if layout.colocated:
        pairs = sorted(colocated_pairs(senders, receivers))
    else:  # as Megatron's bridge picks them: a replica's last rank sends, and its first receives
        pairs = [(senders[source][-1], receivers[target][0]) for source, target in routes(len(senders), len(receivers))]
    sent, received = ({role.rank: role.groups for role in own} for own in (encoder, language))
    for sender, receiver in pairs:
        shared = [group for group in sent[sender] if group in received[receiver]]
        yield {"module": name, "from_rank": sender, "to_rank": receiver, "groups": shared}


def _replicas(roles: list[Role]) -> list[list[int]]:
    """A module's ranks, by DP rank."""
    ranks: dict[int, list[int]] = {}
    for role in roles:
        ranks.setdefault(role.dp_rank, []).append(role.rank)
    return [ranks[dp_rank] for dp_rank in sorted(ranks)]


def draw(plan: dict[str, Any], layout: Layout) -> str:
    grid, size = plan["grid_size"], plan["micro_batch_size"]
    sharing = ", each of which runs every module" if layout.colocated else ""
    parts = [
        f"{plan['world_size']} ranks{sharing}; a micro-batch of {size} is {grid} groups of {size // grid}.",
        *([picture(layout)] if grid <= 24 else []),
        table(
            ["ranks", "module", "dp", "pp", "groups", f"first ids of {plan['num_samples']}", "fields"],
            _rank_rows(plan["ranks"]),
        ),
    ]
    if plan["routes"]:
        rows = ([r["module"], f"{r['from_rank']} -> {r['to_rank']}", span(r["groups"])] for r in plan["routes"])
        parts.append(table(["bridge", "ranks", "groups"], rows))
    return "\n\n".join(parts)


def picture(layout: Layout) -> str:
    """Each module's DP ranks, over the groups that they own."""
    cell, label = 7, max(map(len, layout.modules)) + 2
    lines = ["group".ljust(label) + "".join(f"|{group:^{cell}}" for group in range(layout.grid_size)) + "|"]
    for name, module in layout.modules.items():
        width = (cell + 1) * layout.grid_size // module.dp - 1
        lines.append(name.ljust(label) + "".join(f"|{f' dp {dp} ':-^{width}}" for dp in range(module.dp)) + "|")
    return "\n".join(lines)


def _rank_rows(ranks: list[dict[str, Any]]) -> list[list[Any]]:
    """One row for each set of TP and CP peers, which hold identical batches."""
    rows = []
    for key, group in itertools.groupby(ranks, lambda rank: (rank["module"], rank["dp_rank"], rank["pp_rank"])):
        peers = list(group)
        first = peers[0]
        ids = " ".join(map(str, first["sample_ids"][:6])) + (" ..." if first["sample_ids"][6:] else "")
        fields = " ".join(first["fields"]) or "none"
        rows.append([span([peer["rank"] for peer in peers]), *key, span(first["groups"]), ids, fields])
    return rows
