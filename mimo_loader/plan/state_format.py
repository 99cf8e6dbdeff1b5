"""What a whole state looks like. Nothing else reads a state before it has passed this check."""

from collections.abc import Callable, Mapping
from typing import Any

from ..common.hashing import digest
from ..errors import StateError

VERSION = 2  # version 1 has the same keys, and comes from a release that read some rows otherwise
Check = Callable[[Any], bool]


def _count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _weight(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < float("inf")


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list | tuple) and len(value) > 0 and all(map(check, value))


def _record(*checks: Check, later: int = 0) -> Check:
    """A list with an entry for each check. Older states lack up to `later` entries at its end."""

    def fits(value: Any) -> bool:
        is_whole = isinstance(value, list | tuple) and len(checks) - later <= len(value) <= len(checks)
        return is_whole and all(check(entry) for check, entry in zip(checks, value, strict=False))

    return fits


_KEYS: dict[str, Check] = {
    **dict.fromkeys(("consumed_samples", "epoch", "position", "pack_offset"), _count),
    "unfinished": _optional(lambda value: _list_of(_count)(value) and len(value) > 3),
    "origin": _optional(_record(_text, _count, _count, _count)),
    "stream": lambda value: isinstance(value, Mapping) and all(map(_text, value)),
    "datasets": _list_of(_record(_count, _text, _count, *[_optional(_text)] * 5, later=3)),
    "blend": _list_of(_record(_count, _count, _count, _list_of(_weight), _list_of(_count))),
    "checksum": _text,
}


def check_whole(state: object) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"The state is empty or not a loader's: {str(state)[:80]}. Pass what state_dict() returned.")
    if not _count(state["version"]) or not 1 <= state["version"] <= VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, and this release reads up to version {VERSION}; "
            "upgrade mimo-loader to the release that wrote it."
        )
    if wrong := [key for key, check in _KEYS.items() if key not in state or not check(state[key])]:
        found = repr(state[wrong[0]])[:80] if wrong[0] in state else "missing"
        raise StateError(f"The state is damaged or was edited: its {wrong[0]!r} is {found}. Use an earlier one.")
    try:
        is_intact = state["checksum"] == digest({key: value for key, value in state.items() if key != "checksum"})
    except (TypeError, ValueError):  # it holds something that is no JSON
        is_intact = False
    if not is_intact:
        raise StateError("The state is damaged or was edited: its checksum is wrong. Use an earlier one.")
