"""Makes the random numbers of a user's code follow from a seed, and finds code whose numbers do not."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_GLOBAL_STATES: dict[str, Callable[[], Any]] = {
    "Python's": random.getstate,
    "NumPy's": lambda: [np.asarray(part).tobytes() for part in np.random.get_state()],
    "torch's": lambda: torch.get_rng_state().numpy().tobytes(),
}
_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_", "log_normal_"}
    | {"_sample_dirichlet", "_standard_gamma"}
)
_IN_PLACE = {"rand_like": "uniform_", "randn_like": "normal_"}  # these take none in earlier versions


class SeededTorch(TorchFunctionMode):
    """Gives torch's random functions a generator of their own, on this thread alone.

    torchvision's transforms draw from torch's global generator, which all threads share with the trainer.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, options = getattr(func, "__name__", ""), dict(kwargs or {})
        if options.get("generator") is None and name in _TAKE_A_GENERATOR:
            options["generator"] = self._generator
        elif options.get("generator") is None and name in _IN_PLACE:
            options.pop("generator", None)
            return getattr(torch.empty_like(*args, **options), _IN_PLACE[name])(generator=self._generator)
        return func(*args, **options)


def seeded(digest: str, in_thread: bool) -> contextlib.AbstractContextManager[Any]:
    """Seed the global generators; or, on a thread beside the trainer's, only torch's functions in the block."""
    seed = int(digest, 16)
    if in_thread:
        return SeededTorch(seed)
    random.seed(seed)
    np.random.seed(seed >> 32)  # the upper half, since torch takes the lower and would give the same bits
    torch.default_generator.manual_seed(seed)
    return contextlib.nullcontext()


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def with_moved_generators(action: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Its result, and the global generators that were drawn from meanwhile."""
    before = _states()
    return action(), _moved_since(before)


@contextlib.contextmanager
def unsafe_for_threads(found: set[str]) -> Iterator[None]:
    """Adds the global generators that the block uses, but for the draws that `SeededTorch` takes over."""

    def watch(frame: Any, event: str, function: Any) -> None:
        # Setting torch's state back leaves no trace, and is how two images get the same flip.
        if event == "c_call" and getattr(function, "__self__", None) is torch.default_generator:
            found.add("torch's")

    before, profiler = _states(), sys.getprofile()
    sys.setprofile(watch)
    try:
        with SeededTorch(0):
            yield
    finally:
        sys.setprofile(profiler)
        found.update(_moved_since(before))


def _states() -> dict[str, Any]:
    return {name: state() for name, state in _GLOBAL_STATES.items()}


def _moved_since(before: dict[str, Any]) -> list[str]:
    return [name for name, state in _states().items() if state != before[name]]
