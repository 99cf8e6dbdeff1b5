"""Loads transformers' own processor by name, and refuses the options that it would ignore."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ConfigError, suggest
from .model_config import HUB_OPTIONS

_LOADING_KEYS = ("backend", *HUB_OPTIONS, "trust_remote_code")


def load_stock(name: str, options: Mapping[str, Any], check_kind: Callable[[Any], object]) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor

    options = dict(options)
    for_video, backend = options.pop("videos_kwargs", {}), options.pop("backend", None)
    if "use_audio_in_video" in options:
        raise ConfigError("use_audio_in_video is the loader's own key; move it out of processor_kwargs.")
    try:
        stock = AutoProcessor.from_pretrained(name, **options)
        if backend:  # video processors have only one, and fail on the option
            stock.image_processor = AutoImageProcessor.from_pretrained(name, backend=backend, **options)
    except Exception as error:  # the hub client and each processor have their own kinds
        raise ConfigError(
            f"Cannot load the processor {name!r}: {str(error).strip()} Give a hub name, or a folder written "
            "by save_pretrained."
        ) from error
    check_kind(stock)  # a wrong kind of processor is the likelier fault, so it is reported first
    known = {*_LOADING_KEYS, *vars(stock), *stock.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    for part in vars(stock).values():
        known.update(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
    if unknown := sorted(options.keys() - known):  # transformers would ignore it
        raise ConfigError(
            f"processor_kwargs has {unknown[0]!r}, which {type(stock).__name__} does not take. "
            f"{suggest(unknown[0], sorted(key for key in known if not key.startswith('_')))}"
        )
    _set_video_options(stock, for_video)
    return stock


def _set_video_options(stock: Any, options: Mapping[str, Any]) -> None:
    """Apart from the others, because images and video have settings of the same name, such as `size`."""
    if not options:
        return
    own = getattr(stock, "video_processor", None)
    known = list(getattr(getattr(own, "valid_kwargs", None), "__annotations__", ()))
    if not isinstance(options, Mapping) or own is None:
        raise ConfigError(
            f"videos_kwargs must be a mapping, for a processor that takes video, not {type(stock).__name__}."
        )
    if unknown := sorted(options.keys() - known):
        raise ConfigError(f"videos_kwargs has {unknown[0]!r}, which is not known. {suggest(unknown[0], sorted(known))}")
    if options.get("do_sample_frames") is False and (own.fps or own.num_frames):
        raise ConfigError("videos_kwargs cannot turn off sampling; to take more frames, raise its fps or num_frames.")
    saved = {key: value for key, value in own.to_dict().items() if key != "video_sampling"}
    stock.video_processor = type(own)(**{**saved, **options})
