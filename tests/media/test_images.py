import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from mimo_loader import DataError, LoaderConfig
from mimo_loader.media.files import EncodedMedia
from mimo_loader.media.images import Images
from support import loading
from support.loading import encoded, picture
from support.ranks import python

WHITE = (255, 255, 255)


def pixels(data, background=WHITE):
    image = EncodedMedia("test", data)
    header = Images().measure(image, None)
    result = Images().decode(image, header, LoaderConfig(micro_batch_size=1, image_background=background))
    assert result.shape == (header.height, header.width, 3) and result.dtype == np.uint8
    return result


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_claiming(width, height):
    data = bytearray(encoded(picture(0)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(tmp_path, kind, orientation):
    picture(0, 120, 60).save(tmp_path / "image", kind, exif=turned(orientation))
    result = pixels((tmp_path / "image").read_bytes())
    assert result.shape[:2] == ((120, 60) if orientation >= 5 else (60, 120))
    assert np.array_equal(result, ImageOps.exif_transpose(Image.open(tmp_path / "image")).convert("RGB"))


def test_a_path_bytes_and_a_pil_image_agree_also_behind_a_long_header(tmp_path):
    picture(0, 120, 60).save(tmp_path / "a.jpg", exif=turned(6), icc_profile=bytes(200_000))
    forms = (str(tmp_path / "a.jpg"), (tmp_path / "a.jpg").read_bytes(), Image.open(tmp_path / "a.jpg"))
    batches = [loading.one({"image": image, "text": "A"}) for image in forms]
    assert loading.pixels(batches[0])["grid_thw"].tolist() == [[1, 8, 4]]
    loading.assert_same(batches[1:], batches[:2])


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize(
    "metadata",
    [{"exif": b"Exif\0\0garbage!"}, {"exif": turned(6).tobytes()[:18]}, {"exif": turned(99)}, {"xmp": b"<\xff"}],
)
def test_broken_metadata_loads_unrotated(metadata):
    image = picture(0, 120, 60)
    assert np.array_equal(pixels(encoded(image, "JPEG", **metadata)), pixels(encoded(image, "JPEG")))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
@pytest.mark.parametrize("background", [WHITE, (0, 0, 255)])
def test_a_transparent_ground_becomes_the_background(mode, background):
    ground, mark = {"RGBA": (0, (0, 0, 0, 255)), "LA": (0, (0, 255)), "P": (1, 0), "RGB": ((1, 2, 3), 0)}[mode]
    image = Image.new(mode, (8, 8), ground)
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    image.putpixel((2, 2), mark)
    result = pixels(encoded(image, **({"transparency": ground} if mode in ("P", "RGB") else {})), background)
    assert tuple(result[2, 2]) == (0, 0, 0) and tuple(result[0, 0]) == background


def test_cmyk_is_converted():
    assert (
        np.abs(pixels(encoded(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), "JPEG")) - np.array([0, 255, 255])).max() < 4
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bits_are_scaled_and_not_clipped(kind):
    ramp = Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None])
    assert pixels(encoded(ramp, kind))[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("WEBP", {"lossless": True}), ("BMP", {}), ("TIFF", {})])
def test_a_file_is_read_by_content_and_not_by_name(tmp_path, kind, options):
    picture(0).save(tmp_path / "a.jpg", kind, **options)
    loading.assert_same(*(loading.one({"image": image, "text": "A"}) for image in (tmp_path / "a.jpg", picture(0))))


def test_half_a_jpeg_is_named_by_row_and_file(tmp_path):
    data = encoded(picture(0, 400, 400), "JPEG")
    (tmp_path / "half.jpg").write_bytes(data[: len(data) // 2])
    (tmp_path / "a.jsonl").write_text('{"image": "half.jpg", "text": "A"}')
    with pytest.raises(DataError, match=r"a\.jsonl, row 0 \(rank 0\).*half\.jpg cannot be decoded"):
        loading.read(loading.config(tmp_path, micro_batch_size=1))


@pytest.mark.slow
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path, tmp_path_factory, monkeypatch):
    for name, side in (("large.png", 12_000), ("huge.png", 60_000)):
        (tmp_path / name).write_bytes(png_claiming(side, side))
    with (tmp_path / "heavy.png").open("wb") as sparse:
        sparse.truncate(8 << 30)
    with (tmp_path / "a.jsonl").open("wb") as out:
        for name in ("large.png", "huge.png", "heavy.png"):
            out.write(json.dumps({"image": name, "text": "A"}).encode() + b"\n")
        out.write(b"[" * 1_000_000 + b'\n{"text": "')
        out.seek(300 << 20)
        out.write(b'"}\n')
    sound = tmp_path_factory.mktemp("sound")
    loading.write_jsonl(sound, loading.rows(6))
    code = f"""import resource, psutil
from support.loading import *
read(config({str(sound)!r}))  # a first folder imports libraries, whose address space is not the bad rows'
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (200 << 20),) * 2)
loader = MimoLoader(config({str(tmp_path)!r}, micro_batch_size=5, on_bad_sample="skip"), ONE)
print(next(iter(loader)).sample_ids, loader.stats()["skips"])"""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # or a new thread may reserve 128 MB of the address space
    assert python("-c", code).stdout.strip() == "[] {'too large': 5}"


def test_pngsuite_gives_its_published_pixels(shared_data):
    paths = sorted((shared_data / "pngsuite").glob("*.png"))
    for path in paths:
        result = pixels(path.read_bytes())
        published = np.array(json.loads(path.with_suffix(".json").read_text())).reshape(*result.shape[:2], 4)
        published = published / (65535 if path.stem.endswith("a16") else 255)
        expected = 255 * (published[..., :3] * published[..., 3:] + 1 - published[..., 3:])
        assert np.abs(result - expected).max() <= (2 if path.stem.endswith("16") else 0.51), path.name
    assert len(paths) == 47


def test_the_exif_set_gives_one_photograph(shared_data):
    first, *others = (pixels(path.read_bytes()) for path in sorted((shared_data / "exif").glob("*.jpg")))
    assert len(others) == 7 and all(np.abs(other.astype(int) - first).mean() < 4 for other in others)


def test_a_jpeg_with_stray_bytes_loads_and_half_of_one_never_does(monkeypatch):
    whole = encoded(picture(0, 112, 84), "JPEG")
    stray = whole.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    batches = [loading.one({"image": data, "caption": "C"}) for data in (whole, stray)]
    loading.assert_same(*batches)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as other libraries set it on import
    with pytest.raises(DataError, match="cannot be decoded"):
        loading.one({"image": whole[: len(whole) * 3 // 4], "caption": "C"})


@pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "CMYK"])
def test_a_large_image_is_converted_in_strips_to_the_same_pixels(monkeypatch, mode):
    image = picture(0, 90, 70).convert("RGBA")
    image.putalpha(picture(1, 90, 70).convert("L"))
    data = encoded(image.convert(mode), "TIFF" if mode == "CMYK" else "PNG")
    whole = pixels(data)
    monkeypatch.setattr("mimo_loader.media.colour._STRIP_PIXELS", 1000)
    assert np.array_equal(pixels(data), whole)
