"""A preparer that has the processor itself do the work: on blank items for their text, and on real ones for tensors."""

import functools
import threading
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import ConfigError, DataError, EveryRankFault, is_the_machines
from ..media import Shape
from .device import BatchDevice
from .family import Expansion, Preparer, media_fields
from .sample import Block

_locks: "weakref.WeakKeyDictionary[Any, threading.Lock]" = weakref.WeakKeyDictionary()


class ByProcessor(Preparer):
    def __init__(self, processor: Any, marker: str) -> None:
        self.processor, self.marker = processor, marker
        self._separator = processor.tokenizer.eos_token
        self._lock = _locks.setdefault(processor, threading.Lock())  # a call changes its tokenizer's settings
        self._measured = functools.lru_cache(4096)(self._measure)

    @abstractmethod
    def stand_in(self, shape: Shape) -> np.ndarray:
        """A blank item, as its modality would decode it."""

    @abstractmethod
    def describe(self, shape: Shape) -> str:
        """For a message, as in `an image of 3x4`."""

    def blocks(self, output: Any) -> list[tuple[Block, ...]]:
        """Those of each item in the processor's output, if positions need them."""
        return []

    def expand(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return self._measured(tuple(shapes))

    def resize(self, decoded: np.ndarray, shape: Shape) -> Any:
        return decoded, shape

    def join(self, samples: list[list[Any]]) -> Any:
        shapes = [[shape for _, shape in items] for items in samples]
        output = self.run([[decoded for decoded, _ in items] for items in samples], shapes)
        for number, own in enumerate(shapes):
            if self._texts(output, number) != [expansion.text for expansion in (self.expand(own) if own else [])]:
                raise DataError(
                    f"{type(self.processor).__name__} gives other tokens for {self.describe(own[0])} than for a blank "
                    "one by itself, so language ranks cannot predict them. Turn off its content-dependent options."
                )
        return {name: torch.as_tensor(value).numpy() for name, value in media_fields(output).items()}

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        tensors = {name: device.upload(array) for name, array in joined.items()}
        return {name: t.to(device.dtype) if t.is_floating_point() and t.ndim > 1 else t for name, t in tensors.items()}

    def run(self, samples: list[list[np.ndarray]], shapes: Sequence[Sequence[Shape]]) -> Any:
        if self._separator is None:
            raise ConfigError("The processor's tokenizer has no EOS token; give it one.")
        texts = [self._separator.join(["", *[self.marker] * len(sample), ""]) for sample in samples]
        arguments = self.as_arguments(samples, shapes)
        with self._lock:
            return self.processor(text=texts, **arguments, padding=True, add_special_tokens=False, return_tensors="pt")

    def refusal(self, shapes: Sequence[Shape], error: Exception) -> EveryRankFault:
        shown = ", ".join(map(self.describe, shapes))
        return EveryRankFault(
            f"{self.argument.removesuffix('s')} size", f"the processor refuses {shown}: {error}; crop or remove it"
        )

    def _measure(self, shapes: tuple[Shape, ...]) -> list[Expansion]:
        try:
            output = self.run([list(map(self.stand_in, shapes))], [shapes])
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            if is_the_machines(error):
                raise
            raise self.refusal(shapes, error) from None
        blocks = iter(self.blocks(output))
        return [Expansion(text, next(blocks, ())) for text in self._texts(output, 0)]

    def _texts(self, output: Any, row: int) -> list[str]:
        ids = output["input_ids"][row][output["attention_mask"][row].bool()].tolist()
        text = self.processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return text.split(self._separator)[1:-1]
