"""Play every rank of a launch on this machine, check their alignment, and report what each role costs."""

import argparse
import dataclasses
import itertools
import json
import logging
import math
import statistics
from collections import Counter, defaultdict
from typing import Any

import torch
from tqdm import tqdm

from ..config import LoaderConfig
from ..config.derived import global_batch_size, micro_batches
from ..errors import ConfigError
from ..layout import Layout
from ..loader.guard import misalignment
from ..loader.internals import claims_of, schedule_of
from ..loader.iteration import MimoLoader
from ..plan.arrange import Arranger
from ..plan.schedule import Schedule
from ..plan.slots import Cursor
from ..plan.workload import Slots, Workload
from .console import table
from .flags import read_settings
from .run_config import config_of_run

logger = logging.getLogger("mimo_loader")


def run(args: argparse.Namespace) -> None:
    if args.steps < 1 or not args.step_time > 0:
        raise ConfigError(f"--steps {args.steps} and --step-time {args.step_time} must both be above 0.")
    settings = read_settings(args)
    assumed = settings.assumed()
    if "layout" not in settings.given:
        assumed.append("No layout is given, so one rank does all the work. Give yours with --component.")
    for note in assumed:  # first, since they may explain an error
        logger.info("%s", note)
    report = play(config_of_run(settings), settings.layout, args.steps, args.step_time) | {"assumed": assumed}
    print(json.dumps(report, indent=1) if args.json else as_text(report))


def play(config: LoaderConfig, layout: Layout, steps: int, step_time: float) -> dict[str, Any]:
    # Inline and on one thread, so that the seconds are those of one worker.
    torch.set_num_threads(1)
    workers = dataclasses.replace(config.workers, num_workers=0, service=None, pool=None)
    inline = dataclasses.replace(config, workers=workers)
    claims, by_role = {}, defaultdict(list)
    for rank in tqdm(range(layout.world_size), unit="rank", disable=None, leave=False):
        with MimoLoader(inline, layout, rank) as loader:
            schedule = schedule_of(loader)
            for _ in itertools.islice(loader.stream(), steps * micro_batches(config)):
                pass
            claims[rank] = claims_of(loader)
            modules = "+".join(role.module for role in layout.roles(rank))
            by_role[modules, loader.role.pp_rank].append(loader.stats())
    if error := misalignment(claims):
        raise error
    played = next(iter(by_role.values()))[0]["batches"] // micro_batches(config)
    roles = [
        {"module": module, "pp_rank": stage, **_cost(stats, step_time * played)}
        for (module, stage), stats in by_role.items()
    ]
    sizes = {"world_size": layout.world_size, "steps": played, "step_time": step_time}
    return {"aligned": True, **sizes, "roles": roles, "step_ratios": _step_ratios(schedule, played)}


def _step_ratios(schedule: Schedule, steps: int) -> dict[str, float] | None:
    """Simulated step time over the time with no idling. Only an index tells what the samples cost."""
    if schedule.stream.costs is None:
        return None
    workload = Workload(schedule.config, schedule.stream.costs, schedule.entries)
    arranger, slots, size = Arranger(workload), schedule.slots, global_batch_size(schedule.config)
    plain = [slots.take(slots.advance(Cursor(0, 0), number * size), size) for number in range(steps)]
    balanced = [[batch[place] for place in arranger.order(batch)] for batch in plain]
    orders = {"unbalanced": plain, "balanced": balanced}
    return {name: statistics.fmean(workload.step_ratio(Slots.of(b)) for b in own) for name, own in orders.items()}


def _cost(stats: list[dict[str, Any]], seconds_allowed: float) -> dict[str, Any]:
    samples = max(1, sum(each["samples"] for each in stats))
    stages = {stage: 1e3 * sum(each["seconds"][stage] for each in stats) / samples for stage in stats[0]["seconds"]}
    busiest = max(sum(each["seconds"].values()) for each in stats)
    return {
        "ranks": len(stats),
        "ms_per_sample": sum(stages.values()),
        "ms_by_stage": stages,
        "bytes_per_sample": sum(each["bytes_read"] for each in stats) // samples,
        **{name: sum(each[name] for each in stats) for name in (*_decoded(stats[0]), "truncated")},
        "token_fill": sum(each["token_fill"] for each in stats) / len(stats),
        "skips": dict(sum((Counter(each["skips"]) for each in stats), Counter())),
        "workers_needed": math.ceil(busiest / seconds_allowed),
    }


def _decoded(counts: dict[str, Any]) -> list[str]:
    """The names of each modality's count of decoded items."""
    return [name for name in counts if name.endswith("_decoded")]


def as_text(report: dict[str, Any]) -> str:
    def row(role: dict[str, Any]) -> list[Any]:
        stages, total = sorted(role["ms_by_stage"].items(), key=lambda item: -item[1]), role["ms_per_sample"]
        return [
            f"{role['module']} pp {role['pp_rank']}",
            role["ranks"],
            f"{total:.2f}",
            ", ".join(f"{stage} {ms / total:.0%}" for stage, ms in stages[:3] if ms),
            sum(role[name] for name in _decoded(role)),
            f"{role['token_fill']:.0%}",
            f"{role['truncated']}, {sum(role['skips'].values())}",
            role["workers_needed"],
        ]

    header = ["role", "ranks", "ms a sample", "mostly", "media decoded", "token fill", "cut, skipped", "workers"]
    ranks = report["world_size"]
    outcome = f"All {ranks} ranks hold the same samples over" if ranks > 1 else "One rank has played"
    timing = "With --balance, it also simulates the step's time. That builds the index."
    if ratios := report["step_ratios"]:
        timing = (
            "In simulation, a step takes {balanced:.2f} times as long as with no idling or padding if it is balanced, "
            "and {unbalanced:.2f} times if not."
        ).format_map(ratios)
    return (
        f"{outcome} {report['steps']} steps.\n\n"
        f"{table(header, map(row, report['roles']))}\n\n"
        f"The last column is how many workers a rank needs to keep up with steps of {report['step_time']:g} s.\n"
        f"{timing}"
    )
