"""AdamW on one rank's weights, with a schedule and a gradient norm that are the whole model's."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from .groups import owned_weights
from .options import TrainOptions
from .trainer import Trainer


class Update(NamedTuple):
    lr: float
    grad_norm: float  # before clipping


class Optimizer:
    """The rate is a function of the iteration, so a checkpoint needs nothing for it."""

    def __init__(self, trainer: Trainer, options: TrainOptions) -> None:
        self._trainer, self._options = trainer, options
        self._learning = [weight for weight in trainer.weights.values() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in self._learning if weight.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [weight for weight in self._learning if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, options.peak_lr)
        self.state = self._adam.state

    def step(self, iteration: int, last: int) -> Update:
        """All ranks must call it, also those on which nothing learns. `last` is the run's last iteration."""
        rate, norm = self._rate(iteration - 1, self._options.lr_decay_iters or last), self._gradient_norm()
        if self._options.clip_grad and self._learning:
            torch.nn.utils.clip_grads_with_norm_(self._learning, self._options.clip_grad, norm)
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        return Update(rate, norm.item())

    def _rate(self, done: int, decay_iters: int) -> float:
        from transformers import get_scheduler

        options, warm_up = self._options, self._options.lr_warmup_iters
        style = "constant_with_warmup" if options.lr_decay_style == "constant" else options.lr_decay_style
        end = max(decay_iters, warm_up + 1)
        share = get_scheduler(style, self._adam, warm_up, end).lr_lambdas[0](min(done, end))
        floor = options.min_lr if done >= warm_up else 0.0
        return floor + (options.peak_lr - floor) * share

    def _gradient_norm(self) -> torch.Tensor:
        owned = (weight for piece in self._trainer.pieces for weight in owned_weights(piece).values())
        gradients = [weight.grad for weight in owned if weight.grad is not None]
        squared = torch.nn.utils.get_total_norm(gradients).to(self._trainer.device).square()
        dist.all_reduce(squared)
        return squared.sqrt()
