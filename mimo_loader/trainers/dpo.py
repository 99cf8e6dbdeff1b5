"""Where TRL's `DPOTrainer` differs from other trainers: its arguments' order, and its metrics for each pair."""

import contextlib
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainingArguments

from ..common import patched


def is_dpo(trainer: object) -> bool:
    """Without importing TRL, which is optional."""
    return any(own.__name__ == "DPOTrainer" and own.__module__.startswith("trl.") for own in type(trainer).__mro__)


def taking_reference(init: Callable[..., None]) -> Callable[..., None]:
    """Lets a DPOTrainer's constructor take TRL's `(model, ref_model, args)`, as well as `(model, args)`."""

    @functools.wraps(init)
    def with_reference(self: Any, *given: Any, **options: Any) -> None:
        if is_dpo(self) and len(given) > 1 and not isinstance(given[1], TrainingArguments):
            init(self, given[0], *given[2:], ref_model=given[1], **options)
        else:
            init(self, *given, **options)

    return with_reference


def default_arguments() -> Any:
    return importlib.import_module("trl").DPOConfig()


@contextlib.contextmanager
def metrics_by_pairs(trainer: Any, pairs: int) -> Iterator[None]:
    """Around one loss, of which this rank has `pairs` real ones.

    TRL gathers equally many values from each rank, filler's too, and later logs the mean of the batches' means.
    """
    gather = trainer.accelerator.gather
    counts = gather(torch.tensor([pairs], device=trainer.args.device)).tolist()
    width = max(*counts, 1)

    def real_ones(values: torch.Tensor) -> torch.Tensor:
        if values.ndim == 0:  # a sum over supervised tokens, which filler lacks
            return gather(values)
        by_rank = gather(torch.nn.functional.pad(values, (0, width - len(values)))).split(width)
        return torch.cat([own[:count] for own, count in zip(by_rank, counts, strict=True)])

    new: dict[str, dict[str, list[float]]] = {mode: defaultdict(list) for mode in trainer._metrics}
    with patched(trainer.accelerator, "gather", real_ones), patched(trainer, "_metrics", new):
        yield
    for mode, metrics in new.items():
        for name, values in metrics.items():
            if name == "num_tokens":  # a running total
                trainer._metrics[mode][name] = values
            elif any(counts):  # once for each pair, so that TRL's plain mean is one over pairs
                trainer._metrics[mode][name] += values * sum(counts)
