"""The configs: frozen, checked when made, and read from or written to YAML. docs/reference.md explains every field."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from dataclasses import MISSING, field
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from ..errors import ConfigError
from .base import Config, flag, setting
from .secrets import hide

_REFUSED_TYPES = {
    "batch": "it deals a global batch out by DP size, so modules would hold different samples. "
    "Use 'cyclic' or 'single'.",
    "external": "an outside sampler cannot be cut on the canonical grid. Use 'cyclic' or 'single'.",
}
_REFUSED_DROP = {
    False: "a partial micro-batch cannot be cut alike for every module. Leave it True: 'cyclic' order "
    "loses no sample, and MimoLoader(..., evaluation=True) serves every row."
}


@runtime_checkable
class ProcessorObject(Protocol):
    """A Hugging Face processor that is loaded already."""

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any: ...


class DatasetConfig(Config):
    """Where the rows are, and how to read one. Usually `path` is enough, and the schema is detected.

    DatasetConfig(path="shards/*.tar")
    DatasetConfig(path="train.jsonl", columns={"image": "photo", "answer": "label"}, ignore=["id"])
    DatasetConfig(path="train.jsonl", filter={"language": "en"}, holdout=0.05, image_transform=jitter)
    """

    path: str | None = flag(None, "a file, folder, pattern, URL or hub name", name="--dataset-path", secrets=True)
    name: str | None = flag(None, "a preset: cord_v2, medpix, raven or rdr", name="--dataset-name", secrets=True)
    subset: str | None = flag(None, "the dataset's subset", name="--dataset-subset")
    split: str | None = flag(
        None, "the dataset's split, or a slice such as train[:90%] (train)", name="--dataset-split"
    )
    quoted: bool | None = None
    use_tar_idx: bool = True
    schema: str | Callable[[Any], Any] | None = flag(
        None, "a schema, or MODULE:FUNCTION (detected)", name="--schema-adapter"
    )
    columns: dict[str, str | tuple[str, ...] | None] | None = flag(None, "as in image=photo,answer=label")
    turn_tags: dict[Literal["role", "content", "user", "assistant", "system", "tool", "tool_call"], str] | None = None
    ignore: tuple[str, ...] = flag((), "what may go unread, as in id,turn.score")
    stray_tags: Literal["error", "text"] = "error"
    overlong: Literal["error", "drop", "truncate", "shrink"] = flag("error", "for a sample past --seq-length")
    max_image_tokens: int | None = flag(None, "for each image (the processor's limit)", ge=1)
    max_video_tokens: int | None = flag(None, "for each video (the processor's limit)", ge=1)
    fps: float | None = flag(None, "the frames to take from each second of video (the processor's rate)", ge=0.001)
    max_frames: int | None = flag(None, "for each video (the processor's limit)", ge=1)
    system: str | None = flag(None, "a system prompt for the rows that have none")
    learn: Literal["all", "last"] = flag("all", "which of a chat's answers")
    chat_template_kwargs: dict[str, Any] = flag(dict, "as in enable_thinking=false")
    prompt: str = "Describe this image."
    image_root: str | None = flag(None, "the folder that image paths start from", secrets=True)
    allow_remote_images: bool = False
    weight: float | None = setting(None, ge=0)
    repeats: float | None = setting(None, ge=0)
    storage_options: dict[str, Any] | None = setting(None, secrets=True)
    label: str | None = setting(None, secrets=True)
    filter: str | Callable[[Any], Any] | dict[str, Any] | None = flag(
        None, "as in 'lang=en|de,source!=web', or MODULE:FUNCTION"
    )
    holdout: float | None = flag(None, "the share of the rows to keep for evaluation")
    holdout_by: str | None = flag(None, "a column whose equal values stay on one side")
    holdout_seed: int = 0
    transform: str | Callable[[Any, Any], Any] | None = flag(None, "MODULE:FUNCTION, of a row and a generator")
    image_transform: str | Callable[[Any, Any], Any] | None = flag(None, "MODULE:FUNCTION, of an image and a generator")
    video_transform: str | Callable[[Any, Any], Any] | None = None
    audio_transform: str | Callable[[Any, Any], Any] | None = None
    pack_margin: int = setting(0, ge=0)
    weight_schedule: dict[int, float] | None = None
    version: str | int | None = None

    _hints: ClassVar[Mapping[str, str]] = {
        "max_pixels": "Set max_image_tokens, or max_video_tokens for a whole video. A token of Qwen's is 28 x 28 "
        "pixels, or 32 x 32 from Qwen3 on.",
        "nframes": "Set max_frames for the most frames of one video, and fps for their rate.",
    }

    def __post_init__(self) -> None:
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ConfigError(f"holdout={self.holdout} must be a share between 0 and 1, such as 0.05.")
        if isinstance(self.filter, str) and "=" in self.filter:
            raise ConfigError(
                f"filter={hide(self.filter)!r} is the command line's form; write a mapping, as in {{lang: en}}."
            )
        needs = {"holdout_by": "holdout", "holdout_seed": "holdout", "pack_margin": "transform"}
        for name, other in {**needs, "weight_schedule": "weight"}.items():
            if getattr(self, name) and getattr(self, other) is None:
                raise ConfigError(f"{name}={getattr(self, name)!r} has no effect without {other}; set that too.")
        if self.weight is not None and self.repeats is not None:
            raise ConfigError(
                f"weight={self.weight} and repeats={self.repeats} both set the dataset's share; keep one."
            )
        for mark, weight in (self.weight_schedule or {}).items():
            if mark < 1 or not 0 <= weight < float("inf"):
                raise ConfigError(
                    f"weight_schedule has {mark}: {weight}. Map counts of samples from 1 to weights from 0, as in "
                    "{100000: 0.5}."
                )


class OrderConfig(Config):
    """Which sample stands at each position of the stream. A saved state is refused if this has changed.

    OrderConfig(seed=7)  # a new full shuffle in each epoch
    OrderConfig(shuffle="block")  # for data that is slow to read at random
    """

    dataloader_type: Literal["cyclic", "single"] = flag("cyclic", "single is never shuffled", refused=_REFUSED_TYPES)
    shuffle: Literal["full", "block", "megatron"] = flag("full", "block is for data that is slow to read at random")
    seed: int = flag(1234, "of the shuffle")
    drop_last: bool = setting(True, refused=_REFUSED_DROP)
    block_size: int | None = setting(None, ge=1)
    buffer_blocks: int | None = setting(None, ge=1)
    keep_lanes: bool | None = flag(None, "in block order, pack and balance within lanes (on for a new run)")
    data_sharding: bool = flag(True, "as in Megatron, for --shuffle megatron")
    origin_framework: Literal["megatron-lm", "megatron-bridge", "megatron-bridge-scalable"] | None = None
    origin_dp_size: int | None = setting(None, ge=1)
    origin_micro_batch_size: int | None = setting(None, ge=1)

    def __post_init__(self) -> None:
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


class WorkerConfig(Config):
    """How batches are made ahead of the trainer. Nothing here changes a batch, so any of it may change at a resume.

    WorkerConfig(num_workers=4)  # forked processes where that is safe, and else threads
    WorkerConfig(num_workers=0)  # inline, for debugging
    """

    num_workers: int = flag(2, "for each rank", ge=0)
    kind: Literal["auto", "thread", "process"] = "auto"
    start_method: Literal["fork", "forkserver", "spawn"] | None = None
    prefetch_factor: int = setting(2, ge=1)
    prefetch_bytes: int = setting(2 << 30, ge=1)
    block_cache_bytes: int = setting(1 << 30, ge=1)
    persistent_workers: bool = True
    pin_memory: bool = False
    timeout: float = setting(600.0, ge=0.001)
    service: str | None = flag(None, "a Ray cluster's HOST:PORT, or local", secrets=True)
    pool: str | None = flag(None, "a pool that `mimo-loader serve` runs")

    def __post_init__(self) -> None:
        if self.pool is not None and self.service in (None, "local"):
            raise ConfigError(f"pool={hide(self.pool)!r} lives on a Ray cluster; set service to its address.")
        if self.service is not None and self.num_workers == 0:
            raise ConfigError("num_workers=0 works inline and would not use the service; set it to 1 or more.")


class LoaderConfig(Config):
    """Everything that a `MimoLoader` needs but the layout. Give every rank the same one.

        LoaderConfig(dataset=DatasetConfig(path="train.jsonl"), processor="my-model", micro_batch_size=12)

    `micro_batch_size` counts samples across all DP ranks, and every module's DP size must divide it.
    """

    _aliases: ClassVar[Mapping[str, str]] = {"megatron_mimo_scalable_dp": "scalable_dp"}

    dataset: DatasetConfig | tuple[DatasetConfig, ...] = field(default_factory=DatasetConfig)
    blend_by: Literal["samples", "tokens"] = flag("samples", "what the datasets' weights are shares of")
    objective: Literal["sft", "preference"] = flag("sft", "preference serves pairs of a chosen and a rejected answer")
    processor: str | ProcessorObject | None = flag(
        None, "a hub name or folder (a small built-in one)", name="--processor-path", secrets=True
    )
    processor_kwargs: dict[str, Any] = flag(dict, "as in max_pixels=200704", for_family=True, secrets=True)
    family: str | Callable[..., Any] | None = None
    template_date: str = setting("2026-01-01", for_family=True)
    seq_length: int = flag(2048, "the most tokens in a sequence or pack", ge=2)
    micro_batch_size: int = flag(MISSING, "across all DP ranks (twice the grid)", ge=1)
    global_batch_size: int | None = flag(None, "for each optimizer step (one micro-batch)", ge=1)
    order: OrderConfig = field(default_factory=OrderConfig)
    scalable_dp: bool = flag(True, "each rank reads only its share")
    packing: Literal["none", "in_batch", "full"] = flag("none", "join samples into sequences")
    pack_window: int = setting(1024, ge=1)
    balance: bool = flag(False, "arrange each global batch for the shortest step")
    encoder_work: dict[str, float] = flag(dict, "for balancing: forward work over the language model's, as images=0.3")
    frozen_encoders: tuple[str, ...] = flag((), "for balancing: those that have no backward pass")
    sharded: bool | None = flag(None, "for balancing: DP ranks meet at every micro-batch, as under FSDP")
    use_index: bool = False
    verify_index: bool = False
    on_bad_sample: Literal["error", "skip"] = flag("error", "for a sample that cannot be trained on")
    max_skips: int = setting(1000, ge=0)
    exclude_samples: tuple[int, ...] = flag((), "sample ids to leave out")
    batch_format: Literal["megatron", "transformers", "vlm_step"] = "megatron"
    pad_to_seq_length: bool = False
    mtp: bool = False
    encoder_key: str | None = None
    use_audio_in_video: bool = setting(False, for_family=True)
    long_audio: Literal["error", "cut"] = setting("error", for_family=True)
    image_background: tuple[int, ...] = (255, 255, 255)
    reduced_jpeg: bool = False
    device: str = "cpu"
    pixel_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    cache_dir: str | None = setting(None, secrets=True)
    workers: WorkerConfig = field(default_factory=WorkerConfig)

    def __post_init__(self) -> None:
        micro, whole = self.micro_batch_size, global_batch_size(self)
        if whole % micro:
            raise ConfigError(
                f"global_batch_size={whole} must be whole micro-batches of {micro}; "
                f"use {nearest_multiples(whole, micro)}."
            )
        for name, work in self.encoder_work.items():
            if not work > 0:
                raise ConfigError(f"encoder_work gives {name!r} {work}; give a ratio above 0, or leave it out.")
        if len(self.image_background) != 3 or not all(0 <= v <= 255 for v in self.image_background):
            raise ConfigError(
                f"image_background={self.image_background} must be three values from 0 to 255, such as (255, 255, 255)."
            )
        if self.processor_kwargs and isinstance(self.processor, ProcessorObject):
            raise ConfigError("processor_kwargs are for loading a processor by name; set them on the object instead.")
        try:
            datetime.date.fromisoformat(self.template_date)
        except ValueError:
            raise ConfigError(
                f"template_date={hide(self.template_date)!r} is no date; write it as 2026-01-31."
            ) from None
        if self.objective == "preference" and self.batch_format == "transformers" and self.packing != "none":
            raise ConfigError(
                f"packing={self.packing!r} cannot serve pairs in transformers' format, whose DPO loss takes a row for "
                "each side; set packing='none'."
            )
        self._validate_blend()

    def _validate_blend(self) -> None:
        weights = [dataset.weight for dataset in datasets_of(self)]
        if not weights:
            raise ConfigError("dataset is an empty list; name at least one dataset.")
        if None in weights and set(weights) != {None}:
            raise ConfigError(f"The weights are {weights}; give every dataset a weight, or none of them.")
        repeats = [dataset.repeats for dataset in datasets_of(self)]
        if set(repeats) == {0}:
            raise ConfigError("Every dataset has repeats=0; give at least one a positive number of passes.")
        if set(repeats) != {None} and order_kind(self.order) in ("single", "megatron"):
            raise ConfigError(
                f"repeats has no meaning in {order_kind(self.order)!r} order, whose epoch is one pass; use "
                "dataloader_type='cyclic' with shuffle='full' or 'block'."
            )
        if self.blend_by == "tokens" and len(weights) > 1 and None in weights:
            raise ConfigError("blend_by='tokens' makes weights shares of tokens, and no dataset has one; set them.")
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


def sample_settings(dataset: DatasetConfig) -> dict[str, Any]:
    """Those that shape its samples and are set. The others are in no digest, so that older digests hold."""
    names = ("max_image_tokens", "max_video_tokens", "fps", "max_frames", "system", "turn_tags")
    found = {name: value for name in names if (value := getattr(dataset, name)) is not None}
    options = sorted(dataset.chat_template_kwargs.items())
    is_set = {"overlong": dataset.overlong == "shrink", "learn": dataset.learn == "last"}
    found |= {name: getattr(dataset, name) for name, holds in is_set.items() if holds}
    return found | ({"chat_template_kwargs": options} if options else {})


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
    return config.order.keep_lanes is not False and order_kind(config.order) == "block"


def packs_in_lanes(config: LoaderConfig) -> bool:
    return config.packing == "full" and keeps_lanes(config)


def uses_index(config: LoaderConfig) -> bool:
    """Whether the config asks for the index, or for something that is planned from it."""
    is_planned = config.balance or config.packing == "full" or config.blend_by == "tokens"
    return config.use_index or config.verify_index or is_planned


def nearest_multiples(value: int, step: int) -> str:
    below = value // step * step
    return f"{below} or {below + step}" if below else str(step)
