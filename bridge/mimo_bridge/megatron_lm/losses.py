"""Holds a forward step's loss to a mean over the whole global batch, which no layout changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mimo_loader import ConfigError

from ..mean import Fractions


def counting_weights(forward_step: Callable[..., Any], fractions: Fractions) -> Callable[..., Any]:
    """Its loss function may then count tokens with a float, which Megatron's schedules do not take."""

    def counted(loss: Callable[..., Any], output: Any, **options: Any) -> Any:
        result = loss(output, **options)
        if options.get("non_loss_data"):
            return result
        if len(result) != 3:
            raise ConfigError(
                f"The loss function returns {len(result)} values, so Megatron-LM would not divide by the tokens, and "
                "the gradients would depend on the layout. Return (sum of losses, tokens, report)."
            )
        total, weights, report = result
        if not (torch.is_tensor(weights) and weights.is_floating_point()):
            return result
        rounded = weights.int()
        fractions.note(weights.detach(), rounded)
        return total, rounded, report

    @functools.wraps(forward_step)
    def step(*arguments: Any, **options: Any) -> Any:
        output, loss = forward_step(*arguments, **options)
        return output, loss and functools.partial(counted, loss)

    return step
