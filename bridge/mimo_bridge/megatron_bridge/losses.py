"""Keeps Bridge's next-token loss right: an exact mean under fractional weights, and never on preference pairs."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mimo_loader import ConfigError

from ..run import Run


def hook_losses(run: Run, home: Any, is_stock_step: bool) -> None:
    """`home` is the module in which Bridge's forward step finds its loss function."""
    has_pairs = any(each.objective == "preference" for each in run.configs)
    if has_pairs and is_stock_step:
        _refuse_pairs()
    # A forward step of the user's may wrap Bridge's, or have imported its loss function.
    run.wrap(home, "masked_next_token_loss", _refuse_pairs if has_pairs else _unrounded)
    run.hook_losses()


def _unrounded(
    stock: Callable[..., Any], loss_mask: torch.Tensor, output_tensor: Any, *given: Any, **options: Any
) -> Any:
    """Bridge rounds each micro-batch's sum of weights down, also in its report."""
    total, _, report = stock(loss_mask, output_tensor, *given, **options)
    weights = (output_tensor[1] if isinstance(output_tensor, tuple) else loss_mask).float().sum()
    report["lm loss"][1] = weights
    return total, weights, report


def _refuse_pairs(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        "The loader has objective='preference', and Bridge's next-token loss would take the rejected answers for "
        "right ones. Give pretrain() a forward step with a loss for pairs, or use mimo-sft --objective preference."
    )
