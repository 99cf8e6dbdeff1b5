"""Holds a step's loss to the exact mean over its global batch, which no layout changes."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mimo_loader import ConfigError
from mimo_loader.common import patched


class ExactMean:
    """Lets a loss function count its tokens with a float, though Megatron's schedules sum them as integers.

    What is rounded off goes past the schedule, and is added back before the gradients are divided.
    """

    report_scale = 1  # of each sum and count in a loss function's report

    def __init__(self) -> None:
        self._fractions: list[torch.Tensor] = []

    def calc_loss(
        self, stock: Callable[..., Any], model: Any, output: Any, loss: Any, *given: Any, **options: Any
    ) -> Any:
        """Stands in for `forward_step_calc_loss`, through which every schedule calls the loss function."""
        return stock(model, output, loss and functools.partial(self._counted, loss), *given, **options)

    def divide(self, finalize: Callable[[torch.Tensor], None], rounded: torch.Tensor, modules: Iterable[Any]) -> None:
        """Call Megatron's `finalize` with the step's exact weights, and not the schedule's count."""
        weights = sum(self._fractions, rounded.double())
        self._fractions.clear()
        finalize(weights)  # which sums them over the ranks, in place
        if 0 < weights < 1:  # Megatron has then divided the gradients of `modules` by 1
            _scale_gradients(modules, 1 / weights)

    def dividing(self, model_config: Any) -> contextlib.AbstractContextManager[None]:
        """Within it, the model's `finalize_model_grads_func` divides by the exact weights."""
        stock = model_config.finalize_model_grads_func

        def finalize(chunks: list[Any], rounded: torch.Tensor, **options: Any) -> None:
            self.divide(lambda weights: stock(chunks, weights, **options), rounded, chunks)

        return patched(model_config, "finalize_model_grads_func", finalize)

    def _counted(self, loss: Callable[..., Any], output: Any, **options: Any) -> Any:
        result = loss(output, **options)
        if options.get("non_loss_data"):
            return result
        if len(result) != 3:
            raise ConfigError(
                f"The loss function returns {len(result)} values, so Megatron would not divide by the tokens, and "
                "the gradients would depend on the layout. Return (sum of losses, tokens, report)."
            )
        total, weights, report = result
        if self.report_scale != 1:
            report = {key: own.float() * self.report_scale if own.numel() == 2 else own for key, own in report.items()}
        if not (torch.is_tensor(weights) and weights.is_floating_point()):
            return total, weights, report
        rounded = weights.int()
        if torch.is_grad_enabled():  # an evaluation divides by the report alone
            self._fractions.append(weights.detach() - rounded)
        return total, rounded, report


def _scale_gradients(modules: Iterable[Any], factor: torch.Tensor) -> None:
    """A MIMO model has a DDP around each of its modules, and none around itself."""
    for module in modules:
        if hasattr(module, "scale_gradients"):
            module.scale_gradients(factor)
        else:
            _scale_gradients(module.children(), factor)
