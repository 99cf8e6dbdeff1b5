"""A small drawn dataset and a small Qwen-VL processor, so that everything can be tried without a download."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

from ..common.hashing import digest
from ..storage.cache import Cache

_COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (230, 210, 40)}
_CONTROL_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ '\\n' }}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def dataset(cache_dir: str | None) -> str:
    """A folder with a train and a validation split. Each answer names the colours of its images."""
    return _made_once(cache_dir, "shapes", _draw_dataset)


def processor(cache_dir: str | None) -> str:
    """A folder with a real `Qwen2VLProcessor`, whose tokens are bytes and whose images are small."""
    return _made_once(cache_dir, "processor", _build_processor)


def _made_once(cache_dir: str | None, name: str, make: Callable[[Path], None]) -> str:
    cache = Cache(cache_dir)
    folder = cache.folder / "demo-1" / name
    with cache.lock(folder):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            draft.rename(folder)
    return str(folder)


def _draw_dataset(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    for split, count in (("train", 240), ("validation", 22)):
        rows = []
        for number in range(count):
            names = [f"images/{split}-{number}-{i}.jpg" for i in range((1, 1, 2, 1, 0, 1, 3)[number % 7])]
            colours = [_draw_shape(folder, name) for name in names]
            rows.append({"images": names, "question": "Which colours?", "answer": " ".join(colours) or "none"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _draw_shape(folder: Path, name: str) -> str:
    choices = bytes.fromhex(digest(name))
    width, height = 56 + choices[0] % 120, 56 + choices[1] % 120
    colour = list(_COLOURS)[choices[2] % len(_COLOURS)]
    image = Image.new("RGB", (width, height), (128, 128, 128))
    canvas = ImageDraw.Draw(image)
    (canvas.ellipse if choices[3] % 2 else canvas.rectangle)((4, 4, width - 4, height - 4), _COLOURS[colour])
    image.save(folder / name, quality=90)
    return colour


def _build_processor(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=_CONTROL_TOKENS,
    )
    images = Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 224 * 224})
    Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=_TEMPLATE).save_pretrained(folder)
