"""Limits on one row, far above what real data needs. Past them, a row is refused before it is held."""

from ..errors import BadSample

MAX_ROW_BYTES = 256 << 20  # also for one image file
MAX_TEXT_CHARACTERS = 4 << 20
MAX_NESTING = 64
MAX_IMAGE_PIXELS = 1 << 27


def check_bytes(size: int, what: str) -> None:
    if size > MAX_ROW_BYTES:
        raise BadSample(
            "too large", f"{what} has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}; shrink or remove it"
        )


def too_deep() -> BadSample:
    return BadSample("too large", f"the row is nested more than {MAX_NESTING} levels deep; flatten or remove it")
