"""Limits on one row, far above what real data needs. Past them, a row is refused before it is held."""

import json
import re
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from ..errors import DataError, EveryRankFault

MAX_ROW_BYTES = 256 << 20  # also for a file that is read whole
MAX_TEXT_CHARACTERS = 4 << 20
MAX_NESTING = 64
MAX_VALUES = 8 << 20  # each takes up to 30 times its text in memory
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_bytes(size: int, what: str) -> None:
    if size > MAX_ROW_BYTES:
        raise EveryRankFault(
            "too large", f"{what} has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}; shrink or remove it"
        )


def check_values(text: str, what: str, most: int = MAX_VALUES, marks: str = ",[{") -> None:
    """Counts the `marks` that open or part values, outside quotes, so that none of the values is made."""

    def is_over(text: str) -> bool:
        return len(text) > most and sum(map(text.count, marks)) > most

    if is_over(text) and is_over(_STRING.sub("", text, most)):
        raise EveryRankFault("too large", f"{what} has over {most:,} values, which is the limit; shrink or remove it")


def in_time(read: Callable[[], Any], current_row: Callable[[], str], timeout: float) -> Any:
    """For reads that no worker's timeout covers. One that stays at a row for `timeout` seconds is left behind."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(read())
        except BaseException as error:  # raised below
            result.set_exception(error)

    row = current_row()
    threading.Thread(target=run, daemon=True).start()
    while not wait([result], timeout).done:
        if row == (row := current_row()):
            raise DataError(
                f"Reading {row} took over {timeout:g} s. Check the storage behind it, or raise WorkerConfig's timeout."
            )
    return result.result()


def too_deep() -> EveryRankFault:
    return EveryRankFault("too large", f"the row is nested more than {MAX_NESTING} levels deep; flatten or remove it")


def parse_json(data: bytes | str, what: str = "the row", most_values: int = MAX_VALUES) -> Any:
    try:
        text = data.decode("utf-8-sig") if isinstance(data, bytes) else data
        check_values(text, what, most_values)
        return _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except UnicodeDecodeError as error:
        raise EveryRankFault("unreadable row", f"{what} is not UTF-8 ({error}); save the file as UTF-8") from None
    except ValueError as error:
        raise EveryRankFault("unreadable row", f"{what} is not valid JSON ({error}); mend or remove it") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r} stands twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
