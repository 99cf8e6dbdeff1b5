"""A time limit on a call that the trainer's own thread makes, which no worker's timeout covers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, action: Callable[[], T], late: Callable[[], Exception]) -> T:
    """The action's result, or else the error that `late` makes. A stuck action is left behind, on a daemon thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except BaseException as error:  # raised below
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], seconds).done:
        raise late()
    return result.result()
