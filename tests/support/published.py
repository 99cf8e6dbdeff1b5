"""Processors' folders with the files and the limits of the published checkpoints, but with bytes for tokens."""

import functools
import itertools
import json
import os
from pathlib import Path

from mimo_loader.cli import demo
from mimo_loader.models.processor import load_processor

from .loading import config, read
from .processors import QWEN_TOKENS, trl_template

_PATCHES = {"image_processor_type": "Qwen2VLImageProcessor", "temporal_patch_size": 2, "merge_size": 2}
_QWEN2 = {**_PATCHES, "patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN3 = {**_PATCHES, **_HALVES, "patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
_QWEN3_VIDEO = {**_QWEN3, "size": {"shortest_edge": 4096, "longest_edge": 25165824}}
_WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}
_TILES = {**_HALVES, "resample": 1, "size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
_SAMPLING = {"video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}}}
_SMOLVLM_TOKENS = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# By model type: the processor's class, its preprocessor_config.json, its special tokens and its template.
_CHECKPOINTS = {
    "qwen2_vl": ("Qwen2VLProcessor", _QWEN2, QWEN_TOKENS, "qwen2_5_vl"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", _QWEN2, QWEN_TOKENS, "qwen2_5_vl"),
    "qwen3_vl": ("Qwen3VLProcessor", _QWEN3, QWEN_TOKENS, "qwen3_vl"),
    "qwen3_5": ("Qwen3VLProcessor", _QWEN3, QWEN_TOKENS, "qwen3_5_nothink"),
    "qwen2_5_omni": ("Qwen2_5OmniProcessor", _QWEN2 | _WHISPER, demo.OMNI_TOKENS, None),
    "qwen3_omni_moe": ("Qwen3OmniMoeProcessor", _QWEN2 | _WHISPER | {"patch_size": 16}, demo.OMNI_TOKENS, None),
    "qwen2_audio": ("Qwen2AudioProcessor", _WHISPER, ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], None),
    "idefics3": (
        "Idefics3Processor",
        _TILES | {"image_processor_type": "Idefics3ImageProcessor"},
        _SMOLVLM_TOKENS,
        "smolvlm",
    ),
    "smolvlm": (
        "SmolVLMProcessor",
        _TILES | _SAMPLING | {"image_processor_type": "SmolVLMImageProcessor"},
        _SMOLVLM_TOKENS,
        "smolvlm",
    ),
}


@functools.cache
def folder(model):
    kind, settings, special, template = _CHECKPOINTS[model]
    place = Path(os.environ["MIMO_LOADER_CACHE"], "published", model)
    tokenizer = demo._byte_tokenizer(special)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.save_pretrained(place)
    files = {"preprocessor_config": {**settings, "processor_class": kind}, "config": {"model_type": model}}
    if model == "qwen2_5_vl":
        files["config"]["vision_config"] = {"tokens_per_second": 2}
    if settings is _QWEN3:
        files["video_preprocessor_config"] = {**_QWEN3_VIDEO, "video_processor_type": "Qwen3VLVideoProcessor"}
    if template == "smolvlm":
        files["processor_config"] = {"image_seq_len": 64, "processor_class": kind}
    for name, content in files.items():
        (place / f"{name}.json").write_text(json.dumps(content))
    if template or "omni" in model:
        (place / "chat_template.jinja").write_text(trl_template(template) if template else demo.OMNI_TEMPLATE)
    return str(place)


def settings(model, options=None, **others):
    options = {**(options or {}), **({"backend": "torchvision"} if model in ("idefics3", "smolvlm") else {})}
    return config(processor=folder(model), processor_kwargs=options, micro_batch_size=1, seq_length=8192, **others)


def batch_of(model, media, options=None, **others):
    return read(settings(model, options, **others), source=[{**media, "question": "Q", "answer": "A"}])[0]


def spelt(model, batch):
    """The batch's tokens as text, with a run of placeholders as `<|image_pad|>*12`."""
    builder = load_processor(settings(model)).builder
    runs = [(token, len(list(run))) for token, run in itertools.groupby(batch["input_ids"][0].tolist())]
    return "".join(
        f"{text}*{count}" if token in builder.placeholder_ids.values() else text * count
        for token, count in runs
        for text in [builder.backend.decode([token], skip_special_tokens=False)]
    )
