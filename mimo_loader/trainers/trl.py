"""Where TRL's trainers differ from Trainer: their arguments, and DPO's metrics and doubled images."""

import contextlib
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainingArguments

from ..common import patched

# Their towers take each image alone, and they read only the outputs that `_once` repeats. The tests run each one.
ENCODE_ONCE = ("gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")


def trl_bases(trainer: object) -> set[str]:
    """The names of TRL's classes that it derives from. TRL is optional, so it is not imported."""
    return {base.__name__ for base in type(trainer).__mro__ if base.__module__.startswith("trl.")}


def is_dpo(trainer: object) -> bool:
    return "DPOTrainer" in trl_bases(trainer)


def default_arguments(trainer: object) -> Any:
    """TRL's have other defaults than Trainer's, such as the learning rate."""
    for method in ("DPO", "SFT"):
        if f"{method}Trainer" in trl_bases(trainer):
            return getattr(importlib.import_module("trl"), f"{method}Config")()
    return TrainingArguments()


def taking_reference(init: Callable[..., None]) -> Callable[..., None]:
    """Lets a DPOTrainer's constructor take TRL's `(model, ref_model, args)`, as well as `(model, args)`."""

    @functools.wraps(init)
    def with_reference(self: Any, *given: Any, **options: Any) -> None:
        if is_dpo(self) and len(given) > 1 and not isinstance(given[1], TrainingArguments):
            init(self, given[0], *given[2:], ref_model=given[1], **options)
        else:
            init(self, *given, **options)

    return with_reference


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


@contextlib.contextmanager
def encoding_once(*models: Any) -> Iterator[None]:
    """Has a vision tower encode a pair's images once, though the batch holds them for both sides.

    The tower is still called once, and inside the model's own forward, as DDP, FSDP and ZeRO-3 need.
    """
    with contextlib.ExitStack() as stack:
        for model in models:
            if model is not None and model.config.model_type in ENCODE_ONCE:
                once = functools.partial(_once, model.base_model.get_image_features)
                stack.enter_context(patched(model.base_model, "get_image_features", once))
        yield


def _once(encode: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """The halves differ if a rejected side has images of its own, or if there is only a blank."""
    tensors = [own for own in (*given, *named.values()) if torch.is_tensor(own)]
    if not all(len(own) % 2 == 0 and torch.equal(*own.chunk(2)) for own in tensors):
        return encode(*given, **named)
    output = encode(*map(_half, given), **{name: _half(own) for name, own in named.items()})
    output.pooler_output = _twice(output.pooler_output)
    if getattr(output, "deepstack_features", None):
        output.deepstack_features = [_twice(level) for level in output.deepstack_features]
    return output


def _half(value: Any) -> Any:
    return value.chunk(2)[0] if torch.is_tensor(value) else value


def _twice(embeddings: Any) -> Any:
    """They are one tensor, or a sequence with one for each image. Autograd sums the two uses' gradients."""
    return torch.cat([embeddings, embeddings]) if torch.is_tensor(embeddings) else embeddings * 2
