"""A processor's call on ghosts. It ends at the tokenizer, which is slow on placeholders and not safe for threads."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...media import Shape
from .ghost import Untraceable, Value, image_ghost
from .shapes import replace


class Trace(NamedTuple):
    texts: list[str]  # as the tokenizer would get them
    outputs: dict[str, Any]  # of the image processor
    images: list[Value]


class _Reached(BaseException):
    """Carries the texts out of the processor."""


class _Listening:
    """A part of the processor, with another function for calling it."""

    def __init__(self, part: Any, call: Callable[..., Any]) -> None:
        self._part, self._call = part, call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)


class Tracer:
    """Threads may share one."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._merged = processor, dict[str, dict[str, Any]]()
        self._without_floats = copy.copy(processor.image_processor)
        self._without_floats.rescale_and_normalize = lambda images, *_, **__: images

    def run(self, texts: list[str], shapes: Sequence[Sequence[Shape]], text_only: bool = False) -> Trace:
        """`shapes` has those of each text's images. With `text_only`, the outputs are right in shape alone."""
        image_processor = self._without_floats if text_only else self._processor.image_processor
        outputs: dict[str, Any] = {}

        def process(*arguments: Any, **options: Any) -> Any:
            output = image_processor(*arguments, **options)
            outputs.update(output)
            return output

        stand_in = self.stand_in(
            image_processor=_Listening(image_processor, process), tokenizer=_Listening(self._processor.tokenizer, _stop)
        )
        made = [[image_ghost(*shape) for shape in own] for own in shapes]
        ghosts = [[ghost for _, ghost in own] for own in made]
        try:
            stand_in(text=list(texts), images=ghosts, padding=True, add_special_tokens=False, return_tensors="pt")
        except _Reached as reached:
            return Trace(reached.args[0], outputs, [image for own in made for image, _ in own])
        raise Untraceable("it never calls its tokenizer")

    def stand_in(self, **parts: Any) -> Any:
        """The processor, with other parts."""
        stand_in = object.__new__(type(self._processor))
        vars(stand_in).update(vars(self._processor), _merge_kwargs=self._merge_options, **parts)
        return stand_in

    def _merge_options(self, *arguments: Any, tokenizer_init_kwargs: Any = None, **options: Any) -> dict[str, Any]:
        """Remembered, since they are always the same, and checking them takes a third of a run."""
        key = repr((arguments, options))
        if key not in self._merged:
            merge = self._processor._merge_kwargs
            self._merged[key] = merge(*arguments, tokenizer_init_kwargs=tokenizer_init_kwargs, **options)
        return replace(self._merged[key], (), lambda same: same)  # a copy, which the processor may change


def _stop(text: list[str], *_: Any, **__: Any) -> None:
    raise _Reached(text)
