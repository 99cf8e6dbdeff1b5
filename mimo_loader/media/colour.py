"""A Pillow image of any mode and depth -> 8-bit RGB, laid over a background where it is transparent."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

_STRIP_PIXELS = 1 << 22


def to_rgb(opened: Image.Image, data: bytes, background: tuple[int, ...]) -> np.ndarray:
    """`data` is its file, if it has one."""
    if data.startswith(b"\x89PNG") and "transparency" in opened.info and data[24] != 8 and opened.mode != "P":
        return _keyed_png(opened, data, background)
    if opened.mode.startswith("I") or opened.mode == "F":
        return np.repeat(_to_8_bits(np.asarray(opened))[..., None], 3, axis=2)
    if opened.width * opened.height <= _STRIP_PIXELS:
        return np.array(_flattened(opened, background))
    # Each step copies the image at four bytes a pixel, so a large one goes in strips.
    pixels = np.empty((opened.height, opened.width, 3), np.uint8)
    for rows, strip in _strips(opened):
        pixels[rows] = np.asarray(_flattened(strip, background))
    return pixels


def _strips(opened: Image.Image) -> Iterator[tuple[slice, Image.Image]]:
    step = max(1, _STRIP_PIXELS // opened.width)
    for top in range(0, opened.height, step):
        yield slice(top, top + step), opened.crop((0, top, opened.width, min(top + step, opened.height)))


def _flattened(opened: Image.Image, background: tuple[int, ...]) -> Image.Image:
    if opened.has_transparency_data:
        opened = Image.alpha_composite(Image.new("RGBA", opened.size, (*background, 255)), opened.convert("RGBA"))
    return opened if opened.mode == "RGB" else opened.convert("RGB")


def _keyed_png(opened: Image.Image, data: bytes, background: tuple[int, ...]) -> np.ndarray:
    """Pillow compares a colour key with pixels that it has already scaled to 8 bits."""
    values, depth = _png_values(opened, data), data[24]
    key = np.array(opened.info["transparency"], ndmin=1)
    if depth < 8:
        key = (key & (2**depth - 1)) * (255 // (2**depth - 1))
    keyed = (values[..., : len(key)] == key.astype(values.dtype)).all(axis=-1, keepdims=True)
    return np.where(keyed, np.array(background, np.uint8), _to_8_bits(values[..., : len(key)]))


def _png_values(opened: Image.Image, data: bytes) -> np.ndarray:
    """Height x width x channels of a grey or RGB PNG, with all 16 bits where it has them."""
    if opened.mode != "RGB":
        grey = np.asarray(opened).astype(np.uint16) if opened.mode.startswith("I") else np.asarray(opened.convert("L"))
        return grey[..., None]
    # Pillow keeps the high byte of each value. Told that the bytes are swapped, it keeps the low one.
    again: Any = Image.open(io.BytesIO(data))
    again.tile = [tile._replace(args="RGB;16L") for tile in again.tile]
    return np.asarray(opened).astype(np.uint16) << 8 | np.asarray(again)


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Integers span 16 bits, unless 32-bit ones fit in 8. Floats span 0 to 1, or 0 to 255 if any is larger."""
    if values.dtype == np.uint8 or (values.dtype == np.int32 and 0 <= values.min() <= values.max() <= 255):
        return values.astype(np.uint8, copy=False)
    top = 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255
    if not (values.min() >= 0 and values.max() <= top):
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {top}")
    return np.rint(values.astype(np.float32) * (255 / top)).astype(np.uint8)
