"""Public datasets that have a name, as in Megatron-Bridge."""

import dataclasses
import os
from typing import Any

from ..config import DatasetConfig
from ..errors import ConfigError, suggest
from ..storage.locate import local_path

PRESETS: dict[str, dict[str, Any]] = {
    "cord_v2": {"path": "naver-clova-ix/cord-v2", "schema": "cord_v2"},
    "medpix": {"path": "mmoukouba/MedPix-VQA", "schema": "qa", "columns": {"image": "image_id"}},
    "raven": {"path": "HuggingFaceM4/the_cauldron", "subset": "raven", "schema": "cauldron"},
    "rdr": {"path": "quintend/rdr-items", "schema": "caption"},
}


def with_preset(config: DatasetConfig) -> DatasetConfig:
    """The preset's values wherever the config gives none. With a `path`, that is a local copy."""
    if config.name is None:
        return config
    if config.name not in PRESETS:
        raise ConfigError(f"name={config.name!r} is not a preset. {suggest(config.name, PRESETS)} Or set path.")
    unset = {key: value for key, value in PRESETS[config.name].items() if getattr(config, key) is None}
    folder = local_path(config.path) if config.path and os.path.exists(local_path(config.path)) else None
    if folder and not os.path.isdir(f"{folder}/{unset.get('subset')}"):  # the copy holds just that subset
        unset.pop("subset", None)
    return dataclasses.replace(config, **unset)
