"""The processor's own way with any modality: it runs on blank items for their text, and on real ones for tensors."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..common import fork_safe_lock
from ..device import BatchDevice
from ..errors import ConfigError, DataError
from ..media import Shape
from ..text.sequence import Expansion, GridPositions
from .family import Family, Items, MediaAdapter, Shapes, media_fields, refusing

_calling = fork_safe_lock()  # a processor's call changes its tokenizer's settings


class ByProcessor(MediaAdapter):
    tuned = False

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self._separator = self.processor.tokenizer.eos_token
        self.measure_blanks = functools.lru_cache(4096)(self._measure_blanks)

    @abstractmethod
    def stand_in(self, shape: Shape) -> np.ndarray:
        """A blank item, as its modality would decode it."""

    def grids(self, output: Any) -> list[tuple[GridPositions, ...]]:
        """Those of each item in the processor's output, if positions need them."""
        return []

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return self.measure_blanks(tuple(shapes))

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        return decoded, shape

    def join(self, samples: list[list[Any]]) -> Any:
        shapes = [[shape for _, shape in items] for items in samples]
        output = self.run([[decoded for decoded, _ in items] for items in samples], shapes)
        self.check_predictions([self.text_of(output, row) for row in range(len(shapes))], shapes)
        return {name: widened(value).numpy() for name, value in media_fields(output).items()}

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        return in_media_dtype({name: device.upload(array) for name, array in joined.items()}, device)

    def check_predictions(self, texts: Sequence[str], shapes: Shapes) -> None:
        """`texts` are what the processor made of each sample's `prompt`. Language ranks have only the shapes."""
        predict = self.family.adapters[self.modality].measure
        for text, own in zip(texts, shapes, strict=True):
            if self.split(text) != [expansion.text for expansion in (predict(own) if own else [])]:
                raise DataError(
                    f"{type(self.processor).__name__} gives other tokens for {self.describe(own[0])} than language "
                    "ranks predict from its size. Turn off the options that depend on content or on other samples."
                )

    def prompt(self, count: int) -> str:
        """A text with so many markers, whose expansions `split` can tell apart."""
        if self._separator is None:
            raise ConfigError("The processor's tokenizer has no EOS token; give it one.")
        return self._separator.join(["", *[self.marker] * count, ""])

    def split(self, text: str) -> list[str]:
        return text.split(self._separator)[1:-1]

    def expansions(self, text: str, output: Any) -> list[Expansion]:
        """Of one sample, from what the processor made of its `prompt` and its items."""
        grids = iter(self.grids(output))
        return [Expansion(own, next(grids, ())) for own in self.split(text)]

    def run(self, samples: Items, shapes: Shapes) -> Any:
        arguments = self.as_arguments([self.prompt(len(sample)) for sample in samples], samples, shapes)
        with _calling:
            return self.processor(**arguments, padding=True, add_special_tokens=False, return_tensors="pt")

    def text_of(self, output: Any, row: int) -> str:
        ids = output["input_ids"][row][output["attention_mask"][row].bool()].tolist()
        return self.processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _measure_blanks(self, shapes: tuple[Shape, ...]) -> list[Expansion]:
        with refusing(self, shapes, RuntimeError, ZeroDivisionError):
            output = self.run([list(map(self.stand_in, shapes))], [shapes])
        return self.expansions(self.text_of(output, 0), output)


def widened(value: Any) -> torch.Tensor:
    """A processor's output as a tensor. Llama 4's is in bfloat16, which float32 holds exactly."""
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def in_media_dtype(tensors: dict[str, torch.Tensor], device: BatchDevice) -> dict[str, torch.Tensor]:
    return {name: t.to(device.dtype) if t.is_floating_point() and t.ndim > 1 else t for name, t in tensors.items()}
