"""The shape and type that a torch call would return. Meta tensors tell it for any call, but take far longer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESIZE = "interpolate"
# On a tensor whose strides are all 0, these cost nothing, so they are simply called.
VIEWS = frozenset(
    {"__getitem__", "chunk", "expand", "flatten", "movedim", "narrow", "permute", "reshape", "select", "split"}
    | {"squeeze", "transpose", "unbind", "unflatten", "unfold", "unsqueeze"}
)
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv")
_POINTWISE = {"clamp", "clip", "clone", "flip", "round", "to", "float", "half", "bfloat16", *_ARITHMETIC}


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


@functools.cache
def _zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype)


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory."""
    return _zero(dtype).expand(shape)


def result_of(name: str, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """One result or several, each with a shape and a dtype. The tensors among the arguments may be hollow."""
    if name in VIEWS and (name != "__getitem__" or is_basic_index(arguments[1])):
        return function(*arguments, **options)
    if name.strip("_") in _POINTWISE:
        return _pointwise(function, arguments, options)
    if name in _RULES and (result := _RULES[name](*arguments, **options)):
        return result
    arguments, options = replace((arguments, options), Tensor, lambda tensor: torch.empty_like(tensor, device="meta"))
    return function(*arguments, **options)


def is_basic_index(index: Any) -> bool:
    """One that only narrows a tensor, and leaves its order."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts)


def replace(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts, with everything of a kind changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([item if type(item) is int else replace(item, kind, change) for item in value])
    return {key: replace(item, kind, change) for key, item in value.items()} if type(value) is dict else value


def _pointwise(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Result:
    shapes = []

    def one_element(tensor: Tensor) -> Tensor:
        shapes.append(tensor.shape)
        return torch.ones((1,) * tensor.ndim, dtype=tensor.dtype)

    arguments, options = replace((arguments, options), Tensor, one_element)
    dtype = function(*arguments, **options).dtype
    if len(shapes) == 1 or function.__name__ == "to":
        return Result(shapes[0], dtype)
    return Result(torch.broadcast_tensors(*(hollow(shape, dtype) for shape in shapes))[0].shape, dtype)


# Each rule takes its call's own arguments. It gives None for any that are unusual or wrong, which torch then judges.


def _interpolate(input: Tensor, size: Any = None, *_: Any, **__: Any) -> Result | None:
    if input.ndim != 4 or not isinstance(size, list | tuple):
        return None
    if min(*size, *input.shape) < 1:
        raise ValueError(f"an image cannot be resized from {tuple(input.shape[2:])} to {tuple(size)}")
    return Result((*input.shape[:2], *map(int, size)), input.dtype)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Result | None:
    shape = list(input.shape)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        shape[-axis] += int(before + after)
    return Result(shape, input.dtype) if mode == "constant" and min(shape) > 0 else None


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Result | None:
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) != 1:
        return None
    shape = list(tensors[0].shape)
    shape.insert(dim % (len(shape) + 1), len(tensors))
    return Result(shape, tensors[0].dtype)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Result | None:
    shape = list(tensors[0].shape)
    dim %= len(shape)
    if len({(tensor.shape[:dim], tensor.shape[dim + 1 :], tensor.ndim, tensor.dtype) for tensor in tensors}) != 1:
        return None
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    return Result(shape, tensors[0].dtype)


_RULES: dict[str, Callable[..., Result | None]] = {RESIZE: _interpolate, "pad": _pad, "stack": _stack, "cat": _cat}
