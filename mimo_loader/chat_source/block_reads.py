"""What one rank needs of the block cache: which datasets it has no room for, and how often others would be read."""

import math
from collections.abc import Sequence

from ..config import LoaderConfig
from ..config.derived import keeps_lanes, order_kind
from ..order.block import blocks_per_lane, share_of_buffer
from ..plan.entries import BlendEntry, shares_of
from ..sources.dataset import Dataset
from ..storage.rows import StoredRows

_TOLERABLE_READS = 3  # times over a source in an epoch
_LONGEST_WAIT = 3  # between two rows of one block, as a multiple of the usual wait


def read_by_row(
    config: LoaderConfig, datasets: Sequence[Dataset], entries: Sequence[BlendEntry], lanes: int
) -> frozenset[int]:
    """The numbers of a blend's datasets whose blocks would be dropped before their next row. The heaviest stay.

    `lanes` are those that the rank reads.
    """
    stored, room = [datasets[entry.number].stored for entry in entries], config.workers.block_cache_bytes
    if len(entries) == 1 or order_kind(config.order) != "block" or sum(own.size for own in stored) <= room:
        return frozenset()
    found, shares = set(), shares_of(entries)
    row_bytes = sum(share * own.size / own.count for share, own in zip(shares, stored, strict=True))
    heaviest_first = sorted(zip(entries, stored, shares, strict=True), key=lambda own: (own[1].reads_rows, -own[2]))
    for entry, own, share in (each for each in heaviest_first if each[1].cached and each[2]):
        blocks = lanes * _lane_blocks(config, share)
        held = min(own.size, blocks * own.size / own.stored_blocks)
        passing = _LONGEST_WAIT * blocks / share * row_bytes  # that other rows bring in meanwhile
        if own.reads_rows and held + passing > room:
            found.add(entry.number)
        else:
            room -= math.ceil(held)
    return frozenset(found)


def rereading_warnings(
    config: LoaderConfig, datasets: Sequence[Dataset], entries: Sequence[BlendEntry], dp: int
) -> list[str]:
    """Of a new run. `dp` is that of the module that reads the media."""
    kind, cache = order_kind(config.order), config.workers.block_cache_bytes
    by_row = read_by_row(config, datasets, entries, config.micro_batch_size // (dp if config.scalable_dp else 1))
    mixes_lanes = (config.balance or config.packing == "full") and not keeps_lanes(config)
    readers = dp if kind != "block" or mixes_lanes or not config.scalable_dp else 1  # of each block
    cached = [(own, share) for own, share in zip(datasets, shares_of(entries), strict=True) if own.stored.cached]
    needs = [_live_bytes(config, own.stored, share, readers / dp) for own, share in cached]
    more_cache = f"raise WorkerConfig's block_cache_bytes to {sum(needs) * 3 // 2:,}"
    if kind == "single" or sum(own.stored.size for own, _ in cached) <= cache:
        return []

    messages = []
    if by_row:
        messages.append(
            f"The block cache has no room for {len(by_row)} of the datasets, so their rows are read one by one. If "
            f"reading is slow, {more_cache}."
        )
    unread = {datasets[number] for number in by_row}
    needed = sum(need for need, (own, _) in zip(needs, cached, strict=True) if own not in unread)
    if kind != "block" or mixes_lanes:
        fix = "set shuffle='block'" if kind != "block" else "leave keep_lanes unset for a new run"
        fix += f", or {more_cache}" if needed > cache else ""
    else:
        fix = f"{more_cache} or lower buffer_blocks" if needed > cache else "leave block_size unset"
    for dataset in (own for own, share in cached if share and own not in unread):
        stored = dataset.stored
        missed = stored.count / stored.stored_blocks * (1 - cache / needed)  # each miss reads a block for one row
        # A block_size below the stored one comes back to a stored block, which the cache may have dropped by then.
        visits = len(stored.block_starts()) / stored.stored_blocks * (1 - cache / stored.size) if kind == "block" else 0
        if (times := max(readers, missed, round(visits))) > _TOLERABLE_READS:
            messages.append(f"These settings read {dataset.name} about {times:,.0f} times over in each epoch; {fix}.")
    return messages[:3]


def _lane_blocks(config: LoaderConfig, share: float) -> int:
    return share_of_buffer(blocks_per_lane(config.order.buffer_blocks, config.micro_batch_size), share)


def _live_bytes(config: LoaderConfig, stored: StoredRows, share: float, of_lanes: float) -> int:
    """Of the blocks that one rank draws from at a time, if it reads such a part of the lanes."""
    if order_kind(config.order) != "block":
        return stored.size
    blocks = config.micro_batch_size * of_lanes * _lane_blocks(config, share)
    if config.packing == "full" and not keeps_lanes(config):  # its window, and the next one that is read ahead
        blocks += 2 * config.pack_window * share * stored.stored_blocks / stored.count
    return math.ceil(min(1, blocks / stored.stored_blocks) * stored.size)
