"""Slices of a split, such as `train[:90%]`. Hugging Face `datasets` decides which rows they stand for."""

import itertools
import re

from ..errors import ConfigError


def split_name(split: str | None) -> str | None:
    """Without its slices."""
    return split and re.split(r"\s*\[", split)[0]


def sliced_rows(split: str | None, rows: int) -> list[tuple[int, int]] | None:
    """The start and stop of each slice, or None for the whole split."""
    if split is None or "[" not in split:
        return None
    from datasets import ReadInstruction

    try:
        slices = ReadInstruction.from_spec(split).to_absolute({split_name(split): rows})
    except ValueError as error:
        raise ConfigError(
            f"split={split!r} is not valid: {str(error).rstrip('.')}. Write slices of one split, as in train[:90%] or "
            "train[:100]+train[-100:]."
        ) from None
    ranges = sorted((own.from_, own.to) for own in slices if own.from_ < own.to)
    if any(earlier[1] > later[0] for earlier, later in itertools.pairwise(ranges)):
        raise ConfigError(f"The slices of split={split!r} overlap; to repeat rows, blend them as two datasets.")
    return ranges
