"""Gives torch's random functions a generator of their own, on this thread alone.

torchvision's transforms draw from torch's global generator, which all threads share with the trainer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_", "log_normal_"}
    | {"_sample_dirichlet", "_standard_gamma"}
)
_IN_PLACE = {"rand_like": "uniform_", "randn_like": "normal_"}  # these take none in earlier versions


class SeededTorch(TorchFunctionMode):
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
