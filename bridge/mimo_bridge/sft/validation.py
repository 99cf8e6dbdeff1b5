"""The held-out loss, over all the validation data and for each dataset of a blend."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from mimo_loader import ConfigError, DatasetConfig, LoaderConfig, MimoLoader, OrderConfig
from mimo_loader.config import datasets_of
from mimo_loader.loader.iteration import source_of, truncate_like
from mimo_loader.manifests import expand
from mimo_loader.manifests.metadataset import is_metadataset
from mimo_loader.sample_source import distinct_labels

from .options import TrainOptions
from .trainer import Trainer


class Validation:
    """Each dataset has a loader of its own, so that no micro-batch mixes two."""

    def __init__(self, training: MimoLoader, options: TrainOptions, stack: contextlib.ExitStack) -> None:
        config, datasets = training.config, _held_out(training, options)
        configs = [
            dataclasses.replace(config, dataset=_alone(own), exclude_samples=_excluded(training, own))
            for own in datasets
        ]
        self._loaders = [stack.enter_context(MimoLoader(own, training.layout, evaluation=True)) for own in configs]
        self._training = training
        self._labels = distinct_labels([loader.describe(0).dataset for loader in self._loaders])
        trained = _files_of(training) & {path for loader in self._loaders for path in _files_of(loader)}
        if trained and not (options.validation_path or any(dataset.holdout for dataset in datasets)):
            raise ConfigError(
                f"{min(trained)} is of the validation split and is trained on too, so its loss would tell nothing. "
                "Set split to 'train', pass --validation-path, or leave out --do-validation."
            )

    def run(self, trainer: Trainer) -> tuple[float, dict[str, float]]:
        sums = []
        for loader in self._loaders:
            truncate_like(self._training, loader)
            sums.append(trainer.run(iter(loader), len(loader), training=False))
            loader.check_alignment()
            if len(self._loaders) > 1:  # or a large blend would keep hundreds of workers
                loader.close()
        whole = sum(own.total for own in sums) / (sum(own.tokens for own in sums) or 1)
        return whole, {label: own.mean for label, own in zip(self._labels, sums, strict=True)}


def _held_out(training: MimoLoader, options: TrainOptions) -> Sequence[DatasetConfig]:
    given = source_of(training).given_config  # a manifest may list other datasets for validation
    datasets = datasets_of(given)
    if options.validation_path:
        whole = {"split": None, "subset": None, "label": None, "holdout": None, "holdout_by": None, "holdout_seed": 0}
        return _plain(given, [DatasetConfig(**{**vars(datasets[0]), **whole, "path": options.validation_path})])
    if with_holdout := [dataset for dataset in datasets_of(training.config) if dataset.holdout]:
        return with_holdout
    if files := [
        own.path for own in datasets if own.path and os.path.isfile(own.path) and not is_metadataset(own.path)
    ]:
        raise ConfigError(
            f"{files[0]} is one file, so it has no validation split; pass --holdout or --validation-path."
        )
    return _plain(given, [dataclasses.replace(dataset, split="validation") for dataset in datasets])


def _plain(config: LoaderConfig, datasets: Sequence[DatasetConfig]) -> list[DatasetConfig]:
    blend = dataclasses.replace(config, order=OrderConfig(), blend_by="samples")  # which takes any datasets
    return [own for each in datasets for own in datasets_of(expand(dataclasses.replace(blend, dataset=_alone(each))))]


def _alone(dataset: DatasetConfig) -> DatasetConfig:
    return dataclasses.replace(dataset, weight=None, weight_schedule=None, repeats=None)


def _excluded(training: MimoLoader, dataset: DatasetConfig) -> tuple[int, ...]:
    """By the ids that its rows have when it stands alone."""
    source, datasets = source_of(training), datasets_of(training.config)
    numbers = {own: source.number_of(own) for own in training.config.exclude_samples}
    return tuple(own - source.first_ids[number] for own, number in numbers.items() if datasets[number] is dataset)


def _files_of(loader: MimoLoader) -> set[str]:
    """Those that hold its rows."""
    return {path for dataset in source_of(loader).datasets for path in dataset.resolved.location.files}
