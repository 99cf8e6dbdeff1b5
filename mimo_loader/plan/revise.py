"""Carries a run's order over to changed data, and refuses the changes that would do harm even if they are meant."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ..config.derived import order_kind
from ..errors import StateError
from ..order.bits import RowSet, Served, all_below, to_numbers
from ..order.blend import Blend, Segment, epoch_length
from ..order.dataset import GONE, DatasetOrder, Numbering, Passes
from .changes import DatasetRecord, Followed
from .entries import BY_ROW_NUMBER, BlendEntry
from .history import Mark, Stream, blocks_of, rows_of
from .past import translated

_LISTED = 1000  # sample ids in a message


def planned_anew(stream: Stream, before: Blend, mark: Mark, rows: Sequence[RowSet | None]) -> Blend:
    """A blend of all that a mark has not served, in which a dataset has its new `rows`, if any.

    Its first position is the count of samples that have been served, and each dataset goes on from its own draws.
    """
    served, position = before.served_by(mark.positions), mark.positions.total
    single, segment = order_kind(stream.config.order) == "single", before.segment_at(mark.start.position)
    epoch, _, stop = (0, 0, before.epoch_start(1)) if single else before.epoch_at(mark.start.position)
    orders, rest = [], stop - position  # of the epoch
    for number, (order, own, new) in enumerate(zip(before.datasets, served, rows, strict=True)):
        if new is None:
            orders.append(DatasetOrder(order.passes, order.numbering, own))
            continue
        revision = order.passes.revised(own, new, blocks_of(stream.entries[number], order.numbering), single)
        passes = stream.passes(number, [revision], order.passes)
        orders.append(DatasetOrder(passes, order.numbering, Served()))
        if number < len(segment.weights) and (segment.weights[number] or segment.counts_idle):
            # The epoch grows or shrinks as its pass does, so that a lone dataset's stay one and the same.
            ends = [each.start_of(revision.first_pass + len(revision.remaining)) for each in (order.passes, passes)]
            before_rows, growth = order.epoch_length or 1, passes.order.epoch_length - order.epoch_length
            if segment.length:  # under `repeats`, it has further passes, or only a part of this one
                rest += ends[1] - ends[0] + (before.drawn(stop)[number] - ends[0]) * growth // before_rows
            else:
                rest += ends[1] - ends[0] - max(0, (ends[0] - own.total - (stop - position)) // before_rows) * growth
    weights, length = stream.weights(position, orders)
    for joining in range(len(segment.weights), len(orders)):
        rest += int(weights[joining]) if length else orders[joining].epoch_length
    first = Segment(position, epoch, 0, weights, [own.total for own in served], segment.counts_idle, length)
    length = epoch_length(orders, first)
    first = first._replace(epoch=epoch + (rest <= 0), epoch_start=position - (-rest) % length)
    return stream.weighted_from(position, stream.blend(orders, [first]))


def new_rows(entry: BlendEntry | None, followed: Followed, passes: Passes) -> RowSet | None:
    """None if the dataset goes on with the rows that it has."""
    if not followed.changes:
        return None
    rows = rows_of(entry, followed.numbering, followed.size)
    return None if rows.bits == passes.rows.bits else rows


def check_sides(saved: Sequence[DatasetRecord], today: Sequence[DatasetRecord], changed: Sequence[bool]) -> None:
    """Refuses the changes under which nothing can tell whether rows stay on their side of a holdout."""
    gone = {part.digest: own for own in today for part in own.gone if part.digest}
    for then, now, is_changed in itertools.zip_longest(saved, today, changed):
        had, has = ([own.digest for own in record.parts] if record else [] for record in (then, now))
        if then and not is_changed:
            continue
        sources = [gone[digest] for digest in {*has}.difference(had) if digest in gone]
        for before in [then, *sources] if then and has and has != had else sources:
            if before.holdout != now.holdout:
                raise StateError(
                    f"Rows that had the holdout {before.holdout or None} in {before.label} have {now.holdout or None} "
                    f"in {now.label}, so they would change sides. Give them the holdout that they had."
                )
            if now.holdout.endswith(BY_ROW_NUMBER):
                raise StateError(
                    f"The rows of {now.label} have changed, and holdout_by={BY_ROW_NUMBER!r} goes by their places, so "
                    "they could change sides. Restore them, and give any new rows as another dataset of a blend."
                )


def crossing_ids(entry: BlendEntry, saved: DatasetRecord, followed: Followed, passes: Passes) -> list[int]:
    """The rows that are on the other side of the holdout than they once were."""
    if not followed.record.held_out:
        return []
    trained, absent = 0, 0
    for revision in passes.revisions:
        absent ^= revision.flipped
        trained |= all_below(revision.size) & ~absent
    numbering = followed.numbering
    held_out = 0 if entry.held_out is None else numbering.bits(entry.held_out)
    crossing = (trained & held_out) | (saved.held_out & numbering.bits(entry.usable))
    return sorted(numbering.sample_ids(to_numbers(crossing)).tolist())


def check_holdout(crossing: Sequence[int], excluded: Sequence[int]) -> None:
    if missing := sorted({*crossing} - {*excluded}):
        raise StateError(
            "Rows would move across the holdout, since they are edited or in other places, or the holdout has other "
            "settings. Undo that, or add their ids to exclude_samples, which keeps them out of both sides: "
            f"{_listed(missing)}."
        )


def check_excluded(
    saved: Sequence[int],
    given: Sequence[int],
    numberings: tuple[Sequence[Numbering], Sequence[Numbering]],
    is_same: Mapping[int, bool],
) -> None:
    """Sample ids count through the data, so they shift when it changes. `numberings` are those of then and of now.

    `is_same` has the ids of which more is known: whether each names a row that is known to need leaving out.
    """
    ids, rows = np.array([*saved, *given], np.int64), sum(len(own.ids) for own in numberings[0])
    moved = dict(zip(ids.tolist(), np.where(ids < rows, translated(ids, *numberings), ids).tolist(), strict=True))
    before, followed = {*saved}, {moved[own] for own in saved}
    certain = {own for own in given if is_same.get(own, own in followed)}
    unclear = [own for own in given if own not in certain and (moved[own] != own or own in before)]
    if unclear or {moved[own] for own in before & {*given} if own not in is_same} - {*given, GONE}:
        lost = sorted(own for own in saved if moved[own] == GONE or is_same.get(moved[own]) is False)
        same = sorted({moved[own] for own in before.difference(lost)} | {own for own in certain if own in is_same})
        lost = [own for own in lost if not is_same.get(own)]
        more = f" The rows that were {_listed(lost)} are gone or changed; if they still exist, add their new ids."
        raise StateError(
            "The data or the blend's order has changed, so exclude_samples may now name other rows. To leave out the "
            f"same rows as before, set it to {_listed(same)}.{more * bool(lost)} Add other ids at a later resume."
        )


def _listed(ids: Sequence[int]) -> str:
    return f"{list(ids[:_LISTED])}" + (f" and {len(ids) - _LISTED:,} more" if ids[_LISTED:] else "")
