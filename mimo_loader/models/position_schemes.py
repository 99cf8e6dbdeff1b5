"""Refuses to supply positions to a model that has a scheme of its own, which the family does not follow.

A model derives its own positions only when it is given none, so wrong ones would be trained on without a sign.
"""

import json
from pathlib import Path
from typing import Any

from ..config import LoaderConfig
from ..errors import ConfigError
from .processor import Processor

_WORDS_FOR_AXES = ("mrope", "xdrope")  # in a config.json


def check_positions(config: LoaderConfig, processor: Processor) -> None:
    if config.batch_format == "transformers" and config.packing == "none":
        return
    family = processor.family
    if family.gives_positions:
        if config.batch_format == "transformers":
            raise ConfigError(
                "transformers tells packed samples apart by their positions, which a family's own could defeat; set "
                "packing='none', or use batch_format='megatron'."
            )
        return
    if model := _with_unknown_scheme(processor):
        raise ConfigError(
            f"The positions of {model} follow a scheme of its own, which the loader does not know, so those that it "
            "would supply could be wrong. Use batch_format='transformers' with packing='none', where the model "
            "derives them, or set family to an ImageFamily that has `positions`."
        )


def _with_unknown_scheme(processor: Processor) -> str | None:
    """The model's type, from its config.json if transformers knows that, and else from its processor."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    family, model = processor.family, processor.family.model_config
    named = model.get("model_type", "")
    if named in family.position_models:
        return None
    source = _modeling_source(model_type_to_module_name(named)) if named else ""
    if "def get_rope_index" in source:
        return named
    if family.position_type is not None:  # wrong only for a known model that sees images and counts its positions
        return named if "pixel_values" in source else None
    if any(word in json.dumps(model).lower() for word in _WORDS_FOR_AXES):
        return named or processor.name
    if source:
        return None
    packages = [kind.__module__.split(".") for kind in type(processor.stock).__mro__]
    own = [package[2] for package in packages if package[:2] == ["transformers", "models"]]
    with_scheme = next((name for name in own if "def get_rope_index" in _modeling_source(name)), None)
    return with_scheme or (processor.name if not own and _has_grids(processor.stock) else None)


def _has_grids(stock: Any) -> bool:
    """All that can be told of a model from outside transformers that has no config.json."""
    return any(name.endswith("grid_thw") for name in getattr(stock, "model_input_names", ()))


def _modeling_source(package: str) -> str:
    """Read and not imported, since an import takes seconds and may need other packages."""
    import transformers

    files = (Path(transformers.__file__).parent / "models" / package).glob("modeling_*.py")
    return "".join(file.read_text(encoding="utf-8") for file in files)
