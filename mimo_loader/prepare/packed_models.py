"""Refuses packing for a transformers model that would let one packed sample see another.

Attention layers are kept apart by restarting positions. Recurrent and convolutional ones, as in Qwen3.5, ignore
positions, and only optional GPU kernels read the bounds of samples.
"""

import logging
from collections.abc import Iterable
from typing import Any

from ..config import LoaderConfig
from ..errors import ConfigError
from .processor import Processor

logger = logging.getLogger("mimo_loader")
_CARRY_STATE = ("linear", "mamba", "conv", "recurrent", "hybrid")  # in the names of layer types


def check_packing(config: LoaderConfig, processor: Processor, warn: bool) -> None:
    if config.packing == "none" or config.batch_format != "transformers":
        return
    model = processor.family.model_config
    if model:
        check_attention_only(config, model)
        return
    _check_layers(config, processor.family.likely_layer_types())
    if warn:
        logger.warning("The processor has no model's config.json beside it, so packing assumes only attention layers.")


def check_attention_only(config: LoaderConfig, model: dict[str, Any]) -> None:
    _check_layers(config, _layer_types(model))


def _check_layers(config: LoaderConfig, kinds: Iterable[str]) -> None:
    if leaking := sorted({kind for kind in kinds if any(word in kind for word in _CARRY_STATE)}):
        raise ConfigError(
            f"packing={config.packing!r} cannot keep samples apart in this model: its {leaking[0]} layers carry one "
            "sample's state into the next. Set packing='none'."
        )


def _layer_types(model: dict[str, Any]) -> list[str]:
    text = model.get("text_config") or model
    listed = text.get("layer_types") or text.get("layers_block_type")
    return listed or [key.partition("_")[0] for key in text if key.startswith(("linear_", "mamba_", "conv_"))]
