"""Compares the loader with every image-text processor in transformers. Run it to rewrite the table in the docs."""

import functools
import importlib
import inspect
import io
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from transformers.models.auto.configuration_auto import model_type_to_module_name

from mimo_loader import ConfigError, MimoLoader, OrderConfig
from mimo_loader.models.bare_images import BareImages
from support import any_processor, loading, oracles

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
SIZES = [[(333, 217)], [(90, 140), (531, 264)], [(700, 900)]]  # of each sample's images


class Verdict(NamedTuple):
    outcome: str  # the path, "refused" or "not built"
    detail: str = ""  # the positions, or the reason


def chats(sizes):
    def jpeg(seed, size):
        return Image.open(io.BytesIO(loading.encoded(loading.picture(seed, *size), "JPEG")))

    return [
        oracles.chat(f"Question {row}?", "Yes" + "!" * row, [jpeg(row + 7 * n, size) for n, size in enumerate(own)])
        for row, own in enumerate(sizes)
    ]


def as_rows(conversations):
    """With images as their JPEG bytes, so that the loader does its own decoding."""

    def part(p):
        return {**p, "image": p["image"].fp.getvalue()} if "image" in p else p

    return [{"messages": [{**turn, "content": list(map(part, turn["content"]))} for turn in c]} for c in conversations]


def first_batch(processor, conversations, **options):
    order, count = OrderConfig(dataloader_type="single"), len(conversations)
    settings = loading.config(processor=processor, micro_batch_size=count, order=order, seq_length=1 << 16, **options)
    with MimoLoader(settings, loading.ONE, source=as_rows(conversations)) as loader:
        return next(iter(loader)), loader._source.reader.processor


def assert_equal_to_stock(batch, stock, conversations):
    expected = oracles.stock_batch(stock, conversations)
    assert batch.keys() - {"labels"} == expected.keys()
    for name, value in expected.items():
        assert torch.equal(batch[name], torch.as_tensor(value).to(batch[name].dtype)), name


def own_positions(model_type, stock, batch):
    """By the model's `get_rope_index`, which needs its config and no weights; or None if it has none."""
    package = importlib.import_module(f"transformers.models.{model_type_to_module_name(model_type)}")
    files = Path(package.__file__).parent.glob("modeling_*.py")
    modules = [importlib.import_module(f"{package.__name__}.{file.stem}") for file in files]
    kinds = [kind for module in modules for kind in vars(module).values() if isinstance(kind, type)]
    kind = next((kind for kind in kinds if "get_rope_index" in vars(kind)), None)
    if kind is None:
        return None
    model, config = kind.__new__(kind), any_processor.config_of(model_type)
    torch.nn.Module.__init__(model)
    model.config = getattr(config, "thinker_config", config)
    model.spatial_merge_size = model.config.vision_config.spatial_merge_size = stock.image_processor.merge_size
    if "omni" in model_type and hasattr(stock, "vision_bos_token"):
        tokens = {
            "image": stock.image_token,
            "vision_start": stock.vision_bos_token,
            "audio_start": stock.audio_bos_token,
        }
        for name, token in {**tokens, "video": stock.video_token, "audio": stock.audio_token}.items():
            setattr(model.config, f"{name}_token_id", stock.tokenizer.convert_tokens_to_ids(token))
    if "mm_token_type_ids" not in batch:
        batch = {
            **batch,
            "mm_token_type_ids": (batch["input_ids"] == stock.tokenizer.convert_tokens_to_ids(stock.image_token)).int(),
        }
    taken = inspect.signature(kind.get_rope_index).parameters
    return model.get_rope_index(**{name: value for name, value in batch.items() if name in taken})[0]


def check_positions(model_type, stock):
    """What kind they are, once they have proved to be the model's own, in rows and packed."""
    conversations = chats(SIZES)
    try:
        rows, packed = (first_batch(stock, conversations, packing=kind)[0] for kind in ("none", "in_batch"))
    except ConfigError as error:
        assert "a scheme of its own" in str(error)
        return "left to the model"
    batch = oracles.stock_batch(stock, conversations)
    real, expected = batch["attention_mask"].bool(), own_positions(model_type, stock, batch)
    if expected is None:
        expected = torch.arange(real.shape[1]).expand(real.shape)
    assert torch.equal(rows["position_ids"][..., real].double(), expected[..., real].double())
    assert torch.equal(packed["position_ids"].squeeze(-2).double(), expected[..., real].double())
    return "counted" if expected.ndim == 2 else "three axes"


def path_of(adapter):
    if isinstance(adapter, BareImages):
        return "general, in floats" if adapter.uint8_options is None else "general"
    return "tuned" if adapter.tuned else "in full"


@functools.cache
def judge(model_type):
    """Raises if a batch is wrong."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            stock = any_processor.build(model_type, Path(folder))
        except Exception as error:  # it needs a checkpoint's files, or another package
            return Verdict("not built", repr(error))
        try:
            batch, processor = first_batch(stock, chats(SIZES), batch_format="transformers")
        except ConfigError as error:
            return Verdict("refused", str(error))
        assert_equal_to_stock(batch, stock, chats(SIZES))
        return Verdict(path_of(processor.family.adapters["images"]), check_positions(model_type, stock))


def short_reason(message):
    if "an image-text processor" in message:
        return "It has no placeholder token."
    if "encoder-decoder" in message:
        return "It is an encoder-decoder model."
    difference = message.partition("cannot be reproduced (")[2].rpartition("), so its batches")[0]
    if difference.startswith("in "):
        return f"Its `{difference[3:]}` would differ."
    words = re.split(r"\. |: stack ", difference.partition(": ")[2])[0].rstrip(".").replace("|", "")
    return f'The processor raises "{words}".'.replace("<", "&lt;")


def tables():
    """The generated part of the page."""
    served, refused, unbuilt = defaultdict(list), defaultdict(list), []
    for name in any_processor.model_types():
        outcome, detail = judge(name)
        if outcome == "not built":
            unbuilt.append(name)
        else:
            (refused[short_reason(detail)] if outcome == "refused" else served[f"{outcome} | {detail}"]).append(name)

    def rows(groups):
        return "".join(f"| {key} | {', '.join(sorted(names))} |\n" for key, names in sorted(groups.items())[::-1])

    return (
        f"In transformers {transformers.__version__}, {sum(map(len, served.values()))} model types are served:\n\n"
        f"| Path | Positions | Model types |\n|---|---|---|\n{rows(served)}\n"
        f"{sum(map(len, refused.values()))} are refused at start-up:\n\n"
        f"| Reason | Model types |\n|---|---|\n{rows(refused)}\n"
        f"These could not be built without a checkpoint, and are untested: {', '.join(sorted(unbuilt))}.\n"
    )


def page_with(generated):
    start, end = "<!-- generated by tests/support/sweep.py -->\n", "<!-- end -->"
    before, _, rest = PAGE.read_text().partition(start)
    return before + start + generated + end + rest.partition(end)[2]


if __name__ == "__main__":
    PAGE.write_text(page_with(tables()))
