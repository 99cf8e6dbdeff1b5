"""Which of a chunk's weights learn, whole or through LoRA, and whether its activations are kept."""

import functools
import math
import re
from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from mimo_loader.layout import LANGUAGE

from .groups import ModelChunk, generator_for
from .options import TrainOptions

_CONNECTOR = re.compile(r"\.(connector|merger|deepstack_merger_list|multi_modal_projector|audio_tower\.proj)\.")


def tuned(chunk: ModelChunk, options: TrainOptions) -> ModelChunk:
    frozen = options.freeze_llm if chunk.role.module == LANGUAGE else options.freeze_vision
    for name, weight in chunk.weights.items():
        weight.requires_grad_(bool(_CONNECTOR.search(name)) or not (frozen or options.lora))
    if options.lora:
        chunk = chunk._replace(weights=chunk.weights | _add_adapters(chunk, options, learn=not frozen))
    if options.recompute_granularity:
        _recompute_layers(chunk.module)
    return chunk


def merge_adapters(chunk: ModelChunk) -> None:
    """Into the weights that they stand beside."""
    from peft.tuners.lora import LoraLayer

    for module in chunk.module.modules():
        if isinstance(module, LoraLayer):
            module.merge()


def _add_adapters(chunk: ModelChunk, options: TrainOptions, learn: bool) -> dict[str, nn.Parameter]:
    """Beside each linear layer but the connector's and the head. Frozen parts get them too, as zeros, so that a
    checkpoint has the same weights whatever is frozen."""
    import peft

    names = {id(weight): name for name, weight in chunk.weights.items()}
    linear = {path: names[id(own.weight)] for path, own in chunk.module.named_modules() if isinstance(own, nn.Linear)}
    targets = {path: name for path, name in linear.items() if not _CONNECTOR.search(name) and "lm_head" not in path}
    learning = [weight for weight in chunk.weights.values() if weight.requires_grad]
    rank, alpha = options.adapter_sizes
    pattern = "|".join(map(re.escape, targets))
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern), chunk.module)
    for weight in learning:  # peft has frozen them
        weight.requires_grad_(True)
    adapters: dict[str, nn.Parameter] = {}
    for path, name in targets.items():
        layer: Any = chunk.module.get_submodule(path)
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        nn.init.kaiming_uniform_(down, math.sqrt(5), generator=generator_for(name))
        adapters |= {f"{name}.lora_A": down.requires_grad_(learn), f"{name}.lora_B": up.requires_grad_(learn)}
    return adapters


def _recompute_layers(module: nn.Module) -> None:
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in module.modules():
        if isinstance(layer, GradientCheckpointingLayer | TransformerLayer):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
