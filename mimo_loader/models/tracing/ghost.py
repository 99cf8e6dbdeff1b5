"""A tensor with a shape and no content. A torch call on it gives another, which remembers that call.

Whatever would read its content raises, so nothing that a processor derives from ghosts can depend on the pixels.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .shapes import RESIZE, hollow, is_basic_index, replace, result_of

_KEEP_ORDER = {"__getitem__", "reshape", "squeeze", "unsqueeze"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class Untraceable(Exception):
    """The processor does something to an image that cannot be followed without its pixels."""


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]  # with a `Value` for each ghost
    options: dict[str, Any]
    part: int | None = None  # which of several results


class Value:
    """What a ghost stands for at one time: the result of a call, or with none, an image. It never changes."""

    __slots__ = ("call", "dtype", "is_shared", "shape")

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, call: Call | None = None) -> None:
        self.shape, self.dtype, self.call = torch.Size(shape), dtype, call
        self.is_shared = False  # whether a replay needs its memory for more, so that it may only change a copy


class Ghost(Tensor):
    value: Value
    image: Value | None  # the image that it is, whole and untouched
    aliases: "list[weakref.ref[Ghost]]"  # those that may share its memory, and itself
    # Plain attributes in place of torch's, which would each take a dispatch.
    shape: Any = None
    dtype: Any = None
    ndim: Any = None
    device: Any = torch.device("cpu")

    @staticmethod
    def of(value: Value, view_of: "Ghost | None" = None, image: Value | None = None) -> "Ghost":
        ghost: Any = Tensor._make_wrapper_subclass(Ghost, value.shape, dtype=value.dtype)
        ghost.value, ghost.image, ghost.aliases = value, image, [] if view_of is None else view_of.aliases
        ghost.aliases.append(weakref.ref(ghost))
        ghost.shape, ghost.dtype, ghost.ndim = value.shape, value.dtype, len(value.shape)
        value.is_shared = view_of is not None or image is not None
        return ghost

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable(f"it reads the pixels, in {func}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, options = func.__name__, kwargs or {}
        if name in _QUESTIONS:
            return func(_as_hollow(args[0]), *args[1:], **options)
        if name == "view" and not isinstance(args[-1], torch.dtype):  # a replay may have other strides
            name, func = "reshape", Tensor.reshape
        if "out" in options:
            raise Untraceable(f"it writes into another tensor, in {name}")
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            return _change(func, args, options)

        result = result_of(name, func, *replace((args, options), Ghost, _as_hollow))
        first = args[0] if args and isinstance(args[0], Ghost) else None
        if not hasattr(result, "shape"):
            return _several(result, _record(func, args, options), first)
        if first is not None and name in ("to", "float") and result.dtype == first.dtype and "copy" not in options:
            return first
        if first is not None and name == RESIZE and first.image is not None:
            args = (first.image, *args[1:])  # as it was decoded, channels last, where torch resizes fastest
        value = Value(result.shape, result.dtype, _record(func, args, options))
        if first is None or not isinstance(result, Tensor):
            return Ghost.of(value)
        # What torch itself had to work out may be a view.
        return Ghost.of(value, first, first.image if _is_whole(name, args, value) else None)

    def contiguous(self, *_: Any, **__: Any) -> "Ghost":
        return Ghost.of(self.value, self, self.image)

    detach = cpu = contiguous

    def numpy(self, *_: Any, **__: Any) -> Any:
        """For processors that ask NumPy for a shape. Its elements hold nothing, so no more can be asked."""
        return np.empty(self.shape, np.dtype([]))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Ghost({tuple(self.shape)}, {self.dtype})"


_QUESTIONS = {"__len__", "dim", "is_contiguous", "is_floating_point", "numel", "size", "stride"}


def image_ghost(height: int, width: int) -> tuple[Value, Ghost]:
    """An image as a replay is given it, 1 x 3 x height x width, and as a processor takes it, without the 1."""
    image = Value((1, 3, height, width), torch.uint8)
    planes = Value(image.shape[1:], torch.uint8, Call(Tensor.squeeze, (image, 0), {}))
    return image, Ghost.of(planes, None, image)


def _change(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Ghost:
    """A call that works in place gives its ghost a new value, which no other ghost could follow."""
    target = arguments[0]
    if not isinstance(target, Ghost) or sum(alias() is not None for alias in target.aliases) > 1:
        raise Untraceable(f"it writes into a tensor that is in use elsewhere, in {function.__name__}")
    if target.value.is_shared:
        target.value = Value(target.shape, target.dtype, Call(Tensor.clone, (target.value,), {}))
    target.value, target.image = Value(target.shape, target.dtype, _record(function, arguments, options)), None
    return target


def _as_hollow(ghost: Ghost) -> Tensor:
    return hollow(ghost.shape, ghost.dtype)


def _record(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Call:
    return Call(function, *replace((arguments, options), Tensor, _as_argument))


def _as_argument(tensor: Tensor) -> Value | Tensor:
    if not isinstance(tensor, Ghost):
        return tensor.clone()  # the processor may change its own later
    tensor.value.is_shared = True
    return tensor.value


def _several(results: Any, call: Call, source: Ghost | None) -> tuple[Ghost, ...]:
    if type(results) not in (list, tuple) or not all(isinstance(result, Tensor) for result in results):
        raise Untraceable(f"it asks for more than a shape, in {call.function.__name__}")
    values = [Value(result.shape, result.dtype, call._replace(part=part)) for part, result in enumerate(results)]
    return tuple(Ghost.of(value, source) for value in values)


def _is_whole(name: str, arguments: Sequence[Any], result: Value) -> bool:
    """Whether the call only adds or removes leading axes of 1."""
    if name not in _KEEP_ORDER or (name == "__getitem__" and not is_basic_index(arguments[1])):
        return False
    return result.shape[-3:] == arguments[0].shape[-3:] and result.shape.numel() == arguments[0].shape.numel()
