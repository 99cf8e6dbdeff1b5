"""Loads transformers' own processor, so that each option reaches the part that it is meant for, or is refused."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from ..config.secrets import hide, scrub
from ..errors import ConfigError, suggest
from .model_config import HUB_OPTIONS

_LOADING_KEYS = ("backend", *HUB_OPTIONS, "trust_remote_code")
EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_QWEN_FRAME_TOKENS = 128, 768  # the least and the most, in qwen-vl-utils and qwen-omni-utils


def load_stock(name: str, options: Mapping[str, Any], check_kind: Callable[[Any], object]) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor

    options = dict(options)
    for_video, backend = options.pop("videos_kwargs", {}), options.pop("backend", None)
    if "use_audio_in_video" in options:
        raise ConfigError("use_audio_in_video is the loader's own key; move it out of processor_kwargs.")
    stock = _load(AutoProcessor, name, options)
    check_kind(stock)  # a wrong kind of processor is the likelier fault, so it is reported first
    known = {*_LOADING_KEYS, *vars(stock), *stock.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    known.update(*map(_keys, vars(stock).values()))
    if unknown := sorted(options.keys() - known):  # transformers would ignore it
        raise ConfigError(
            f"processor_kwargs has {unknown[0]!r}, which {type(stock).__name__} does not take. "
            f"{suggest(unknown[0], sorted(key for key in known if not key.startswith('_')))}"
        )
    images, video = getattr(stock, "image_processor", None), getattr(stock, "video_processor", None)
    if not isinstance(for_video, Mapping) or (for_video and video is None):
        raise ConfigError(
            f"videos_kwargs must be a mapping, for a processor that takes video, not {type(stock).__name__}."
        )
    if (for_images := _size_as_pixels(options, images)) != options or backend:
        # Video processors have only one backend, and fail on the option.
        stock.image_processor = _load(AutoImageProcessor, name, for_images | ({"backend": backend} if backend else {}))
    if for_images.keys() & EDGES:  # the tokenizer keeps every option, and at a call its own would overrule these
        for key in ("size", *EDGES):
            stock.tokenizer.init_kwargs.pop(key, None)
    if video is not None:
        # transformers gives every option to every part, and images and video have limits of the same names.
        videos_only = {key: options[key] for key in options.keys() & _keys(video) - _keys(images)}
        shared = {key: options[key] for key in options.keys() - videos_only.keys() if not _is_limit(key, video)}
        if shared != options:
            stock.video_processor = _load(type(video), name, shared)
            images = images and _load(type(images), name, shared)
        _limit_qwen_frames(stock, images)
        if videos_only or for_video:
            stock.video_processor = _with_options(stock.video_processor, {**videos_only, **for_video})
    return stock


def copy_stock(given: Any) -> Any:
    """Workers must not share the user's own object with the trainer, which may change it."""
    stock = copy.deepcopy(given)
    _limit_qwen_frames(stock, getattr(stock, "image_processor", None))
    return stock


def _load(kind: Any, name: str, options: dict[str, Any]) -> Any:
    try:
        return kind.from_pretrained(name, **copy.deepcopy(options))  # it writes into `size`
    except Exception as error:  # the hub client and each processor have their own kinds
        raise ConfigError(
            f"Cannot load the processor {name!r}: {scrub(error, hide(options)).strip()} Give a hub name, or a folder "
            "written by save_pretrained."
        ) from None


def _keys(part: Any) -> set[str]:
    return {*getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}


def _is_limit(key: str, video: Any) -> bool:
    """Unlike a fixed size or a tile's, which is the vision tower's own, and so holds for frames too."""
    if key == "size":
        return bool({"longest_edge", "max_height"} & dict(getattr(video, "size", None) or {}).keys())
    return key.startswith(("min_", "max_")) and key != "max_image_size"


def _size_as_pixels(options: Mapping[str, Any], part: Any) -> dict[str, Any]:
    """A checkpoint's `min_pixels` and `max_pixels` would overrule the user's `size`."""
    result = dict(options)
    if "size" in result and "max_pixels" in _keys(part):
        size, keys = result.pop("size"), {edge: key for key, edge in EDGES.items()}
        if not isinstance(size, Mapping) or size.keys() - {*keys, *EDGES}:
            raise ConfigError(f"processor_kwargs has the size {size}; give shortest_edge and longest_edge, in pixels.")
        for edge, value in size.items():
            key = str(keys.get(edge, edge))
            if result.setdefault(key, value) != value:
                raise ConfigError(f"processor_kwargs has {key}={result[key]} and a {edge} of {value}; give only one.")
    return result


def _limit_qwen_frames(stock: Any, images: Any) -> None:
    """Before Qwen3-VL, checkpoints have limits only for images, and transformers gives those to every frame too."""
    name, video = type(stock).__name__, getattr(stock, "video_processor", None)
    if not (video and name.startswith("Qwen") and type(video).__name__ == "Qwen2VLVideoProcessor"):
        return
    least, most = (tokens * (video.patch_size * video.merge_size) ** 2 for tokens in _QWEN_FRAME_TOKENS)
    if "Omni" in name:  # whose processor overrules its checkpoint in the same way
        _set_limits(video, least, most)
    elif images and dict(video.size) == dict(images.size):
        _set_limits(video, least, min(most, video.size["longest_edge"]))


def _set_limits(video: Any, least: int, most: int) -> None:
    video.size = type(video.size)(shortest_edge=min(least, most), longest_edge=most)


def _with_options(video: Any, options: Mapping[str, Any]) -> Any:
    known = sorted(_keys(video))
    if unknown := sorted(options.keys() - known):
        raise ConfigError(f"videos_kwargs has {unknown[0]!r}, which is not known. {suggest(unknown[0], known)}")
    if options.get("do_sample_frames") is False:
        raise ConfigError("videos_kwargs cannot turn off sampling; to take more frames, raise its fps or num_frames.")
    # To some processors, `num_frames` is a limit on what `fps` gives. To the others it is the alternative.
    takes_both = (video.fps and video.num_frames) or type(video).__name__ == "SmolVLMVideoProcessor"
    if options.get("fps") and options.get("num_frames") and not takes_both:
        raise ConfigError(f"{type(video).__name__} takes either fps or num_frames; remove one from videos_kwargs.")
    saved = {key: value for key, value in video.to_dict().items() if key != "video_sampling"}
    result = type(video)(**copy.deepcopy(saved | _size_as_pixels(options, video)))
    if options.get("fps") and not takes_both:
        result.num_frames = None
    if dict(result.size or {}).keys() == {*EDGES.values()}:  # the usual least may be above the user's most
        _set_limits(result, result.size["shortest_edge"], result.size["longest_edge"])
    return result
