"""Keeps the gradients an exact mean under fractional weights, though Megatron's schedules sum tokens as integers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class Fractions:
    """Carries what was rounded off past the schedule, and adds it back before the gradients are divided."""

    def __init__(self) -> None:
        self._fractions: list[torch.Tensor] = []

    def note(self, weights: torch.Tensor, rounded: torch.Tensor) -> None:
        """For one micro-batch."""
        if torch.is_grad_enabled():  # an evaluation divides by the report alone
            self._fractions.append(weights - rounded)

    def take_weights(self, rounded: torch.Tensor) -> torch.Tensor:
        """This rank's sum of weights in the step, from the schedule's count."""
        weights = sum(self._fractions, rounded.double())
        self._fractions.clear()
        return weights

    def finalize(self, stock: Callable[..., Any], chunks: list[Any], rounded: torch.Tensor, **options: Any) -> None:
        """Stands in for `stock`, a model's `finalize_model_grads_func`."""
        weights = self.take_weights(rounded)
        stock(chunks, weights, **options)  # which sums them over the ranks, in place
        if 0 < weights < 1:  # Megatron has then divided by 1
            _scale_gradients(chunks, 1 / weights)


def _scale_gradients(modules: Iterable[Any], factor: torch.Tensor) -> None:
    """A MIMO model has a DDP around each of its modules, and none around itself."""
    for module in modules:
        if hasattr(module, "scale_gradients"):
            module.scale_gradients(factor)
        else:
            _scale_gradients(module.children(), factor)
