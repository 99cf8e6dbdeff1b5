"""An image's text from the processor's own count of its tokens, where that text is one run of placeholders.

Counting takes a tenth of the time of a run on blanks. Encoder ranks compare it with each real image's text.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..media import Shape

_SHORTEST, _LONGEST, _MOST_STRETCHED = 64, 4096, 4  # other sizes are run, since a processor may refuse them
_PROBES = ((64, 64), (64, 256), (301, 208), (480, 640), (1023, 1024), (1203, 610), (4096, 1024), (4096, 4096))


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
