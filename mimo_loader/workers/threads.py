"""Threads that may call torch."""

import threading
import time
from collections.abc import Callable, Iterable

import torch

_JOIN = 5.0


def start_thread(work: Callable[[], None]) -> threading.Thread:
    """One in which torch uses no threads of its own, since they would only spin."""
    default, started = torch.get_num_threads(), threading.Event()

    def run() -> None:
        torch.get_num_threads()  # a thread's first call takes the default, and must not come later
        torch.set_num_threads(1)
        started.set()
        work()

    thread = threading.Thread(target=run, daemon=True, name="mimo-loader")
    thread.start()
    started.wait()
    torch.set_num_threads(default)  # the thread has also set the default for new ones
    return thread


def join_threads(threads: Iterable[threading.Thread]) -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    deadline = time.monotonic() + _JOIN
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
