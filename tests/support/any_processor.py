"""Builds the processor of any model type in transformers, with default settings and a tokenizer of bytes."""

import inspect
import re

import transformers as t
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from mimo_loader.cli import demo
from support.families import template

_LOOKS_SPECIAL = re.compile(r"""["']((?:<[^\s<>{}"']+>)|(?:\[[A-Z_]+\])|(?:\|[A-Z]+\|))["']""")
# What a checkpoint's files would say, where a class has no default.
_ARGUMENTS = {"patch_size": 14, "num_query_tokens": 8, "num_image_tokens": 16}
# With the models whose checkpoints name another model's processor.
_BORROWED = {"glm_ocr": "Glm46VProcessor", "cosmos3_omni": "Qwen3VLProcessor"}
_PROCESSORS = {
    **{k: v for k, v in _BORROWED.items() if k in t.CONFIG_MAPPING},
    **processing_auto.PROCESSOR_MAPPING_NAMES,
}
_MARKERS = {
    "Gemma3Processor": ["boi_token"],
    "HunYuanVLProcessor": ["image_start_token", "image_token", "image_end_token"],
    "Qwen2_5OmniProcessor": ["vision_bos_token", "image_token", "vision_eos_token"],
    "Qwen3OmniMoeProcessor": ["vision_bos_token", "image_token", "vision_eos_token"],
    "QianfanOCRProcessor": ["image_placeholder_token"],
}


def model_types():
    """Those whose processor takes images and text."""
    for name, kind in _PROCESSORS.items():
        if kind and {"image_processor", "tokenizer"} <= {*_parameters(getattr(t, kind, object))}:
            yield name


def build(model_type, folder):
    """`folder` gets the model's config.json."""
    kind = getattr(t, _PROCESSORS[model_type])
    source = "".join(inspect.getsource(inspect.getmodule(own)) for own in kind.__mro__ if ".models." in own.__module__)
    named = {name: f"<{name}>" for name in _token_names(source)}
    words = demo._byte_tokenizer(named)
    words.add_special_tokens({"bos_token": "<|begin|>"})
    words.add_tokens(["<|im_start|>", *dict.fromkeys(_LOOKS_SPECIAL.findall(source))], special_tokens=True)
    words.name_or_path = str(folder)
    config_of(model_type).to_json_file(folder / "config.json")

    arguments = {"tokenizer": words}
    for name, parameter in _parameters(kind).items():
        if name in _PARTS:
            arguments[name] = _part(_PARTS[name], model_type, kind)
        elif name.endswith("_tokenizer"):
            arguments[name] = words
        elif name in _ARGUMENTS and parameter.default in (None, parameter.empty):
            arguments[name] = _ARGUMENTS[name]
    if "PaliGemma" in kind.__name__:
        arguments["image_processor"].image_seq_length = 256
    processor = kind(**arguments)
    if hasattr(arguments.get("video_processor"), "draw_on_frames"):
        processor.video_processor.draw_on_frames = False  # which needs a font from the checkpoint
    processor.chat_template = "{{ bos_token }}" + template(_marker(processor))
    return processor


def config_of(model_type):
    try:
        return t.AutoConfig.for_model(model_type)
    except Exception:  # it has no defaults, or they need another package
        return type("Config", (t.PreTrainedConfig,), {"model_type": model_type})()


_PARTS = {
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}


def _parameters(kind):
    try:
        return inspect.signature(kind.__init__).parameters
    except ImportError:  # a stand-in for a class that needs another package
        return {}


def _token_names(source):
    """The tokens that a processor asks its tokenizer for, and has no default for."""
    asked = set(re.findall(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""", source))
    optional = set(re.findall(r"""(?:has|get)attr\(\s*(?:self\.)?tokenizer,\s*["'](\w+_token)(?:_id)?["']""", source))
    optional -= {"audio_token", "boa_token", "eoa_token"}  # whose default is None
    return sorted(
        asked - optional - {"add_bos_token", "add_eos_token", *t.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
    )


def _part(names, model_type, kind):
    """That of the model type, or of another one with the same processor."""
    kin = [name for name, other in _PROCESSORS.items() if other == kind.__name__]
    found = next((names[name] for name in (model_type, *kin) if names.get(name)), None)
    if found is None:
        return None
    return getattr(t, (found.get("torchvision") or found["pil"]) if isinstance(found, dict) else found)()


def _marker(processor):
    """What the model's own template writes for an image."""
    names = _MARKERS.get(type(processor).__name__, ["image_token"])
    marker = "".join(str(getattr(processor, name, None) or "<image>") for name in names)
    # Models with a grid put brackets around it, and `get_rope_index` needs something between two.
    return f"({marker})" if hasattr(processor.image_processor, "merge_size") else marker
