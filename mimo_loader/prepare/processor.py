"""Loads a Hugging Face processor, and chooses the best family that gives the processor's own output."""

import copy
import datetime
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import cachetools

from ..common.hashing import digest
from ..common.locks import ForkSafeLock
from ..common.plugins import discover
from ..config import LoaderConfig
from ..errors import ConfigError, suggest
from .family import Family
from .proof import Proof, example_chat, prove
from .sample_builder import SampleBuilder

_LOADING_KEYS = ("backend", "cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_loaded: "cachetools.LRUCache[str, Processor]" = cachetools.LRUCache(32)
_loading = ForkSafeLock()


class Processor:
    """`stock` is transformers' own, `builder` makes samples, and `notes` are for one rank to log."""

    def __init__(self, stock: Any, date: datetime.date) -> None:
        self.stock, self.name = stock, type(stock).__name__
        self.notes: list[str] = []
        kinds = _candidates(stock)
        if not any(kind.tuned for kind in kinds):
            self.notes.append(f"There is no tuned path for {self.name}, so the slower processor itself is used.")
        for kind in kinds:
            try:
                self.family: Family = kind(stock)
                self.builder = SampleBuilder(stock, self.family, date)
                proofs = [prove(stock, self.builder, *pair) for pair in self.family.preparers.items()]
            except ConfigError:
                raise
            except Exception as error:  # settings or internals that this family does not know
                proofs = [Proof(repr(error))]
            difference = next((proof.difference for proof in proofs if proof.difference), None)
            if difference is None:
                break
            self.notes.append(f"{kind.__name__} differs from {self.name} ({difference}), so the processor is used.")
        else:
            raise ConfigError(
                f"The output of {self.name} cannot be reproduced ({difference}), so its batches could be wrong. "
                "Use a processor that puts one placeholder token in the text for each embedding."
            )
        self.modalities = list(self.family.preparers)
        self.type_fields = list(dict.fromkeys(name for proof in proofs for name in proof.type_fields))
        if self.builder.template.writes_date:
            self.notes.append(f"The chat template writes a date, which is {date} for the whole run; see template_date.")
        if not self.builder.template.marks.has_end_token:
            self.notes.append("The chat template ends answers with no token, so the model won't learn to stop.")

    @functools.cached_property
    def behaviour(self) -> str:
        """A digest of the tokens that it gives. States hold it, and unlike `settings` it survives a library upgrade."""
        name, preparer = next(iter(self.family.preparers.items()))
        probes = [self.builder.build(example_chat(name, 1), [shape]).ids.tolist() for shape in preparer.extreme_shapes]
        return digest(probes, self.builder.template.source, self.builder.backend.get_vocab_size())

    @functools.cached_property
    def settings(self) -> str:
        """A digest of everything that it was configured with."""
        by_modality = {name: preparer.settings() for name, preparer in self.family.preparers.items()}
        return digest(self.behaviour, by_modality, self.builder.backend.to_str().encode())


def load_processor(config: LoaderConfig) -> Processor:
    """One that is named is loaded once for each process, since the proof takes a moment."""
    given, options, date = config.processor, config.processor_kwargs, datetime.date.fromisoformat(config.template_date)
    if given is None:
        raise ConfigError("No processor is named. Set processor to a model's hub name or folder.")
    if not isinstance(given, str):
        return Processor(copy.deepcopy(given), date)  # workers must not share it with the trainer, which may change it
    name, files = os.path.expanduser(given), None
    if os.path.isdir(name):
        name = os.path.abspath(name)
        files = sorted((file.name, file.stat().st_mtime_ns) for file in os.scandir(name) if file.is_file())
    key = json.dumps([name, files, options, date], sort_keys=True, default=repr)
    with _loading:
        if key not in _loaded:
            _loaded[key] = Processor(_from_pretrained(name, options), date)
        return _loaded[key]


def encoder_key(config: LoaderConfig, processor: Processor, modality: str) -> str:
    """The name of a modality's encoder within its module. The config's own is for the processor's first modality."""
    own = config.encoder_key if modality == processor.modalities[0] else None
    return own or processor.family.preparers[modality].encoder_key


def _candidates(stock: Any) -> list[Any]:
    modules = sorted(discover(f"{__package__}.families").values(), key=lambda m: getattr(m, "LAST_RESORT", False))
    fast = hasattr(getattr(stock, "tokenizer", None), "backend_tokenizer")
    kinds = [kind for module in modules for kind in module.candidates(stock)] if fast else []
    if not kinds:
        raise ConfigError(
            f"The processor is a {type(stock).__name__}, but an image-text processor with a fast tokenizer and "
            "an image token is needed; name a vision-language model."
        )
    return kinds


def _from_pretrained(name: str, options: Mapping[str, Any]) -> Any:
    from transformers import AutoProcessor

    try:
        stock = AutoProcessor.from_pretrained(name, **options)
    except Exception as error:  # the hub client and each processor have their own kinds
        raise ConfigError(
            f"Cannot load the processor {name!r}: {str(error).strip()} Give a hub name, or a folder written "
            "by save_pretrained."
        ) from error
    _candidates(stock)  # a wrong kind of processor is the likelier fault, so it is reported first
    known = {*_LOADING_KEYS, *vars(stock), *stock.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    for part in vars(stock).values():
        known.update(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
    if unknown := sorted(options.keys() - known):  # transformers would ignore it
        raise ConfigError(
            f"processor_kwargs has {unknown[0]!r}, which {type(stock).__name__} does not take. "
            f"{suggest(unknown[0], sorted(key for key in known if not key.startswith('_')))}"
        )
    return stock
