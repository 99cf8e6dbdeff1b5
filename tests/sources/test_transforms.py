"""Transforms of rows and of media: random, and yet the same on every rank, worker and layout."""

import copy
import random

import numpy as np
import pytest
import torch

from mimo_loader import ConfigError, DataError, MimoLoader
from mimo_loader.media.images import Images
from mimo_loader.models.processor import load_processor
from support import clips, functions, loading, processors
from support.formats import write_parquet
from support.loading import ONE, assert_same, config, layout, read, rows, take, write_jsonl

BOTH = {"transform": functions.reword, "image_transform": functions.torchvision}


def by_sample(settings, job=ONE, ranks=(0,), count=4, **options):
    """For each use of a sample: its tokens and its pixels. Every row must have one image."""
    uses, pad = {}, load_processor(settings).builder.pad_id
    for rank in ranks:
        for batch in read(settings, job, rank, count, **options):
            inputs = loading.pixels(batch)
            pixels = inputs["hidden_states"].split(inputs["grid_thw"].prod(1).tolist())
            for sample_id, tokens, own in zip(batch.sample_ids, batch["input_ids"], pixels, strict=True):
                uses.setdefault(sample_id, []).append((tokens[tokens != pad].tolist(), own.numpy().tobytes()))
    return {sample_id: sorted(own) for sample_id, own in uses.items()}


@pytest.mark.slow
@pytest.mark.parametrize("image_transform", [functions.brighten, functions.torchvision, functions.TORCHVISION])
def test_draws_differ_by_epoch_and_seed_and_not_by_layout(image_transform):
    source, dataset = rows(12, [1]), {**BOTH, "image_transform": image_transform}
    stored, uses = copy.deepcopy(source), by_sample(config(dataset=dataset), source=source)
    assert all(first[0] != second[0] and first[1] != second[1] for first, second in uses.values())
    assert by_sample(config(dataset=dataset, balance=True), layout(3, 2), range(3), source=source) == uses
    assert by_sample(config(dataset=dataset, order={"seed": 1}), source=source)[0] != uses[0]
    assert source == stored


@pytest.mark.parametrize("workers", [{"num_workers": 4}, {"kind": "process", "start_method": "fork"}], ids=str)
def test_torchvisions_transforms_repeat_on_any_worker_and_leave_the_trainers_generator_alone(tmp_path, workers):
    dataset = {"path": write_jsonl(tmp_path, rows(24)), **BOTH}
    expected, drawn = read(config(dataset=dataset), count=12), []
    torch.manual_seed(0)
    with MimoLoader(config(dataset=dataset, workers=workers), ONE) as loader:
        for batch, inline in zip(loader.stream(), expected, strict=False):
            drawn.append(torch.rand(1))
            assert_same(batch, inline)
    torch.manual_seed(0)
    assert drawn == [torch.rand(1) for _ in expected]


def test_a_resume_draws_the_same_even_with_the_blend_in_another_order(tmp_path):
    blend = [{"path": write_jsonl(tmp_path, rows(9, [1], start=n), f"{n}.jsonl"), **BOTH} for n in (0, 50)]
    with MimoLoader(config(dataset=blend), ONE) as loader:
        take(loader, 2)
        state, expected = loader.state_dict(), take(loader, 4)
    assert_same(read(config(dataset=blend), count=4, state=state), expected)
    assert_same(list(map(dict, read(config(dataset=blend[::-1]), count=4, state=state))), list(map(dict, expected)))


def test_two_images_of_a_row_get_different_draws():
    row = {**rows(1, [1])[0], "images": rows(1, [1])[0]["images"] * 2}
    first, second = loading.pixels(loading.one(row, dataset=BOTH))["hidden_states"].chunk(2)
    assert not torch.equal(first, second)


def test_language_ranks_decode_nothing_and_evaluation_transforms_nothing(monkeypatch):
    plain = read(config(), source=rows(6), evaluation=True)
    assert_same(read(config(dataset=BOTH), source=rows(6), evaluation=True), plain)
    monkeypatch.setattr(Images, "decode", None)
    assert len(read(config(dataset=BOTH), layout(), 2, source=rows(6))) == 1


def one_image(row, rng):
    return {**row, "images": [row["images"][rng.integers(len(row["images"]))]]}


def test_a_transform_may_change_the_media_although_an_index_has_others(tmp_path):
    dataset = {"path": write_parquet(tmp_path / "a.parquet", rows(24, [2, 3])), "transform": one_image}
    settings = config(dataset=dataset, balance=True)
    encoder, language = (read(settings, layout(1, 1), rank) for rank in (0, 1))
    assert [b.num_images for b in language] == [6] * 4
    assert [b.media_tokens for b in language] == [b.media_tokens for b in encoder]


@pytest.mark.parametrize("seq_length", [200, 61])
def test_a_transform_that_outgrows_a_pack_is_an_error_and_a_margin_makes_room(seq_length):
    source, options = rows(120, [0]), {"packing": "full", "on_bad_sample": "skip"}
    with pytest.raises(DataError, match=r"row \d+ .*outgrows seq_length.*pack_margin"):
        read(config(dataset={**BOTH, "overlong": "truncate"}, seq_length=seq_length, **options), source=source)
    roomy = config(dataset={**BOTH, "pack_margin": 12}, seq_length=200, **options)
    with MimoLoader(roomy, ONE, source=source) as loader:
        assert len(list(loader)) > 4 and loader.stats()["truncated"] == 0 and not loader.stats()["skips"]


def test_sound_and_video_are_transformed_on_their_own_ranks():
    def softer(wave, rng):
        return wave * rng.uniform(0.1, 0.9)

    def noisy(frames, rng):
        return frames[:, :, ::-1] // 2 + torch.randint(100, frames.shape, dtype=torch.uint8).numpy()

    source, dataset = clips.mixed_rows(6, ["va"]), {"audio_transform": softer, "video_transform": noisy}
    plain, changed, again = (read(clips.omni_config(dataset=d), source=source)[0] for d in ({}, dataset, dataset))
    assert_same(changed, again)
    assert_same(changed["input_ids"], plain["input_ids"])
    for module in ("images", "audio"):
        with pytest.raises(AssertionError):
            assert_same(changed["modality_inputs"][module], plain["modality_inputs"][module])
    with pytest.raises(DataError, match=r"audio_transform.*keep the shape.*start and end"):
        read(clips.omni_config(dataset={"audio_transform": lambda wave, rng: wave[::2]}), source=source)


def test_a_transform_sees_the_stored_size_under_reduced_jpeg():
    sizes, row = [], {"image": loading.encoded(loading.picture(0, 900, 800), "JPEG"), "text": "A"}
    dataset = {"image_transform": lambda image, rng: sizes.append(image.size) or image}
    loading.one(row, dataset=dataset, processor=processors.llava(), reduced_jpeg=True)
    assert sizes[-1] == (900, 800)


@pytest.mark.parametrize("setting", ["transform", "image_transform"])
@pytest.mark.parametrize(
    ("draw", "message"),
    [(random.random, "Python's global"), (np.random.rand, "NumPy's global"), (lambda: torch.rand(1), "torch's global")],
)
def test_a_draw_from_a_global_generator_is_caught_at_start_up_even_if_it_changes_nothing(setting, draw, message):
    settings = config(dataset={setting: lambda item, rng: (draw(), item)[1]})
    if setting == "image_transform" and "torch" in message:  # which is seeded there
        assert read(settings, source=rows(6))
        return
    with pytest.raises(ConfigError, match=f"{setting} function.*{message}.*second argument"):
        MimoLoader(settings, layout(), 4, source=rows(6))


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (
            {"transform": lambda row, _: functions.reword(row, np.random.default_rng())},
            ConfigError,
            "different results",
        ),
        ({"transform": lambda row, rng: None}, DataError, "row 0.*returned None.*use filter"),
        ({"transform": lambda row: row}, ConfigError, "must take two arguments"),
        ({"image_transform": lambda image, rng: image.resize((9, 9))}, DataError, r"into 9x9.*resize\(image.size\)"),
        ({"image_transform": lambda image, rng: np.array(image)}, DataError, "ndarray'>; return a PIL image"),
        ({"audio_transform": lambda wave, rng: wave}, ConfigError, "takes no audio"),
    ],
)
def test_a_wrong_transform_is_refused_at_start_up(dataset, error, message):
    with pytest.raises(error, match=message):
        MimoLoader(config(dataset=dataset, on_bad_sample="skip"), ONE, source=rows(6))


def test_a_size_that_changes_only_for_some_images_is_no_skip():
    dataset = {"image_transform": lambda image, rng: image.rotate(90, expand=True) if image.width < 200 else image}
    with pytest.raises(DataError, match=r"row \d.*turned an image of"):
        read(config(dataset=dataset, on_bad_sample="skip"), source=rows(6))
