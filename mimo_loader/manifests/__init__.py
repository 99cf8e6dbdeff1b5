"""Other tools' manifests -> plain datasets.

Each reader takes the user's DatasetConfig, and gives a copy of it for each dataset that the manifest lists, or None if
the path is not its kind. A copy's `label`, `weight` and `repeats` are the manifest's, until `_nested` joins them with
the user's.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from ..config import DatasetConfig, LoaderConfig
from ..config.derived import datasets_of
from ..config.secrets import bare
from ..errors import ConfigError
from . import energon_folder, internvl, llama_factory, metadataset
from .reading import Reader


def expand(config: LoaderConfig) -> LoaderConfig:
    """The config with each manifest's datasets in its place. Expanding that again changes nothing."""
    given, datasets = datasets_of(config), []
    for outer in given:
        if not outer.path or outer.name:
            datasets.append(outer)
            continue
        reader = Reader(config, outer)
        members = metadataset.read(reader) or llama_factory.read(reader) or internvl.read(reader)
        datasets += _nested(reader, members) if members else [energon_folder.read(reader, outer)]
    if tuple(datasets) == given:
        return config
    datasets = list(_labelled_apart(datasets))
    return dataclasses.replace(config, dataset=tuple(datasets) if len(datasets) > 1 else datasets[0])


def _nested(reader: Reader, members: Sequence[DatasetConfig]) -> Iterator[DatasetConfig]:
    outer, shares = reader.outer, _shares(reader, members)
    for number, member in enumerate(members):
        label = "/".join(filter(None, [outer.label, member.label])) if len(members) > 1 else outer.label or member.label
        if shares is None:
            repeats = _passes(outer) * _passes(member)
            yield dataclasses.replace(member, label=label, weight=None, repeats=None if repeats == 1 else repeats)
        else:
            share = shares[number]
            schedule = outer.weight_schedule and {mark: own * share for mark, own in outer.weight_schedule.items()}
            weight = share if outer.weight is None else share * outer.weight
            yield dataclasses.replace(member, label=label, weight=weight, weight_schedule=schedule, repeats=None)


def _shares(reader: Reader, members: Sequence[DatasetConfig]) -> list[float] | None:
    """Each one's part of the manifest's weight. None where the blend has no weights."""
    outer, name = reader.outer, bare(reader.path)
    if len(members) == 1:
        return None if outer.weight is None else [1.0]
    if members[0].weight is not None:
        if outer.repeats is not None or (outer.weight is None and len(datasets_of(reader.config)) > 1):
            raise ConfigError(
                f"{name} blends by weight, so it has no passes to repeat and no length to share an epoch by. Give "
                "every dataset of the config a weight, and none of them repeats."
            )
        sizes = [member.weight or 0 for member in members]
    elif reader.config.blend_by == "tokens":
        raise ConfigError(
            f"{name} mixes its {len(members)} datasets by their rows, and blend_by='tokens' needs each one's share of "
            f"the tokens. List the file once for each, with a weight and its name, as in subset={members[0].label!r}; "
            "or keep its mix with blend_by='samples'."
        )
    elif outer.weight is None:
        return None
    else:
        sizes = [reader.rows(member) * _passes(member) for member in members]
    if not (total := sum(sizes)):
        raise ConfigError(f"{name} gives each of its datasets a share of 0; give at least one more.")
    return [size / total for size in sizes]


def _passes(dataset: DatasetConfig) -> float:
    return 1 if dataset.repeats is None else dataset.repeats


def _labelled_apart(datasets: Sequence[DatasetConfig]) -> Iterator[DatasetConfig]:
    seen = Counter[str | None]()
    for own in datasets:
        seen[own.label] += 1
        is_taken = own.label and seen[own.label] > 1
        yield dataclasses.replace(own, label=f"{own.label} ({seen[own.label]})") if is_taken else own
