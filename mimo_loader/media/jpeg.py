"""JPEG by simplejpeg, which takes half of Pillow's time because it writes straight into an array."""

import functools
import io
import logging
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from ..errors import is_the_machines
from . import Shape

logger = logging.getLogger("mimo_loader")
_SMOOTH_FILTERS = ("bilinear", "bicubic", "lanczos")
_MARGIN = 1.5  # by which a reduced image stays larger than the resized one, so that the model's filter shapes it


class Resize(NamedTuple):
    """What a model does first to an image."""

    height: int
    width: int
    filter: str  # as torch names it

    def transposed(self) -> "Resize":
        return Resize(self.width, self.height, self.filter)


def decode_jpeg(data: bytes) -> np.ndarray:
    return _decode(data, 1)


def reduction(shape: Shape, resize: Resize) -> int:
    """By how much the decoder may shrink each side: 1, 2, 4 or 8."""
    room = min(shape[0] / resize.height, shape[1] / resize.width) / _MARGIN
    return next((factor for factor in (8, 4, 2) if factor <= room), 1) if resize.filter in _SMOOTH_FILTERS else 1


def decode_reduced(data: bytes, resize: Resize) -> np.ndarray:
    """Resized, from only as many of each block's coefficients as that size needs."""
    import torch

    shape = Image.open(io.BytesIO(data)).size[::-1]
    factor = reduction(shape, resize)
    planes = torch.from_numpy(_decode(data, factor, shape))[None].permute(0, 3, 1, 2)
    # The last row and column may stand for part of a block, so a resize by size would shift the image.
    scales = [factor * wanted / side + 1e-9 for wanted, side in zip(resize[:2], shape, strict=True)]
    resized = torch.nn.functional.interpolate(planes, scale_factor=scales, mode=resize.filter, antialias=True)
    return resized[0, :, : resize.height, : resize.width].permute(1, 2, 0).contiguous().numpy()


@functools.cache
def fast_jpeg_agrees() -> bool:
    """Whether simplejpeg gives Pillow's pixels on this machine."""
    stored = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)).save(stored, "JPEG")
    agrees = np.array_equal(simplejpeg.decode_jpeg(stored.getvalue()), np.array(Image.open(stored)))
    if not agrees:
        logger.warning("simplejpeg and Pillow decode JPEG differently here, so the slower Pillow is used.")
    return agrees


def _decode(data: bytes, factor: int, shape: Shape = (0, 0)) -> np.ndarray:
    height, width = (-(-side // factor) for side in shape)
    try:
        return simplejpeg.decode_jpeg(data, min_height=height, min_width=width, min_factor=factor)
    except ValueError as error:
        # Pillow would accept a cut file under LOAD_TRUNCATED_IMAGES.
        if "Premature end of JPEG file" in str(error) or is_the_machines(error):
            raise
    # It also stops at blemishes that every viewer passes over, such as stray bytes. Pillow judges those.
    return np.array(Image.open(io.BytesIO(data)).convert("RGB").reduce(factor))
