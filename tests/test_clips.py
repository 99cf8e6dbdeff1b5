"""Files of video and sound as people have them, and the ways in which rows give them."""

import base64
import io
import json
import socket
import sys
import tracemalloc

import av
import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import DataError, DatasetConfig, MimoLoader
from mimo_loader.cli import demo
from mimo_loader.errors import EveryRankFault, SampleFault
from mimo_loader.media import containers
from mimo_loader.media.audio import MODALITY as AUDIO
from mimo_loader.media.audio import SoundRequest, samples_at
from mimo_loader.media.video import MODALITY as VIDEO
from mimo_loader.media.video import FrameRequest
from mimo_loader.sources.clips import Clip
from mimo_loader.sources.media_files import EncodedMedia
from support import clips
from support.clips import omni_config, sound, video
from support.formats import tar_bytes
from support.loading import ONE, assert_same, encoded, picture, read

QA = {"question": "Q", "answer": "A"}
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


def one(row, **options):
    return dict(read(omni_config(**{"micro_batch_size": 1, **options}), source=[row])[0])


def asking(*parts):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "Q"}]}
    return {"messages": [question, {"role": "assistant", "content": "A"}]}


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


def test_a_videos_sound_keeps_its_place_among_the_frames():
    content, settings = video(60, 10, kind="matroska", seconds_of_sound=2, sound_from=2), {"use_audio_in_video": True}

    def heard(start, end):
        inputs = read(
            omni_config(micro_batch_size=1, **settings),
            source=[{**QA, "video": content, "video_start": start, "video_end": end}],
        )[0]["modality_inputs"]
        return inputs.get("audio")

    for start, wave in ((1, [np.zeros(16_000), clips.samples(2)[:16_000]]), (3, [clips.samples(2)[16_000:]])):
        alone = {"array": np.concatenate(wave).astype(np.int16), "sampling_rate": 16_000}
        assert_same(heard(start, start + 2), one({**QA, "audio": alone})["modality_inputs"]["audio"])
    assert heard(4.5, 6) is None


def test_too_few_frames_to_go_with_the_sound_are_refused():
    row, few = {**QA, "video": video(100, kind="matroska", seconds_of_sound=10)}, {"videos_kwargs": {"max_frames": 4}}
    with pytest.raises(DataError, match="would end at 2 of its sound's 10 s"):
        one(row, use_audio_in_video=True, processor_kwargs=few)


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"video": MOVIE, "caption": "A"}, "Describe this video."),
        ({"audio": TONE, "caption": "A"}, "Describe this audio."),
        ({"audio": TONE, "text": "A"}, "Transcribe this audio."),
        ({"audio": TONE, "sentence": "A"}, "Transcribe this audio."),
    ],
    ids=["video", "caption", "text", "sentence"],
)
def test_a_captions_question_fits_its_media(row, question):
    assert_same(
        one(row), one({**QA, "question": question, **{key: row[key] for key in row.keys() & {"video", "audio"}}})
    )


def test_a_rate_beside_a_file_is_named_as_unread(caplog):
    one({**QA, "video": MOVIE, "fps": 0.5})
    assert "'fps'" in caplog.text


def test_times_count_from_the_first_frame_of_a_stream_that_starts_late():
    content = video(30, 10, times=range(5000, 8000, 100))
    assert np.array_equal(watch(content, start=1, end=2)[1], clips.all_frames(content)[0][10:20])


def test_a_variable_rate_gives_every_frame_at_the_mean_rate():
    content = video(30, 50, kind="matroska", times=[*range(0, 400, 20), *range(400, 3000, 260)])
    shape, frames = watch(content)
    assert shape.rate == pytest.approx(11, abs=1) and np.array_equal(frames, clips.all_frames(content)[0])
    assert watch(content, end=0.4)[0].frames == 20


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


@pytest.mark.parametrize(("name", "modality"), [("mllm_video_demo", "video"), ("mllm_audio_demo", "audio")])
def test_llama_factorys_own_demos_load(shared_data, name, modality):
    path, options = shared_data / "llamafactory_av" / f"{name}.json", {"micro_batch_size": 3, "seq_length": 20_000}
    assert read(omni_config(path, **options))[0].num_media[modality] == 3


def test_every_spelling_of_a_row_gives_the_same_batch(tmp_path):
    (tmp_path / "a.mp4").write_bytes(MOVIE)
    (tmp_path / "a.wav").write_bytes(TONE)
    movie, tone = str(tmp_path / "a.mp4"), str(tmp_path / "a.wav")
    inline = {"type": "input_audio", "input_audio": {"data": base64.b64encode(TONE).decode(), "format": "wav"}}
    tagged = {"question": "<video><audio>Q", "answer": "A"}
    expected = one({**tagged, "videos": [MOVIE], "audios": [TONE]})
    for row in (
        {**tagged, "video": movie, "audio": tone},
        {**tagged, "video": movie, "audio": tone, "question": "<image><speech>\nQ"},
        {**tagged, "video": movie, "question": f"<video><audio>{tone}</audio>Q"},
        {**tagged, "video": {"bytes": MOVIE, "path": "b.mp4"}, "audio": {"bytes": None, "path": tone}},
        {**tagged, "video": movie, "audio": {"array": clips.all_samples(TONE), "sampling_rate": 16_000}},
        asking({"type": "video", "video": movie}, {"type": "audio", "audio": tone}),
        asking({"type": "video", "path": movie}, {"type": "audio", "audio_url": tone}),
        asking({"type": "video_url", "video_url": {"url": movie}}, inline),
        {**asking({"type": "video"}, {"type": "audio"}), "videos": [movie], "audios": [tone]},
    ):
        assert_same(one(row), expected)

    members = [("k.mp4", MOVIE), ("k.wav", TONE), ("k.json", json.dumps(tagged).encode())]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    table = datasets.Dataset.from_list([{**tagged, "video": {"bytes": MOVIE, "path": None}, "audio": tone}])
    table = table.cast_column("video", datasets.Video()).cast_column("audio", datasets.Audio())
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.tar", "saved", "a.parquet"):
        assert_same(dict(read(omni_config(tmp_path / name, micro_batch_size=1))[0]), expected)
    assert_same(dict(read(omni_config(micro_batch_size=1), source=table)[0]), expected)


def test_a_list_of_frames_with_its_rate_equals_the_file():
    from PIL import Image

    stills, expected = [encoded(Image.fromarray(f)) for f in clips.all_frames(MOVIE)[0]], one({**QA, "video": MOVIE})
    for row in (
        {**QA, "video": stills, "fps": 10},
        {**QA, "videos": [{"frames": stills, "fps": 10}]},
        asking({"type": "video", "video": stills, "fps": 10}),
    ):
        assert_same(one(row), expected)
    with pytest.raises(DataError, match="list of frames without their rate"):
        one({**QA, "video": stills})


def test_times_may_stand_in_the_row_the_cell_or_the_part():
    wave = {"array": clips.all_samples(TONE)[4000:12_000], "sampling_rate": 16_000}
    for row in (
        {**QA, "audio": TONE, "audio_start": 0.25, "audio_end": "0.75"},
        {**QA, "audio": {"bytes": TONE, "start": 0.25, "end": 0.75}},
        asking({"type": "audio", "audio": TONE, "audio_start": 0.25, "audio_end": 0.75}),
    ):
        assert_same(one(row), one({**QA, "audio": wave}))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"video": MOVIE, "video_start": 5}, "has nothing from 5 s on"),
        ({"audio": TONE, "audio_start": 0.5, "audio_end": 0.2}, "ends at 0.2 s, and starts at 0.5"),
        ({"audio": TONE, "audio_start": "soon"}, "start is 'soon'"),
        ({"audios": [TONE, TONE], "audio_end": 0.5}, "one start and end for several audio clips"),
        ({"audio": TONE, "offset": 0.5, "duration": 0.2}, "'offset' may be a time.*audio_start and audio_end"),
        ({"video": MOVIE, "timestamp": [0, 1]}, "'timestamp' may be a time.*video_start and video_end"),
        ({"audio": TONE, "video_start": 0.5}, "'video_start' may be a time"),
        ({"audio": sound(0.01)}, "give no token"),
        ({"audio": MOVIE}, "no audio stream"),
        ({"video": TONE}, "no video stream"),
        ({"video": b""}, "video"),
        ({"audio": np.zeros(100)}, "without its rate"),
        ({"videos": [MOVIE], "question": "<video><video>"}, "2 video tags"),
        ({"video": video(60, 2)}, "split one of its video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_with_a_bad_clip_says_why(row, message):
    with pytest.raises(DataError, match=rf"row 0 \(rank 0\).*{message}"):
        one({**QA, **row}, seq_length=120)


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


@pytest.mark.parametrize("kind", ["m3u8", "ffconcat", "mpd"])
def test_a_playlist_opens_nothing_else(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)  # where FFmpeg would look
    (tmp_path / "real.mp4").write_bytes(MOVIE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        lists = {
            "m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}\n#EXT-X-ENDLIST\n",
            "ffconcat": "ffconcat version 1.0\nfile real.mp4\n",
            "mpd": f'<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{url}</BaseURL></MPD>',
        }
        (tmp_path / f"list.{kind}").write_text(lists[kind])
        with pytest.raises(DataError, match="cannot be read"):
            one({**QA, "video": str(tmp_path / f"list.{kind}")})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_what_is_past_a_limit_is_refused(tmp_path):
    with (tmp_path / "a.mp4").open("wb") as sparse:
        sparse.truncate(containers.MAX_BYTES + 1)
    with pytest.raises(DataError, match="the limit is 68,719,476,736"):
        one({**QA, "video": str(tmp_path / "a.mp4")})
    with pytest.raises(DataError, match="the limit is 2,097,152"):
        one(
            {**QA, "video": [encoded(picture(0))] * 40_000, "fps": 2},
            processor_kwargs={"videos_kwargs": {"max_frames": 10**6}},
        )
    with pytest.raises(DataError, match="over 12 hours long"):
        one({**QA, "video": video(4, kind="matroska", times=range(0, 80_000_000, 20_000_000))})


def test_a_long_video_is_not_held_in_memory(tmp_path):
    (tmp_path / "a.avi").write_bytes(video(150, 50, (320, 240), kind="avi", codec="rawvideo"))
    options = {"videos_kwargs": {"size": {"shortest_edge": 56 * 56, "longest_edge": 56 * 56}}}
    one({**QA, "video": MOVIE}, processor_kwargs=options)
    tracemalloc.start()
    one({**QA, "video": str(tmp_path / "a.avi")}, processor_kwargs=options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.avi").stat().st_size / 8


def test_without_the_decoder_the_error_names_the_extra_and_nothing_is_skipped(monkeypatch):
    demo.omni_processor(None)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DataError, match=r"pip install 'mimo-loader\[av\]'"):
        one({**QA, "video": MOVIE}, on_bad_sample="skip")


def test_a_sound_that_is_cut_is_counted():
    settings = omni_config(micro_batch_size=2, long_audio="cut", dataset=DatasetConfig())
    with MimoLoader(settings, ONE, source=[{**QA, "audio": sound(seconds)} for seconds in (1, 31)]) as loader:
        next(iter(loader))
        assert loader.stats()["truncated"] == 1
