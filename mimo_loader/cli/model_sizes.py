"""How large a model's modules are, from its config alone."""

from typing import Any, NamedTuple

import torch

from ..layout import LANGUAGE
from ..models.model_parts import model_class, towers_of


class ModuleSize(NamedTuple):
    weights: int
    active: int  # that one position is multiplied by: without embeddings and idle experts
    layers: int
    width: int
    heads: int  # of keys and values, which TP must divide
    patch_values: int  # the numbers in one of an image's patches


def module_sizes(name: str) -> dict[str, ModuleSize]:
    """The language model's, and each tower's under its modality. Connectors are small, and left out."""
    kind, config = model_class(name)
    with torch.device("meta"):
        model = kind(config)
    sizes = {modality: _size(tower, tower.config) for modality, tower in towers_of(model).items()}
    whole = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    return {**sizes, LANGUAGE: _size(whole, config.get_text_config())}


def _size(module: torch.nn.Module, config: Any) -> ModuleSize:
    def setting(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 1)

    experts, chosen = setting("num_local_experts", "num_experts", "n_routed_experts"), setting("num_experts_per_tok")
    active = sum(
        weight.numel() * chosen // experts if ".experts." in f".{path}." else weight.numel()
        for path, part in module.named_modules()
        if not isinstance(part, torch.nn.Embedding)
        for weight in part.parameters(recurse=False)
    )
    return ModuleSize(
        weights=sum(weight.numel() for weight in module.parameters()),
        active=active,
        layers=setting("num_hidden_layers", "depth", "encoder_layers"),
        width=setting("embed_dim", "hidden_size", "d_model"),
        heads=setting("num_key_value_heads", "num_attention_heads", "num_heads"),
        patch_values=3 * setting("patch_size") ** 2 * setting("temporal_patch_size"),
    )
