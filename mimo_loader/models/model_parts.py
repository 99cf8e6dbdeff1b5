"""Finds a transformers model's class, its decoder and its towers, without loading any weight."""

import os
from typing import Any

from ..errors import ConfigError

_TOWERS = {"images": "image", "audio": "audio"}  # transformers' name for each modality


def model_class(name: str) -> tuple[Any, Any]:
    """The class of the model at a hub name or folder, and its config. One that also speaks loses that part."""
    from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING as classes
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        where = "" if os.path.isdir(name) else ", which is no folder here"
        raise ConfigError(
            f"Cannot load the model {name!r}{where}: {error} Give a hub name or a saved folder."
        ) from error
    config = getattr(config, "thinker_config", config)
    if type(config) not in classes:
        raise ConfigError(f"{name!r} is a {config.model_type} model, which has no encoder; name a multimodal one.")
    return classes[type(config)], config


def towers_of(model: Any) -> dict[str, Any]:
    """By modality. They do not include a connector that stands beside them."""
    found = {modality: model.get_encoder(modality=theirs) for modality, theirs in _TOWERS.items()}
    return {modality: tower for modality, tower in found.items() if tower not in (None, model, model.base_model)}
