"""Puts a batch on the trainer's device, where media in their smallest type become the model's tensors."""

import contextlib
import copy
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .errors import ConfigError

_CPU_CHUNK = 1 << 17  # elements that are normalised at once, so that they stay in the cache
_SPARE_BUFFERS = 2


class BatchDevice:
    """The device and the dtype of media that the trainer asked for."""

    def __init__(self, device: str = "cpu", dtype: str = "float32", pin_memory: bool = False) -> None:
        self.device, self.dtype = _resolve(device), getattr(torch, dtype)
        self.pins = pin_memory and torch.cuda.is_available()
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        # Each with the view that was lent of it. Tensors keep that view alive, and nothing else does.
        self._buffers: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []
        self._lending = threading.Lock()

    def upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        if self._stream is not None or self.pins:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=self._stream is not None)

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        """On the CPU this reuses the memory of dropped batches: fresh pages cost more than filling them."""
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        if self.pins:
            return torch.empty(shape, dtype=self.dtype, pin_memory=True)
        with self._lending:
            memory = self._lend(math.prod(shape) * self.dtype.itemsize)
        return torch.from_numpy(memory).view(self.dtype).view(shape)

    def _lend(self, size: int) -> np.ndarray:
        """Nothing runs when a batch is dropped, since Python loses a Ctrl-C that arrives inside a finalizer."""
        spare = [(buffer, lent) for buffer, lent in self._buffers if lent() is None]
        # Second, so that a buffer whose batch is dropped in between is in neither list, and never in both.
        held = [(buffer, lent) for buffer, lent in self._buffers if lent() is not None]
        buffer = spare.pop()[0] if spare else np.empty(0, np.uint8)
        if len(buffer) < size:
            buffer = np.empty(size + size // 2, np.uint8)  # pages that are never touched cost nothing
        view = buffer[:size]
        self._buffers = [*spare[-_SPARE_BUFFERS:], *held, (buffer, weakref.ref(view))]
        return view

    def rearrange(self, pixels: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> torch.Tensor:
        """An image's colour planes on the device, viewed as `shape` and with all but the last axis permuted."""
        if self.device.type != "cpu":
            planes = self.upload(pixels).permute(2, 0, 1).contiguous()
            return planes.view(shape).permute(*axes, -1).contiguous()
        # NumPy moves each run along the last axis as one item, which takes half as long as torch's bytes.
        runs = np.ascontiguousarray(pixels.transpose(2, 0, 1)).view(f"V{shape[-1]}").reshape(shape[:-1])
        return torch.from_numpy(np.ascontiguousarray(runs.transpose(axes))[..., None].view(np.uint8))

    def chunks(self, source: torch.Tensor, out: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rows = max(1, _CPU_CHUNK // source[0].numel()) if self.device.type == "cpu" else len(source)
        return zip(source.split(rows), out.split(rows), strict=True)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """GPU work in here overlaps the training that is queued later. The worker waits for it, and not the trainer."""
        if self._stream is None:
            yield
            return
        # A user's dataset, collate_fn or ImageFamily may hold tensors on the GPU that queued work has yet to write.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
            done = torch.cuda.Event(blocking=True)
            done.record()
        done.synchronize()

    def hand_over(self, value: Any) -> None:
        """Tell the allocator that the trainer's stream now uses the side stream's tensors."""
        if self._stream is not None:
            for tensor in tensors_in(value):
                if tensor.is_cuda:  # a format may keep some on the host, where record_stream raises
                    tensor.record_stream(torch.cuda.current_stream(self.device))


def _resolve(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"device={name!r} is not a torch device; use 'cpu', 'cuda' or 'cuda:N'.") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ConfigError(f"device={name!r} needs a GPU, and torch finds none here; use device='cpu'.")
    # Worker threads do not inherit the trainer's current device.
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of nested mappings, lists, tuples and dataclasses, with each tensor changed. Mappings become dicts."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {name: map_tensors(item, change) for name, item in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))([map_tensors(item, change) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):  # past a frozen one's guard
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), change))
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found
