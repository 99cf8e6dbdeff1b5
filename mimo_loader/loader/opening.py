"""Chooses the source for a loader's arguments. Nothing else in the loader knows which sources there are."""

from typing import Any

from ..chat_source.source import ChatSource
from ..config import LoaderConfig
from ..dataset_source import DatasetSource, chat_settings
from ..errors import ConfigError
from ..sample_source import SampleSource


def open_source(config: LoaderConfig, source: Any, collate_fn: Any = None, costs: Any = None) -> SampleSource:
    if collate_fn is not None and not isinstance(source, SampleSource | None):
        return DatasetSource(config, source, collate_fn, costs)
    if collate_fn is not None or costs is not None:
        raise ConfigError(
            "collate_fn and costs are for samples of your own; pass a map-style dataset as source, and a collate_fn."
        )
    if isinstance(source, SampleSource):
        if source.config != config:
            raise ConfigError("The source was made with another config than the loader's; give both the same one.")
        return source
    if source is not None and config.processor is None:
        raise ConfigError(
            "No processor is named. For chat rows, set processor to a model's hub name or folder. For samples of "
            "your own, pass collate_fn, such as torch.utils.data.default_collate."
        )
    return ChatSource(config, source)


def open_for_planning(config: LoaderConfig, source: Any) -> SampleSource:
    """Where no sample will be made, so that neither a processor nor a collate_fn need be given."""
    if isinstance(source, SampleSource):
        return source
    if source is None or chat_settings(config):
        return ChatSource(config, source)
    return DatasetSource(config, source, collate_fn=None)
