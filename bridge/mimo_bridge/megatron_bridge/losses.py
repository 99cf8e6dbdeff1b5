"""Keeps Bridge's next-token loss right: an exact mean under fractional weights, and never on preference pairs."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mimo_loader import ConfigError

from ..mean import Fractions


class ExactMean(Fractions):
    """Bridge's loss function rounds each micro-batch's sum of weights down, also in its report."""

    def __init__(self, stock_loss: Callable[..., Any]) -> None:
        super().__init__()
        self._stock_loss = stock_loss

    def loss(self, loss_mask: torch.Tensor, output_tensor: Any, *arguments: Any, **options: Any) -> Any:
        total, rounded, report = self._stock_loss(loss_mask, output_tensor, *arguments, **options)
        weights = (output_tensor[1] if isinstance(output_tensor, tuple) else loss_mask).float().sum()
        report["lm loss"][1] = weights
        self.note(weights, rounded)
        return total, rounded, report


def refuse_pairs(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        "The loader has objective='preference', and Bridge's next-token loss would take the rejected answers for "
        "right ones. Give pretrain() a forward step with a loss for pairs, or use mimo-sft --objective preference."
    )
