"""The place where a task runs, and how its result or error crosses from there to the trainer."""

import io
import itertools
import pickle
import socket
import struct
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import MimoLoaderError, WorkerError
from ..sample_source import SampleSource
from ..sample_source.task import Task

NO_SAMPLE = -1
_MOST_BUFFERS = 1024  # that Linux fills in one call


class WorkerLost(Exception):
    """The worker died. Its task can be run again."""


class Stopped(BaseException):
    """Ends a task whose pool has closed."""


class Runner:
    """Runs tasks in the calling thread."""

    def __init__(self, source: SampleSource) -> None:
        self.source, self.closed, self._sample = source, False, NO_SAMPLE

    def launch(self) -> None:
        """Begin any start-up, without waiting for it."""

    def run(self, task: Task, ready: Callable[[], None]) -> Any:
        """`ready` is called once any start-up is over, which the timeout does not count."""
        ready()
        return task.run(self.source, self._note)

    def current_sample(self) -> int:
        """The id of the sample at work. Another thread may ask."""
        return self._sample

    def abandon(self) -> None:
        """Told that its task is stuck, before it is closed."""

    def close(self) -> None:
        """Another thread may call this, while a task runs."""
        self.closed = True

    def _note(self, sample_id: int) -> None:
        if self.closed:
            raise Stopped
        self._sample = sample_id


def attempt(action: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """A result or an error, in a form that can cross to the trainer."""
    try:
        return action(*arguments), None
    except MimoLoaderError as error:
        if error.__cause__:  # such as the user's own error, which pickling would leave behind
            error.add_note("In the worker:\n" + "".join(traceback.format_exception(error.__cause__)))
        return None, error
    except Exception:
        return None, WorkerError(f"A worker failed:\n{traceback.format_exc()}")


def unwrap(outcome: tuple[Any, Exception | None]) -> Any:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor travels as an array of its bytes, and so with no copy. torch would copy all that it is a view of."""
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
        if not is_plain or value.requires_grad or value.is_nested or value.is_quantized:
            return NotImplemented
        flat = value.resolve_conj().contiguous().view(-1)
        data = (flat if len(flat) > 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        return _tensor, (data.numpy(), value.dtype, value.shape)


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def send(connection: socket.socket, value: Any) -> None:
    arrays: list[pickle.PickleBuffer] = []
    _Pickler(pickled := io.BytesIO(), 5, buffer_callback=arrays.append).dump(value)
    parts = [pickled.getbuffer(), *(array.raw() for array in arrays)]
    connection.sendall(struct.pack(f"<{len(parts) + 1}q", len(parts), *map(len, parts)))
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket) -> Any:
    def read(*sizes: int) -> list[np.ndarray]:
        """In as few calls as can be, since after each a busy trainer keeps the GIL for 5 ms."""
        buffers = [np.empty(size, np.uint8) for size in sizes]
        rest = deque(buffer.data for buffer in buffers if buffer.size)
        while rest:
            count = connection.recvmsg_into(list(itertools.islice(rest, _MOST_BUFFERS)), 0, socket.MSG_WAITALL)[0]
            if not count:
                raise EOFError
            while rest and count >= len(rest[0]):
                count -= len(rest.popleft())
            if count:
                rest[0] = rest[0][count:]
        return buffers

    parts = read(8)[0].view("<i8").item()
    first, *arrays = read(*read(8 * parts)[0].view("<i8").tolist())
    return pickle.loads(first.data, buffers=arrays)
