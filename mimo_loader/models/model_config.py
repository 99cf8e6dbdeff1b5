"""What is known of a transformers model without loading a weight: its config.json, its class and its towers."""

import os
from typing import Any

from ..config import LoaderConfig
from ..config.secrets import reveal
from ..errors import ConfigError

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_TOWERS = {"images": "image", "audio": "audio"}  # transformers' name for each modality


def read_model_config(processor: Any, config: LoaderConfig) -> dict[str, Any]:
    """Empty if there is none. For a model that also speaks, that of its part that reads and writes."""
    from transformers import PreTrainedConfig

    name = processor.tokenizer.name_or_path
    options = {key: value for key, value in reveal(config.processor_kwargs).items() if key in HUB_OPTIONS}
    try:
        found = PreTrainedConfig.get_config_dict(name, **options)[0] if name else {}
    except OSError:  # transformers' word for an absent one
        return {}
    return found.get("thinker_config") or found


def check_decoder_only(model: dict[str, Any]) -> None:
    if model.get("is_encoder_decoder"):
        raise ConfigError(
            f"{model.get('model_type')} is an encoder-decoder model, whose encoder would be given the answers along "
            "with the questions. Use a decoder-only model."
        )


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
