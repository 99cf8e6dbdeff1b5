"""`plan` shows the data's size and first micro-batch, and a layout's ranks, groups, fields and routes."""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..config import LoaderConfig
from ..config.derived import datasets_of
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout, Role, check_micro_batch, colocated_pairs, dp_sizes, encoders, routes
from ..sampler import CanonicalGroupBatchSampler
from .console import span, table
from .flags import Settings, read_settings

SlotIds = Sequence[Sequence[int]]  # the sample ids in each slot


def run(args: argparse.Namespace) -> None:
    if args.gpus is not None or args.hf_model:
        from . import suggest  # which imports torch

        suggest.run(args)
        return
    settings = read_settings(args)
    plan = _report(settings, args.num_samples)
    print(json.dumps(plan, indent=1) if args.json else as_text(plan, settings.layout))


def _report(settings: Settings, num_samples: int | None) -> dict[str, Any]:
    """What was not given, be it data or a layout, is None or empty."""
    config, layout, assumed = settings.config, settings.layout, settings.assumed()
    check_micro_batch(config.micro_batch_size, dp_sizes(layout))
    slots: SlotIds | None = None
    sizes = {"num_samples": num_samples, "epoch_samples": None, "datasets": None}
    if any(own.path or own.name for own in datasets_of(config)):
        if num_samples is not None:
            raise ConfigError(f"--num-samples {num_samples} stands for data, and the config names some; leave it out.")
        from .first_batch import first_batch  # which imports torch

        slots, found = first_batch(settings)
        sizes |= found
    elif num_samples is not None:
        # One rank that holds the whole micro-batch changes neither the grid nor the order.
        with_one = [*dp_sizes(layout), 1]
        sampler = CanonicalGroupBatchSampler(num_samples, config.micro_batch_size, with_one, 1, 0, config.order)
        slots = [[sample_id] for sample_id in next(iter(sampler))]
        assumed.append(f"The ids are those of one dataset of {num_samples:,} samples, before any packing or balancing.")
    no_ranks: dict[str, Any] = {"world_size": None, "grid_size": None, "ranks": [], "routes": []}
    return {
        **(_ranks(config, layout, slots) if "layout" in settings.given else no_ranks),
        **sizes,
        "micro_batch_size": config.micro_batch_size,
        "sample_ids": None if slots is None else list(itertools.chain(*slots)),
        "slots": slots,
        "assumed": assumed,
    }


def _ranks(config: LoaderConfig, layout: Layout, slots: SlotIds | None) -> dict[str, Any]:
    def ids(role: Role) -> list[int] | None:
        if slots is None:
            return None
        window = config.micro_batch_size // layout.grid_size
        own = slots[role.groups.start * window : role.groups.stop * window] if role.reads_text else []
        return list(itertools.chain(*own))

    roles = [role for rank in range(layout.world_size) for role in layout.roles(rank)]
    if layout.colocated:
        roles.sort(key=lambda role: list(layout.modules).index(role.module))
    ranks = [
        {
            **{name: getattr(role, name) for name in ("rank", "module", "tp_rank", "cp_rank", "dp_rank", "pp_rank")},
            "groups": list(role.groups),
            "fields": list(role.fields(packed=config.packing != "none", mtp=config.mtp)),
            "sample_ids": ids(role),
        }
        for role in roles
    ]
    bridges = [route for name in encoders(layout) for route in _routes(layout, roles, name)]
    return {"world_size": layout.world_size, "grid_size": layout.grid_size, "ranks": ranks, "routes": bridges}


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


def as_text(plan: dict[str, Any], layout: Layout) -> str:
    no_layout = "No layout is given, so no ranks are shown. Give one with --component, as in language=dp=2."
    parts = _layout_parts(plan, layout) if plan["ranks"] else [no_layout]
    return "\n\n".join([*parts, "\n".join([*_data_lines(plan), *plan["assumed"]])])


def _data_lines(plan: dict[str, Any]) -> Iterator[str]:
    if plan["slots"] is None:
        yield "No data is named, so no sample ids are shown. Name it with --dataset-path or --config."
        return
    if plan["datasets"]:
        blend = f" in {plan['datasets']} datasets" if plan["datasets"] > 1 else ""
        yield f"The data has {plan['num_samples']:,} rows{blend}, and the first epoch draws {plan['epoch_samples']:,}."
    slots = ["+".join(map(str, slot)) or "empty" for slot in plan["slots"]]
    yield f"The sample ids in the first micro-batch's {len(slots)} slots: {_some(slots, 24)}"


def _layout_parts(plan: dict[str, Any], layout: Layout) -> list[str]:
    grid, size = plan["grid_size"], plan["micro_batch_size"]
    sharing = ", each of which runs every module" if layout.colocated else ""
    ids = [] if plan["slots"] is None else ["first ids"]
    parts = [
        f"{plan['world_size']} ranks{sharing}; a micro-batch of {size} is {grid} groups of {size // grid}.",
        *([picture(layout)] if grid <= 24 else []),
        table(["ranks", "module", "dp", "pp", "groups", *ids, "fields"], _rank_rows(plan["ranks"])),
    ]
    if plan["routes"]:
        rows = ([r["module"], f"{r['from_rank']} -> {r['to_rank']}", span(r["groups"])] for r in plan["routes"])
        parts.append(table(["bridge", "ranks", "groups"], rows))
    return parts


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
        ids = [] if first["sample_ids"] is None else [_some(first["sample_ids"], 6)]
        fields = " ".join(first["fields"]) or "none"
        rows.append([span([peer["rank"] for peer in peers]), *key, span(first["groups"]), *ids, fields])
    return rows


def _some(items: Sequence[object], count: int) -> str:
    return " ".join(map(str, items[:count])) + (" ..." if items[count:] else "")
