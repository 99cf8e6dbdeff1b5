"""A dataset's budgets give what the real processor gives under the matching limit, and are true bounds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from mimo_loader import ConfigError, DataError, DatasetConfig
from mimo_loader.batch.budget import Item
from mimo_loader.media.budget import Limits
from mimo_loader.media.video import VideoShape
from mimo_loader.models.processor import load_processor
from support import families, oracles, published
from support.clips import all_frames, video
from support.loading import assert_same, config, encoded, one, picture, pixels, read, write_jsonl

QA = {"question": "Q", "answer": "A"}
FILM = video(60, 10, (320, 240))
QWEN = {"qwen2_vl": 28, "qwen2_5_vl": 28, "qwen3_vl": 32, "qwen3_5": 32, "qwen2_5_omni": 28, "qwen3_omni_moe": 32}
slow = pytest.mark.slow


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=slow) for name in names]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def folder(name):
        if name not in made:
            made[name] = str(tmp_path_factory.mktemp(name))
            getattr(families, name)().save_pretrained(made[name])
        return made[name]

    return folder


def loaded(folder, images, options=None, **budgets):
    row = {**QA, "images": [encoded(image) for image in images]}
    how = {"batch_format": "transformers", "seq_length": 16384, "processor_kwargs": options or {}}
    return one(row, processor=folder, dataset=DatasetConfig(**budgets), **how)


def assert_is_the_processors(batch, stock, images):
    expected = oracles.stock_batch(stock, [oracles.chat("Q", "A", images)])
    for name, value in expected.items():
        assert torch.equal(batch[name], torch.as_tensor(value).to(batch[name].dtype)), name


@pytest.mark.parametrize("model", quick(QWEN, "qwen2_5_vl", "qwen3_vl"))
def test_a_qwen_image_is_the_processors_under_the_matching_limit(model):
    images, folder = [picture(0, 640, 427), picture(1, 301, 333)], published.folder(model)
    for tokens in (70, 130):
        stock = AutoProcessor.from_pretrained(
            folder,
        )
        stock.image_processor.size.longest_edge = tokens * QWEN[model] ** 2
        assert_is_the_processors(loaded(folder, images, max_image_tokens=tokens), stock, images)


def test_a_budget_lifts_qwens_own_limit_and_sinks_its_minimum():
    folder, image = published.folder("qwen2_5_vl"), [picture(0, 560, 560)]
    assert_same(loaded(folder, image, {"max_pixels": 9999}, max_image_tokens=400), loaded(folder, image))
    small = loaded(published.folder("qwen3_vl"), [picture(0, 40, 30)], max_image_tokens=12)
    assert small["image_grid_thw"].tolist() == [[1, 6, 8]]


@pytest.mark.parametrize("model", quick(QWEN, "qwen2_5_vl", "qwen3_vl"))
@pytest.mark.parametrize(
    ("sampling", "grids"), [({}, None), ({"fps": 4}, 12), ({"fps": 4, "max_frames": 6}, 3), ({"fps": 1 / 3}, 2)]
)
def test_a_qwen_video_is_the_processors_under_the_matching_limits(model, sampling, grids):
    """test_clip_models.py compares the tokens and positions under `videos_kwargs` with the processor's own."""
    grids, side = grids or (3 if model == "qwen3_omni_moe" else 6), QWEN[model]
    most = 100 * side**2 * 2 if model in ("qwen3_vl", "qwen3_5") else 100 * side**2 // grids
    dataset = DatasetConfig(max_video_tokens=100, **sampling)
    ours = published.batch_of(model, {"video": FILM}, dataset=dataset)
    size = {"shortest_edge": 4096, "longest_edge": most}
    theirs = published.batch_of(model, {"video": FILM}, {"videos_kwargs": {"size": size, **sampling}})
    assert 50 < ours.media_tokens["video"][0] <= 100
    assert_same(ours, theirs)
    stock, (frames, rate) = AutoProcessor.from_pretrained(published.folder(model)).video_processor, all_frames(FILM)
    stock.max_frames, fps = sampling.get("max_frames", 768), sampling.get("fps", 1 if model == "qwen3_omni_moe" else 2)
    how = {"video_metadata": [VideoMetadata(len(frames), rate)], "size": size, "fps": fps, "do_sample_frames": True}
    expected = stock(videos=[frames], return_tensors="pt", **how)
    assert torch.equal(pixels(ours)["hidden_states"], expected["pixel_values_videos"])
    assert torch.equal(pixels(ours)["grid_thw"], expected["video_grid_thw"])


@pytest.mark.parametrize("model", quick(["qwen2_5_omni", "qwen3_omni_moe"], "qwen2_5_omni"))
def test_a_rate_and_a_frame_limit_keep_a_videos_sound_in_step(model):
    row, sampling = {"video": video(30, 10, kind="matroska", seconds_of_sound=3)}, {"fps": 4, "max_frames": 8}
    ours = published.batch_of(model, row, dataset=DatasetConfig(**sampling), use_audio_in_video=True)
    assert_same(ours, published.batch_of(model, row, {"videos_kwargs": sampling}, use_audio_in_video=True))


def test_a_long_video_loses_frames_and_keeps_its_times():
    batch = published.batch_of("qwen3_vl", {"video": FILM}, dataset=DatasetConfig(max_video_tokens=2))
    grid = "<|vision_start|><|video_pad|>*1<|vision_end|>"
    assert f"<1.0 seconds>{grid}<4.9 seconds>{grid}Q" in published.spelt("qwen3_vl", batch)
    options = {"dataset": DatasetConfig(max_video_tokens=2), "batch_format": "transformers"}
    assert published.batch_of("qwen2_5_vl", {"video": FILM}, **options)["second_per_grid_ts"].tolist() == [3]


def test_max_frames_bounds_a_processor_that_takes_a_number_of_frames():
    def batch(frames, **budgets):
        options = {"videos_kwargs": {"num_frames": frames}}
        return published.batch_of("qwen2_5_vl", {"video": FILM}, options, dataset=DatasetConfig(**budgets))

    assert_same(batch(8, max_frames=4), batch(4))
    assert_same(batch(4, max_frames=8), batch(4))


@pytest.mark.parametrize("model", ["qwen2_5_vl", "qwen3_vl"])
@settings(max_examples=300)
@given(
    short=st.integers(32, 2000),
    stretch=st.floats(1, 1.8) | st.floats(1, 150),
    is_upright=st.booleans(),
    frames=st.integers(0, 3) | st.integers(1, 50_000),
    limits=st.fixed_dictionaries(
        {
            "tokens": st.integers(1, 40) | st.integers(1, 30_000),
            "min_pixels": st.sampled_from([0, 300_000]),
            "max_frames": st.just(0) | st.integers(1, 9),
            "fps": st.sampled_from([0, 0.1, 30]),
        }
    ).map(lambda given: Limits(**given)),
)
def test_a_budget_bounds_any_qwen_image_or_video(model, short, stretch, is_upright, frames, limits):
    adapter = load_processor(published.settings(model)).family.adapters["video" if frames else "images"]
    size = (short, int(short * stretch))[:: -1 if is_upright else 1]
    item = Item(adapter, VideoShape(frames, *size, 25, 1) if frames else size, limits)
    seen = item.seen(item.fit())
    assert 0 < adapter.measure([seen])[0].text.count(adapter.placeholder) <= limits.tokens
    assert not (frames and limits.max_frames) or len({*adapter.indices(seen)}) <= limits.max_frames


@pytest.mark.parametrize(("tokens", "edge"), [(4, 64), (19, 64), (20, 128), (1000, 192)])
def test_smolvlm_takes_fewer_tiles(saved, tokens, edge):
    folder, images, options = (
        saved("small_smolvlm"),
        [picture(0, 300, 280), picture(1, 41, 45)],
        {"backend": "torchvision"},
    )
    stock = AutoProcessor.from_pretrained(folder, size={"longest_edge": edge}, **options)
    assert_is_the_processors(loaded(folder, images, options, max_image_tokens=tokens), stock, images)


@slow
def test_smolvlm_takes_fewer_frames(saved):
    def batch(options, **budgets):
        how = {"processor": saved("smolvlm2"), "processor_kwargs": {"backend": "torchvision", "videos_kwargs": options}}
        return one({**QA, "video": FILM}, dataset=DatasetConfig(**budgets), **how)

    assert_same(batch({}, max_video_tokens=13), batch({"num_frames": 3}))
    assert_same(batch({}, fps=2, max_frames=9), batch({"fps": 2, "num_frames": 9}))


@pytest.mark.parametrize(
    ("name", "limit", "budgets"),
    [
        ("internvl", "max_patches", {256: 1, 768: 2, 1280: 4}),
        pytest.param("internvl", "max_patches", {1792: 6, 256 * 25: 24}, marks=slow),
        pytest.param("llama4", "max_patches", {144: 1, 144 * 5: 4}, marks=slow),
        pytest.param("gemma4", "max_soft_tokens", {100: 70, 560: 560}, marks=slow),
    ],
)
def test_a_budget_takes_the_place_of_a_limit_that_the_processor_fills(family, name, limit, budgets):
    images, stock = [picture(0, 900, 700), picture(1, 300, 130)], AutoProcessor.from_pretrained(family(name))
    for tokens, value in budgets.items():
        setattr(stock.image_processor, limit, value)
        assert_is_the_processors(loaded(family(name), images, max_image_tokens=tokens), stock, images)


@pytest.mark.parametrize(("name", "tokens"), [("internvl", 256), pytest.param("gemma4", 70, marks=slow)])
def test_two_limits_share_a_batch(family, tmp_path, name, tokens):
    path = write_jsonl(tmp_path, [{**QA, "images": [encoded(picture(0, 300, 130))]}])
    datasets = DatasetConfig(path=path, max_image_tokens=tokens), DatasetConfig(path=path)
    how = {"processor": family(name), "batch_format": "transformers", "seq_length": 8192}
    (both,) = read(config(dataset=datasets, micro_batch_size=2, **how))
    alone = [read(config(dataset=datasets[number], micro_batch_size=1, **how))[0] for number in both.sample_ids]
    assert both.media_tokens["images"] == [own.media_tokens["images"][0] for own in alone]
    for key, fill in {"pixel_values": 0, "image_position_ids": -1}.items():
        for ours, own in (
            zip(both[key].split([len(own[key]) for own in alone]), alone, strict=True) if key in both else ()
        ):
            width = own[key].shape[1]
            assert torch.equal(ours[:, :width], own[key]) and (ours[:, width:] == fill).all()


@pytest.mark.parametrize("name", quick(["pixtral", "glm4v"], "pixtral"))
def test_the_general_path_resizes_once_to_the_largest_size_that_fits(family, name):
    image, side = picture(0, 900, 600), 16 if name == "pixtral" else 28
    stock = AutoProcessor.from_pretrained(family(name))
    batch = loaded(family(name), [image], max_image_tokens=96)
    assert batch.media_tokens["images"] == [96]
    stock.image_processor.size.longest_edge = 12 * side if name == "pixtral" else 2 * 97 * side**2
    assert_is_the_processors(batch, stock, [image])


def test_llava_next_is_given_a_smaller_image(saved):
    folder, image = saved("llava_next"), picture(0, 400, 390)
    whole, batch = loaded(folder, [image]), loaded(folder, [image], max_image_tokens=60)
    assert batch.media_tokens["images"][0] <= 60 < whole.media_tokens["images"][0]
    assert 54 <= batch["image_sizes"].min() <= batch["image_sizes"].max() <= 58  # one tile
    assert_same(loaded(folder, [image], max_image_tokens=999), whole)


def test_an_image_that_no_size_brings_within_the_budget_is_a_bad_sample(family):
    with pytest.raises(DataError, match=r"at least \d+ tokens of an image of 3000x30, and max_image_tokens=6"):
        loaded(
            family("glm4v"),
            [picture(0, 3000, 30)],
            {"size": {"shortest_edge": 784, "longest_edge": 10**6}},
            max_image_tokens=6,
        )


@pytest.mark.parametrize("name", quick(["llava", "gemma3"], "llava"))
def test_a_fixed_count_is_accepted_or_refused_at_the_start(saved, name):
    images = [picture(0, 400, 300)]
    assert_same(loaded(saved(name), images, max_image_tokens=16), loaded(saved(name), images))
    with pytest.raises(ConfigError, match=r"max_image_tokens=15 .* needs 16 tokens"):
        loaded(saved(name), [], max_image_tokens=15)
    with pytest.raises(ConfigError, match=r"fps=1.* takes no video"):
        loaded(saved(name), [], fps=1)


@slow
def test_video_on_the_general_path_takes_fewer_frames_at_their_true_times(saved):
    def batch(options, **budgets):
        how = {"processor": saved("gemma4"), "processor_kwargs": {"videos_kwargs": options}}
        return one({**QA, "video": FILM}, dataset=DatasetConfig(**budgets), batch_format="transformers", **how)

    for budgets in ({"max_frames": 2}, {"fps": 0.4}, {"max_video_tokens": 150}):
        assert_same(batch({}, **budgets), batch({"num_frames": 2}))


@slow
def test_videos_that_the_processor_cannot_stack_are_refused():
    stock = families.llava_onevision()
    stock.chat_template = stock.chat_template.replace("{% else %}", "{% elif part.type == 'video' %}<video>{% else %}")
    source = [{**QA, "video": FILM, "max_frames": frames} for frames in (1, 2)]
    with pytest.raises(DataError, match=r"cannot put videos of \[1, 2\] frames into one batch"):
        read(config(processor=stock, batch_format="transformers", micro_batch_size=2), source=source)


def test_internvls_video_is_refused_without_advice_on_the_backend():
    stock = families.internvl()
    stock.chat_template = stock.chat_template.replace("{% else %}", "{% elif part.type == 'video' %}<video>{% else %}")
    with pytest.raises(DataError, match=r"shares its placeholder.*name a processor that takes video") as refusal:
        one({**QA, "video": FILM}, processor=stock)
    assert "backend" not in str(refusal.value)


def test_shrinking_gives_the_next_step_of_tiles_to_as_many_images_as_fit(family):
    row, dataset = {**QA, "images": [encoded(picture(0, 300, 150))] * 3}, DatasetConfig(overlong="shrink")
    assert one(row, processor=family("internvl"), dataset=dataset, seq_length=2000).media_tokens["images"] == [7 * 256]


def test_a_reduced_jpeg_and_a_transform_come_to_the_fitted_size():
    row, seen = {**QA, "image": encoded(picture(0, 1600, 1200), "JPEG")}, set()

    def note(image, rng):
        seen.add(image.size)
        return image

    def values(reduced=False, **others):
        dataset = DatasetConfig(max_image_tokens=12, **others)
        return one(row, dataset=dataset, reduced_jpeg=reduced, batch_format="transformers")["pixel_values"]

    assert 0 < (values(True) - values()).abs().mean() < 0.05
    assert torch.equal(values(True, image_transform=note), values()) and (1600, 1200) in seen
