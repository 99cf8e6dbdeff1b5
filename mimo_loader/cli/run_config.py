"""The config that a command opens: the user's, with the processor that their run would have."""

import dataclasses

from ..chat_source.source import ChatSource
from ..common import spread
from ..config import LoaderConfig
from ..errors import DataError
from ..layout import IMAGES
from ..sources.dataset import Dataset
from ..workers.pool import most_workers
from . import demo
from .flags import TINY_OMNI, Settings, names_no_data, with_demo_parts

_ROWS = 16  # of each dataset, that are searched for video and sound


def config_of_run(settings: Settings, announce: bool = True) -> LoaderConfig:
    config, model = settings.config, settings.train.get("hf_model")
    if config.processor is None and model is not None:  # as mimo-sft has it
        config = dataclasses.replace(
            config, processor=demo.tiny_omni(config.cache_dir) if model == TINY_OMNI else model
        )
    # A layout's modules choose the built-in processor. Without one, the data does.
    by_data = config.processor is None and "layout" not in settings.given and not names_no_data(config)
    clips = by_data and any(map(_has_clips, ChatSource(config).datasets))
    return with_demo_parts(config, settings.layout, announce, clips)


def _has_clips(dataset: Dataset) -> bool:
    for number in spread(dataset.rows, _ROWS):
        try:
            media = dataset.conversation(dataset.peek(number)).media
        except DataError:  # judged when its turn comes, unless a filter leaves it out
            continue
        if any(item.modality != IMAGES for item in media):
            return True
    return False


def for_scanning(config: LoaderConfig, settings: Settings) -> LoaderConfig:
    """A scan has no trainer beside it, so it takes a worker for each core, also of a cluster, unless told otherwise."""
    if "workers.num_workers" in settings.given:
        return config
    workers = dataclasses.replace(config.workers, num_workers=most_workers(config.workers))
    return dataclasses.replace(config, workers=workers)
