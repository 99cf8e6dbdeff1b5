"""The calls behind some ghosts, in order. A tape is plain data, so a worker can send what is left of it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...device import BatchDevice
from .ghost import Call, Ghost, Value
from .shapes import RESIZE, replace


class Slot(NamedTuple):
    number: int


class Stored(NamedTuple):
    """A tensor as bytes, because NumPy, which travels without a copy, has no bfloat16."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        # NumPy turns interleaved colours into planes in half of torch's time.
        flat = torch.from_numpy(tensor.numpy().ravel()) if tensor.dtype == torch.uint8 else tensor.contiguous().view(-1)
        return Stored(flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))


class Place(NamedTuple):
    """Where a tensor goes in an output."""

    name: str
    within: tuple[Any, ...]  # an index


class Tape(NamedTuple):
    """Its slots hold first the inputs, and then each call's result."""

    inputs: list[Stored]
    calls: list[Call]
    spent: list[list[int]]  # after each call, the slots that no later one reads
    # Float outputs are filled piece by piece, so that each image's memory is free again for the next.
    filled: dict[str, torch.Size]
    places: dict[int, list[Place]]  # by slot
    others: dict[str, Slot]

    def replay(self, device: BatchDevice) -> dict[str, Tensor]:
        slots: list[Any] = [device.upload(data).view(dtype).view(shape) for data, dtype, shape in self.inputs]
        outputs = {name: device.empty(shape) for name, shape in self.filled.items()}

        def look_up(argument: Slot | torch.device) -> Any:
            return slots[argument.number] if isinstance(argument, Slot) else device.device

        def put_in_place(number: int) -> None:
            for name, within in self.places.get(number, ()):
                outputs[name][within].copy_(slots[number])

        for number in range(len(slots)):
            put_in_place(number)
        for call, spent in zip(self.calls, self.spent, strict=True):
            slots.append(_make(call, (Slot, torch.device), look_up))
            put_in_place(len(slots) - 1)
            for number in spent:
                slots[number] = None
        return outputs | {name: slots[slot.number].contiguous() for name, slot in self.others.items()}


def run_in_uint8(outputs: Mapping[str, Any], images: Mapping[Value, Tensor]) -> Tape:
    """Make every call that leads to a uint8 tensor, and give the rest as a tape.

    An image may be smaller than its ghost, if it was decoded for the size that it is resized to.
    """
    ends = {name: out.value if isinstance(out, Ghost) else torch.as_tensor(out) for name, out in outputs.items()}
    order = _in_order(end for end in ends.values() if isinstance(end, Value))
    made = dict(images)
    for value in _in_order(value for value in order if value.dtype == torch.uint8):
        if value.call is not None:
            made[value] = _make_checked(value, value.call, made)
    return _tape(ends, made)


def first_resizes(outputs: Iterable[Any], image: Value) -> list[tuple[torch.Size, str]] | None:
    """The size and the filter of each resize of the whole image; or None if anything else is done to it."""
    order = _in_order(output.value for output in outputs if isinstance(output, Ghost))
    readers = [(value.shape[-2:], value.call) for value in order if value.call and image in _read_by(value.call)]
    if any(call.function.__name__ != RESIZE for _, call in readers):
        return None
    return [(size, call.options["mode"]) for size, call in readers]


def _pieces(value: Value) -> list[tuple[Value, tuple[Any, ...]]]:
    """The tensors that were stacked or joined to make a value, each with its index there; or the value itself."""
    name = value.call.function.__name__ if value.call else ""
    if value.call is None or name not in ("cat", "stack") or not value.call.arguments:
        return [(value, ())]
    parts, *axis = value.call.arguments
    if not all(isinstance(part, Value) and part.dtype == value.dtype and part.shape.numel() for part in parts):
        return [(value, ())]
    before = (slice(None),) * ((axis[0] if axis else value.call.options.get("dim", 0)) % len(value.shape))
    if name == "stack":
        return [(part, (*before, number)) for number, part in enumerate(parts)]
    edges = itertools.accumulate((part.shape[len(before)] for part in parts), initial=0)
    return [(part, (*before, slice(*span))) for part, span in zip(parts, itertools.pairwise(edges), strict=True)]


def _tape(ends: dict[str, Value | Tensor], made: dict[Value, Tensor]) -> Tape:
    filled = {
        name: end
        for name, end in ends.items()
        if isinstance(end, Value) and end.dtype.is_floating_point and len(end.shape) > 1
    }
    pieces = [(piece, Place(name, within)) for name, end in filled.items() for piece, within in _pieces(end)]
    others = {name: end for name, end in ends.items() if name not in filled}
    wanted = [*(piece for piece, _ in pieces), *others.values()]
    order = _in_order(end for end in wanted if isinstance(end, Value))
    calls = {value: value.call for value in order if value.call and value not in made}
    inputs: dict[Any, Stored] = {}

    def key_of(item: Value | Tensor) -> Any:
        """Constants go by their content, since each image brings the same mean anew."""
        if isinstance(item, Value):
            if item in made and item not in inputs:
                inputs[item] = Stored.of(_at_full_size(made[item], item))
            return item
        stored = Stored.of(item)
        key = (stored.data.tobytes(), *stored[1:])
        inputs[key] = stored
        return key

    keys: dict[int, Any] = {}
    everything = [*(call[1:3] for call in calls.values()), wanted]
    replace(everything, (Value, Tensor), lambda item: keys.setdefault(id(item), key_of(item)))
    numbers = {key: number for number, key in enumerate([*inputs, *calls])}
    last_read = {numbers[value]: step for step, value in enumerate(calls)}

    def with_slots(items: Any, step: int) -> Any:
        def slot(item: Value | Tensor) -> Slot:
            last_read[numbers[keys[id(item)]]] = step
            return Slot(numbers[keys[id(item)]])

        return replace(items, (Value, Tensor), slot)

    steps = [
        call._replace(arguments=with_slots(call.arguments, step), options=with_slots(call.options, step))
        for step, call in enumerate(calls.values())
    ]
    kept = with_slots(others, len(steps))
    spent: list[list[int]] = [[] for _ in range(len(steps) + 1)]
    for number, step in last_read.items():
        spent[step].append(number)
    places: dict[int, list[Place]] = {}
    for piece, place in pieces:
        places.setdefault(numbers[piece], []).append(place)
    shapes = {name: end.shape for name, end in filled.items()}
    return Tape(list(inputs.values()), steps, spent[:-1], shapes, places, kept)


def _make(call: Call, kind: Any, look_up: Callable[[Any], Any]) -> Tensor:
    arguments, options = replace(call[1:3], kind, look_up)
    result = call.function(*arguments, **options)
    if result is None:  # an assignment
        return arguments[0]
    return result if call.part is None else result[call.part]


def _make_checked(value: Value, call: Call, made: dict[Value, Tensor]) -> Tensor:
    is_resize = call.function.__name__ == RESIZE
    result = _make(call, Value, lambda read: made[read] if is_resize else _at_full_size(made[read], read))
    if (result.shape, result.dtype) != (value.shape, value.dtype):
        raise RuntimeError(f"{call.function.__name__} gave {tuple(result.shape)}, not {tuple(value.shape)}")
    return result


def _at_full_size(tensor: Tensor, value: Value) -> Tensor:
    """A processor may resize an image that is alone in its sample, and yet pad it first beside others."""
    if tensor.shape == value.shape:
        return tensor
    return torch.nn.functional.interpolate(tensor, value.shape[-2:], mode="bicubic", antialias=True)


def _read_by(call: Call) -> list[Value]:
    found: list[Value] = []
    replace(call[1:3], Value, found.append)
    return found


def _in_order(ends: Iterable[Value]) -> list[Value]:
    """These values and all that they come from, each after those that it reads."""
    done: dict[Value, None] = {}
    waiting = [(value, False) for value in ends][::-1]
    while waiting:
        value, is_ready = waiting.pop()
        if is_ready or value.call is None:
            done[value] = None
        elif value not in done:
            waiting += [(value, True), *((read, False) for read in reversed(_read_by(value.call)))]
    return list(done)
