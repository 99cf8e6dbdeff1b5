"""The held-out loss, over all the validation data and for each dataset of a blend."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mimo_loader import ConfigError, DatasetConfig, LoaderConfig, MimoLoader, OrderConfig
from mimo_loader.config.derived import datasets_of, has_holdout
from mimo_loader.config.secrets import bare
from mimo_loader.errors import MissingSplit
from mimo_loader.loader.internals import source_of, truncate_like
from mimo_loader.manifests import expand
from mimo_loader.manifests.metadataset import is_metadataset
from mimo_loader.sample_source import distinct_labels
from mimo_loader.storage.splits import split_name

from .options import TrainOptions

if TYPE_CHECKING:
    from .trainer import Loss, Trainer

logger = logging.getLogger("mimo_loader")


class Validation:
    """Each dataset has a loader of its own, so that no micro-batch mixes two."""

    def __init__(self, training: MimoLoader, options: TrainOptions, stack: contextlib.ExitStack) -> None:
        self._training, self._stack = training, stack
        given = datasets_of(source_of(training).given_config)  # a manifest may list other datasets for validation
        if path := options.validation_path:
            whole = dict.fromkeys(("split", "subset", "label", "holdout", "holdout_by"))
            dataset = DatasetConfig(**{**vars(given[0]), **whole, "holdout_seed": 0, "path": path})
            self._loaders = list(map(self._open, _plain(training.config, dataset)))
        else:
            self._loaders = [self._open(own) for own in datasets_of(training.config) if own.holdout]
            self._loaders += self._of_splits([own for own in given if not own.holdout])
        self._labels = distinct_labels([loader.describe(0).dataset for loader in self._loaders])

    def _open(self, dataset: DatasetConfig) -> MimoLoader:
        excluded = _excluded(self._training, dataset)
        config = dataclasses.replace(self._training.config, dataset=_alone(dataset), exclude_samples=excluded)
        return self._stack.enter_context(MimoLoader(config, self._training.layout, evaluation=True))

    def _of_splits(self, datasets: Sequence[DatasetConfig]) -> list[MimoLoader]:
        loaders = []
        for dataset in datasets:
            with self._may_lack_split(dataset):
                for member in _plain(self._training.config, _validation_split(dataset)):
                    with self._may_lack_split(member):
                        loaders.append(self._open(member))
        if trained := {*_places_of(self._training)} & {place for loader in loaders for place in _places_of(loader)}:
            raise ConfigError(
                f"{min(trained)} is of the validation split and is trained on too, so its loss would tell nothing. "
                "Set split to 'train', pass --validation-path, or leave out --do-validation."
            )
        return loaders

    @contextlib.contextmanager
    def _may_lack_split(self, dataset: DatasetConfig) -> Iterator[None]:
        """Only in a blend with a holdout, which gives something to evaluate."""
        try:
            yield
        except MissingSplit:
            if not has_holdout(self._training.config):
                raise
            if self._training.role.rank == 0:
                name = dataset.label or bare(str(dataset.path or dataset.name))
                logger.warning(
                    "%s is not evaluated: it has no validation split. To change that, give it a holdout.", name
                )

    def run(self, trainer: "Trainer") -> dict[str, "Loss"]:
        """By dataset."""
        sums = []
        for loader in self._loaders:
            truncate_like(self._training, loader)
            sums.append(trainer.run(iter(loader), len(loader), training=False))
            loader.check_alignment()
            if len(self._loaders) > 1:  # or a large blend would keep hundreds of workers
                loader.close()
        return dict(zip(self._labels, sums, strict=True))


def _validation_split(dataset: DatasetConfig) -> DatasetConfig:
    if dataset.path and os.path.isfile(dataset.path) and not is_metadataset(dataset.path):
        raise MissingSplit(
            f"{dataset.path} is one file, so it has no validation split; pass --holdout or --validation-path."
        )
    return dataclasses.replace(dataset, split="validation")


def _plain(config: LoaderConfig, dataset: DatasetConfig) -> Sequence[DatasetConfig]:
    blend = dataclasses.replace(config, order=OrderConfig(), blend_by="samples")  # which takes any datasets
    return datasets_of(expand(dataclasses.replace(blend, dataset=_alone(dataset))))


def _alone(dataset: DatasetConfig) -> DatasetConfig:
    return dataclasses.replace(dataset, weight=None, weight_schedule=None, repeats=None)


def _excluded(training: MimoLoader, dataset: DatasetConfig) -> tuple[int, ...]:
    """By the ids that its rows have when it stands alone."""
    source, datasets = source_of(training), datasets_of(training.config)
    numbers = {own: source.number_of(own) for own in training.config.exclude_samples}
    return tuple(own - source.first_ids[number] for own, number in numbers.items() if datasets[number] is dataset)


def _places_of(loader: MimoLoader) -> Iterator[str]:
    """The files that hold its rows, or else the splits that `datasets` opens."""
    for dataset in source_of(loader).datasets:
        location, own = dataset.resolved.location, dataset.config
        yield from location.files or [f"{location.path} (subset {own.subset!r}, split {split_name(own.split)!r})"]
