"""The config.json of the model that a processor belongs to, for the few things that only it tells."""

from typing import Any

from ..config import LoaderConfig
from ..config.secrets import reveal
from ..errors import ConfigError

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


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
