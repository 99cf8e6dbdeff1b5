"""What is checked of chat data before its first batch, and what the first rank says then."""

import logging
import warnings
from collections.abc import Sequence

from ..batch.formats import format_of
from ..batch.routing import routes_of
from ..batch.sample import SampleReader
from ..config import has_holdout
from ..errors import DataError
from ..index.selection import Selection
from ..layout import Layout
from ..models.model_config import check_decoder_only
from ..models.packed_models import check_packing
from ..models.position_schemes import check_positions
from ..plan.schedule import Stream
from ..sources.dataset import Dataset
from .rereading import rereading_warning

logger = logging.getLogger("mimo_loader")
_MOST_NAMES = 64


def check_model(reader: SampleReader, layout: Layout) -> None:
    format_of(reader.config).check_layout(layout)
    check_decoder_only(reader.processor.family.model_config)
    check_packing(reader.config, layout, reader.processor)
    check_positions(reader.config, reader.processor)


def check_modalities(reader: SampleReader) -> None:
    """What a dataset's first row shows is refused now, and not once the model is built."""
    if reader.config.on_bad_sample == "error":
        for dataset in reader.catalog.datasets:
            # A column that was left unread may be empty, and a filter may leave that row out.
            held = dataset.adapter.first_modalities - dataset.adapter.first_unread
            lacking = sorted(held - {*reader.processor.modalities})
            if lacking and not dataset.selector.filters and dataset.slices is None:
                raise DataError(f"In {dataset.name}, {reader.unsupported(lacking[0])}.")


def announce(
    reader: SampleReader, layout: Layout, selections: Sequence[Selection | None], stream: Stream | None
) -> None:
    config, datasets = reader.config, reader.catalog.datasets
    for note in reader.processor.notes:
        logger.warning(note)
    for dataset in datasets:
        if names := [name for name in dataset.unread_names if name not in _choosing_columns(dataset)]:
            logger.warning("%s", unread_warning(dataset, names[:_MOST_NAMES]))
        if stream is None and has_holdout(config) and not dataset.config.holdout:
            logger.warning("%s has no holdout, unlike others of the blend, so it is not evaluated.", dataset.name)
    if stream is None:
        return
    media_dp = max(layout.modules[name].dp for name in routes_of(config, layout, reader.processor).values())
    for dataset, selection in zip(datasets, selections, strict=True):
        if selection:
            counts = len(selection.trained), len(selection.held_out), dataset.rows - len(selection.kept)
            logger.info("%s: %d rows to train on, %d held out and %d left out.", dataset.name, *counts)
        if message := rereading_warning(config, dataset, stream.origin, media_dp):
            warnings.warn(message, stacklevel=5)


def new_unread_names(dataset: Dataset, names: Sequence[str]) -> set[str]:
    """Those of a row's that the start has not announced."""
    return {*names} - {*dataset.unread_names, *_choosing_columns(dataset)}


def unread_warning(dataset: Dataset, names: list[str]) -> str:
    return f"Not read in {dataset.name}: {names}. If that is meant, list them in the dataset's ignore."


def _choosing_columns(dataset: Dataset) -> list[str | None]:
    """A column that chooses rows is in use."""
    return [*dataset.selector.columns, dataset.config.holdout_by]
