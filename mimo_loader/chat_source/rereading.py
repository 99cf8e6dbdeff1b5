"""Estimates how often an epoch reads a dataset whose rows come in blocks, to warn of settings that thrash."""

import math
from typing import NamedTuple

from ..config import LoaderConfig, datasets_of, keeps_lanes, order_kind, packs_in_lanes
from ..order import Origin
from ..sources.dataset import Dataset
from ..storage.rows import StoredRows

_TOLERABLE_READS = 3  # times over a source in an epoch


class _Demand(NamedTuple):
    live_blocks: int  # that one rank draws from at a time
    readers: int  # ranks, or visits of one rank, that draw from each block


def rereading_warning(config: LoaderConfig, dataset: Dataset, origin: Origin, dp: int) -> str | None:
    """`dp` is that of the module that reads the media."""
    stored, kind, cache = dataset.stored, order_kind(config.order), config.workers.block_cache_bytes
    if not stored.cached or kind == "single":
        return None
    size, blocks = sum(shard.stored_bytes() for shard in stored.shards), stored.stored_blocks
    # Under a full shuffle, every rank draws from every block all the time.
    demand = _under_block_order(config, stored, size, origin, dp) if kind == "block" else _Demand(blocks, dp)

    needed = math.ceil(demand.live_blocks * size / blocks)
    miss_rate = 1 - cache / needed  # each miss reads a whole block for one row
    times = max(demand.readers, stored.count / blocks * miss_rate)
    if times <= _TOLERABLE_READS or max(needed, size) <= cache:
        return None

    more_cache = f"raise WorkerConfig's block_cache_bytes to {needed * 3 // 2:,}"
    if kind != "block":
        fix = f"set shuffle='block', or {more_cache}" if needed > cache else "set shuffle='block'"
    elif (config.balance or config.packing == "full") and not keeps_lanes(config):
        fix = "set OrderConfig's keep_lanes=True for a new run" + (f", or {more_cache}" if needed > cache else "")
    elif needed > cache:
        fix = f"{more_cache} or lower buffer_blocks"
    else:
        fix = "keep samples in their lanes (no block_size, blend or change of micro-batch size)"
    return f"These settings read {dataset.name} about {times:,.0f} times over in each epoch; {fix}."


def _under_block_order(config: LoaderConfig, stored: StoredRows, size: int, origin: Origin, dp: int) -> _Demand:
    blocks, lanes, in_lane_packs = stored.stored_blocks, origin.micro_batch_size, packs_in_lanes(config)
    packed = config.packing == "full" and not in_lane_packs
    # A block belongs to one lane, and so to one rank, unless something moves samples between places.
    blended = len(datasets_of(config)) > 1 and not in_lane_packs
    moved = packed or blended or (config.balance and not keeps_lanes(config)) or lanes != config.micro_batch_size
    readers = dp if moved or not config.scalable_dp else 1

    in_lanes = lanes * origin.lane_blocks * readers // dp
    # Packs draw on all of their window, and reading ahead reaches into the next one.
    in_windows = 2 * config.pack_window * blocks // stored.count if packed else 0
    # A block_size below the stored one comes back to a stored block, which the cache may have dropped by then.
    visits = len(stored.block_starts()) / blocks
    dropped = max(0, 1 - config.workers.block_cache_bytes / size)
    return _Demand(min(blocks, in_lanes + in_windows), max(readers, round(visits * dropped)))
