"""`reduced_jpeg` changes no token, and the pixels by little."""

import math

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, LlavaImageProcessor

from mimo_loader import DataError
from support import families, loading, processors
from support.loading import encoded

PROCESSORS = {
    "tuned": ("qwen", "qwen2_5_vl", 250 * 250),
    "general, cropping": ("llava",),
    "general, to a square": ("gemma3",),
}


def photograph(width, height):
    """With sharp edges, which show any shift."""
    image, random = loading.picture(0, width, height), np.random.default_rng(0)
    for x, y, *colour in random.integers(0, [width, height, 256, 256, 256], (150, 5)).tolist():
        ImageDraw.Draw(image).ellipse((x, y, x + 90, y + 50), tuple(colour))
    return image


def both_ways(folder, data):
    row, options = {"image": data, "text": "A"}, {"processor": folder, "batch_format": "transformers"}
    exact, reduced = (loading.one(row, reduced_jpeg=flag, **options) for flag in (False, True))
    spread = max(AutoImageProcessor.from_pretrained(folder).image_std)
    error = (exact.pop("pixel_values") - reduced.pop("pixel_values")) * spread
    loading.assert_same(exact, reduced)
    return -10 * math.log10(error.square().mean()) if torch.any(error) else math.inf


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize(("size", "orientation"), [((1600, 1200), 1), ((1001, 1531), 6), ((1501, 1003), 3)])
def test_tokens_are_the_same_and_pixels_within_40_db(saved, name, size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    decibels = both_ways(saved(*PROCESSORS[name]), encoded(photograph(*size), "JPEG", quality=90, exif=exif))
    assert 40 < decibels < math.inf


@pytest.fixture(scope="module")
def full_size_llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    families.llava().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.slow
def test_a_real_photograph_is_within_40_db_in_every_orientation(shared_data, full_size_llava, orientation):
    data = (shared_data / "exif" / f"Landscape_{orientation}.jpg").read_bytes()
    assert 40 < both_ways(full_size_llava, data) < math.inf


@pytest.mark.parametrize(("size", "kind"), [((400, 300), "JPEG"), ((1600, 1200), "PNG")])
def test_small_jpegs_and_other_formats_stay_exact(saved, size, kind):
    assert both_ways(saved(*PROCESSORS["tuned"]), encoded(photograph(*size), kind)) == math.inf


def test_a_processor_that_tiles_the_image_gets_it_whole(saved):
    assert both_ways(saved("llava_next"), encoded(photograph(1600, 1200), "JPEG")) == math.inf


def test_a_processor_that_pads_the_image_first_gets_it_whole(tmp_path):
    stock = processors.llava()
    stock.image_processor = LlavaImageProcessor(do_pad=True, size={"shortest_edge": 56}, crop_size=56)
    stock.save_pretrained(tmp_path)
    assert both_ways(str(tmp_path), encoded(photograph(1600, 1200), "JPEG")) == math.inf


def test_a_cut_file_is_still_a_bad_sample(saved):
    data = encoded(photograph(1600, 1200), "JPEG")
    with pytest.raises(DataError, match="cannot be decoded"):
        loading.one({"image": data[: len(data) // 2], "text": "A"}, processor=saved("llava"), reduced_jpeg=True)
