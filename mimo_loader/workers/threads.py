"""The loader's threads in the trainer's process."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch


class Threads:
    """They take calls from one queue. Unlike `ThreadPoolExecutor`'s, a stuck one lets the process end."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[..., Any], Future[Any]] | None] = queue.SimpleQueue()
        self._arguments: dict[threading.Thread, tuple[Any, ...]] = {}

    def start(self, *arguments: Any) -> None:
        """One more, which gives `arguments` to each of its calls."""
        default, started = torch.get_num_threads(), threading.Event()
        thread = threading.Thread(target=self._work, args=(started, *arguments), daemon=True, name="mimo-loader")
        thread.start()
        self._arguments[thread] = arguments
        started.wait()
        torch.set_num_threads(default)  # the thread has also set the default for new ones

    def submit(self, call: Callable[..., Any], future: Future[Any] | None = None) -> Future[Any]:
        future = future or Future()
        self._calls.put((call, future))
        return future

    def close(self, patience: float = 5.0, stuck: object = None) -> None:
        """Waits for all but the one with the argument `stuck`: a thread inside torch at exit aborts the process."""
        self._calls.put(None)
        deadline = time.monotonic() + patience
        for thread, arguments in self._arguments.items():
            if thread is not threading.current_thread() and stuck not in arguments:
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self, started: threading.Event, *arguments: Any) -> None:
        torch.get_num_threads()  # a thread's first call takes the default, and must not come later
        torch.set_num_threads(1)  # torch's own threads would only spin
        started.set()
        while queued := self._calls.get():
            call, future = queued
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*arguments))
                except BaseException as error:  # raised again in the trainer
                    future.set_exception(error)
            del queued, call, future  # or a batch would outlive its use
        self._calls.put(None)  # for the next thread
