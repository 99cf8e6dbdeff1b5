"""Limits on pixels and frames, on processors that are stored as the published ones are."""

import pytest
from transformers import AutoProcessor, Qwen2VLVideoProcessor

from mimo_loader import ConfigError
from mimo_loader.media.video import VideoShape
from mimo_loader.models.processor import load_processor
from mimo_loader.models.proof import example_sequence
from support import published
from support.loading import config

MEGAPIXEL = {"size": {"shortest_edge": 65536, "longest_edge": 1048576}}
PHOTO, FILM = (3000, 4000), VideoShape(300, 720, 1280, 30, 1)


def tokens(model, shape, options=None):
    return tokens_under(published.settings(model, options), shape)


def tokens_under(settings, shape):
    modality = "images" if len(shape) == 2 else "video"
    return example_sequence(load_processor(settings).builder, modality, [shape]).placeholders(modality)


@pytest.mark.parametrize("model", ["qwen2_vl", "qwen2_5_vl"])
def test_with_no_fps_a_video_has_the_rate_and_the_limits_of_qwen_vl_utils(model):
    assert tokens(model, VideoShape(390, 270, 480, 30_000, 1001)) == 13 * 10 * 17
    assert tokens(model, VideoShape(15, 1080, 1920, 30, 1)) == 2 * 20 * 36  # 4 frames at least, of 768 tokens at most
    assert tokens(model, VideoShape(108_000, 720, 1280, 30, 1)) == 384 * 12 * 23  # 768 frames, within the context


def test_a_processor_object_has_those_limits_unless_its_video_has_its_own():
    stock = AutoProcessor.from_pretrained(published.folder("qwen2_5_vl"))
    assert tokens_under(config(processor=stock), FILM) == 10 * 20 * 36
    stock = AutoProcessor.from_pretrained(published.folder("qwen2_5_vl"), min_pixels=3136, max_pixels=200704)
    assert tokens_under(config(processor=stock), FILM) == 10 * 12 * 21
    stock.video_processor = Qwen2VLVideoProcessor(size={"shortest_edge": 3136, "longest_edge": 1280 * 728})
    assert tokens_under(config(processor=stock), FILM) == 10 * 25 * 45


@pytest.mark.parametrize("options", [MEGAPIXEL, {"max_pixels": 1048576}], ids=["size", "max_pixels"])
@pytest.mark.parametrize(
    ("model", "photo", "film"),
    [("qwen2_5_vl", 1302, 7200), ("qwen3_vl", 972, 8800), ("qwen2_5_omni", 1302, 7200), ("qwen3_omni_moe", 972, 3600)],
)
def test_an_image_limit_changes_images_and_only_images(model, photo, film, options):
    assert tokens(model, PHOTO, options) == photo
    assert tokens(model, FILM, options) == tokens(model, FILM) == film


def test_size_overrules_the_limits_that_a_checkpoint_was_tuned_with(tmp_path):
    tuned = AutoProcessor.from_pretrained(published.folder("qwen2_5_vl"), min_pixels=3136, max_pixels=200704)
    tuned.save_pretrained(tmp_path)
    for options, photo in (({}, 234), (MEGAPIXEL, 1302)):
        settings = config(processor=str(tmp_path), processor_kwargs=options)
        assert (tokens_under(settings, PHOTO), tokens_under(settings, FILM)) == (photo, 10 * 12 * 21)


@pytest.mark.parametrize("model", ["qwen2_5_vl", "qwen2_5_omni"])
@pytest.mark.parametrize("limit", [{"max_pixels": 50176}, {"size": {"longest_edge": 50176}}], ids=str)
def test_a_video_limit_changes_video_and_only_video(model, limit):
    options = {"videos_kwargs": limit}
    assert tokens(model, FILM, options) == 10 * 6 * 10 and tokens(model, PHOTO, options) == 15301
    assert tokens(model, VideoShape(4, 140, 140, 2, 1), options) == 2 * 64  # and is not enlarged past it


@pytest.mark.parametrize(("model", "each"), [("qwen2_5_vl", 720), ("qwen2_5_omni", 720), ("qwen3_vl", 880)])
def test_num_frames_gives_so_many(model, each):
    assert tokens(model, FILM, {"videos_kwargs": {"num_frames": 8}}) == 4 * each


def test_a_clip_with_no_frame_to_spare_keeps_them_all():
    assert tokens("qwen2_5_vl", VideoShape(5, 720, 1280, 2, 1)) == 3 * 720
    assert tokens("qwen2_5_vl", VideoShape(5, 720, 1280, 30, 1), {"videos_kwargs": {"num_frames": 8}}) == 3 * 720


def test_rounding_never_adds_a_frame():
    video = load_processor(published.settings("qwen2_5_vl")).family.adapters["video"]
    counts = {frames: len(video.indices(VideoShape(frames, 64, 64, 30, 1))) for frames in range(60, 1000)}
    assert counts == {frames: frames // 30 * 2 for frames in counts}


def test_an_odd_count_of_frames_shares_qwen3_vls_pixels_as_the_even_count_does():
    assert {tokens("qwen3_vl", VideoShape(frames, 1080, 1920, 2, 1)) for frames in (13, 14)} == {7 * 31 * 55}


def test_an_option_for_video_is_not_overruled_by_smolvlms_own_spelling():
    assert tokens("smolvlm", FILM) == 10 * 64 and tokens("smolvlm", FILM, {"num_frames": 3}) == 3 * 64


def test_a_state_of_a_run_whose_size_was_ignored_fits_the_processor_without_it():
    assert load_processor(published.settings("qwen2_5_vl")).behaviour == "9bc29f13dd231a3b"  # by release 0.2.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({**MEGAPIXEL, "max_pixels": 9999}, "max_pixels=9999 and a longest_edge of 1048576; give only one"),
        ({"videos_kwargs": {"fps": 1, "num_frames": 8}}, "either fps or num_frames"),
        ({"videos_kwargs": {"do_sample_frames": False}}, "cannot turn off sampling"),
        ({"videos_kwargs": {"fsp": 1}}, r"'fsp', which is not known.*fps"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        load_processor(published.settings("qwen2_5_vl", options))
