"""Which rows a holdout takes. States depend on these draws, so they are frozen."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..common import spread
from ..errors import ConfigError, EveryRankFault
from ..order.permutation import derive, permute, seed_key
from ..plan.entries import BY_ROW_NUMBER
from ..sources.dataset import Dataset
from ..sources.selector import NO_VALUE, UNREADABLE

logger = logging.getLogger("mimo_loader")
_PERMUTED_AT_ONCE = 1 << 20
_ROWS_WITH_COLUMNS = 16  # that are searched for a real column of that name
_DEVIATIONS = 10  # of a draw of single rows. Groups of ten rows stray a third as far


def identity(dataset: Dataset) -> Any:
    """What decides a row's group, or None if that may not be cached."""
    config, function = dataset.config, dataset.adapter.function
    if config.holdout_by:
        return [config.holdout_by, config.holdout_seed]
    key = function.cache_key(config.version) if function else []
    return None if key is None else [dataset.adapter.identity(), key]


def held_out_rows(dataset: Dataset, kept: np.ndarray, groups: Callable[[], np.ndarray]) -> np.ndarray:
    """`groups` gives each kept row's, as `sources/selector.py` has them."""
    share, by = dataset.config.holdout or 0, dataset.config.holdout_by
    if by == BY_ROW_NUMBER and not _has_such_a_column(dataset):
        rows = _by_row_number(dataset, kept)
    else:
        rows = _by_group(dataset, kept, groups())
    found = f"holds out {len(rows)} of the {len(kept)} rows of {dataset.name}"
    is_empty = not 0 < len(rows) < len(kept)
    if by and is_empty:
        raise ConfigError(
            f"holdout={share} by {by!r} {found}, and both sides need some; choose another share, holdout_seed or "
            "column."
        )
    if not by and (is_empty or _is_far(len(rows), len(kept), share)):
        raise ConfigError(
            f"holdout={share} {found}, and both sides need about their share. Rows with the same first media item, "
            "or with none and the same text, stay on one side, so a few large groups can cause that. Choose another "
            f"share or holdout_seed, or a column as holdout_by. holdout_by={BY_ROW_NUMBER!r} draws the exact share, "
            "and lets rows about one image fall on both sides."
        )
    return rows


def _is_far(held: int, rows: int, share: float) -> bool:
    """Whether the smaller side has under half or over twice its share, and chance does not explain that."""
    found, due = (held, rows * share) if share <= 0.5 else (rows - held, rows * (1 - share))
    return not due / 2 <= found <= due * 2 and abs(found - due) > _DEVIATIONS * math.sqrt(rows * share * (1 - share))


def _by_group(dataset: Dataset, kept: np.ndarray, groups: np.ndarray) -> np.ndarray:
    config = dataset.config
    if config.holdout_by:
        draws, alone = groups.copy(), groups == NO_VALUE
        draws[alone] = np.array(list(map(dataset.selector.group_of_one, kept[alone].tolist())), np.uint64)
    else:  # keyed only here, so that another seed reads no media again
        draws = derive(seed_key(config.holdout_seed, -2), groups)
    return kept[(draws < np.uint64(math.ceil((config.holdout or 0) * 2**64))) & (groups != UNREADABLE)]


def _by_row_number(dataset: Dataset, kept: np.ndarray) -> np.ndarray:
    """Drawn among all stored rows, so that another filter moves none across."""
    count, key = round(dataset.rows * (dataset.config.holdout or 0)), seed_key(dataset.config.holdout_seed, -1)
    pieces = np.split(kept, range(_PERMUTED_AT_ONCE, len(kept), _PERMUTED_AT_ONCE))
    return np.concatenate([rows[permute(rows, dataset.rows, key) < count] for rows in pieces])


def _has_such_a_column(dataset: Dataset) -> bool:
    """A real column outranks the keyword, unless it is ignored."""
    for number in () if BY_ROW_NUMBER in dataset.config.ignore else spread(dataset.rows, _ROWS_WITH_COLUMNS):
        try:
            row = dataset.columns_of(dataset.peek(number, dataset.unneeded_columns(())))
        except EveryRankFault:  # judged when its turn comes
            continue
        if isinstance(row, Mapping) and BY_ROW_NUMBER in row:
            message = "%s has a column %r, so its holdout goes by that. To draw by place, list it under ignore."
            logger.warning(message, dataset.name, BY_ROW_NUMBER)
            return True
    return False
