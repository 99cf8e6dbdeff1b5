"""Chooses a Hugging Face processor's family, and the best adapters that give the processor's own output."""

import datetime
import functools
import json
import os
from typing import Any

import cachetools

from ..common import discover, fork_safe_lock
from ..common.hashing import digest
from ..config import LoaderConfig
from ..config.derived import family_settings
from ..config.secrets import reveal
from ..errors import ConfigError, MimoLoaderError, SampleFault
from ..text.builder import SequenceBuilder
from ..text.tokens import plain_copy
from .audio import ProcessorAudio
from .bare_images import general_images
from .family import AdapterFactory, Family
from .own_family import OwnFamily, own_family
from .proof import example_sequence, prove
from .stock_processor import copy_stock, load_stock
from .video import ProcessorVideo

_loaded: "cachetools.LRUCache[str, Processor]" = cachetools.LRUCache(32)
_loading = fork_safe_lock()


class Processor:
    """`stock` is transformers' own, `builder` makes samples, and `notes` are for one rank to log.

    `refused` has the reason for each modality that the processor knows, and that could not be reproduced.
    """

    def __init__(self, stock: Any, config: LoaderConfig) -> None:
        self.stock, self.name = stock, type(stock).__name__
        self.refused: dict[str, str] = {}
        self.type_fields: list[str] = []
        self._own = own_family(config)
        self.family = _family_of(stock, self._own)(stock, config)
        self.notes = self.family.notes
        self._backend, self._date = plain_copy(stock.tokenizer), datetime.date.fromisoformat(config.template_date)
        first, *others = self.family.offers().items()
        self._require(*first)
        for modality, factories in others:
            self._try(modality, factories)
        self.modalities = list(self.family.adapters)
        if config.use_audio_in_video and not (
            self.family.interleaves_sound and {"video", "audio"} <= {*self.modalities}
        ):
            raise ConfigError(
                f"use_audio_in_video is for models that interleave a video with its sound, as the Omni models do, and "
                f"{self.name} takes {', '.join(self.modalities)} apart; list the file under `audios` too instead."
            )
        if self.builder.template.writes_date:
            self.notes.append(f"The chat template writes a date, which is always {self._date}; see template_date.")
        if not self.builder.template.marks.has_end_token:
            self.notes.append("The chat template ends answers with no token, so the model won't learn to stop.")

    def _require(self, modality: str, factories: list[AdapterFactory]) -> None:
        for factory in factories:
            try:
                difference = self._adopt(modality, factory)
            except ConfigError:
                raise
            except Exception as error:  # settings or internals that this adapter does not know
                difference = _in_brief(error)
            if difference is None:
                return
            self.notes.append(f"{factory.__name__} differs from {self.name} ({difference}), so its own code is used.")
        fix = (
            "A chat_template of your own must write this model's media tokens. Otherwise use another model, or "
            "describe this one in an ImageFamily of your own."
        )
        raise ConfigError(
            f"The output of {self.name} cannot be reproduced ({difference}), so its batches could be wrong. "
            + (f"Mend {self._own.__name__}, or leave family unset." if self._own else fix)
        )

    def _try(self, modality: str, factories: list[AdapterFactory]) -> None:
        for factory in factories:
            try:
                difference = self._adopt(modality, factory)
            except MemoryError:
                raise
            except Exception as error:  # only the rows that have this modality are refused for it
                difference = _in_brief(error)
            if difference is None:
                return
        self.family.adapters.pop(modality, None)
        self.refused[modality] = str(difference)

    def _adopt(self, modality: str, factory: AdapterFactory) -> str | None:
        """Give the family one more adapter, and tell how that differs from the processor, if it does."""
        adapters = self.family.adapters
        adapters[modality] = adapter = factory(self.family)
        fullest = {name: own.examples.fullest for name, own in adapters.items()}
        builder = SequenceBuilder(self.stock, self._backend, adapters, fullest, self._date)
        ids = builder.placeholder_ids
        adapter.placeholder = self._backend.id_to_token(ids[modality])
        if not adapter.needs_host and [*ids.values()].count(ids[modality]) > 1:
            return (
                "it shares its placeholder with other media, which only a tuned path can keep in order, and "
                + self.family.why_untuned
            )
        proof = prove(builder, adapter)
        if proof.difference is None:
            self.builder, self.type_fields = builder, list(dict.fromkeys([*self.type_fields, *proof.type_fields]))
        return proof.difference

    @functools.cached_property
    def behaviour(self) -> str:
        """A digest of the tokens that it gives. States hold it, and unlike `settings` it survives a library upgrade."""
        name, adapter = next(iter(self.family.adapters.items()))
        probes = [example_sequence(self.builder, name, [shape]).ids.tolist() for shape in adapter.examples.extremes]
        return digest(probes, self.builder.template.source, self.builder.backend.get_vocab_size())

    @functools.cached_property
    def settings(self) -> str:
        """A digest of everything that it was configured with."""
        by_modality = {name: adapter.settings() for name, adapter in self.family.adapters.items()}
        return digest(
            self.behaviour, by_modality, self._own and self._own.__qualname__, self.builder.backend.to_str().encode()
        )


def load_processor(config: LoaderConfig) -> Processor:
    """One that is named is loaded once for each process, since the proof takes a moment."""
    given = config.processor
    if given is None:
        raise ConfigError("No processor is named. Set processor to a model's hub name or folder.")
    if not isinstance(given, str):
        return Processor(copy_stock(given), config)
    name, files, own = os.path.expanduser(given), None, own_family(config)
    if os.path.isdir(name):
        name = os.path.abspath(name)
        files = sorted((file.name, file.stat().st_mtime_ns) for file in os.scandir(name) if file.is_file())
    options = reveal(config.processor_kwargs, "processor_kwargs")
    key = json.dumps([name, files, reveal(family_settings(config)), id(own)], sort_keys=True, default=repr)
    with _loading:
        if key not in _loaded:
            stock = load_stock(name, options, functools.partial(_family_of, own=own))
            _loaded[key] = Processor(stock, config)
        return _loaded[key]


def encoder_key(config: LoaderConfig, processor: Processor, modality: str) -> str:
    """The name of a modality's encoder within its module. The config's own is for the processor's first modality."""
    own = config.encoder_key if modality == processor.modalities[0] else None
    return own or processor.family.adapters[modality].encoder_key


def _in_brief(error: Exception) -> str:
    """Without a fault's remedy, which is meant for a row."""
    if isinstance(error, SampleFault):
        return str(error).rpartition("; ")[0].partition("\n")[0]
    text = str(error) if isinstance(error, MimoLoaderError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0]


def _family_of(stock: Any, own: type | None) -> type[Family]:
    if hasattr(getattr(stock, "tokenizer", None), "backend_tokenizer"):
        if own:
            return OwnFamily
        for module in discover(f"{__package__}.families").values():
            if family := module.family_for(stock):
                return family
        if _takes(stock, "image_processor", "image_token") or _takes(stock, "feature_extractor", "audio_token"):
            return General
    raise ConfigError(
        f"The processor is a {type(stock).__name__}, but an image-text processor or an audio-text one is needed, with "
        "a fast tokenizer and a placeholder token; name a multimodal model, or give its marker in a family of your own."
    )


class General(Family):
    """Of any multimodal processor that has no file in families/. It runs the processor's own code."""

    def offers(self) -> dict[str, list[AdapterFactory]]:
        offers: dict[str, list[AdapterFactory]] = {}
        if _takes(self.processor, "image_processor", "image_token"):
            offers["images"] = [general_images]
        if offers and _takes(self.processor, "video_processor", "video_token"):
            offers["video"] = [ProcessorVideo]
        if _takes(self.processor, "feature_extractor", "audio_token"):
            offers["audio"] = [ProcessorAudio]
        return offers


def _takes(processor: Any, part: str, token: str) -> bool:
    return getattr(processor, part, None) is not None and bool(getattr(processor, token, None))
