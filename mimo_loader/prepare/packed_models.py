"""Refuses packing for a transformers model that would let one packed sample see another.

Attention layers are kept apart by restarting positions. Recurrent and convolutional ones, as in Qwen3.5, ignore
positions, and only optional GPU kernels read the bounds of samples.
"""

import logging
from typing import Any

import torch

from ..config import LoaderConfig
from ..errors import ConfigError
from .processor import Processor

logger = logging.getLogger("mimo_loader")
_CARRY_STATE = ("linear", "mamba", "conv", "recurrent", "hybrid")  # in the names of layer types


def check_packing(config: LoaderConfig, processor: Processor, warn: bool) -> None:
    if config.packing == "none" or config.batch_format != "transformers":
        return
    model = processor.family.model_config
    kinds = _layer_types(model) if model else processor.family.likely_layer_types()
    if leaking := sorted({kind for kind in kinds if any(word in kind for word in _CARRY_STATE)}):
        raise ConfigError(
            f"packing={config.packing!r} cannot keep samples apart in this model: its {leaking[0]} layers carry one "
            "sample's state into the next. Set packing='none'."
        )
    if _images_see_both_ways(model) and not _masks_keep_indices():
        raise ConfigError(
            f"packing={config.packing!r} would give {model['model_type']} wrong attention: in this version of "
            "transformers, its sliding layers look for every packed sample's images where the first one has them. "
            "Set packing='none'."
        )
    if warn and not model:
        logger.warning("The processor has no model's config.json beside it, so packing assumes only attention layers.")


def _layer_types(model: dict[str, Any]) -> list[str]:
    text = model.get("text_config") or model
    listed = text.get("layer_types") or text.get("layers_block_type")
    return listed or [key.partition("_")[0] for key in text if key.startswith(("linear_", "mamba_", "conv_"))]


def _images_see_both_ways(model: dict[str, Any]) -> bool:
    text = model.get("text_config") or {}
    return model.get("model_type") == "gemma3" or text.get("use_bidirectional_attention") == "vision"


def _masks_keep_indices() -> bool:
    """Whether a model's own addition to the mask of a packed row is given indices into that row."""
    from transformers import PreTrainedConfig
    from transformers.masking_utils import create_causal_mask

    mask = create_causal_mask(
        config=PreTrainedConfig(attn_implementation="sdpa"),
        inputs_embeds=torch.zeros(1, 4, 1),
        attention_mask=None,
        past_key_values=None,
        position_ids=torch.tensor([[0, 1, 0, 1]]),
        or_mask_function=lambda batch, head, query, key: (query == 2) & (key == 3),
    )
    return bool(mask[0, 0, 2, 3])
