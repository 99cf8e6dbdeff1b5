"""The configs: frozen, checked when made, and read from or written to YAML."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from ..errors import ConfigError
from .base import Config, flag, setting
from .derived import datasets_of, global_batch_size, nearest_multiples, order_kind, weight_at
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

    path: str | None = flag(
        None, "a file, folder, pattern, URL, hub name or another tool's manifest", name="--dataset-path", secrets=True
    )
    name: str | None = flag(
        None, "a preset in place of a path: cord_v2, medpix, raven or rdr", name="--dataset-name", secrets=True
    )
    subset: str | None = flag(None, "the subset of a hub dataset, a folder or a manifest", name="--dataset-subset")
    split: str | None = flag(
        None, "a split, a slice such as train[:90%], or all for every file (train)", name="--dataset-split"
    )
    quoted: bool | None = setting(None, "whether quotes in a CSV or TSV file enclose cells, or are text (detected)")
    use_tar_idx: bool = setting(True, "find the rows of a prepared Energon folder by its .idx files")
    schema: str | Callable[[Any], Any] | None = flag(
        None, "how a row becomes a chat: a schema's name, or MODULE:FUNCTION (detected)", name="--schema-adapter"
    )
    columns: dict[str, str | tuple[str, ...] | None] | None = flag(
        None, "your names for the schema's columns, as in image=photo,answer=label; image may be a list, or None"
    )
    turn_tags: dict[Literal["role", "content", "user", "assistant", "system", "tool", "tool_call"], str] | None = (
        setting(None, "your names for a turn's keys and roles, as in {role: speaker, user: customer}")
    )
    ignore: tuple[str, ...] = flag((), "columns and keys that may go unread, as in id,turn.score")
    stray_tags: Literal["error", "text"] = setting(
        "error", "what to do with a media tag, such as <image>, that has no item: refuse the row, or keep it as text"
    )
    overlong: Literal["error", "drop", "truncate", "shrink"] = flag(
        "error", "what to do with a sample that is longer than seq_length; shrink makes its media smaller"
    )
    max_image_tokens: int | None = flag(None, "the most tokens for one image (the processor's limit)", ge=1)
    max_video_tokens: int | None = flag(None, "the most tokens for one video (the processor's limit)", ge=1)
    fps: float | None = flag(None, "the frames to take from each second of video (the processor's rate)", ge=0.001)
    max_frames: int | None = flag(None, "the most frames for one video (the processor's limit)", ge=1)
    system: str | None = flag(None, "a system prompt for the rows that have none")
    learn: Literal["all", "last"] = flag("all", "train on all of a chat's answers, or only on the last")
    chat_template_kwargs: dict[str, Any] = flag(dict, "options for the chat template, as in enable_thinking=false")
    prompt: str = setting("Describe this image.", "the question for rows that have only a caption or a receipt")
    image_root: str | None = flag(
        None, "the folder that media paths start from, given from the working directory or the data file", secrets=True
    )
    allow_remote_images: bool = setting(False, "download the media URLs that rows name")
    weight: float | None = setting(None, "the dataset's share of a mixture (by its size)", ge=0)
    repeats: float | None = setting(None, "passes over the dataset in an epoch, in place of a weight (1)", ge=0)
    storage_options: dict[str, Any] | None = setting(
        None, "options for fsspec, such as credentials, which are never printed", secrets=True
    )
    label: str | None = setting(None, "the dataset's name in batch.datasets and in stats (its path)", secrets=True)
    filter: str | Callable[[Any], Any] | dict[str, Any] | None = flag(
        None, "the rows to keep: column values, as in --filter 'lang=en|de,source!=web', or MODULE:FUNCTION"
    )
    holdout: float | None = flag(None, "the share of the rows to keep out of training, as a validation split")
    holdout_by: str | None = flag(
        None, "a column whose equal values stay on one side, or row_number (the first media item, or else the text)"
    )
    holdout_seed: int = setting(0, "the seed that chooses the held-out rows")
    transform: str | Callable[[Any, Any], Any] | None = flag(
        None, "augments a row in training: MODULE:FUNCTION, called with the row and a random generator"
    )
    image_transform: str | Callable[[Any, Any], Any] | None = flag(
        None, "augments an image in training: MODULE:FUNCTION, called with the image and a random generator"
    )
    video_transform: str | Callable[[Any, Any], Any] | None = setting(None, "a function that augments a video")
    audio_transform: str | Callable[[Any, Any], Any] | None = setting(None, "a function that augments a sound")
    pack_margin: int = setting(0, "the tokens that full packing keeps free for each sample's transform", ge=0)
    weight_schedule: dict[int, float] | None = setting(
        None, "later weights, by the count of samples at which each starts, as in {100000: 0.5}"
    )
    version: str | int | None = setting(
        None, "your name for this version of the data and your functions; it lets their results be cached"
    )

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
        for start, weight in (self.weight_schedule or {}).items():
            if start < 1 or not 0 <= weight < float("inf"):
                raise ConfigError(
                    f"weight_schedule has {start}: {weight}. Map counts of samples from 1 to weights from 0, as in "
                    "{100000: 0.5}."
                )


class OrderConfig(Config):
    """Which sample stands at each position of the stream. A saved state is refused if this has changed.

    OrderConfig(seed=7)  # a new full shuffle in each epoch
    OrderConfig(shuffle="block")  # for data that is slow to read at random
    """

    dataloader_type: Literal["cyclic", "single"] = flag(
        "cyclic", "cyclic shuffles each epoch; single is one pass in the dataset's order", refused=_REFUSED_TYPES
    )
    shuffle: Literal["full", "block", "megatron"] = flag(
        "full", "block suits data that is slow to read at random; megatron is the order of Megatron's sampler"
    )
    seed: int = flag(1234, "the seed of the shuffle")
    drop_last: bool = setting(True, "must be true; cyclic order loses no sample anyway", refused=_REFUSED_DROP)
    block_size: int | None = setting(None, "in block order, the rows that are read together (by the files)", ge=1)
    buffer_blocks: int | None = setting(None, "in block order, the blocks that are shuffled together (4 a lane)", ge=1)
    keep_lanes: bool | None = flag(
        None, "in block order, pack and balance so that each rank reads only its own blocks (on for a new run)"
    )
    data_sharding: bool = flag(True, "for Megatron's order: its option of the same name")
    origin_framework: Literal["megatron-lm", "megatron-bridge", "megatron-bridge-scalable"] | None = setting(
        None, "to take over a running job: whose sampler it used"
    )
    origin_dp_size: int | None = setting(None, "to take over a running job: its DP size", ge=1)
    origin_micro_batch_size: int | None = setting(
        None, "to take over a running job: its micro-batch size across all DP ranks", ge=1
    )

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

    num_workers: int = flag(2, "the workers of each rank; 0 works in the trainer's own thread", ge=0)
    kind: Literal["auto", "thread", "process"] = setting("auto", "auto takes processes where forking is safe")
    start_method: Literal["fork", "forkserver", "spawn"] | None = setting(None, "how processes start (Python's way)")
    prefetch_factor: int = setting(2, "the batches that each worker makes ahead", ge=1)
    prefetch_bytes: int = setting(2 << 30, "the most memory that prefetched batches may take", ge=1)
    block_cache_bytes: int = setting(1 << 30, "each rank's memory for blocks of rows that it has read", ge=1)
    persistent_workers: bool = setting(True, "keep the workers between epochs")
    pin_memory: bool = setting(False, "deliver CPU batches in pinned memory")
    timeout: float = setting(600.0, "the seconds that one sample may take", ge=0.001)
    service: str | None = flag(None, "run the workers on a Ray cluster: its HOST:PORT, or local", secrets=True)
    pool: str | None = flag(None, "the name of a pool of workers that `mimo-loader serve` runs on that cluster")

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

    dataset: DatasetConfig | tuple[DatasetConfig, ...] = setting(DatasetConfig, "one dataset, or a list to mix")
    blend_by: Literal["samples", "tokens"] = flag("samples", "what the datasets' weights are shares of")
    objective: Literal["sft", "preference"] = flag("sft", "preference serves pairs of a chosen and a rejected answer")
    processor: str | ProcessorObject | None = flag(
        None, "the Hugging Face processor: a hub name, a folder or an object", name="--processor-path", secrets=True
    )
    processor_kwargs: dict[str, Any] = flag(
        dict, "options for the processor's from_pretrained, as in max_pixels=200704", for_family=True, secrets=True
    )
    family: str | Callable[..., Any] | None = setting(None, "your own ImageFamily, or MODULE:CLASS (by the processor)")
    template_date: str = setting(
        "2026-01-01", "the date that a chat template sees as today, so that no clock changes a token", for_family=True
    )
    seq_length: int = flag(2048, "the most tokens in a sequence or pack", ge=2)
    micro_batch_size: int = flag(
        MISSING, "the samples of one forward pass across all DP ranks; every DP size must divide it", ge=1
    )
    global_batch_size: int | None = flag(
        None, "the samples of one optimizer step, in whole micro-batches (one micro-batch)", ge=1
    )
    order: OrderConfig = setting(OrderConfig, "how the samples are shuffled")
    scalable_dp: bool = flag(True, "each rank reads only its share; off gives the same batches, more slowly")
    packing: Literal["none", "in_batch", "full"] = flag(
        "none", "sequence packing: in_batch joins a rank's samples, and full fills packs of seq_length"
    )
    pack_window: int = setting(1024, "the samples among which full packing chooses", ge=1)
    balance: bool = flag(False, "arrange each global batch for the shortest step")
    encoder_work: dict[str, float] = flag(
        dict, "for balancing: each encoder's forward work over the language model's, as in images=0.3"
    )
    frozen_encoders: tuple[str, ...] = flag(
        (), "the encoders that have no backward pass; for balancing, and to allow Megatron's overlap_grad_reduce"
    )
    sharded: bool | None = flag(
        None, "for balancing: DP ranks wait for each other in every micro-batch, as under FSDP (by layout or trainer)"
    )
    use_index: bool = setting(False, "measure all rows first; balance, full packing and blending by tokens imply it")
    verify_index: bool = setting(False, "build the index, and decode all media for it, to find damaged files")
    on_bad_sample: Literal["error", "skip"] = flag("error", "what to do with a sample that cannot be trained on")
    max_skips: int = setting(1000, "the most bad samples to skip, on each rank since its start and in each index", ge=0)
    exclude_samples: tuple[int, ...] = flag((), "sample ids to leave out")
    batch_format: Literal["megatron", "transformers", "vlm_step"] = setting(
        "megatron", "whose names and shapes a batch has; the trainers and mimo_bridge.pretrain choose it themselves"
    )
    pad_to_seq_length: bool = setting(False, "pad to seq_length, and not just to the longest sample")
    mtp: bool = setting(False, "for multi-token prediction: the last language stage gets input_ids too")
    encoder_key: str | None = setting(
        None, "the key under modality_inputs['images'], or under 'audio' for a model without images (by the model)"
    )
    use_audio_in_video: bool = setting(False, "an Omni model also hears each video's sound", for_family=True)
    long_audio: Literal["error", "cut"] = setting(
        "error", "what to do with sound that is longer than the model's window", for_family=True
    )
    image_background: tuple[int, ...] = setting((255, 255, 255), "the RGB colour under transparent pixels")
    reduced_jpeg: bool = setting(False, "decode large JPEGs at a smaller size, which is faster and not bit-equal")
    device: str = setting("cpu", "where the pixels are normalised and the batches are delivered")
    pixel_dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "the type of the delivered pixels")
    cache_dir: str | None = setting(
        None, "for row offsets, unpacked files and indexes ($MIMO_LOADER_CACHE, or ~/.cache/mimo-loader)", secrets=True
    )
    workers: WorkerConfig = setting(WorkerConfig, "how batches are made ahead of the trainer")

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
        for start in sorted({0}.union(*schedules)):
            if {weight_at(start, *pair) for pair in zip(weights, schedules, strict=True)} == {0}:
                when = f" from {start} samples on" if start else ""
                raise ConfigError(f"Every dataset has weight 0{when}; give at least one a positive weight.")
        labels = [dataset.label for dataset in datasets_of(self) if dataset.label]
        if len(set(labels)) < len(labels):
            raise ConfigError(f"The datasets have the labels {labels}; give each its own.")
        if len(weights) > 1 and order_kind(self.order) in ("single", "megatron"):
            raise ConfigError(
                f"{len(weights)} datasets cannot be blended in {order_kind(self.order)!r} order, which is defined "
                "for one dataset; use dataloader_type='cyclic' with shuffle='full' or 'block'."
            )
