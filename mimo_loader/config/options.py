"""The configs themselves. docs/reference.md explains every field."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from ..errors import ConfigError
from .base import Config, at_least

_REFUSED_TYPES = {
    "batch": "it deals a global batch out by DP size, so modules would hold different samples. "
    "Use 'cyclic' or 'single'.",
    "external": "an outside sampler cannot be cut on the canonical grid. Use 'cyclic' or 'single'.",
}
_REFUSED_DROP = {
    False: "a partial micro-batch cannot be cut alike for every module. Leave it True: 'cyclic' order "
    "loses no sample, and MimoLoader(..., evaluation=True) serves every row."
}

# Marks the keys that a model family may read. Configs that agree in them share one loaded processor.
_FOR_FAMILY = {"for_family": True}
# Marks those whose credentials are hidden. Whoever needs them calls `reveal`.
_SECRETS = {"secrets": True}


@runtime_checkable
class ProcessorObject(Protocol):
    """A Hugging Face processor that is loaded already."""

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Config):
    """Where the rows are, and how to read one. Usually `path` is enough, and the schema is detected.

    DatasetConfig(path="shards/*.tar")
    DatasetConfig(path="train.jsonl", columns={"image": "photo", "answer": "label"}, ignore=["id"])
    DatasetConfig(path="train.jsonl", filter={"language": "en"}, holdout=0.05, image_transform=jitter)
    """

    path: str | None = field(default=None, metadata=_SECRETS)
    name: str | None = field(default=None, metadata=_SECRETS)
    subset: str | None = None
    split: str | None = None
    quoted: bool | None = None
    schema: str | Callable[[Any], Any] | None = None
    columns: dict[str, str | tuple[str, ...] | None] | None = None
    ignore: tuple[str, ...] = ()
    stray_tags: Literal["error", "text"] = "error"
    overlong: Literal["error", "drop", "truncate"] = "error"
    prompt: str = "Describe this image."
    image_root: str | None = field(default=None, metadata=_SECRETS)
    allow_remote_images: bool = False
    weight: float | None = at_least(0, None)
    storage_options: dict[str, Any] | None = field(default=None, metadata=_SECRETS)
    label: str | None = field(default=None, metadata=_SECRETS)
    filter: str | Callable[[Any], Any] | dict[str, Any] | None = None
    holdout: float | None = None
    holdout_by: str | None = None
    holdout_seed: int = 0
    transform: str | Callable[[Any, Any], Any] | None = None
    image_transform: str | Callable[[Any, Any], Any] | None = None
    video_transform: str | Callable[[Any, Any], Any] | None = None
    audio_transform: str | Callable[[Any, Any], Any] | None = None
    pack_margin: int = at_least(0, 0)
    weight_schedule: dict[int, float] | None = None
    version: str | int | None = None

    def _validate(self) -> None:
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ConfigError(f"holdout={self.holdout} must be a share between 0 and 1, such as 0.05.")
        if isinstance(self.filter, str) and "=" in self.filter:
            raise ConfigError(
                f"filter={self.filter!r} is the command line's form; write a mapping, as in {{lang: en}}."
            )
        needs = {"holdout_by": "holdout", "holdout_seed": "holdout", "pack_margin": "transform"}
        for name, other in {**needs, "weight_schedule": "weight"}.items():
            if getattr(self, name) and getattr(self, other) is None:
                raise ConfigError(f"{name}={getattr(self, name)!r} has no effect without {other}; set that too.")
        for mark, weight in (self.weight_schedule or {}).items():
            if mark < 1 or not 0 <= weight < float("inf"):
                raise ConfigError(
                    f"weight_schedule has {mark}: {weight}. Map counts of samples from 1 to weights from 0, as in "
                    "{100000: 0.5}."
                )


@dataclass(frozen=True, kw_only=True)
class OrderConfig(Config):
    """Which sample stands at each position of the stream. A saved state is refused if this has changed.

    OrderConfig(seed=7)  # a new full shuffle in each epoch
    OrderConfig(shuffle="block", keep_lanes=True)  # for data that is slow to read at random
    """

    dataloader_type: Literal["cyclic", "single"] = field(default="cyclic", metadata={"refused": _REFUSED_TYPES})
    shuffle: Literal["full", "block", "megatron"] = "full"
    seed: int = 1234
    drop_last: bool = field(default=True, metadata={"refused": _REFUSED_DROP})
    block_size: int | None = at_least(1, None)
    buffer_blocks: int | None = at_least(1, None)
    keep_lanes: bool = False
    data_sharding: bool = True
    origin_framework: Literal["megatron-lm", "megatron-bridge", "megatron-bridge-scalable"] | None = None
    origin_dp_size: int | None = at_least(1, None)
    origin_micro_batch_size: int | None = at_least(1, None)

    def _validate(self) -> None:
        origin = ("origin_framework", "origin_dp_size", "origin_micro_batch_size")
        for shuffle, names in (("block", ("block_size", "buffer_blocks", "keep_lanes")), ("megatron", origin)):
            for name in names:
                if getattr(self, name) and self.shuffle != shuffle:
                    raise ConfigError(
                        f"{name}={getattr(self, name)!r} has no effect with shuffle={self.shuffle!r}; "
                        f"set shuffle={shuffle!r} or remove it."
                    )
        missing = [name for name in origin if getattr(self, name) is None]
        if 0 < len(missing) < len(origin):
            raise ConfigError(f"A run's origin needs all of {', '.join(origin)}; set {missing[0]} too.")
        if (self.origin_micro_batch_size or 1) % (self.origin_dp_size or 1):
            raise ConfigError(
                f"origin_micro_batch_size={self.origin_micro_batch_size} must be a multiple of "
                f"origin_dp_size={self.origin_dp_size}; count it across ranks, as per-rank size x DP."
            )


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(Config):
    """How batches are made ahead of the trainer. Nothing here changes a batch, so any of it may change at a resume.

    WorkerConfig(num_workers=4)  # forked processes where that is safe, and else threads
    WorkerConfig(num_workers=0)  # inline, for debugging
    """

    num_workers: int = at_least(0, 2)
    kind: Literal["auto", "thread", "process"] = "auto"
    start_method: Literal["fork", "forkserver", "spawn"] | None = None
    prefetch_factor: int = at_least(1, 2)
    prefetch_bytes: int = at_least(1, 2 << 30)
    block_cache_bytes: int = at_least(1, 1 << 30)
    persistent_workers: bool = True
    pin_memory: bool = False
    timeout: float = at_least(0.001, 600.0)
    service: str | None = field(default=None, metadata=_SECRETS)
    pool: str | None = None

    def _validate(self) -> None:
        if self.pool is not None and self.service in (None, "local"):
            raise ConfigError(f"pool={self.pool!r} lives on a Ray cluster; set service to its address.")
        if self.service is not None and self.num_workers == 0:
            raise ConfigError("num_workers=0 works inline and would not use the service; set it to 1 or more.")


@dataclass(frozen=True, kw_only=True)
class LoaderConfig(Config):
    """Everything that a `MimoLoader` needs but the layout. Give every rank the same one.

        LoaderConfig(dataset=DatasetConfig(path="train.jsonl"), processor="my-model", micro_batch_size=12)

    `micro_batch_size` counts samples across all DP ranks, and every module's DP size must divide it.
    """

    _aliases: ClassVar[Mapping[str, str]] = {"megatron_mimo_scalable_dp": "scalable_dp"}

    dataset: DatasetConfig | tuple[DatasetConfig, ...] = field(default_factory=DatasetConfig)
    processor: str | ProcessorObject | None = field(default=None, metadata=_SECRETS)
    processor_kwargs: dict[str, Any] = field(default_factory=dict, metadata=_FOR_FAMILY | _SECRETS)
    family: str | Callable[..., Any] | None = None
    template_date: str = field(default="2026-01-01", metadata=_FOR_FAMILY)
    seq_length: int = at_least(2, 2048)
    micro_batch_size: int = at_least(1)
    global_batch_size: int | None = at_least(1, None)
    order: OrderConfig = field(default_factory=OrderConfig)
    scalable_dp: bool = True
    packing: Literal["none", "in_batch", "full"] = "none"
    pack_window: int = at_least(1, 1024)
    balance: bool = False
    use_index: bool = False
    verify_index: bool = False
    on_bad_sample: Literal["error", "skip"] = "error"
    max_skips: int = at_least(0, 1000)
    exclude_samples: tuple[int, ...] = ()
    batch_format: Literal["megatron", "transformers"] = "megatron"
    pad_to_seq_length: bool = False
    mtp: bool = False
    encoder_key: str | None = None
    use_audio_in_video: bool = field(default=False, metadata=_FOR_FAMILY)
    long_audio: Literal["error", "cut"] = field(default="error", metadata=_FOR_FAMILY)
    image_background: tuple[int, ...] = (255, 255, 255)
    reduced_jpeg: bool = False
    device: str = "cpu"
    pixel_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    cache_dir: str | None = field(default=None, metadata=_SECRETS)
    workers: WorkerConfig = field(default_factory=WorkerConfig)

    def _validate(self) -> None:
        micro, whole = self.micro_batch_size, global_batch_size(self)
        if whole % micro:
            raise ConfigError(
                f"global_batch_size={whole} must be whole micro-batches of {micro}; "
                f"use {nearest_multiples(whole, micro)}."
            )
        if len(self.image_background) != 3 or not all(0 <= v <= 255 for v in self.image_background):
            raise ConfigError(
                f"image_background={self.image_background} must be three values from 0 to 255, such as (255, 255, 255)."
            )
        if self.processor_kwargs and isinstance(self.processor, ProcessorObject):
            raise ConfigError("processor_kwargs are for loading a processor by name; set them on the object instead.")
        try:
            datetime.date.fromisoformat(self.template_date)
        except ValueError:
            raise ConfigError(f"template_date={self.template_date!r} is no date; write it as 2026-01-31.") from None
        self._validate_blend()

    def _validate_blend(self) -> None:
        weights = [dataset.weight for dataset in datasets_of(self)]
        if not weights:
            raise ConfigError("dataset is an empty list; name at least one dataset.")
        if None in weights and set(weights) != {None}:
            raise ConfigError(f"The weights are {weights}; give every dataset a weight, or none of them.")
        schedules = [dataset.weight_schedule or {} for dataset in datasets_of(self)]
        if len(weights) == 1 and schedules[0]:
            raise ConfigError("weight_schedule has no effect on a single dataset; list the others of the blend.")
        for mark in sorted({0}.union(*schedules)):
            if {weight_at(mark, *pair) for pair in zip(weights, schedules, strict=True)} == {0}:
                when = f" from {mark} samples on" if mark else ""
                raise ConfigError(f"Every dataset has weight 0{when}; give at least one a positive weight.")
        labels = [dataset.label for dataset in datasets_of(self) if dataset.label]
        if len(set(labels)) < len(labels):
            raise ConfigError(f"The datasets have the labels {labels}; give each its own.")
        if len(weights) > 1 and order_kind(self.order) in ("single", "megatron"):
            raise ConfigError(
                f"{len(weights)} datasets cannot be blended in {order_kind(self.order)!r} order, which is defined "
                "for one dataset; use dataloader_type='cyclic' with shuffle='full' or 'block'."
            )


def order_kind(order: OrderConfig) -> str:
    """The order in effect, since `single` overrides `shuffle`."""
    return "single" if order.dataloader_type == "single" else order.shuffle


def datasets_of(config: LoaderConfig) -> tuple[DatasetConfig, ...]:
    """The datasets of the blend. A single one is a blend of one."""
    return config.dataset if isinstance(config.dataset, tuple) else (config.dataset,)


def users_functions(config: LoaderConfig) -> list[Any]:
    """All of the user's own code that the config gives, or names as `module:function`."""
    transforms = [own.name for own in dataclasses.fields(DatasetConfig) if own.name.endswith("transform")]
    keys = ("schema", "filter", *transforms)
    values = [config.family, *(getattr(dataset, key) for dataset in datasets_of(config) for key in keys)]
    return [value for value in values if callable(value) or (isinstance(value, str) and ":" in value)]


def family_settings(config: LoaderConfig) -> dict[str, Any]:
    return {own.name: getattr(config, own.name) for own in dataclasses.fields(config) if "for_family" in own.metadata}


def has_holdout(config: LoaderConfig) -> bool:
    return any(dataset.holdout for dataset in datasets_of(config))


def weight_at(samples: int, weight: float | None, schedule: Mapping[int, float]) -> float | None:
    """A dataset's weight once so many samples of the stream have passed."""
    passed = [mark for mark in schedule if mark <= samples]
    return schedule[max(passed)] if passed else weight


def global_batch_size(config: LoaderConfig) -> int:
    """The slots of one optimizer step: one micro-batch, unless the config gives more."""
    return config.global_batch_size or config.micro_batch_size


def micro_batches(config: LoaderConfig) -> int:
    """How many make one optimizer step."""
    return global_batch_size(config) // config.micro_batch_size


def keeps_lanes(config: LoaderConfig) -> bool:
    return config.order.keep_lanes and order_kind(config.order) == "block"


def packs_in_lanes(config: LoaderConfig) -> bool:
    return config.packing == "full" and keeps_lanes(config)


def uses_index(config: LoaderConfig) -> bool:
    """Whether the config asks for the index, or for something that is planned from it."""
    return config.use_index or config.verify_index or config.balance or config.packing == "full"


def nearest_multiples(value: int, step: int) -> str:
    below = value // step * step
    return f"{below} or {below + step}" if below else str(step)
