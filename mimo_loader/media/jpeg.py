"""JPEG by simplejpeg, which takes half of Pillow's time because it writes straight into an array."""

import functools
import io
import logging
import re
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from ..errors import is_the_machines
from . import Shape

logger = logging.getLogger("mimo_loader")
_SMOOTH_FILTERS = ("bilinear", "bicubic", "lanczos")
_MARGIN = 1.5  # by which a reduced image stays larger than the resized one, so that the model's filter shapes it
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # but not one that may stand within a scan
_COMPLAINT = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_PADDING_VALUES = 32  # padding is short or repeats itself, and compressed data does not
_HOLE = bytes(128)
_HUFFMAN_TABLES, _END, _SCAN, _METADATA = 0xC4, 0xD9, 0xDA, 0xE0
_OTHER_FRAMES = (0xC2, 0xC3, 0xCA)  # progressive or lossless


class Resize(NamedTuple):
    """What a model does first to an image."""

    height: int
    width: int
    filter: str  # as torch names it

    def transposed(self) -> "Resize":
        return Resize(self.width, self.height, self.filter)


def reduction(shape: Shape, resize: Resize) -> int:
    """By how much the decoder may shrink each side: 1, 2, 4 or 8."""
    room = min(shape[0] / resize.height, shape[1] / resize.width) / _MARGIN
    return next((factor for factor in (8, 4, 2) if factor <= room), 1) if resize.filter in _SMOOTH_FILTERS else 1


def decode_reduced(data: bytes, resize: Resize) -> np.ndarray:
    """Resized, from only as many of each block's coefficients as that size needs."""
    import torch

    shape = Image.open(io.BytesIO(data)).size[::-1]
    factor = reduction(shape, resize)
    planes = torch.from_numpy(decode_jpeg(data, factor, shape))[None].permute(0, 3, 1, 2)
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


def decode_jpeg(data: bytes, factor: int = 1, shape: Shape = (0, 0)) -> np.ndarray:
    """To be smaller by `factor` on each side, it needs the stored `shape`."""
    height, width = (-(-side // factor) for side in shape)
    if _HOLE in data:
        _check_for_holes(_segments(data))
    try:
        return simplejpeg.decode_jpeg(data, min_height=height, min_width=width, min_factor=factor)
    except ValueError as error:
        if is_the_machines(error):
            raise
    check_jpeg(data)  # it also stops at blemishes that change no pixel
    return np.array(Image.open(io.BytesIO(data)).convert("RGB").reduce(factor))


def check_jpeg(data: bytes) -> None:
    """Raises libjpeg's complaint about the pixel data, which Pillow drops."""
    segments = _segments(data)
    _check_for_holes(segments)
    bare = b"".join(segments)
    try:
        simplejpeg.decode_jpeg(bare, min_height=1, min_width=1, min_factor=8)
    except ValueError as error:  # Pillow judges the rare layouts that simplejpeg lacks
        if is_the_machines(error) or (_COMPLAINT.search(str(error)) and not _is_padding(bare, str(error))):
            raise


def _segments(data: bytes) -> list[bytes]:
    """Only the tables and the scans. libjpeg reports just its first complaint, so a harmless one would hide damage."""
    kept, start, code, is_sequential = [data[:2]], 2, 0, True
    while code != _END:
        marker = _MARKER.search(data, start)
        if code == _SCAN:  # its data follows its header
            kept[-1] += data[start : marker.start() if marker else None]
        if not marker:
            break
        code, start = marker[0][1], marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segment = marker[0] if code == _END else data[marker.start() : start]
        is_sequential &= code not in _OTHER_FRAMES
        if code == _SCAN and is_sequential:  # some phones leave these three numbers at 0
            segment = segment[:-3] + b"\0\x3f\0"
        if code < _METADATA:
            kept.append(segment)
    return kept


def _check_for_holes(segments: list[bytes]) -> None:
    """Zeros may decode to as many blocks as they replaced, and then libjpeg has no complaint."""
    zeros_are_flat = True
    for segment in segments:
        if segment[1] in _OTHER_FRAMES:
            return
        tables = segment[4:] if segment[1] == _HUFFMAN_TABLES else b""
        while len(tables) > 17:
            zeros_are_flat &= not (tables[0] >> 4 and tables[17])  # whether an AC table's first code ends a block
            tables = tables[17 + sum(tables[1:17]) :]
        if segment[1] == _SCAN and not zeros_are_flat and _has_hole(segment + b"\xff\xd9", len(segment)):
            raise ValueError("a part of its pixel data is zeroed")


def _has_hole(scans: bytes, padding: int) -> bool:
    """Up to `padding` zeros may stand before a marker."""
    holes = re.finditer(rb"(%s\0*)(\xff[^\0])?" % _HOLE, scans) if _HOLE in scans else ()
    return any(not hole[2] or len(hole[1]) > padding + len(_HOLE) for hole in holes)


def _is_padding(bare: bytes, complaint: str) -> bool:
    """Cameras pad a scan. But bytes are also left over when damage makes the decoder finish too early."""
    if not (left_over := _LEFT_OVER.search(complaint)):
        return False
    count, marker = int(left_over[1]), bytes.fromhex("ff" + left_over[2])
    ends = (found.start() for found in re.finditer(re.escape(marker), bare))
    is_plain = any(end > count and len(set(bare[end - count : end])) <= _PADDING_VALUES for end in ends)
    return is_plain and not _has_hole(bare, count)
