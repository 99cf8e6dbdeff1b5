"""A worker process. Results come back over a socket, so there is no shared memory to fill or leak."""

import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any

import torch

from ..errors import ConfigError, MimoLoaderError
from ..sample_source import SampleSource
from ..sample_source.task import Task
from .descriptors import Descriptor, detach, open_descriptors
from .runner import NO_SAMPLE, Runner, Stopped, WorkerLost, attempt, receive, send, unwrap

Opener = Callable[[], SampleSource]
# A child forked while another's socket is still open here would keep that socket from ever closing.
_starting = threading.Lock()
_PATIENCE = 60.0  # seconds for a forked replacement's start and first task, before it is forked once more


class _Silent(Exception):
    """A replacement has not answered in that time."""


class ProcessRunner(Runner):
    def __init__(self, source: SampleSource, opener: Opener, start_method: str | None) -> None:
        super().__init__(source)
        self._opener = opener
        self._context: Any = multiprocessing.get_context(start_method)
        self._process: Any = None
        self._socket: Any = None
        self._has_started = False
        self._ending = threading.Lock()  # of two threads that wait for one process, one would return too early
        self._remote_sample = self._context.RawValue("q", NO_SAMPLE)  # in a file that is already unlinked

    def run(self, task: Task, ready: Callable[[], None]) -> Any:
        is_forked_now = self._process is None and self._context.get_start_method() == "fork"
        patience = _PATIENCE if is_forked_now else None
        try:
            if self._process is None:
                self.launch()
            if not self._has_started:
                self._await_start(patience)
            ready()
            self._remote_sample.value = NO_SAMPLE
            send(self._socket, self.source.with_rows(task, self._note))
            return self._receive(patience)
        except _Silent:  # the trainer's threads ran on meanwhile, and a lock that one held stays locked in the fork
            self._reap()
            self.launch()
            return self.run(task, ready)
        except (ConnectionError, EOFError):
            code = self._reap()
            raise (Stopped() if self.closed else WorkerLost(f"exit code {code}")) from None

    def current_sample(self) -> int:
        remote = self._remote_sample.value
        return self._sample if remote == NO_SAMPLE else remote

    def close(self) -> None:
        super().close()
        with _starting:
            process = self._process
        if process is not None:
            process.kill()
            with self._ending:
                process.join()

    def launch(self) -> None:
        with _starting:
            if self.closed:
                raise Stopped
            shared = open_descriptors() if self._context.get_start_method() == "fork" else []
            self._socket, theirs = socket.socketpair()
            arguments = (theirs, self._opener, self._remote_sample, shared, self.source.config.workers.kind == "auto")
            process = self._context.Process(target=_serve, args=arguments, daemon=True, name="mimo-loader")
            with theirs, _thread_locals_kept():
                try:
                    process.start()
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    raise ConfigError(
                        f"A worker process cannot be given the source or the dataset's functions ({error}). Define "
                        "them at a module's top level, or use kind='thread' or start_method='fork'."
                    ) from error
            self._process, self._has_started = process, False

    def _receive(self, patience: float | None) -> Any:
        if patience and not wait([self._socket], patience):
            raise _Silent
        return unwrap(receive(self._socket))

    def _await_start(self, patience: float | None) -> None:
        try:
            self._receive(patience)
            self._has_started = True
        except MimoLoaderError:
            self._reap()
            raise

    def _reap(self) -> int | None:
        process = self._process
        self._socket.close()
        if process is None:
            return None
        with self._ending:
            process.join(1)
            process.kill()
            process.join()
        self._process = None
        return process.exitcode


@contextlib.contextmanager
def _thread_locals_kept() -> Iterator[None]:
    """A forked child frees the other threads' locals first of all, and some wait for threads that it does not have.

    PyAV's frame converter is one. The child never leaves this block, so it never frees them.
    """
    tables = gc.get_referents(*_thread_locals(len(sys.modules)))
    kept = gc.get_referents(*(table for table in tables if type(table) is dict))  # each thread's attributes
    yield
    del kept


@functools.lru_cache(maxsize=1)
def _thread_locals(module_count: int) -> list[threading.local]:
    """Looked for again only after an import, since the search copies pages that the workers share with the trainer."""
    # Not `gc.get_referents` of a module: that corrupts asyncio's free list in early releases of Python 3.12.
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    values = (value for module in modules for value in list(vars(module).values()))
    return [value for value in values if issubclass(type(value), threading.local)]


def _serve(connection: socket.socket, opener: Opener, sample: Any, shared: list[Descriptor], cuts: bool) -> None:
    gc.freeze()  # a collection would copy all of the trainer's pages, and could free its GPU tensors
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and not by a handler that a fork inherited
    detach(shared, cut_connections=cuts)
    # On a new thread, since the forked one's own state may wait for threads that are gone, as PyAV's converter does.
    threading.Thread(target=_work, args=(connection, opener, sample), daemon=True).start()
    exit_with_parent()


def _work(connection: socket.socket, opener: Opener, sample: Any) -> None:
    torch.set_num_threads(1)
    sources: list[SampleSource] = []

    def start() -> None:
        sources.append(opener())

    def note(sample_id: int) -> None:
        sample.value = sample_id

    code = 0
    try:
        send(connection, attempt(start))
        while sources:
            outcome = attempt(receive(connection).run, sources[0], note)
            if error := attempt(send, connection, outcome)[1]:  # such as for a batch that cannot be pickled
                send(connection, (None, error))
            del outcome
    except (ConnectionError, EOFError):  # the trainer has gone
        pass
    except BaseException:
        code = 1
        traceback.print_exc()
    finally:
        os._exit(code)


def exit_with_parent() -> None:
    """It waits, and ends the process even if another thread is stuck."""
    # Forked siblings hold the sentinel open, so the parent's pid is watched too.
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    while trainer is not None and trainer.is_alive() and os.getppid() == parent:
        trainer.join(0.2)
    os._exit(0)
