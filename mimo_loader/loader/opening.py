"""Opens the source that a loader's arguments name. Nothing else in the loader knows which sources there are."""

import dataclasses
from typing import Any, NamedTuple

from ..chat_source.source import ChatSource
from ..config import LoaderConfig, WorkerConfig
from ..config.derived import order_kind
from ..dataset_source import DatasetSource
from ..errors import ConfigError
from ..layout import Layout, dp_sizes
from ..plan import resume
from ..plan.history import Stream
from ..sample_source import SampleSource, chat_settings


def open_source(config: LoaderConfig, source: Any, collate_fn: Any = None, costs: Any = None) -> SampleSource:
    if collate_fn is not None and not isinstance(source, SampleSource | None):
        return DatasetSource(config, source, collate_fn, costs)
    if collate_fn is not None or costs is not None:
        raise ConfigError(
            "collate_fn and costs are for samples of your own; pass a map-style dataset as source, and a collate_fn."
        )
    if isinstance(source, SampleSource):
        if config not in (source.config, source.given_config):
            raise ConfigError("The source was made with another config than the loader's; give both the same one.")
        return source
    if source is not None and config.processor is None:
        raise ConfigError(
            "No processor is named. For chat rows, set processor to a model's hub name or folder. For samples of "
            "your own, pass collate_fn, such as torch.utils.data.default_collate."
        )
    return ChatSource(config, source)


def training_stream(source: SampleSource, layout: Layout) -> Stream:
    for sample_id in source.config.exclude_samples:
        source.check_id(sample_id)
    return Stream.of(source.config, source.entries(evaluation=False), dp_sizes(layout), source.measure(layout))


class Horizon(NamedTuple):
    samples: int
    iterations: int


def probe_horizon(config: LoaderConfig, epochs: int = 1, *, source: Any = None) -> Horizon:
    """The samples in the first `epochs` epochs, and the global batches that end within them.

        train_iters = probe_horizon(config, epochs=3).iterations

    It takes no layout and no state, since neither changes the answer, and it starts no workers.
    """
    single = order_kind(config.order) == "single"
    if not isinstance(epochs, int) or epochs < 1 or (single and epochs > 1):
        rule = "'single' order has one epoch; use 'cyclic'" if single else "use a whole number from 1"
        raise ConfigError(f"epochs={epochs!r} is not valid: {rule}.")
    inline = dataclasses.replace(config, workers=WorkerConfig(num_workers=0))
    # No sample is made, so neither a processor nor a collate_fn need be given.
    if isinstance(source, SampleSource):
        opened = source
    elif source is None or chat_settings(config):
        opened = ChatSource(inline, source)
    else:
        opened = DatasetSource(inline, source, collate_fn=None)
    costs = opened.measure(Layout.data_parallel(1)) if config.packing == "full" else None
    schedule = resume.start(Stream.of(opened.config, opened.entries(evaluation=False), [1], costs))
    return Horizon(schedule.slots.blend.epoch_start(epochs), schedule.global_batches_until(epochs))
