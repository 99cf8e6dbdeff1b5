"""Asks a run's saved states about its past: for `describe`, and for `preview --step`."""

import argparse
import dataclasses
from typing import NamedTuple

from ..chat_source.source import ChatSource
from ..config import LoaderConfig
from ..config.derived import global_batch_size
from ..errors import ConfigError, StateError
from ..loader.internals import Request, restore, schedule_of, source_of
from ..loader.iteration import MimoLoader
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


class _Change(NamedTuple):
    """Where a row was, in a file that is no longer as it was."""

    dataset: str
    file: str
    row: int
    fate: str


def describe(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    config, titles = config_of_run(settings, announce=False), ["sample", "dataset", "file", "row"]
    saved = _saved_states(settings, args)
    if args.step is not None:
        source, schedule, draws = _draws_of_step(config, settings, args.step, saved)
        unchanged = "the same" if args.step <= max(saved, default=0) else "unknown"
        rows = [_row_of(own, source, _change_since(args.step, own, schedule), unchanged) for own in draws]
        print(table([*titles, "file since then"], rows))
        return
    source = ChatSource(dataclasses.replace(config, device="cpu"))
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
    source, schedule, draws = _draws_of_step(config, settings, args.step, _saved_states(settings, args))
    samples: list[Seeded] = []
    for own in draws:
        if change := _change_since(args.step, own, schedule):
            raise StateError(
                f"Iteration {args.step} had rows of {change.file} in {change.dataset}, which is {change.fate} since, "
                f"so it cannot be shown as it was. List the rows with `mimo-loader describe --step {args.step}`, or "
                "give a copy of the data from then. For an edited file, the saved state must be from before the edit."
            )
        seed = source.reader.seed(own.draw, schedule.salts)
        samples.append((own.draw.sample_id, seed and seed._replace(row=own.row)))
    return source, samples, source.planner.truncating(schedule.entries)


def _draws_of_step(
    config: LoaderConfig, settings: Settings, step: int, saved: dict[int, str]
) -> tuple[ChatSource, Schedule, list[PastDraw]]:
    if step < 1:
        raise ConfigError(f"--step {step} is not valid: iterations count from 1.")
    if config.balance or step > max(saved, default=0):  # else a state tells all
        for note in settings.assumed():
            print(note)
    with warnings_only(), MimoLoader(dataclasses.replace(config, device="cpu"), settings.layout, 0) as loader:
        past = _past_with(step, loader, saved)
        slots, schedule, source = past.slots_of(step), schedule_of(loader), source_of(loader)
    if past.unknown < step <= max(saved, default=0) and not past.has_trained(step):
        print(f"Iteration {step} was skipped; these are the samples that it passed over.")
    draws = [tuple(own.draw for own in slot) for slot in slots]
    is_whole = not len(slots) % config.micro_batch_size and all(d.sample_id != GONE for own in draws for d in own)
    if schedule.arranger and is_whole:
        slots = [slots[place] for place in schedule.arranger.order(draws)]
    return source, schedule, [own for slot in slots for own in slot if not own.is_excluded]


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
        print(
            f"No saved state has iteration {step} behind it, so this config plans on from iteration {before}. If the "
            "run has passed it, the config and the data must be as they were then."
        )
        if before in saved:
            _check_batch_size(loader.config, saved[before], before)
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


def _check_batch_size(config: LoaderConfig, folder: str, iteration: int) -> None:
    """A run may have had its size from a flag or a checkpoint, which the config does not show."""
    state = upgrade(read_state(folder, iteration))
    if config.global_batch_size is None and not isinstance(state, EarlierState):
        size = state.history.legs[-1].batch_size
        if size != global_batch_size(config):
            raise ConfigError(
                f"The run had a global batch size of {size} at iteration {iteration}, and the config gives none; pass "
                f"--global-batch-size {size}, or the size that it has had since."
            )


def _row_of(own: PastDraw, source: ChatSource, change: _Change | None, unchanged: str) -> list[object]:
    sample_id = own.draw.sample_id
    if change and sample_id == GONE:
        return ["none", *change]
    return [sample_id, *source.locate(sample_id), change.fate if change else unchanged]


def _change_since(step: int, own: PastDraw, schedule: Schedule) -> _Change | None:
    if not schedule.records:  # no state was restored
        return None
    record = schedule.records[own.dataset]
    part = next(p for p in (*record.parts, *record.gone) if any(0 <= own.run_row - a < count for a, count in p.spans))
    if own.draw.sample_id != GONE and part.edited < step:
        return None
    row = sum(min(count, own.run_row - start) for start, count in part.spans if start <= own.run_row)
    return _Change(record.label, part.name, row, "gone or rewritten" if own.draw.sample_id == GONE else "edited")
