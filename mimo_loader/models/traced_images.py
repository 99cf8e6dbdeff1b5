"""Any image processor, at speed: its own code runs on ghosts, and only the torch calls that it made run on pixels.

Language ranks need just the text of such a run. Encoder ranks replay the calls, and leave uint8 only on the device.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..device import BatchDevice
from ..errors import is_the_machines
from ..media import Shape, modalities
from ..media.jpeg import Resize
from ..text.sequence import Expansion
from .by_processor import in_media_dtype, widened
from .counted_text import CountedText
from .family import media_fields
from .images import GeneralImages
from .tracing.run import Trace, Tracer
from .tracing.tape import Tape, first_resizes, run_in_uint8

logger = logging.getLogger("mimo_loader")


class TracedImages(GeneralImages):
    """Whatever cannot be traced, be it the processor or one size, is left to the processor itself."""

    def __init__(self, processor: Any, marker: str | None = None) -> None:
        super().__init__(processor, marker)
        self._tracer, self._counted = Tracer(processor), None
        self._is_exact_on = functools.cache(self._try_device)
        try:
            obstacle = self._prove_tracing()
        except Exception as error:  # a processor may raise anything at a tensor that is none
            if is_the_machines(error):
                raise
            obstacle = str(error).partition("\n")[0] or repr(error)
        self.is_traced = obstacle is None
        if obstacle:
            self.notes = [
                f"{type(processor).__name__} cannot be followed without pixels ({obstacle}), so every rank runs it "
                "in full, which is slower."
            ]
        else:
            self._counted = CountedText.learn(self._tracer.stand_in(), self._text_alone)

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        text = self._counted.text(shapes[0]) if self._counted and len(shapes) == 1 else None
        return [Expansion(text)] if text else super().measure(shapes)

    def first_resize(self, shape: Shape) -> Resize | None:
        trace = self._trace([[shape]])
        resizes = trace and first_resizes(trace.outputs.values(), trace.images[0])
        if not resizes:
            return None
        return Resize(max(size[0] for size, _ in resizes), max(size[1] for size, _ in resizes), resizes[0][1])

    def join(self, samples: list[list[Any]]) -> Any:
        trace = self.trace_checked([[shape for _, shape in items] for items in samples])
        if trace is None:
            return super().join(samples)
        return self._start(trace, [pixels for items in samples for pixels, _ in items])

    def finish(self, joined: Any, device: BatchDevice) -> dict[str, torch.Tensor]:
        if not isinstance(joined, Tape):
            return super().finish(joined, device)
        if device.device.type != "cuda" or self._is_exact_on(device.device):
            return in_media_dtype(joined.replay(device), device)
        return super().finish({name: tensor.numpy() for name, tensor in _on_cpu(joined).items()}, device)

    def trace_checked(self, shapes: Sequence[Sequence[Shape]]) -> Trace | None:
        """Of a whole share, once each image's tokens have proved to be those that language ranks predict."""
        trace = self._trace(shapes)
        if trace is not None:
            self.check_predictions(trace.texts, shapes)
        return trace

    def _measure(self, shapes: tuple[Shape, ...]) -> list[Expansion]:
        trace = self._trace([shapes], text_only=True)
        return super()._measure(shapes) if trace is None else self.expansions(trace.texts[0], trace.outputs)

    def _trace(self, shapes: Sequence[Sequence[Shape]], text_only: bool = False) -> Trace | None:
        if not self.is_traced:
            return None
        try:
            return self._tracer.run([self.prompt(len(own)) for own in shapes], shapes, text_only)
        except Exception as error:  # the processor itself then gives its result, or its own reason to refuse
            if is_the_machines(error):
                raise
            return None

    def _text_alone(self, shape: Shape) -> str | None:
        """If an image's expansion is its text and no more."""
        trace = self._trace([[shape]], text_only=True)
        if trace is None or self.blocks(trace.outputs):
            return None
        return self.split(trace.texts[0])[0]

    def _start(self, trace: Trace, images: Sequence[np.ndarray]) -> Tape:
        planes = (torch.from_numpy(pixels)[None].permute(0, 3, 1, 2) for pixels in images)
        outputs = {name: trace.outputs[name] for name in self._fields}
        return run_in_uint8(outputs, dict(zip(trace.images, planes, strict=True)))

    def _prove_tracing(self) -> str | None:
        """What stands in its way, if anything does."""
        shapes, prompts = self.proof_shapes, [self.prompt(len(own)) for own in self.proof_shapes]
        if getattr(self.processor.image_processor, "backend", "torchvision") != "torchvision":
            return "it works in Pillow; where there is a choice, set backend='torchvision' in processor_kwargs"
        trace = self._tracer.run(prompts, shapes)
        samples = [[modalities()["images"].example(shape, None) for shape in own] for own in shapes]
        output = self.run(samples, shapes)
        self._fields = list(media_fields(output))
        if added := set(self._fields) - trace.outputs.keys():
            return f"it makes {min(added)} outside its image processor"
        for row, text in enumerate(trace.texts):
            quick = self._tracer.run(prompts[row : row + 1], shapes[row : row + 1], text_only=True).texts[0]
            if not self.split(text) == self.split(quick) == self.split(self._text(output, row)):
                return "its text comes out differently"
        self._example = self._start(trace, [pixels for own in samples for pixels in own])
        for name, tensor in _on_cpu(self._example).items():
            if not torch.equal(tensor, widened(output[name])):
                return f"its {name} come out differently"
        return None

    def _try_device(self, device: torch.device) -> bool:
        """A GPU rounds some calls differently, such as a division by a number."""
        there = self._example.replay(BatchDevice(str(device)))
        is_exact = all(
            torch.equal(widened(there[name].cpu()), tensor) for name, tensor in _on_cpu(self._example).items()
        )
        if not is_exact:
            logger.warning("%s would round the pixels unlike the processor, so they are finished on the CPU.", device)
        return is_exact


def _on_cpu(tape: Tape) -> dict[str, torch.Tensor]:
    return {name: widened(tensor) for name, tensor in tape.replay(BatchDevice()).items()}
