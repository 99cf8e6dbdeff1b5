"""Small drawn datasets, Qwen processors and a tiny model, so that everything can be tried without a download."""

import dataclasses
import json
import shutil
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..common.hashing import digest
from ..config import DatasetConfig, LoaderConfig
from ..errors import ConfigError, suggest
from ..media.containers import import_av
from ..storage.cache import Cache

_PREFIX = "demo:"  # of a path that names a drawn set
_FOLDER = "demo-1"  # in the cache
_COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (230, 210, 40)}
_CONTROL_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ '\\n' }}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
OMNI_TOKENS = {
    **{f"{name}_token": f"<|{name.upper()}|>" for name in ("image", "video", "audio")},
    **{f"{name}_token": f"<|{name}|>" for name in ("vision_bos", "vision_eos", "audio_bos", "audio_eos")},
}
OMNI_TEMPLATE = _TEMPLATE.replace(
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_bos|><|IMAGE|><|vision_eos|>{% elif part.type == 'video' %}<|vision_bos|><|VIDEO|><|vision_eos|>"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>",
)
_NOTES = {"low": 220, "middle": 880, "high": 3520}
_SIZE = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}


def dataset(cache_dir: str | None) -> str:
    """A folder with a train and a validation split. Each answer names the colours of its images."""
    rows = (240, 22), (1, 1, 2, 1, 0, 1, 3), "images", ".jpg", _draw_shape
    return _made_once(cache_dir, "shapes", lambda folder: _draw_rows(folder, *rows))


def with_drawn_sets(config: LoaderConfig) -> LoaderConfig:
    """With a folder in the place of each path that names a drawn set."""

    def drawn(own: DatasetConfig) -> DatasetConfig:
        if own.path and own.path.startswith(_PREFIX):
            return dataclasses.replace(own, path=for_objective(named_dataset(own.path, config.cache_dir), config))
        return own

    given = config.dataset
    return dataclasses.replace(config, dataset=tuple(map(drawn, given)) if isinstance(given, tuple) else drawn(given))


def is_clips(path: str | None) -> bool:
    """Whether it is the folder of `demo:clips`."""
    return Path(path or "").parts[-2:] in ((_FOLDER, "clips"), (_FOLDER, "clips-pairs"))


def for_objective(folder: str, config: LoaderConfig) -> str:
    """A drawn set, or its copy in which each answer is chosen over a wrong one."""
    if config.objective != "preference":
        return folder
    return _made_once(config.cache_dir, f"{Path(folder).name}-pairs", lambda draft: _copy_as_pairs(folder, draft))


def named_dataset(path: str, cache_dir: str | None) -> str:
    """The folder for a path such as `demo:pages`."""
    kinds = {"pages": ("images", ".png", _draw_page), "clips": ("videos", ".mp4", _draw_clip)}
    if (name := path.removeprefix(_PREFIX)) == "photos":
        return dataset(cache_dir)
    if name not in kinds:
        raise ConfigError(f"There is no drawn set {name!r}. {suggest(name, [*kinds, 'photos'])}")
    return _made_once(cache_dir, name, lambda folder: _draw_rows(folder, (48, 12), (1, 1, 2), *kinds[name]))


def processor(cache_dir: str | None) -> str:
    """A folder with a real `Qwen2VLProcessor`, whose tokens are bytes and whose images are small."""
    return _made_once(cache_dir, "processor", _build_processor)


def mixed_dataset(cache_dir: str | None) -> str:
    """As `dataset`, with rows of images, video, sound, several of those, or none."""
    return _made_once(cache_dir, "mixed", _draw_mixed_dataset)


def omni_processor(cache_dir: str | None) -> str:
    """As `processor`, but a `Qwen2_5OmniProcessor`."""
    return _made_once(cache_dir, "omni-processor", _build_omni_processor)


def tiny_omni(cache_dir: str | None) -> str:
    """A folder with a tiny new Qwen2.5-Omni thinker and its processor, for trying three modules without a download."""
    processor = omni_processor(cache_dir)
    return _made_once(cache_dir, "tiny-omni", lambda folder: _build_omni_model(folder, processor))


def _made_once(cache_dir: str | None, name: str, make: Callable[[Path], None]) -> str:
    cache = Cache(cache_dir)
    folder = cache.folder / _FOLDER / name
    with cache.lock(folder):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            draft.rename(folder)
    return str(folder)


def _draw_rows(
    folder: Path,
    sizes: tuple[int, int],
    items: tuple[int, ...],
    column: str,
    suffix: str,
    draw: Callable[[Path, str], str],
) -> None:
    """`sizes` are those of the two splits. Rows have so many `items` in turn, and `draw` tells each one's colour."""
    (folder / column).mkdir(parents=True)
    for split, count in zip(("train", "validation"), sizes, strict=True):
        rows = []
        for number in range(count):
            names = [f"{column}/{split}-{number}-{i}{suffix}" for i in range(items[number % len(items)])]
            colours = [draw(folder, name) for name in names]
            rows.append({column: names, "question": "Which colours?", "answer": " ".join(colours) or "none"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _copy_as_pairs(source: str, folder: Path) -> None:
    for path in shutil.copytree(source, folder).glob("*.jsonl"):
        rows = list(map(json.loads, path.read_text().splitlines()))
        for number, row in enumerate(rows):
            words = row["answer"].split()
            wrong = [_another(word, digest(path.name, number, place)) for place, word in enumerate(words)]
            row.update(chosen=row.pop("answer"), rejected=" ".join(wrong))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _another(word: str, choice: str) -> str:
    """Of the same kind, so that only the media tell which is right."""
    others = [own for own in (_NOTES if word in _NOTES else _COLOURS) if own != word]
    return others[int(choice, 16) % len(others)]


def _draw_page(folder: Path, name: str) -> str:
    colour, page = list(_COLOURS)[int(digest(name), 16) % len(_COLOURS)], Image.new("RGB", (620, 877), "white")
    lines = "\n".join(f"Item {digest(name, line)}" for line in range(24))
    ImageDraw.Draw(page).text((60, 60), lines, _COLOURS[colour], font_size=26)
    page.save(folder / name)
    return colour


def _draw_shape(folder: Path, name: str) -> str:
    choices = bytes.fromhex(digest(name))
    width, height = 56 + choices[0] % 120, 56 + choices[1] % 120
    colour = list(_COLOURS)[choices[2] % len(_COLOURS)]
    image = Image.new("RGB", (width, height), (128, 128, 128))
    canvas = ImageDraw.Draw(image)
    (canvas.ellipse if choices[3] % 2 else canvas.rectangle)((4, 4, width - 4, height - 4), _COLOURS[colour])
    image.save(folder / name, quality=90)
    return colour


def _draw_mixed_dataset(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    makers = {"images": (".jpg", _draw_shape), "videos": (".mp4", _draw_clip), "audios": (".wav", _play_tone)}
    mixes = ("images", "audios", "videos", "images audios", "", "audios audios", "videos images audios")
    for split, count in (("train", 96), ("validation", 14)):
        rows = []
        for number in range(count):
            row: dict[str, Any] = {column: [] for column in makers}
            words = []
            for place, column in enumerate(mixes[number % len(mixes)].split()):
                suffix, make = makers[column]
                row[column].append(f"images/{split}-{number}-{place}{suffix}")
                words.append(make(folder, row[column][-1]))
            rows.append({**row, "question": "Which colours and notes?", "answer": " ".join(sorted(words)) or "none"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _draw_clip(folder: Path, name: str) -> str:
    av, choices = import_av("video"), bytes.fromhex(digest(name))
    colour = list(_COLOURS)[choices[0] % len(_COLOURS)]
    with av.open(str(folder / name), "w") as out:
        stream = out.add_stream("mpeg4", 8, width=64, height=48)
        for step in range(6 + choices[1] % 10):
            image = Image.new("RGB", (64, 48), (128, 128, 128))
            ImageDraw.Draw(image).ellipse((2 * step, 8, 2 * step + 30, 40), _COLOURS[colour])
            out.mux(stream.encode(av.VideoFrame.from_image(image)))
        out.mux(stream.encode(None))
    return colour


def _play_tone(folder: Path, name: str) -> str:
    choices = bytes.fromhex(digest(name))
    note, times = list(_NOTES)[choices[0] % len(_NOTES)], np.arange(4000 + 40 * choices[1]) / 16_000
    with wave.open(str(folder / name), "wb") as out:
        out.setparams((1, 2, 16_000, 0, "NONE", ""))
        out.writeframes((np.sin(2 * np.pi * _NOTES[note] * times) * 12_000).astype("<i2").tobytes())
    return note


def _byte_tokenizer(special: Any) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=special
    )


def _build_processor(folder: Path) -> None:
    from transformers import Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

    images, tokenizer = Qwen2VLImageProcessor(size=_SIZE), _byte_tokenizer(_CONTROL_TOKENS)
    Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=_TEMPLATE).save_pretrained(folder)


def _build_omni_processor(folder: Path) -> None:
    from transformers import Qwen2_5OmniProcessor, Qwen2VLImageProcessor, Qwen2VLVideoProcessor, WhisperFeatureExtractor

    tokenizer = _byte_tokenizer(OMNI_TOKENS)
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    parts = Qwen2VLImageProcessor(size=_SIZE), Qwen2VLVideoProcessor(), WhisperFeatureExtractor(feature_size=128)
    Qwen2_5OmniProcessor(*parts, tokenizer, OMNI_TEMPLATE).save_pretrained(folder)


def _build_omni_model(folder: Path, processor_folder: str) -> None:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(processor_folder)
    ids, spread = processor.tokenizer.convert_tokens_to_ids, {"initializer_range": 0.2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "fullatt_block_indexes": [1]}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 16}
    config = transformers.Qwen2_5OmniThinkerConfig(
        text_config={"vocab_size": len(processor.tokenizer), "hidden_size": 32, "intermediate_size": 64, **layers},
        vision_config={**vision, "out_hidden_size": 32, **spread},
        audio_config={**audio, "output_dim": 32, **spread},
        image_token_index=ids(processor.image_token),
        video_token_index=ids(processor.video_token),
        audio_token_index=ids(processor.audio_token),
        audio_start_token_id=ids(processor.audio_bos_token),
        audio_end_token_id=ids(processor.audio_eos_token),
        vision_start_token_id=ids(processor.vision_bos_token),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.Qwen2_5OmniThinkerForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
