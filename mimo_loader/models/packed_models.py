"""Refuses packing for a transformers model that would let one packed sample see another.

Attention layers are kept apart by restarting positions. Recurrent and convolutional ones, as in Qwen3.5, ignore
positions, and only optional GPU kernels read the bounds of samples.
"""

from typing import Any

import torch

from ..config import LoaderConfig
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout
from .processor import Processor

_CARRY_STATE = ("linear", "mamba", "conv", "recurrent", "hybrid")  # in the names of layer types
# Their attention layers do not get the restarting positions, so flash attention must be told the bounds of samples.
# Other models get none, because they would pass them on to their towers too.
_NEED_BOUNDS = ("cohere_compass", "ernie4_5_vl_moe", "glm4v_moe")


def check_packing(config: LoaderConfig, layout: Layout, processor: Processor) -> None:
    if config.packing == "none" or config.batch_format != "transformers":
        return
    model = processor.family.model_config
    if not model and not processor.family.tuned:
        raise ConfigError(
            f"packing={config.packing!r} keeps samples apart only in some models, and {processor.name} has no "
            "config.json beside it to tell which this is. Save the model's config in the processor's folder, or set "
            "packing='none'."
        )
    _check_layers(config, model, _layer_types(model) if model else processor.family.likely_layer_types())
    chunk = (model.get("text_config") or model).get("attention_chunk_size")
    longest = config.seq_length * config.micro_batch_size // layout.modules[LANGUAGE].dp
    if chunk and longest > chunk:
        raise ConfigError(
            f"packing={config.packing!r} makes rows of up to {longest} tokens, and this model attends within chunks of "
            f"{chunk}, which would cut through samples. Lower seq_length or micro_batch_size, or set packing='none'."
        )


def check_loaded_model(config: LoaderConfig, processor: Processor, loaded: Any) -> None:
    """For a trainer, which has the model. `loaded` is that model's config, which also tells how it attends."""
    model = getattr(loaded, "thinker_config", loaded).to_dict()
    _check_layers(config, model, _layer_types(model))
    if not (needs_bounds(model) and _uses_flash(loaded.get_text_config())):
        return
    if _uses_flash(loaded.vision_config) or not needs_bounds(processor.family.model_config):
        raise ConfigError(
            f"packing={config.packing!r} cannot keep samples apart in {model['model_type']} with flash attention, "
            "since its vision tower would be given their bounds too. Load it with attn_implementation="
            "{'text_config': 'flash_attention_2', 'vision_config': 'sdpa'} and name its folder as the processor, or "
            "set packing='none'."
        )


def needs_bounds(model: dict[str, Any]) -> bool:
    return any(own.get("model_type", "").startswith(_NEED_BOUNDS) for own in (model, model.get("text_config") or {}))


def _uses_flash(part: Any) -> bool:
    return "flash" in (part._attn_implementation or "")


def _check_layers(config: LoaderConfig, model: dict[str, Any], kinds: list[str]) -> None:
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
