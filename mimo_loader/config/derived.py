"""What follows from a config. These are no methods, so that the public classes hold only settings."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import DatasetConfig, LoaderConfig, OrderConfig


def order_kind(order: "OrderConfig") -> str:
    """The order in effect, since `single` overrides `shuffle`."""
    return "single" if order.dataloader_type == "single" else order.shuffle


def datasets_of(config: "LoaderConfig") -> tuple["DatasetConfig", ...]:
    """The datasets of the blend. A single one is a blend of one."""
    return config.dataset if isinstance(config.dataset, tuple) else (config.dataset,)


def users_functions(config: "LoaderConfig") -> list[Any]:
    """All of the user's own code that the config gives, or names as `module:function`."""
    datasets = datasets_of(config)
    transforms = [own.name for own in dataclasses.fields(datasets[0]) if own.name.endswith("transform")]
    keys = ("schema", "filter", *transforms)
    values = [config.family, *(getattr(dataset, key) for dataset in datasets for key in keys)]
    return [value for value in values if callable(value) or (isinstance(value, str) and ":" in value)]


def says_how_to_read(dataset: "DatasetConfig") -> bool:
    """The user's own `schema` or `columns` take the place of a manifest's."""
    return dataset.schema is not None or dataset.columns is not None


def sample_settings(dataset: "DatasetConfig") -> dict[str, Any]:
    """Those that shape its samples and are set. The others are in no digest, so that older digests hold."""
    names = ("max_image_tokens", "max_video_tokens", "fps", "max_frames", "system", "turn_tags")
    found = {name: value for name in names if (value := getattr(dataset, name)) is not None}
    options = sorted(dataset.chat_template_kwargs.items())
    is_set = {"overlong": dataset.overlong == "shrink", "learn": dataset.learn == "last"}
    found |= {name: getattr(dataset, name) for name, holds in is_set.items() if holds}
    return found | ({"chat_template_kwargs": options} if options else {})


def family_settings(config: "LoaderConfig") -> dict[str, Any]:
    return {own.name: getattr(config, own.name) for own in dataclasses.fields(config) if "for_family" in own.metadata}


def has_holdout(config: "LoaderConfig") -> bool:
    return any(dataset.holdout for dataset in datasets_of(config))


def weight_at(samples: int, weight: float | None, schedule: Mapping[int, float]) -> float | None:
    """A dataset's weight once so many samples of the stream have passed."""
    passed = [start for start in schedule if start <= samples]
    return schedule[max(passed)] if passed else weight


def global_batch_size(config: "LoaderConfig") -> int:
    """The slots of one optimizer step: one micro-batch, unless the config gives more."""
    return config.global_batch_size or config.micro_batch_size


def micro_batches(config: "LoaderConfig") -> int:
    """How many make one optimizer step."""
    return global_batch_size(config) // config.micro_batch_size


def keeps_lanes(config: "LoaderConfig") -> bool:
    return config.order.keep_lanes is not False and order_kind(config.order) == "block"


def packs_in_lanes(config: "LoaderConfig") -> bool:
    return config.packing == "full" and keeps_lanes(config)


def uses_index(config: "LoaderConfig") -> bool:
    """Whether the config asks for the index, or for something that is planned from it."""
    is_planned = config.balance or config.packing == "full" or config.blend_by == "tokens"
    return config.use_index or config.verify_index or is_planned


def nearest_multiples(value: int, step: int) -> str:
    below = value // step * step
    return f"{below} or {below + step}" if below else str(step)
