"""An image is whole and the only one in its file, or else it is a bad sample."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from mimo_loader import DataError, LoaderConfig
from mimo_loader.errors import DecodingRankFault, EveryRankFault
from mimo_loader.media.files import EncodedMedia
from mimo_loader.media.images import MODALITY as IMAGES
from mimo_loader.media.jpeg import Resize
from support import loading
from support.loading import encoded, picture

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).resize((320, 240))
JPEGS = {
    "plain": encoded(PHOTO, "JPEG", quality=90),
    "optimised": encoded(PHOTO, "JPEG", optimize=True),
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "restarts": encoded(PHOTO, "JPEG", restart_marker_rows=1),
    "grey": encoded(PHOTO.convert("L"), "JPEG"),
    "cmyk": encoded(PHOTO.convert("CMYK"), "JPEG"),
}
BLEMISHES = {
    "none": lambda data: data,
    "bytes before the scan": lambda data: data.replace(b"\xff\xda", b"\0\1\2\xff\xda", 1),
    "bytes before the end": lambda data: data[:-2] + b"spare bytes" * 2 + data[-2:],
    "zeros before the end": lambda data: data[:-2] + bytes(5000) + data[-2:],
    "bytes after the end": lambda data: data + bytes(500) + b"a trailer",
    "a newer JFIF": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "blank scan parameters": lambda data: data.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0", 1),
}


def pixels(data, way="file"):
    item = EncodedMedia("a", decoded=Image.open(io.BytesIO(data))) if way == "opened" else EncodedMedia("a", data)
    options = LoaderConfig(micro_batch_size=1, reduced_jpeg=way == "reduced")
    return IMAGES.decode(item, IMAGES.measure(item, options), options, lambda: Resize(30, 40, "bicubic"))


def zeroed(data, place=0.5, size=4096):
    start = int(place * (len(data) - size))
    return data[:start] + bytes(size) + data[start + size :]


@pytest.mark.parametrize("way", ["file", "reduced", "opened", "pillow"])
def test_a_jpeg_with_a_hole_is_bad_and_one_with_a_blemish_has_its_pixels(way, monkeypatch):
    monkeypatch.setattr("mimo_loader.media.images.fast_jpeg_agrees", lambda: way != "pillow")
    for whole in JPEGS.values():
        for blemish in BLEMISHES.values():
            difference = pixels(blemish(whole), way).astype(int) - pixels(whole, way)
            assert np.abs(difference).mean() <= (3 if way == "reduced" else 0)
            with pytest.raises(DecodingRankFault, match=r"Corrupt JPEG data|is zeroed"):
                pixels(blemish(zeroed(whole)), way)


@settings(max_examples=60)
@given(st.sampled_from(["plain", "restarts", "grey", "cmyk"]), st.floats(0.1, 0.99), st.integers(200, 5000))
def test_a_hole_is_found_even_where_the_decoder_has_no_complaint(kind, place, size):
    with pytest.raises(DecodingRankFault, match="is zeroed"):
        pixels(zeroed(JPEGS[kind], place, size))


def test_a_jpeg_that_has_lost_or_repeats_a_stretch_is_bad():
    whole = JPEGS["plain"]
    for data in (whole[:9000] + whole[13_000:], whole[:13_000] + whole[9000:]):
        with pytest.raises(DecodingRankFault, match="Corrupt JPEG data"):
            pixels(data)


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_the_zeros_of_a_flat_picture_are_no_hole(options):
    page = Image.new("RGB", (800, 800), "white")
    page.paste(PHOTO.resize((16, 16)), (400, 400))
    data = encoded(page, "JPEG", **options)
    assert bytes(200) in data and np.array_equal(pixels(data), Image.open(io.BytesIO(data)))


def test_a_png_whose_pixel_data_fails_its_checksum_is_bad():
    data = encoded(PHOTO.resize((100, 100)), "PNG", compress_level=0)
    with pytest.raises(DecodingRankFault, match="fails its checksum"):
        pixels(zeroed(data, size=100))


@pytest.mark.parametrize(("compression", "reason"), [("jpeg", "is zeroed"), ("tiff_adobe_deflate", "check")])
def test_a_compressed_tiff_with_a_hole_is_bad(compression, reason):
    data = encoded(PHOTO, "TIFF", compression=compression)
    assert np.array_equal(pixels(data), Image.open(io.BytesIO(data)))
    with pytest.raises(DecodingRankFault, match=reason):
        pixels(zeroed(data, 0.4, 400))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "PPM", "TIFF", "JPEG2000"])
def test_half_an_image_is_bad_though_another_library_lets_pillow_load_it(kind, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    data = encoded(PHOTO.resize((64, 64)), kind)
    with pytest.raises(DecodingRankFault, match="cut short"):
        pixels(data[: len(data) // 2])


@pytest.mark.parametrize("way", ["file", "opened"])
@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_pages_and_animations_are_bad_on_every_rank(kind, way):
    data = encoded(picture(0), kind, save_all=True, append_images=[picture(1, *picture(0).size)] * 2)
    with pytest.raises(EveryRankFault, match="several pages or frames"):
        pixels(data, way)


def test_a_preview_after_the_picture_is_no_further_frame():
    photo = encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO.resize((80, 60))])
    assert np.array_equal(pixels(photo), pixels(encoded(PHOTO, "JPEG")))
    scan = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(scan) as pages:
        for page, subfile_type in ((PHOTO, 0), (PHOTO.resize((80, 60)), 1)):
            page.save(pages, "TIFF", tiffinfo={254: subfile_type})
            pages.newFrame()
    assert Image.open(scan).n_frames == 2
    assert all(np.array_equal(pixels(scan.getvalue(), way), PHOTO) for way in ("file", "opened"))


def test_the_loader_names_the_row_and_the_cause():
    with pytest.raises(DataError, match=r"row 0 .* cannot be decoded: .* is zeroed"):
        loading.one({"image": zeroed(JPEGS["plain"]), "text": "A"})
