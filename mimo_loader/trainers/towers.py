"""Has a vision tower encode a pair's images once, though transformers' format holds them for both sides."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from ..common import patched

# Their towers take each image alone, and they read only the outputs that `_once` repeats. The tests run each one.
MODEL_TYPES = ("gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")


@contextlib.contextmanager
def encoding_once(*modules: torch.nn.Module | None) -> Iterator[None]:
    """The tower is still called once, and inside the model's own forward, as DDP, FSDP and ZeRO-3 need."""
    with contextlib.ExitStack() as stack:
        for module in (own for own in modules if own is not None):
            model: Any = next((own for own in module.modules() if isinstance(own, PreTrainedModel)), None)
            if model is not None and model.config.model_type in MODEL_TYPES:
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
