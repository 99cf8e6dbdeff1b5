"""Carries a run's order over to changed data, and refuses the changes that would do harm even if they are meant."""

from collections.abc import Sequence

import numpy as np

from ..config import order_kind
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
        was_drawn = number < len(segment.weights) and (segment.weights[number] or segment.counts_idle)
        if new is None:
            orders.append(DatasetOrder(order.passes, order.numbering, own))
            rest += order.epoch_length if number >= len(segment.weights) else 0
            continue
        revision = order.passes.revised(own, new, blocks_of(stream.entries[number], order.numbering), single)
        passes = stream.passes(number, [revision], order.passes)
        orders.append(DatasetOrder(passes, order.numbering, Served()))
        if was_drawn:  # the epoch grows or shrinks as its pass does, so that a lone dataset's stay one and the same
            ends = [each.start_of(revision.first_pass + len(revision.remaining)) for each in (order.passes, passes)]
            later = max(0, (ends[0] - own.total - (stop - position)) // (order.epoch_length or 1))
            rest += ends[1] - ends[0] - later * (passes.order.epoch_length - order.epoch_length)
    first = Segment(
        position, epoch, 0, stream.weights(position, orders), [own.total for own in served], segment.counts_idle
    )
    length = epoch_length(orders, first)
    first = first._replace(epoch=epoch + (rest <= 0), epoch_start=position - (-rest) % length)
    return stream.weighted_from(position, Blend(orders, [first]))


def new_rows(entry: BlendEntry | None, followed: Followed, passes: Passes) -> RowSet | None:
    """None if the dataset goes on with the rows that it has."""
    if not followed.changes:
        return None
    rows = rows_of(entry, followed.numbering, followed.size)
    return None if rows.bits == passes.rows.bits else rows


def crossing_ids(entry: BlendEntry, saved: DatasetRecord, followed: Followed, passes: Passes) -> list[int]:
    """The rows that are on the other side of the holdout than they once were."""
    if followed.has_replaced and (saved.holdout != entry.holdout or saved.holdout.endswith(BY_ROW_NUMBER)):
        raise StateError(
            f"Files of {entry.label} are rewritten or replaced, and its holdout is drawn by rows' numbers or has "
            "changed too, so their rows would change sides. Restore the files, or start a new run."
        )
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
            f"{len(missing):,} rows would move across the holdout, since what decides their side has changed. Undo "
            f"that, or add their ids to exclude_samples, which keeps them out of both sides: {_listed(missing)}."
        )


def check_excluded(
    saved: Sequence[int],
    given: Sequence[int],
    then: Sequence[Numbering],
    now: Sequence[Numbering],
    crossing: Sequence[int],
) -> None:
    """Sample ids count through the data, so they shift when it changes."""
    ids, rows = np.array([*saved, *given], np.int64), sum(len(own.ids) for own in then)
    moved = dict(zip(ids.tolist(), np.where(ids < rows, translated(ids, then, now), ids).tolist(), strict=True))
    certain = {*crossing, *(moved[own] for own in saved)}
    unclear = [own for own in given if moved[own] != own and own not in certain]
    if unclear or {moved[own] for own in {*saved} & {*given}} - {*given, GONE}:
        same = sorted({*(moved[own] for own in saved), *crossing} - {GONE})
        raise StateError(
            "The data or the blend's order has changed, so exclude_samples may now name other rows. To leave out the "
            f"same rows as before, set it to {_listed(same)}. Add further ids at a later resume."
        )


def _listed(ids: Sequence[int]) -> str:
    return f"{list(ids[:_LISTED])}" + (f" and {len(ids) - _LISTED:,} more" if ids[_LISTED:] else "")
