"""Keeps Bridge's next-token loss right: an exact mean under fractional weights, and never on preference pairs."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mimo_loader import ConfigError


class ExactMean:
    """Megatron's schedule sums token counts as integers, so Bridge's loss function rounds each micro-batch's sum of
    weights down. The fractions are carried past the schedule, and added back before the gradients are divided."""

    def __init__(self, stock_loss: Callable[..., Any]) -> None:
        self._stock_loss = stock_loss
        self._fractions: list[torch.Tensor] = []

    def loss(self, loss_mask: torch.Tensor, output_tensor: Any, *arguments: Any, **options: Any) -> Any:
        total, rounded, report = self._stock_loss(loss_mask, output_tensor, *arguments, **options)
        weights = (output_tensor[1] if isinstance(output_tensor, tuple) else loss_mask).float().sum()
        report["lm loss"][1] = weights
        if torch.is_grad_enabled():  # an evaluation divides by the report alone
            self._fractions.append(weights - rounded)
        return total, rounded, report

    def take_weights(self, rounded: torch.Tensor) -> torch.Tensor:
        """This rank's sum of weights in the step, from the schedule's count."""
        weights = sum(self._fractions, rounded.double())
        self._fractions.clear()
        return weights


def refuse_pairs(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        "The loader has objective='preference', and Bridge's next-token loss would take the rejected answers for "
        "right ones. Give pretrain() a forward step with a loss for pairs, or use mimo-sft --objective preference."
    )
