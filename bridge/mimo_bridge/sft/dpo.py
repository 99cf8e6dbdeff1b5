"""Direct preference optimization, with the sigmoid loss, against the weights that the run began with."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from mimo_loader import AlignmentError, Batch

from .trainer import Loss, Trainer

_HELD = 8  # micro-batches that an evaluation keeps at once


class PreferenceTrainer(Trainer):
    """Runs each batch twice: forward with the reference's weights in the model, and then with its own.

    The model stays out of training mode, since dropout would make the two passes differ by chance.
    """

    others = ("reward_margin", "reward_accuracy")

    def __init__(self, *arguments: Any, beta: float) -> None:
        super().__init__(*arguments)
        self._beta = beta
        self.model.eval()

    def fix_reference(self) -> None:
        """Call it before the first step, and after a checkpoint has given its part. Other weights never change."""
        for weight in self.weights.values():
            if weight.requires_grad and weight not in self.reference:
                self.reference[weight] = weight.detach().clone()

    def run(self, batches: Iterator[Batch], micro_batches: int, *, training: bool = True) -> Loss:
        self.model.zero_grad()
        sums = []
        for numbers in itertools.batched(range(micro_batches), micro_batches if training else _HELD):
            held = [next(batches) for _ in numbers]
            with self._as_reference():
                scores = iter(self._pass(iter(held), len(held), self._score, training=False))
            sums += self._pass(iter(held), len(held), functools.partial(self._loss, scores), training=training)
        # Every CP rank has the whole pairs' loss, and the gradients of its own tokens.
        return self._mean(sums if self._role.cp_rank == 0 else [], training)

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[None]:
        own = {weight: weight.data for weight in self.reference}
        try:
            for weight, data in self.reference.items():
                weight.data = data
            yield
        finally:
            for weight, data in own.items():
                weight.data = data

    def _score(self, batch: Batch, loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[Any, ...]:
        """A loss function, as the schedule wants one, that only reports the log-probabilities."""
        return losses.new_zeros(()), losses.new_zeros((), dtype=torch.int), self._sums(batch, -losses * loss_mask)

    def _loss(
        self, scores: Iterator[torch.Tensor], batch: Batch, loss_mask: torch.Tensor, losses: torch.Tensor
    ) -> tuple[Any, ...]:
        chosen, rejected = self._beta * (self._sums(batch, -losses * loss_mask) - next(scores))
        # Neither filler nor a pair that has lost its loss, as to an unreadable image, has a supervised token.
        margins = (chosen - rejected)[(self._sums(batch, loss_mask) > 0).all(dim=0)]
        total, pairs = -F.logsigmoid(margins).sum(), margins.new_tensor(len(margins))
        return total, pairs.int(), torch.stack([total, pairs, margins.sum(), (margins > 0).sum()]).detach()

    def _sums(self, batch: Batch, values: torch.Tensor) -> torch.Tensor:
        """Over each whole sequence's tokens: a row for the chosen sides, and one for the rejected."""
        bounds, places = batch["cu_seqlens_padded"], batch.sequence_samples
        sequences = values.unbind() if bounds is None else values[0].split(bounds[0].diff().tolist())
        if len(sequences) != len(places) or places[::2] != places[1::2]:
            raise AlignmentError(
                f"A batch has {len(sequences)} sequences, of the samples {places}, and DPO needs two of each in turn; "
                "give the loader objective='preference'."
            )
        own = torch.stack([sequence.sum(dtype=torch.float64) for sequence in sequences])
        whole = own.detach().clone()
        dist.all_reduce(whole, group=self.chunks[-1].groups.cp)
        return (whole + (own - own.detach())).view(-1, 2).T
