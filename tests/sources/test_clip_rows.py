"""The ways in which rows give video and sound, and what the loader makes of such a row."""

import base64
import json
import socket
import sys
import tracemalloc

import datasets
import numpy as np
import pytest

from mimo_loader import DataError, DatasetConfig, MimoLoader
from mimo_loader.cli import demo
from mimo_loader.media import containers
from support import clips
from support.clips import omni_config, sound, video
from support.formats import tar_bytes
from support.loading import ONE, assert_same, encoded, picture, read

QA = {"question": "Q", "answer": "A"}
MOVIE, TONE = video(20), sound(1.0)


def one(row, **options):
    return dict(read(omni_config(**{"micro_batch_size": 1, **options}), source=[row])[0])


def asking(*parts):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "Q"}]}
    return {"messages": [question, {"role": "assistant", "content": "A"}]}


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
    one({**QA, "video": MOVIE, "frame_rate": 0.5})
    assert "'frame_rate'" in caplog.text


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
        ({"audio": TONE, "offset": 0.5}, "'offset' may be a time.*audio_start and audio_end"),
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
