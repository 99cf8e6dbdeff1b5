"""A processor's call on images, less the steps that we can do without or do faster.

It ends at the tokenizer, which is slow on placeholders and not safe for threads.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..media import Shape
from ..media.jpeg import Resize

_SHORTEST, _LONGEST, _MOST_STRETCHED = 64, 4096, 4  # other sizes are run, since a processor may refuse them
_PROBES = ((64, 64), (64, 256), (301, 208), (480, 640), (1023, 1024), (1203, 610), (4096, 1024), (4096, 4096))


class BareOutput(NamedTuple):
    texts: list[str]  # as the tokenizer would get them
    fields: dict[str, Any]  # of the image processor
    unnormalised: int  # the values that it meant to normalise, and that were left in uint8
    resizes: Sequence[tuple[Shape, Resize]] = ()  # of blanks: the size before each resize, and that resize


class BareCall:
    """Threads may share one."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._merged = processor, dict[str, dict[str, Any]]()

    def run(
        self, texts: list[str], samples: list[list[Tensor]], normalise: bool, options: Mapping[str, Any]
    ) -> BareOutput:
        """`samples` has each text's images, as 3 x height x width. `options` are for the image processor."""
        fields: dict[str, Any] = {}
        left: list[int] = []

        def leave_in_uint8(images: Tensor, *_: Any, **__: Any) -> Tensor:
            left.append(images.numel())
            return images

        def process(*arguments: Any, **given: Any) -> Any:
            output = image_processor(*arguments, **{**given, **options})
            fields.update(output)
            return output

        image_processor = copy.copy(self._processor.image_processor)
        # It would copy the colours into planes, and torch resizes them faster as they were decoded.
        image_processor.process_image = lambda image, *_, **__: image
        if not normalise:
            image_processor.rescale_and_normalize = leave_in_uint8
        processor = self.with_parts(
            image_processor=_Redirected(image_processor, process),
            tokenizer=_Redirected(self._processor.tokenizer, _stop),
        )
        try:
            processor(text=list(texts), images=samples, padding=True, add_special_tokens=False, return_tensors="pt")
        except _ReachedTokenizer as reached:
            return BareOutput(reached.args[0], fields, sum(left))
        raise ValueError("it never calls its tokenizer")

    def on_blanks(self, text: str, shapes: Sequence[Shape], **options: Any) -> BareOutput:
        """For one sample of black images, which take no memory."""
        blanks = [torch.zeros((), dtype=torch.uint8).expand(3, *shape) for shape in shapes]
        with _SkippedResizes() as skipped:
            return self.run([text], [blanks], False, options)._replace(resizes=skipped.resizes)

    def with_parts(self, **parts: Any) -> Any:
        """The processor, with other parts."""
        processor = object.__new__(type(self._processor))
        vars(processor).update(vars(self._processor), _merge_kwargs=self._merge_options, **parts)
        return processor

    def _merge_options(self, *arguments: Any, tokenizer_init_kwargs: Any = None, **options: Any) -> dict[str, Any]:
        """Remembered, since they are always the same, and checking them takes a third of a run on blanks."""
        key = repr((arguments, options))
        if key not in self._merged:
            merge = self._processor._merge_kwargs
            self._merged[key] = merge(*arguments, tokenizer_init_kwargs=tokenizer_init_kwargs, **options)
        return copy.deepcopy(self._merged[key])  # the processor may change it


class _SkippedResizes(TorchFunctionMode):
    """A black image stays black at any size. The mode holds for one thread."""

    def __init__(self) -> None:
        super().__init__()
        self.resizes: list[tuple[Shape, Resize]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        size = options.get("size") if func is torch.nn.functional.interpolate else None
        if not isinstance(size, list | tuple) or min(size) < 1:  # torch refuses an empty image in its own words
            return func(*args, **options)
        images, (height, width) = args[0], map(int, size)
        self.resizes.append((tuple(images.shape[-2:]), Resize(height, width, options["mode"])))
        return images.new_zeros(()).expand(*images.shape[:-2], height, width)


class _ReachedTokenizer(BaseException):
    """Carries the texts out of the processor."""


class _Redirected:
    """A part of the processor, with another function for calling it."""

    def __init__(self, part: Any, call: Callable[..., Any]) -> None:
        self._part, self._call = part, call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)


def _stop(text: list[str], *_: Any, **__: Any) -> None:
    raise _ReachedTokenizer(text)


class CountedText:
    def __init__(self, processor: Any, shape: Shape, text: str) -> None:
        self._processor, self._token = processor, str(processor.image_token)
        self._token = getattr(processor.tokenizer, "image_token", self._token)
        self._before, self._after = text.partition(self._token)[0], text.rpartition(self._token)[2]
        self._others = self._count(shape) - text.count(self._token)  # some processors count their brackets too
        self._text_of = functools.lru_cache(256)(lambda count: self._before + self._token * count + self._after)

    @staticmethod
    def learn(processor: Any, true_text: Callable[[Shape], str | None]) -> "CountedText | None":
        """None unless it gives the true text for each of a range of sizes."""
        try:
            counted = CountedText(processor, _PROBES[0], true_text(_PROBES[0]) or "")
            shapes = (shape for probe in _PROBES for shape in {probe, probe[::-1]})
            return counted if all(counted.text(shape) == true_text(shape) for shape in shapes) else None
        except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError):  # it has no such count
            return None

    def text(self, shape: Shape) -> str | None:
        if min(shape) < _SHORTEST or max(shape) > min(_LONGEST, _MOST_STRETCHED * min(shape)):
            return None
        return self._text_of(self._count(shape) - self._others)

    def _count(self, shape: Shape) -> int:
        return int(self._processor._get_num_multimodal_tokens(image_sizes=[list(shape)])["num_image_tokens"][0])
