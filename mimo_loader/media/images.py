"""Images: the size from the header, and the pixels as upright 8-bit RGB of exactly that size."""

import contextlib
import io
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ..common import fork_safe_lock
from ..config import LoaderConfig
from ..errors import DataError, DecodingRankFault, EveryRankFault, MimoLoaderError, is_the_machines
from ..storage.digests import IMAGE_SUFFIXES
from . import Modality, Shape
from .budget import Fit
from .colour import to_rgb
from .files import EncodedMedia
from .image_checks import check_pixel_data, has_more_frames
from .jpeg import Resize, decode_jpeg, decode_reduced, fast_jpeg_agrees, reduction

MAX_PIXELS = 1 << 27
# Pillow's own limit of 1 MiB refuses valid files with a large colour profile or XMP chunk.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)

logger = logging.getLogger("mimo_loader")
Image.init()  # a Pillow before 11.2 has no AVIF
_FORMATS = tuple(
    kind for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM") if kind in Image.OPEN
)
_HEAD_BYTES = 16 << 10
_HEADER_FIRST = (b"\xff\xd8", b"\x89PNG")
_lazy_images = fork_safe_lock()  # a PIL image in a row loads on first use, which is not thread-safe


ImageRequest = Callable[[], Resize | None]  # asked only if the answer is needed


class Orientation(NamedTuple):
    """What sets an image or a frame upright, in this order."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        if not any(self):
            return np.ascontiguousarray(pixels)
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1].copy()


_BY_EXIF = {tag: Orientation(tag >= 5, tag in (3, 4, 7, 8), tag in (2, 3, 6, 7)) for tag in range(1, 9)}


class ImageHeader(NamedTuple):
    height: int
    width: int
    orientation: Orientation = Orientation()
    plain_jpeg: bool = False

    @property
    def shape(self) -> Shape:
        return self.height, self.width


class Images(Modality):
    name, noun, path_tag = "images", "image", "img"
    columns = ("images", "image")
    column_words = "image|img|photo|picture"
    # The last three are not read, but a row that names one must not be trained without it.
    suffixes = (*IMAGE_SUFFIXES, ".heic", ".heif", ".dcm")
    signature = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
    is_default = has_size = True
    dimensions = ("height", "width")

    def is_decoded(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3
        return is_array or isinstance(value, Image.Image)

    def measure(self, item: EncodedMedia, config: LoaderConfig) -> ImageHeader:
        return _read_header(item) if item.version is None else _header_of_file(item)

    def decode(
        self, item: EncodedMedia, header: ImageHeader, config: LoaderConfig, request: ImageRequest | None = None
    ) -> np.ndarray:
        """Height x width x 3, uint8. Under `reduced_jpeg`, a JPEG may come resized already."""
        resize = request() if request and config.reduced_jpeg and header.plain_jpeg else None
        return _decode(item, header, config.image_background, resize)

    def transform(self, decoded: np.ndarray, change: Callable[[Any], Any]) -> np.ndarray:
        result, size = change(Image.fromarray(decoded)), decoded.shape[1::-1]
        if not isinstance(result, Image.Image) or result.mode not in ("RGB", "L"):
            found = f"a {result.mode} image" if isinstance(result, Image.Image) else repr(type(result))
            raise DataError(f"the image_transform function returned {found}; return a PIL image in RGB")
        if result.size != size:
            raise DataError(
                f"the image_transform function turned an image of {size[0]}x{size[1]} into {result.width}x"
                f"{result.height}, but language ranks count its tokens by the stored size; end the function with "
                "`.resize(image.size)`"
            )
        return np.array(result.convert("RGB"))

    def fetch(self, item: EncodedMedia) -> None:
        item.read()

    def fitted(self, shape: Shape, fit: Fit) -> Shape:
        return fit[:3] if fit.limit else fit[:2]

    def blank(self, shape: Shape, config: LoaderConfig, request: Any = None) -> np.ndarray:
        return np.tile(np.array(config.image_background, np.uint8), (*shape[:2], 1))

    def example(self, shape: Shape, request: Any = None) -> np.ndarray:
        values = np.arange(shape[0] * shape[1] * 3, dtype=np.uint32)
        return (values * values * np.uint32(2654435761) >> 24).astype(np.uint8).reshape(*shape, 3)


MODALITY = Images()


@cachetools.cached(cachetools.FIFOCache(4096), key=lambda image: image.version, lock=fork_safe_lock())
def _header_of_file(image: EncodedMedia) -> ImageHeader:
    """Kept, since many datasets ask several questions of one image."""
    return _read_header(image)


def _read_header(image: EncodedMedia) -> ImageHeader:
    try:
        opened = _open_still(image)
    except MimoLoaderError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_many_pixels(image, str(error).partition(" exceeds")[0]) from None
    except Exception as error:  # each of Pillow's readers has its own kinds
        is_webp = b"WEBP" in image.read(16)[:16]  # whose reader takes all its memory as it opens the file
        _raise_if_the_machine_failed(error, image, _open_still, 8 * MAX_PIXELS if is_webp else 0)
        reason = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise EveryRankFault(
            "unreadable image", f"the image {image.name} cannot be read: {reason}; replace or remove it"
        ) from None
    (width, height), tag = opened.size, _orientation_tag(opened)
    if not 0 < width * height <= MAX_PIXELS:
        raise _too_many_pixels(image, f"{width}x{height}")
    if image.decoded is not None:  # decoding may turn up more EXIF, which ranks that do not decode would miss
        tag = opened.info.setdefault("mimo_loader_orientation", tag)
    if _BY_EXIF[tag].transpose:
        width, height = height, width
    jpeg = image.decoded is None and opened.format in ("JPEG", "MPO") and opened.mode in ("RGB", "L")
    return ImageHeader(height, width, _BY_EXIF[tag], jpeg)


def _decode(image: EncodedMedia, header: ImageHeader, background: tuple[int, ...], resize: Resize | None) -> np.ndarray:
    is_reduced = resize is not None and reduction(header.shape, resize) > 1

    def step(item: EncodedMedia) -> np.ndarray:
        if resize and is_reduced and item is image:
            return decode_reduced(item.read(), resize.transposed() if header.orientation.transpose else resize)
        return _stored_pixels(item, header.plain_jpeg, background)

    def broken(reason: object) -> DecodingRankFault:
        return DecodingRankFault(
            "broken pixels", f"the image {image.name} cannot be decoded: {reason}; replace or remove it"
        )

    image.read()
    try:
        pixels = step(image)
    except Exception as error:
        _raise_if_the_machine_failed(error, image, step, 16 * header.height * header.width)
        raise broken(error) from None
    pixels = header.orientation.upright(pixels)
    if not is_reduced and pixels.shape != (header.height, header.width, 3):
        raise broken(f"its header says {header.width}x{header.height}, and it has {pixels.shape}")
    return pixels


def _stored_pixels(image: EncodedMedia, plain_jpeg: bool, background: tuple[int, ...]) -> np.ndarray:
    data = image.read()
    if plain_jpeg and fast_jpeg_agrees():
        return decode_jpeg(data)
    if image.decoded is None:
        opened: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixel_data(opened, data)
        return to_rgb(opened, data, background)
    with _lazy_images:
        opened = _in_memory(image.decoded)
        if getattr(opened, "tile", None) and (file := getattr(opened, "fp", None)):  # it is not loaded yet
            file.seek(0)
            check_pixel_data(opened, file.read())
        return to_rgb(opened, b"", background)


def _raise_if_the_machine_failed(
    error: Exception, image: EncodedMedia, step: Callable[[EncodedMedia], object], memory: int
) -> None:
    """The image is to blame only if the step fails again, has the `memory` it may need, and works on a sound one."""
    try:
        np.empty(memory, np.uint8)  # never touched, so it costs nothing
        step(image)
    except Exception as again:
        if is_the_machines(again):
            raise DataError(
                f"this machine failed on the image {image.name}: {again!r}; check its memory and disks"
            ) from None
    else:
        if image.decoded is None:  # Pillow gives what it has of an image in memory, the second time
            raise error
    head = image.read(16)[:16]
    for kind in (kind for kind in _FORMATS if Image.OPEN[kind][1](head)):  # type: ignore[misc]
        try:
            sound = io.BytesIO()
            Image.new("RGB", (8, 8)).save(sound, kind)
            step(EncodedMedia("", sound.getvalue()))
        except Exception as failure:
            raise DataError(
                f"this machine's {kind} decoder fails on any image ({failure!r}), so {image.name} is not to blame; "
                "reinstall Pillow and simplejpeg"
            ) from None


def _open_still(image: EncodedMedia) -> Image.Image:
    opened = _open_header(image)
    with _lazy_images if image.decoded is not None else contextlib.nullcontext():
        if has_more_frames(opened):
            raise EveryRankFault(
                "several frames",
                f"the image {image.name} has several pages or frames, and an image must have one; save each as an "
                "image of its own, or give a GIF as a video",
            )
    return opened


def _open_header(image: EncodedMedia) -> Image.Image:
    if image.decoded is not None:
        return _in_memory(image.decoded)
    head = image.read(_HEAD_BYTES)
    while len(head) < image.size and head.startswith(_HEADER_FIRST):
        try:
            return Image.open(io.BytesIO(head), formats=_FORMATS)
        except OSError:  # the header goes on; only the whole file can show that it is damaged
            head = image.read(8 * len(head))
    return Image.open(io.BytesIO(image.read()), formats=_FORMATS)


def _in_memory(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    array = np.asarray(image)
    if array.dtype != np.uint8:
        raise ValueError(f"an array must be uint8, and this one is {array.dtype}")
    channels_first = array.ndim == 3 and array.shape[0] == 3 and array.shape[2] > 4
    return Image.fromarray(array.transpose(1, 2, 0) if channels_first else array)


def _orientation_tag(opened: Image.Image) -> int:
    if opened.format == "TIFF" or not opened.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp"}:
        return 1  # Pillow itself turns a TIFF upright
    try:
        with _lazy_images:
            # The base method, because the PNG reader's own would decode the whole image.
            orientation = Image.Image.getexif(opened).get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _BY_EXIF else 1
    except Exception as error:
        logger.debug("Broken EXIF or XMP data (%s); the image stays unrotated.", error)
        return 1


def _too_many_pixels(image: EncodedMedia, size: str) -> EveryRankFault:
    return EveryRankFault(
        "too large",
        f"the image {image.name} claims {size}, and the limit is {MAX_PIXELS:,} pixels; shrink or remove it",
    )
