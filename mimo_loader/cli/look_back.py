"""Asks a run's saved states about its past: for `describe`, and for `preview --step`."""

import argparse
import dataclasses

from ..chat_source.source import ChatSource
from ..config import LoaderConfig
from ..config.derived import global_batch_size
from ..errors import ConfigError, StateError
from ..loader.iteration import MimoLoader, Request, restore, schedule_of, source_of
from ..loader.saved_states import BRIDGE_SUBFOLDER, read_state, saved_iterations
from ..order.dataset import GONE
from ..plan.past import Past, PastDraw
from ..plan.schedule import Schedule
from ..plan.slots import Cursor
from ..plan.state import EarlierState, upgrade
from ..sources.user_functions import SampleSeed
from .console import table, warnings_only
from .flags import Settings, read_settings
from .run_config import config_of_run

Seeded = tuple[int, SampleSeed | None]  # a sample id, and the seed of its transforms


def describe(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    config, saved = config_of_run(settings, announce=False), _saved_states(settings, args)
    source = ChatSource(dataclasses.replace(config, device="cpu"))
    titles = ["sample", "dataset", "file", "row"]
    rows = [[own, *source.locate(source.check_id(own))] for own in args.sample_ids]
    if saved:
        with warnings_only(), MimoLoader(source.config, settings.layout, 0, source=source) as loader:
            found = _past_at(loader, saved, max(saved)).iterations_of(args.sample_ids)
        titles.append(f"iterations up to {max(saved)}")
        rows = [[*row, " ".join(map(str, own)) or "none"] for row, own in zip(rows, found, strict=True)]
    print(table(titles, rows))


def samples_of_step(
    config: LoaderConfig, settings: Settings, args: argparse.Namespace
) -> tuple[ChatSource, list[Seeded], frozenset[int]]:
    """In their order. Also the numbers of the datasets whose long samples are cut."""
    if args.step < 1:
        raise ConfigError(f"--step {args.step} is not valid: iterations count from 1.")
    saved = _saved_states(settings, args)
    if config.balance or args.step > max(saved, default=0):  # else a state tells all
        for note in settings.assumed():
            print(note)
    with warnings_only(), MimoLoader(dataclasses.replace(config, device="cpu"), settings.layout, 0) as loader:
        slots = _past_with(args.step, loader, saved).slots_of(args.step)
        schedule, source = schedule_of(loader), source_of(loader)
    for own in (own for slot in slots for own in slot if not own.is_excluded):
        _check_unchanged(own, schedule, args.step)
    draws = [tuple(own.draw for own in slot) for slot in slots]
    is_whole = not len(slots) % config.micro_batch_size and all(d.sample_id != GONE for own in draws for d in own)
    if schedule.arranger and is_whole:
        slots = [slots[place] for place in schedule.arranger.order(draws)]
    samples: list[Seeded] = []
    for own in (own for slot in slots for own in slot if not own.is_excluded):
        seed = source.reader.seed(own.draw, schedule.salts)
        samples.append((own.draw.sample_id, seed and seed._replace(row=own.row)))
    return source, samples, source.planner.truncating(schedule.entries)


def _saved_states(settings: Settings, args: argparse.Namespace) -> dict[int, str]:
    """The folder of each iteration's."""
    given = args.checkpoint_dir or settings.train.get("checkpoint_dir")
    saved = {i: own for own in ([given, f"{given}/{BRIDGE_SUBFOLDER}"] if given else []) for i in saved_iterations(own)}
    if args.checkpoint_dir and not saved:
        raise ConfigError(f"{given} holds no loader state; give the folder that the run saved its checkpoints in.")
    return saved


def _past_at(loader: MimoLoader, saved: dict[int, str], iteration: int) -> Past:
    """Whatever has changed since that state, its history is as it was."""
    request = Request(accept_changes=True, iteration=iteration, looks_back=True, logs=False)
    restore(loader, read_state(saved[iteration], iteration), request)
    if (counted := schedule_of(loader).history.legs[-1].iterations(loader.consumed_samples)) != iteration:
        raise StateError(
            f"The state that was saved as iteration {iteration} has had {counted} global batches, so the run counts "
            "its iterations otherwise. Ask its loader instead, with iterations_of()."
        )
    return Past.of(schedule_of(loader))


def _past_with(step: int, loader: MimoLoader, saved: dict[int, str]) -> Past:
    """From the first state that has the step behind it; later ones may be left from a run that was given up."""
    before = max((iteration for iteration in saved if iteration < step), default=0)
    if (after := min((iteration for iteration in saved if iteration >= step), default=None)) is None:
        print(f"No saved state has iteration {step} behind it, so this config plans on from iteration {before}.")
        if before in saved:
            _past_at(loader, saved, before)
        loader.skip(step - before)
        return Past.of(schedule_of(loader))
    past = _past_at(loader, saved, after)
    if step > past.unknown:
        return past
    # An earlier release's state has the run's weights, but not its batch sizes.
    first, last = (upgrade(read_state(saved[own], own)) if own in saved else None for own in (before, after))
    start = first.start if isinstance(first, EarlierState) else Cursor(0, 0)
    if not isinstance(last, EarlierState):
        raise StateError(
            f"The saved states have no record of iteration {step}; the first that they have is {past.unknown + 1}."
        )
    if not past.reach_back(start, before):
        raise ConfigError(
            f"By the saved states, iterations {before + 1} to {after} took {last.consumed - start.consumed} samples, "
            f"which global batches of {global_batch_size(loader.config)} do not; give the config that the run had then."
        )
    return past


def _check_unchanged(own: PastDraw, schedule: Schedule, step: int) -> None:
    if not schedule.records:  # no state was restored
        return
    record = schedule.records[own.dataset]
    part = next(p for p in (*record.parts, *record.gone) if any(0 <= own.run_row - a < count for a, count in p.spans))
    if own.draw.sample_id == GONE or part.edited >= step:
        fate = "gone" if own.draw.sample_id == GONE else "edited"
        raise StateError(
            f"Iteration {step} had rows of {part.name} in {record.label}, which is {fate} since, so it cannot be "
            "shown as it was. To see it, give a copy of the data from before that change."
        )
