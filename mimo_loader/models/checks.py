"""Refuses packing and positions that a model would be trained wrongly on, without a sign.

Attention layers keep packed samples apart by restarting positions. Recurrent and convolutional ones ignore positions,
and only Qwen3.5's kernels are known to take bounds instead. And a model with a scheme of its own derives its positions
only when it is given none.
"""

import functools
import importlib
import importlib.util
import json
import pkgutil
from typing import Any

import torch

from ..config import LoaderConfig
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout
from .processor import Processor

_CARRY_STATE = ("linear", "mamba", "conv", "recurrent", "hybrid")  # in the names of layer types
# Their attention layers do not get the restarting positions, so flash attention must be told the bounds of samples.
_NEED_BOUNDS = ("cohere_compass", "ernie4_5_vl_moe", "glm4v_moe")
# These keep the bounds from their towers, in later versions. Other models get none, since they may pass them on.
_TAKE_BOUNDS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_LINEAR_KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}  # Qwen3.5's, by module
_WORDS_FOR_AXES = ("mrope", "xdrope")  # in a config.json


def check_packing(config: LoaderConfig, layout: Layout, processor: Processor) -> None:
    if config.packing == "none" or config.batch_format != "transformers":
        return
    if (cp := layout.modules[LANGUAGE].cp) > 1:
        raise ConfigError(
            f"packing={config.packing!r} cannot keep samples apart under cp={cp}: torch's context parallelism lets "
            "each token see all that is before it in its row. Set packing='none'."
        )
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


def check_loaded_model(config: LoaderConfig, processor: Processor, loaded: Any, uses_hub_kernels: bool) -> None:
    """For a trainer, which has the model. `loaded` is that model's config, which also tells how it attends."""
    model = getattr(loaded, "thinker_config", loaded).to_dict()
    _check_layers(config, model, _layer_types(model))
    if has_linear_kernels(model) and (uses_hub_kernels or not has_linear_kernels(processor.family.model_config)):
        raise ConfigError(
            f"packing={config.packing!r} keeps samples apart in {model['model_type']} only if its own layers are told "
            "their bounds. Load it without use_kernels and name its folder as the processor, or set packing='none'."
        )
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


def takes_bounds(model: dict[str, Any]) -> bool:
    """Whether a packed batch has `cu_seq_lens_q` and its kin."""
    return needs_bounds(model) or (model.get("model_type") in _TAKE_BOUNDS and _towers_drop_bounds())


def has_linear_kernels(model: dict[str, Any]) -> bool:
    """Whether its linear attention keeps samples apart by `cu_seq_lens_q` and `seq_idx`, or else fails."""
    return (
        model.get("model_type") in ("qwen3_5", "qwen3_5_moe") and _towers_drop_bounds() and _fallbacks_refuse_bounds()
    )


@functools.cache
def _towers_drop_bounds() -> bool:
    from transformers.utils import generic

    wrap = getattr(generic, "accepts_precomputed_kwargs", None)
    return wrap is not None and not wrap("image")(lambda **given: given)(cu_seq_lens_q=0)


@functools.cache
def _fallbacks_refuse_bounds() -> bool:
    """Where a kernel is absent, earlier versions run torch code that passes over the bounds."""
    from transformers.integrations import hub_kernels

    wrap = getattr(hub_kernels, "use_kernel_func_from_hub_with_fallback", None)
    try:
        if wrap is not None:
            wrap("probe", "mimo_loader.absent")(lambda **_: None)(seq_idx=0)
    except ValueError:
        return True
    return False


def _uses_flash(part: Any) -> bool:
    return "flash" in (part._attn_implementation or "")


def _check_layers(config: LoaderConfig, model: dict[str, Any], kinds: list[str]) -> None:
    if leaking := sorted({kind for kind in kinds if any(word in kind for word in _CARRY_STATE)}):
        missing = [name for module, name in _LINEAR_KERNELS.items() if not importlib.util.find_spec(module)]
        if missing or not has_linear_kernels(model):
            other_fix = f", or install {' and '.join(missing)}" if has_linear_kernels(model) else ""
            raise ConfigError(
                f"packing={config.packing!r} cannot keep samples apart in this model: its {leaking[0]} layers carry "
                f"one sample's state into the next. Set packing='none'{other_fix}."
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


def check_positions(config: LoaderConfig, layout: Layout, processor: Processor) -> None:
    if config.batch_format == "transformers" and config.packing == "none" and layout.modules[LANGUAGE].cp == 1:
        return
    family = processor.family
    if family.gives_positions:
        if config.batch_format == "transformers" and config.packing != "none":
            raise ConfigError(
                "transformers tells packed samples apart by their positions, which a family's own could defeat; set "
                "packing='none', or use batch_format='megatron'."
            )
        return
    if model := _with_unknown_scheme(processor):
        raise ConfigError(
            f"The positions of {model} follow a scheme of its own, which the loader does not know, so those that it "
            "would supply could be wrong. Use batch_format='transformers' with packing='none' and cp=1, where the "
            "model derives them, or set family to an ImageFamily that has `positions`."
        )


def _with_unknown_scheme(processor: Processor) -> str | None:
    """The model's type, from its config.json if transformers knows that, and else from its processor."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    family, model = processor.family, processor.family.model_config
    named = model.get("model_type", "")
    if named in family.position_models:
        return None
    classes = _model_classes(model_type_to_module_name(named)) if named in CONFIG_MAPPING_NAMES else []
    if _has_own_scheme(classes):
        return named
    if family.position_type is not None:  # wrong only for a known model that sees images and counts its positions
        return named if any("image" in getattr(kind, "input_modalities", ()) for kind in classes) else None
    if any(word in json.dumps(model).lower() for word in _WORDS_FOR_AXES):
        return named or processor.name
    if classes:
        return None
    packages = [kind.__module__.split(".") for kind in type(processor.stock).__mro__]
    own = [package[2] for package in packages if package[:2] == ["transformers", "models"]]
    with_scheme = next((name for name in own if _has_own_scheme(_model_classes(name))), None)
    return with_scheme or (processor.name if not own and _has_grids(processor.stock) else None)


def _has_grids(stock: Any) -> bool:
    """All that can be told of a model from outside transformers that has no config.json."""
    return any(name.endswith("grid_thw") for name in getattr(stock, "model_input_names", ()))


def _has_own_scheme(classes: list[type]) -> bool:
    return any(hasattr(kind, "get_rope_index") for kind in classes)


def _model_classes(name: str) -> list[type]:
    """Those that one of transformers' packages defines. The inner ones, which derive positions, have no registry."""
    package = importlib.import_module(f"transformers.models.{name}")
    names = [found.name for found in pkgutil.iter_modules(package.__path__) if found.name.startswith("modeling_")]
    modules = [importlib.import_module(f"{package.__name__}.{own}") for own in names]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return [kind for kind in classes if kind.__module__.startswith(f"{package.__name__}.")]
