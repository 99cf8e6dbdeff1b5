"""Loads a Hugging Face processor, and proves that our path for it gives the processor's own output."""

import functools
import json
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import BadSample, ConfigError, suggest
from ..hashing import digest
from ..plugins import discover
from ..sources.conversation import Conversation
from .chat import ChatEncoder, Sample
from .family import Family, pixel_fields
from .finish import Target
from .images import noise

logger = logging.getLogger("mimo_loader")
_PROBES = ([(37, 53), (301, 208)], [(610, 1203)])  # two samples
_LOADING_KEYS = ("backend", "cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_loaded: dict[str, "Processor"] = {}
_loading = threading.Lock()
os.register_at_fork(after_in_child=_loading._at_fork_reinit)  # type: ignore[attr-defined]


class Processor:
    """A loaded processor with the best family that passes the probe. `notes` are for one rank to log."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.notes: list[str] = []
        name = type(stock).__name__
        families = discover(f"{__package__}.families").values()
        tuned = [kind for module in families for kind in module.candidates(stock)]
        if not tuned:
            self.notes.append(f"There is no tuned path for {name}, so the slower processor itself is used.")
        for kind in (*tuned, Family):
            try:
                self.family = kind(stock)
                self.chat = ChatEncoder(self.family)
                difference = self._probe()
            except ConfigError:
                raise
            except Exception as error:  # settings or internals that this family does not know
                difference = repr(error)
            if difference is None:
                break
            self.notes.append(f"{kind.__name__} differs from {name} ({difference}), so the processor is used.")
        else:
            raise ConfigError(
                f"The output of {name} cannot be reproduced ({difference}), so its batches could be wrong. "
                "Use a processor that puts one placeholder token in the text for each image embedding."
            )
        if self.chat.template.end_token is None:
            self.notes.append("The chat template ends answers with no token, so the model won't learn to stop.")

    @functools.cached_property
    def behaviour(self) -> str:
        """A digest of the tokens that it gives. Unlike `settings`, it survives a library upgrade."""
        probes = [self.chat.encode(_chat(1), [size], 1 << 30).ids.tolist() for size in ((9, 9), (3000, 4000))]
        return digest(probes, self.chat.template.source, self.chat.backend.get_vocab_size())

    @functools.cached_property
    def settings(self) -> str:
        """A digest of everything that it was configured with."""
        values = {k: v for k, v in self.stock.image_processor.to_dict().items() if not k.startswith("_")}
        return digest(self.behaviour, values, self.chat.definition.encode())

    def _probe(self) -> str | None:
        """What differs from the processor's own output, if anything."""
        pixels = [[noise(*size) for size in sizes] for sizes in _PROBES]
        chats = [_chat(len(sizes)) for sizes in _PROBES]
        texts = self.stock.tokenizer.apply_chat_template(
            [chat.messages for chat in chats], chat_template=self.chat.template.source, tokenize=False
        )
        bos = self.stock.tokenizer.bos_token
        expected = self.stock(
            text=texts,
            images=[[Image.fromarray(image) for image in images] for images in pixels],
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            padding=True,
            return_tensors="pt",
        )
        self.type_fields = [name for name in expected if "token_type" in name]
        for row, (chat, sizes) in enumerate(zip(chats, _PROBES, strict=True)):
            ids, real = self.chat.encode(chat, sizes, 1 << 30).ids, expected["attention_mask"][row].bool()
            if not np.array_equal(ids, expected["input_ids"][row][real]):
                return "in input_ids"
            for name in self.type_fields:
                if not np.array_equal(ids == self.chat.placeholder_id, expected[name][row][real]):
                    return f"in {name}"
        joined = self.family.join([[self.family.resize(image) for image in images] for images in pixels])
        ours, theirs = self.family.finish(joined, Target()), pixel_fields(expected)
        for name in sorted(ours.keys() | theirs.keys()):
            if name not in ours or name not in theirs or not torch.equal(ours[name], theirs[name]):
                return f"in {name}"
        return None


def load_processor(name: str | None, options: Mapping[str, Any]) -> Processor:
    """Loaded once for each process, since the probe takes a moment."""
    if name is None:
        raise ConfigError("No processor is named. Set processor to a model's hub name or folder.")
    folder = os.path.expanduser(name)
    files = sorted((f.path, f.stat().st_mtime_ns) for f in os.scandir(folder)) if os.path.isdir(folder) else None
    key = json.dumps([name, os.getcwd(), files, options], sort_keys=True, default=repr)
    with _loading:
        if key not in _loaded:
            _loaded[key] = Processor(_from_pretrained(folder, options))
        return _loaded[key]


def _from_pretrained(name: str, options: Mapping[str, Any]) -> Any:
    from transformers import AutoProcessor

    try:
        stock = AutoProcessor.from_pretrained(name, **options)
    except Exception as error:  # the hub client and each processor have their own kinds
        raise ConfigError(
            f"Cannot load the processor {name!r}: {str(error).strip()} Give a hub name, or a folder written "
            "by save_pretrained."
        ) from error
    fast = hasattr(getattr(stock, "tokenizer", None), "backend_tokenizer")
    if not (fast and hasattr(stock, "image_processor") and getattr(stock, "image_token", None)):
        raise ConfigError(
            f"{name!r} loads as {type(stock).__name__}, but an image-text processor with a fast tokenizer and "
            "an image token is needed; name a vision-language model."
        )
    declared = getattr(stock.image_processor.valid_kwargs, "__annotations__", ())
    known = {*_LOADING_KEYS, *declared, *vars(stock), *stock.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    for key in sorted(options.keys() - known):  # transformers would ignore it
        raise ConfigError(
            f"processor_kwargs has {key!r}, which {type(stock).__name__} does not take. "
            f"{suggest(key, sorted(k for k in known if not k.startswith('_')))}"
        )
    return stock


def _chat(images: int) -> Conversation:
    question = [{"type": "image"}] * images + [{"type": "text", "text": "What is shown, in 2 words?"}]
    answer = [{"type": "text", "text": "Coloured noise."}]
    return Conversation([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])


def filler_with_image(processor: Processor) -> Sample:
    """A sample without loss whose small image keeps the vision tower in the backward pass."""
    pixels = np.full((4, 128, 3), 255, np.uint8)  # thin, so that it makes the fewest tiles
    try:
        sample = processor.chat.encode(_chat(1), [(4, 128)], 1 << 30)
    except BadSample as fault:
        raise ConfigError(f"A shard without images needs a blank one under DDP, but {fault}.") from None
    sample.supervised[:] = False
    sample.pixels = [processor.family.resize(pixels)]
    return sample
