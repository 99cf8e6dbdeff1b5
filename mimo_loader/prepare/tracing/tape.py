"""The calls behind some ghosts, in order. A tape is plain data, so a worker can send what is left of it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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


class Tape(NamedTuple):
    """Its slots hold first the inputs, and then each call's result."""

    inputs: list[Stored]
    calls: list[Call]
    spent: list[list[int]]  # after each call, the slots that no later one reads
    outputs: dict[str, Slot]

    def replay(self, upload: Callable[[np.ndarray], Tensor], device: torch.device) -> dict[str, Tensor]:
        slots: list[Any] = [upload(data).view(dtype).view(shape) for data, dtype, shape in self.inputs]
        for call, spent in zip(self.calls, self.spent, strict=True):
            slots.append(_make(call, (Slot, torch.device), lambda a: slots[a.number] if type(a) is Slot else device))
            for number in spent:
                slots[number] = None
        return {name: slots[slot.number].contiguous() for name, slot in self.outputs.items()}


def run_in_uint8(outputs: Mapping[str, Any], images: Mapping[Value, Tensor]) -> Tape:
    """Make every call that leads to a uint8 tensor, and give the rest as a tape.

    An image may be smaller than its ghost, if it was decoded for the size that it is resized to.
    """
    ends = {name: out.value if isinstance(out, Ghost) else torch.as_tensor(out) for name, out in outputs.items()}
    order = _in_order(end for end in ends.values() if isinstance(end, Value))
    early = _in_order(value for value in order if value.dtype == torch.uint8)
    made = dict(images)
    for value in early:
        if value.call is not None:
            made[value] = _make_checked(value, value.call, made)
    return _tape({value: value.call for value in order if value.call and value not in made}, ends, made)


def first_resizes(outputs: Iterable[Any], image: Value) -> list[tuple[torch.Size, str]] | None:
    """The size and the filter of each resize of the whole image; or None if anything else is done to it."""
    order = _in_order(output.value for output in outputs if isinstance(output, Ghost))
    readers = [(value.shape[-2:], value.call) for value in order if value.call and image in _read_by(value.call)]
    if any(call.function.__name__ != RESIZE for _, call in readers):
        return None
    return [(size, call.options["mode"]) for size, call in readers]


def _tape(calls: dict[Value, Call], ends: dict[str, Value | Tensor], made: dict[Value, Tensor]) -> Tape:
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
    everything = [*(call[1:3] for call in calls.values()), ends]
    replace(everything, (Value, Tensor), lambda item: keys.setdefault(id(item), key_of(item)))
    numbers = {key: number for number, key in enumerate([*inputs, *calls])}
    last_read: dict[int, int] = {}

    def with_slots(items: Any, step: int) -> Any:
        def slot(item: Value | Tensor) -> Slot:
            last_read[numbers[keys[id(item)]]] = step
            return Slot(numbers[keys[id(item)]])

        return replace(items, (Value, Tensor), slot)

    steps = [
        call._replace(arguments=with_slots(call.arguments, step), options=with_slots(call.options, step))
        for step, call in enumerate(calls.values())
    ]
    outputs = with_slots(ends, len(steps))
    spent: list[list[int]] = [[] for _ in range(len(steps) + 1)]
    for number, step in last_read.items():
        spent[step].append(number)
    return Tape(list(inputs.values()), steps, spent[:-1], outputs)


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
