"""The times that a model is told of a video's frames, in words or by positions, are the true ones."""

import re

import numpy as np
import pytest

from mimo_loader import LoaderConfig
from mimo_loader.media import modalities
from mimo_loader.media.files import EncodedMedia
from mimo_loader.media.video import FrameRequest
from mimo_loader.models.processor import load_processor
from support import published
from support.clips import all_frames, video
from support.published import batch_of, spelt

TIMES = [*range(0, 2000, 40), *range(2000, 20_000, 1000)]  # as in a screen recording
UNEVEN = video(len(TIMES), 25, (64, 64), times=TIMES, kind="matroska", seconds_of_sound=19)
SMALL = {"size": {"shortest_edge": 56 * 56, "longest_edge": 56 * 56}}


def own_times(batch, model):
    """In seconds, of the frames of UNEVEN that the grids hold, found by their mean colours: grids x 2."""
    own = load_processor(published.settings(model)).stock.video_processor
    patches = batch["modality_inputs"]["images"]["qwen_visual"]
    colours = patches["hidden_states"].view(patches["grid_thw"][0, 0], -1, 3, 2, own.patch_size**2).mean((1, 4))
    colours = (colours.transpose(1, 2).numpy() * own.image_std + own.image_mean) * 255
    distances = np.abs(colours[:, :, None] - all_frames(UNEVEN)[0].mean((1, 2))).sum(-1)
    return np.array(TIMES)[distances.argmin(-1)] / 1000


def times_of(batch, model, modality):
    """The distinct positions in time of a modality's placeholders."""
    placeholder = load_processor(published.settings(model)).builder.placeholder_ids[modality]
    return batch["position_ids"][0, 0][batch["input_ids"][0] == placeholder].unique().numpy()


def test_frames_of_an_uneven_video_are_chosen_and_stamped_by_their_own_times():
    batch = batch_of("qwen3_vl", {"video": UNEVEN})
    stamps = np.array(re.findall(r"<([\d.]+) seconds>", spelt("qwen3_vl", batch)), float)
    late = stamps - own_times(batch, "qwen3_vl").mean(1)
    assert len(stamps) == 19 and np.abs(late[:2]).max() < 0.1
    assert late.min() > -0.1 and late.max() < 1  # each of the later frames stays for a second


def test_omni_puts_those_frames_beside_the_sound_of_their_own_times():
    batch = batch_of("qwen2_5_omni", {"video": UNEVEN}, {"videos_kwargs": SMALL}, use_audio_in_video=True)
    seen, heard = (times_of(batch, "qwen2_5_omni", modality) for modality in ("video", "audio"))
    assert (seen - heard[0]) / 25 == pytest.approx(own_times(batch, "qwen2_5_omni")[:, 0], abs=0.1)


@pytest.mark.parametrize(("model", "per_second"), [("qwen2_5_omni", 25), ("qwen3_omni_moe", 13), ("qwen2_5_vl", 2)])
@pytest.mark.parametrize(
    ("rate", "limit"), [(1, {"fps": 2}), (4, {"max_frames": 12}), (4, {"num_frames": 12})], ids=str
)
def test_a_grid_has_its_true_seconds_where_there_are_fewer_frames_than_the_rate_asks(model, per_second, rate, limit):
    row, options = {"video": video(12 * rate, rate)}, {"videos_kwargs": limit | SMALL}
    assert np.diff(times_of(batch_of(model, row, options), model, "video")).tolist() == [2 * per_second] * 5
    name = "video_second_per_grid" if "omni" in model else "second_per_grid_ts"
    assert batch_of(model, row, options, batch_format="transformers")[name].tolist() == [2]


def test_frames_that_max_frames_leaves_are_spread_over_all_of_the_sound():
    row = {"video": video(80, kind="matroska", seconds_of_sound=8)}
    batch = batch_of("qwen3_omni_moe", row, {"videos_kwargs": {"max_frames": 4}}, use_audio_in_video=True)
    assert "<|VIDEO|>*140<|AUDIO|>*52<|VIDEO|>*140<|AUDIO|>*52<|audio_eos|>" in spelt("qwen3_omni_moe", batch)


@pytest.mark.parametrize(("model", "last_grid"), [("qwen2_vl", 29), ("qwen2_5_vl", 58)])
def test_the_text_after_a_long_video_comes_after_its_last_frames(model, last_grid):
    """As in transformers 5.27, but not in 5.23."""
    batch = batch_of(model, {"video": video(60, 2)})
    seen = times_of(batch, model, "video")
    after = batch["position_ids"][:, 0, -18:]  # from the closing bracket on
    assert seen[-1] - seen[0] == last_grid and after.tolist() == [list(range(seen[-1] + 1, seen[-1] + 19))] * 3
    plain = batch_of(model, {"video": video(60, 2)}, batch_format="transformers")
    assert plain["position_ids"].tolist() == batch["position_ids"].tolist()


def test_an_uneven_avi_whose_frames_are_reordered_shows_each_at_its_own_time():
    seconds = [0, 1, 2, 3, 8, 13, 14, 15, 16, 17]
    content = video(10, 1, times=[1000 * time for time in seconds], kind="avi")
    item, kind, config = EncodedMedia("a", content), modalities()["video"], LoaderConfig(micro_batch_size=1)
    header = kind.measure(item, config)
    steps = [int((time + 0.5) * header.shape.rate) for time in range(17)]
    shown = kind.decode(item, header, config, FrameRequest(steps, lambda frame: frame))
    assert np.array_equal(shown, all_frames(content)[0][np.searchsorted(seconds, range(17), "right") - 1])
