"""Limits on one row, far above what real data needs. Past them, a row is refused before it is held."""

from ..errors import EveryRankFault

MAX_ROW_BYTES = 256 << 20  # also for a file that is read whole
MAX_TEXT_CHARACTERS = 4 << 20
MAX_NESTING = 64


def check_bytes(size: int, what: str) -> None:
    if size > MAX_ROW_BYTES:
        raise EveryRankFault(
            "too large", f"{what} has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}; shrink or remove it"
        )


def too_deep() -> EveryRankFault:
    return EveryRankFault("too large", f"the row is nested more than {MAX_NESTING} levels deep; flatten or remove it")
