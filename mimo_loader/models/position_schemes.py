"""Refuses to supply positions to a model that has a scheme of its own, which the family does not follow.

A model derives its own positions only when it is given none, so wrong ones would be trained on without a sign.
"""

import importlib
import json
import pkgutil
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
