"""The errors that a user can cause. Each message gives the value, the rule and the fix."""

import difflib
import re
from collections.abc import Iterable

TOO_LONG = "too long"  # the cause of the faults that overlong="drop" passes over
_NO_MEMORY = re.compile("out of memory|insufficient memory|allocate memory|not enough memory", re.IGNORECASE)


class MimoLoaderError(Exception):
    """Base of every error that this package raises on purpose."""


class ConfigError(MimoLoaderError, ValueError):
    """A setting, or a combination of settings, that cannot work."""


class DataError(MimoLoaderError):
    """Data that cannot be read or trained on."""


class MissingSplit(ConfigError, DataError):
    """A dataset that is sound, and has no such split."""


class StateError(MimoLoaderError):
    """A saved state or position that cannot continue this stream."""


class AlignmentError(MimoLoaderError):
    """Ranks that do not hold the same samples."""


class WorkerError(MimoLoaderError):
    """A worker that hangs, keeps dying or cannot be reached."""


class SampleFault(DataError):
    """What is wrong with one sample. `cause` is the label under which it is counted."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[1])


class EveryRankFault(SampleFault):
    """A fault that follows from the row's own bytes. Every rank finds it alike, so all may skip the sample."""


class DecodingRankFault(SampleFault):
    """A fault that only decoding shows. The other ranks keep the sample, so a blank takes the item's place."""


def malformed(message: str) -> EveryRankFault:
    return EveryRankFault("malformed row", message)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a misspelt one, or all of them."""
    known = list(known)
    near = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Use one of: {', '.join(known)}."


def is_the_machines(error: BaseException) -> bool:
    """Whether a library's error comes from memory or the operating system, and so says nothing of the data."""
    from_system = isinstance(error, OSError) and error.errno is not None
    return from_system or isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
