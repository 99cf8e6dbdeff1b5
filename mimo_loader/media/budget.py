"""What a dataset and a row ask of an image or a video, and what the model is to see of it as a result."""

import math
from typing import NamedTuple

EVERY_FRAME = 20_000.0  # a rate above that of any video


class Limits(NamedTuple):
    """Under qwen-vl-utils' names, with 0 for what is not asked. A video's pixels are those of each frame."""

    min_pixels: int = 0
    max_pixels: int = 0
    resized_height: int = 0
    resized_width: int = 0
    max_frames: int = 0
    nframes: int = 0
    fps: float = 0
    fps_is_a_column: bool = False  # which may only describe the file
    tokens: int = 0  # the dataset's budget, in placeholders

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        """A size brought within `min_pixels` and `max_pixels`."""
        pixels = min(max(height * width, self.min_pixels), self.max_pixels or math.inf)
        scale = math.sqrt(pixels / (height * width))
        return max(1, int(height * scale)), max(1, int(width * scale))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        return self.resized_height or height, self.resized_width or width


NO_LIMITS = Limits()


class Fit(NamedTuple):
    """How the model sees an item that has limits. The index stores it beside the item's shape, and zeros for none."""

    height: int
    width: int
    limit: int = 0  # a video's most frames, or what an image's adapter makes of it; 0 leaves that to the processor
    fps_numerator: int = 0  # likewise
    fps_denominator: int = 0
    is_shrunk: int = 0

    def at(self, height: int, width: int) -> "Fit":
        return self._replace(height=height, width=width)
