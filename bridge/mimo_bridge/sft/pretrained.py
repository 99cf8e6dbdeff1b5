"""Loads one rank's piece of a transformers model: an encoder, or a pipeline stage of its decoder.

One rule cuts them all. The model is built without weights, what other ranks run is taken out, and transformers
then reads the weights of what is left.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mimo_loader import ConfigError
from mimo_loader.common.patching import patched
from mimo_loader.layout import LANGUAGE
from mimo_loader.models.model_parts import model_class, towers_of

from .groups import Piece, Seat, transformer_config
from .stages import AudioEncoder, Encoder, Layer, Stage, row_width

# Others may do more between their parts than the rule knows of, and would then train wrongly without a sign.
_TESTED = (
    *("gemma3", "idefics3", "llava", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def load(
    name: str, dtype: torch.dtype = torch.float32, cut: Callable[[Any], None] = lambda model: None
) -> tuple[Any, set[str]]:
    """The model, and the stored weights that it has no place for. `cut` changes it before any weight is read."""
    kind, config = model_class(name)
    if config.model_type not in _TESTED:
        raise ConfigError(
            f"{name!r} is a {config.model_type} model, and this recipe can split only {', '.join(_TESTED)}. Train it "
            "unsplit, with transformers' Trainer or Lightning."
        )
    construct = kind.__init__

    def construct_and_cut(model: Any, *arguments: Any, **options: Any) -> None:
        construct(model, *arguments, **options)
        cut(model)

    try:
        with patched(kind, "__init__", construct_and_cut):
            model, found = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {error} Give a hub name or a saved folder.") from error
    if missing := sorted(found["missing_keys"]):
        raise ConfigError(
            f"{name!r} lacks {len(missing)} weights, such as {missing[0]}, which each rank would draw for itself. "
            "Load it with transformers once, and save it whole."
        )
    return model, set(found["unexpected_keys"])


def build(seat: Seat, name: str, modality: str | None, aux_loss_coeff: float | None = None) -> Piece:
    """The encoder of a modality, or else a stage of the language model."""
    model, _ = load(name, cut=lambda model: _keep_encoder(model, modality) if modality else _keep_stage(model, seat))
    weights, decoder = dict(model.named_parameters()), model.get_decoder()
    config = transformer_config(seat.layout, row_width(model))
    if modality:
        return Piece(seat, (AudioEncoder if modality == "audio" else Encoder)(model.base_model), config, weights)
    tied = next((key for key, weight in weights.items() if _is_tied(model) and weight is model.lm_head.weight), None)
    decoder.layers = nn.ModuleList(Layer(number, layer) for number, layer in enumerate(decoder.layers))
    return Piece(seat, Stage(model, seat.role.last_stage, aux_loss_coeff), config, weights, tied)


def _keep_encoder(model: Any, modality: str) -> None:
    others = [tower for own, tower in towers_of(model).items() if own != modality]
    _remove(model, [model.get_decoder(), model.lm_head, *others])


def _keep_stage(model: Any, seat: Seat) -> None:
    decoder, role, stages = model.get_decoder(), seat.role, seat.layout.modules[LANGUAGE].pp
    count = len(decoder.layers)
    if stages > count:
        raise ConfigError(f"pp={stages} is more than the model's {count} layers; lower it.")
    own = range(role.pp_rank * count // stages, (role.pp_rank + 1) * count // stages)
    foreign = [part for part in model.base_model.children() if part is not decoder]
    foreign += [layer for number, layer in enumerate(decoder.layers) if number not in own]
    foreign += [] if role.last_stage else [decoder.norm]
    # A tied weight is stored under one of its two names, so a stage that needs it keeps both.
    if not (_is_tied(model) and (role.first_stage or role.last_stage)):
        foreign += [] if role.first_stage else [decoder.embed_tokens]
        foreign += [] if role.last_stage else [model.lm_head]
    _remove(model, foreign)


def _remove(model: Any, parts: list[nn.Module]) -> None:
    """Each gives way to a module that passes its input on, so that the others keep their names."""
    for name in [name for name, module in model.named_modules() if any(module is part for part in parts)]:
        model.set_submodule(name, nn.Identity())
    left = dict(model.named_parameters(remove_duplicate=False))
    model.all_tied_weights_keys = {copy: source for copy, source in model.all_tied_weights_keys.items() if copy in left}


def _is_tied(model: Any) -> bool:
    return "lm_head.weight" in model.all_tied_weights_keys
