"""What a loader checks before its first batch, and what the first rank says then."""

import logging
import warnings

from ..batch.pipeline import Pipeline
from ..batch.shares import routes_of
from ..config import LoaderConfig, global_batch_size, has_holdout
from ..device import BatchDevice
from ..errors import ConfigError, DataError
from ..layout import LANGUAGE, Layout, check_micro_batch, encoders
from ..plan.schedule import Schedule
from .planning import Planner
from .rereading import rereading_warning

logger = logging.getLogger("mimo_loader")


def check_fit(config: LoaderConfig, layout: Layout) -> None:
    if not isinstance(config, LoaderConfig) or not isinstance(layout, Layout):
        kinds = f"{type(config).__name__} and {type(layout).__name__}"
        raise ConfigError(f"MimoLoader takes a LoaderConfig and then a Layout, and was given {kinds}.")
    check_micro_batch(config.micro_batch_size, (module.dp for module in layout.modules.values()))
    if config.batch_format == "transformers" and (encoders(layout) or layout.modules[LANGUAGE].pp > 1):
        raise ConfigError(
            f"batch_format='transformers' feeds an unsplit model, but the layout is {layout}; use "
            "Layout.data_parallel(n), or batch_format='megatron'."
        )


def check_modalities(pipeline: Pipeline) -> None:
    """What a dataset's first row shows is refused now, and not once the model is built."""
    if pipeline.config.on_bad_sample == "error":
        for dataset in pipeline.catalog.datasets:
            # A column that was left unread may be empty, and a filter may leave that row out.
            held = dataset.adapter.first_modalities - dataset.adapter.first_unread
            lacking = sorted(held - {*pipeline.processor.modalities})
            if lacking and not dataset.selector.filters and dataset.slices is None:
                raise DataError(f"In {dataset.name}, {pipeline.unsupported(lacking[0])}.")


def report_start(
    pipeline: Pipeline, layout: Layout, device: BatchDevice, planner: Planner, schedule: Schedule | None
) -> None:
    """An evaluation loader has no `schedule`."""
    config, processor, modules = pipeline.config, pipeline.processor, layout.modules
    for note in processor.notes:
        logger.warning(note)
    if config.workers.pin_memory and not device.pins:
        logger.warning("pin_memory has no effect, because there is no GPU.")
    if schedule is None:
        if has_holdout(config):
            for dataset in pipeline.catalog.datasets:
                if not dataset.config.holdout:
                    logger.warning(
                        "%s has no holdout, unlike others of the blend, so it is not evaluated.", dataset.name
                    )
        return
    for dataset, selection in zip(pipeline.catalog.datasets, planner.selections, strict=True):
        if selection:
            counts = len(selection.trained), len(selection.held_out), dataset.rows - len(selection.kept)
            logger.info("%s: %d rows to train on, %d held out and %d left out.", dataset.name, *counts)
    dp = modules[LANGUAGE].dp
    sizes = (config.micro_batch_size // dp, dp, schedule.micro_batches, global_batch_size(config))
    logger.info("Effective batch: %d per rank x %d DP x %d accumulation steps = %d.", *sizes)
    media_dp = max(modules[name].dp for name in routes_of(config, layout, processor).values())
    for dataset in pipeline.catalog.datasets:
        if message := rereading_warning(config, dataset, schedule.origin, media_dp):
            warnings.warn(message, stacklevel=3)
