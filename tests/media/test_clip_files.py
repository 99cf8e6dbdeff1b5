"""Files of video and sound as people have them: what is measured, and what is decoded."""

import io

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader.errors import EveryRankFault, SampleFault
from mimo_loader.media.audio import MODALITY as AUDIO
from mimo_loader.media.audio import SoundRequest, samples_at
from mimo_loader.media.files import Clip, EncodedMedia
from mimo_loader.media.video import MODALITY as VIDEO
from mimo_loader.media.video import FrameRequest
from support import clips, loading
from support.clips import omni_config, sound, video
from support.ranks import python

MOVIE, TONE = video(20), sound(1.0)
LONG_GROUPS = video(90, 30, options={"g": "25", "bf": "3"})


def item(content, start=None, end=None):
    found = EncodedMedia("a file", content)
    found.clip = Clip(None, start, end)
    return found


def watch(content, indices=None, **times):
    """Its measured shape, and its frames."""
    header = VIDEO.measure(item(content, **times), omni_config())
    request = FrameRequest(indices or range(header.shape.frames), lambda frame: frame)
    return header.shape, VIDEO.decode(item(content, **times), header, omni_config(), request)


def listen(content, **times):
    header = AUDIO.measure(item(content, **times), omni_config())
    request = SoundRequest(16_000, samples_at(header.shape, 16_000))
    return AUDIO.decode(item(content, **times), header, omni_config(), request)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"kind": "matroska"},
        {"kind": "webm", "codec": "libvpx-vp9"},
        {"kind": "avi", "codec": "mpeg4"},
        {"kind": "mpegts"},
        {"kind": "mov", "codec": "libx265", "options": {"x265-params": "log-level=none"}},
        {"pixels": "yuv420p10le"},
        {"other_stream": True},
    ],
    ids=str,
)
def test_each_kind_of_video_gives_its_plainly_decoded_frames(how):
    content = video(25, 25, **how)
    shape, frames = watch(content)
    assert (*shape[:3], shape.rate) == (25, 48, 64, 25) and np.array_equal(frames, clips.all_frames(content)[0])


@settings(max_examples=40)
@given(st.lists(st.integers(0, 89), min_size=1, max_size=12).map(sorted))
def test_seeking_and_skipping_give_the_frames_of_a_full_decode(indices):
    assert np.array_equal(watch(LONG_GROUPS, indices)[1], clips.all_frames(LONG_GROUPS)[0][indices])


@pytest.mark.parametrize("how", [{}, {"kind": "matroska"}, {"kind": "avi", "codec": "mpeg4"}], ids=str)
def test_a_start_and_an_end_give_just_those_frames(how):
    content = video(90, 30, options={"g": "25"}, **how)
    shape, frames = watch(content, start=1.1, end=2.0)
    assert shape.rate == 30 and np.array_equal(frames, clips.all_frames(content)[0][33:60])


@pytest.mark.parametrize("parameters", ["open-gop=1:bframes=3:b-adapt=0", "intra-refresh=1"])
def test_a_clip_may_start_just_before_a_keyframe_that_does_not_stand_alone(parameters):
    content = video(150, 25, options={"x264-params": f"asm=0:keyint=20:min-keyint=20:scenecut=0:{parameters}"})
    for first in (18, 98, 101):
        frames = watch(content, start=first / 25, end=first / 25 + 1)[1]
        assert np.array_equal(frames, clips.all_frames(content)[0][first : first + 25])


@pytest.mark.parametrize("how", [{"kind": "avi", "codec": "mpeg4"}, {"kind": "flv"}, {"kind": "mpegts"}], ids=str)
def test_dropped_frames_do_not_shift_a_clip(how):
    content = video(50, 25, times=[*range(0, 1000, 40), *range(2000, 3000, 40)], **how)
    assert np.array_equal(watch(content, start=2, end=2.4)[1], clips.all_frames(content)[0][25:35])


def test_a_capture_that_begins_between_keyframes_starts_at_the_next():
    whole = video(60, 25, kind="mpegts", options={"g": "20", "bf": "0", "sc_threshold": "0"})
    cut = clips.without_packets(whole, "mpegts", lambda time: time < 0.3)
    assert np.array_equal(watch(cut)[1], clips.all_frames(whole)[0][20:])


def test_a_mirrored_video_is_mirrored():
    assert np.array_equal(watch(video(4, rotation=0, mirrored=True))[1], clips.all_frames(video(4))[0][:, :, ::-1])


def test_rounded_durations_do_not_add_up_to_a_shorter_sound():
    content = sound(40, 48_000, kind="matroska", codec="aac")
    assert len(listen(content)) == pytest.approx(640_000, abs=32) and len(listen(content, start=38, end=39.9)) == 30_400


@pytest.mark.parametrize("kind", ["matroska", "mp4"])
def test_a_gap_in_the_sound_is_silence_and_shifts_nothing(kind):
    content = clips.without_packets(sound(6, kind=kind, codec="flac"), kind, lambda time: 1 <= time < 2)
    wave, expected = listen(content), clips.samples(6) / 32768
    assert not wave[20_000:30_000].any() and np.abs(wave[40_000:90_000] - expected[40_000:90_000]).max() < 1e-4


def test_times_count_from_the_first_frame_of_a_stream_that_starts_late():
    content = video(30, 10, times=range(5000, 8000, 100))
    assert np.array_equal(watch(content, start=1, end=2)[1], clips.all_frames(content)[0][10:20])


@pytest.mark.parametrize("how", [{}, {"kind": "matroska"}, {"kind": "flv"}, {"kind": "mpegts"}], ids=str)
def test_each_step_of_an_uneven_video_has_the_frame_that_is_on_screen_then(how):
    times = [*range(0, 400, 40), *range(400, 3000, 600), 9000, 9040, 9080]
    content = video(len(times), 25, (32, 32), times=times, **how)
    for start, end in ((None, 9.1), (0.2, 2), (1.3, 5), (4, 6)):
        shape, frames = watch(content, start=start, end=end)
        steps = (start or 0) + np.arange(shape.frames) / shape.rate
        on_screen = np.searchsorted(times, 1000 * (steps + 0.5 / shape.rate)) - 1
        assert shape.frames / shape.rate == pytest.approx(end - (start or 0), abs=0.04)
        assert np.array_equal(frames, clips.all_frames(content)[0][on_screen])


def test_a_little_jitter_changes_neither_the_frames_nor_their_rate():
    content = video(30, 25, kind="matroska", times=[40 * number + number % 3 * 7 for number in range(30)])
    shape, frames = watch(content)
    assert shape.rate == 25 and np.array_equal(frames, clips.all_frames(content)[0])


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_rotated_video_is_set_upright(degrees):
    shape, frames = watch(video(4, rotation=degrees))
    expected = np.rot90(clips.all_frames(video(4))[0], degrees // 90, (1, 2))
    assert shape[:3] == expected.shape[:3] and np.array_equal(frames, expected)


@pytest.mark.parametrize(
    "how",
    [
        {"codec": "pcm_u8"},
        {"codec": "pcm_s24le", "rate": 44_100, "layout": "stereo"},
        {"layout": "7.1"},
        {"kind": "flac", "codec": "flac", "rate": 48_000},
        {"kind": "mp3", "codec": "libmp3lame", "rate": 44_100},
        {"kind": "ogg", "codec": "libopus", "rate": 48_000},
        {"kind": "mp4", "codec": "aac", "rate": 44_100},
    ],
    ids=str,
)
def test_each_kind_of_sound_is_mono_at_the_models_rate(how):
    content, expected = sound(4, **how), clips.samples(4) / 32768
    for times, wanted in (({}, expected), ({"start": 2.5, "end": 3.5}, expected[40_000:56_000])):
        wave = listen(content, **times)
        assert abs(len(wave) - len(wanted)) < 400  # AAC fills up its last frame
        assert np.abs(wave[200:15_000] - wanted[200:15_000]).mean() < 0.02


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("testsrc2_vp9.webm", None),
        ("discard_first_keyframe.mp4", (25,)),
        ("h264_10bits.mp4", None),
        ("test_non_zero_start.mp4", None),
        ("nasa_13013.mp4", (390, 270, 480)),
        ("nasa_13013_rotated.mp4", (17, 480, 270)),
    ],
)
def test_public_videos_have_their_true_frames(shared_data, name, shape):
    content = (shared_data / "codecs" / name).read_bytes()
    with av.open(io.BytesIO(content)) as container:
        expected = [clips.as_rgb(frame) for frame in container.decode(container.streams.best("video"))]
    found, frames = watch(content, [0, len(expected) // 2, len(expected) - 1])
    assert found.frames == len(expected) and found[: len(shape or ())] == (shape or ())
    assert "rotated" in name or np.array_equal(frames[-1], expected[-1])


@pytest.mark.parametrize("name", ["sine_16ch_s16.wav", "sine_mono_u8.wav", "sine_stereo_mp2.mpg", "nasa_13013.mp4"])
def test_public_sounds_have_their_true_length(shared_data, name):
    content = (shared_data / "codecs" / name).read_bytes()
    with av.open(io.BytesIO(content)) as container:
        seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
    wave = listen(content)
    assert len(wave) / 16_000 == pytest.approx(seconds, abs=0.07) and 0.001 < wave.std() < 1


@pytest.mark.parametrize(
    ("use", "content"),
    [
        (watch, LONG_GROUPS),
        (watch, video(90, kind="matroska", options={"g": "10"})),
        (watch, video(90, kind="avi", codec="mpeg4")),
        (listen, sound(4)),
        (listen, sound(4, kind="aiff", codec="pcm_s16be")),
        (listen, sound(4, kind="flac", codec="flac")),
        (listen, sound(4, 44_100, kind="mp3", codec="libmp3lame")),
    ],
    ids=["mp4", "mkv", "avi", "wav", "aiff", "flac", "mp3"],
)
def test_half_a_file_is_a_bad_sample_on_every_rank(use, content):
    with pytest.raises(EveryRankFault, match="cannot be read"):
        use(content[: len(content) // 2])


@settings(max_examples=150)
@given(st.sampled_from([(watch, MOVIE), (listen, sound(1, kind="flac", codec="flac")), (listen, TONE)]), st.data())
def test_damage_anywhere_gives_a_bad_sample_or_the_measured_shape(case, data):
    use, content = case[0], bytearray(case[1])
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + 4] = data.draw(st.binary(min_size=4, max_size=4))
    try:
        result = use(bytes(content))
    except SampleFault:
        return
    assert np.isfinite(result).all() if use is listen else result[1].shape[:3] == result[0][:3]


@pytest.mark.slow
def test_workers_decode_after_the_trainer_has_used_pyavs_threaded_converter(tmp_path):
    (tmp_path / "a.mp4").write_bytes(clips.video())
    path = loading.write_jsonl(tmp_path, [{"video": "a.mp4", "text": "A"}] * 6)
    code = f"""import av
from support.loading import *
av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24", threads=2)
print(read(config({path!r}, processor=demo.omni_processor(None), workers={{"timeout": 20}}))[0].num_media["video"])"""
    assert python("-c", code).stdout == "6\n"
