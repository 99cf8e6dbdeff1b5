"""A file of sound or video is whole and on a known scale, or else it is a bad sample."""

import io
import struct

import av
import numpy as np
import pytest

from mimo_loader import LoaderConfig
from mimo_loader.errors import DecodingRankFault, EveryRankFault
from mimo_loader.media import modalities
from mimo_loader.media.audio import SoundRequest, samples_at
from mimo_loader.media.files import EncodedMedia
from mimo_loader.media.video import FrameRequest
from support import clips
from support.clips import sound, video

CONFIG = LoaderConfig(micro_batch_size=1)
TONE = clips.samples(1)
# With PyAV 18 every rank decodes the first frame, for its rotation.
FIRST_FRAME_FAULT = EveryRankFault if av.__version__.startswith("18.") else DecodingRankFault


def listen(content):
    item = EncodedMedia("a", content) if isinstance(content, bytes) else EncodedMedia("a", decoded=content)
    audio = modalities()["audio"]
    header = audio.measure(item, CONFIG)
    return audio.decode(item, header, CONFIG, SoundRequest(16_000, samples_at(header.shape, 16_000)))


def last_frame(content):
    item, kind = EncodedMedia("a", content), modalities()["video"]
    header = kind.measure(item, CONFIG)
    return kind.decode(item, header, CONFIG, FrameRequest([header.shape.frames - 1], lambda frame: frame))[0]


def zeroed(data, start, size):
    return data[:start] + bytes(size) + data[start + size :]


def sphere(coding="pcm"):
    fields = f"sample_count -i {len(TONE)}\nsample_rate -i 16000\nchannel_count -i 1\nsample_n_bytes -i 2\n"
    header = f"NIST_1A\n   1024\n{fields}sample_byte_format -s2 01\nsample_coding -s{len(coding)} {coding}\nend_head\n"
    return header.encode().ljust(1024) + TONE.tobytes()


def wav(samples, stated=None):
    code, width = 3 if samples.dtype.kind == "f" else 1, samples.itemsize
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, code, 1, 16_000, 16_000 * width, width, 8 * width)
    sizes = [struct.pack("<I", samples.nbytes + more if stated is None else stated) for more in (36, 0)]
    return b"RIFF" + sizes[0] + b"WAVE" + layout + b"data" + sizes[1] + samples.tobytes()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def written(kind, codec, out):
    with av.open(out, "w", format=kind) as container:
        stream = container.add_stream(codec, 16_000, layout="mono")
        stream.codec_context.bit_rate = 32_000
        frame = av.AudioFrame.from_ndarray(clips.samples(4)[None], "s16", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return out.getvalue()


def assert_bad_once_cut(use, content):
    for kept in (0.5, 0.96):
        with pytest.raises(EveryRankFault, match="cut short"):
            use(content[: int(kept * len(content))])


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *[(kind, "pcm_s16le") for kind in ("wav", "w64", "caf", "matroska")],
        *[(kind, "pcm_s16be") for kind in ("au", "aiff")],
        *[(kind, "flac") for kind in ("flac", "ogg")],
        ("ogg", "libopus"),
        ("mp3", "libmp3lame"),
        ("flv", "aac"),
        ("asf", "wmav2"),
    ],
)
def test_a_sound_that_is_shorter_than_it_says_is_bad_on_every_rank(kind, codec):
    content = written(kind, codec, io.BytesIO())
    assert len(listen(content)) == pytest.approx(64_000, abs=2048)
    assert_bad_once_cut(listen, content)


@pytest.mark.parametrize(
    "how",
    [
        {"kind": "avi", "codec": "mpeg4"},
        {"kind": "flv", "codec": "flv"},
        {"kind": "asf", "codec": "wmv2", "size": (320, 240)},
        {"kind": "matroska"},
        {"kind": "gif", "codec": "gif", "pixels": "rgb8"},
    ],
    ids=str,
)
def test_a_video_that_is_shorter_than_it_says_is_bad_on_every_rank(how):
    content = video(50, **how)
    assert np.array_equal(last_frame(content), clips.all_frames(content)[0][49])
    assert_bad_once_cut(last_frame, content)


def test_an_ogg_file_needs_its_last_page_and_may_have_a_tag_after_it():
    content = sound(3, kind="ogg", codec="libopus")
    assert np.array_equal(listen(content + b"TAG".ljust(128)), listen(content))
    with pytest.raises(EveryRankFault, match="before the page that ends its stream"):
        listen(content[: content.rindex(b"OggS")])


@pytest.mark.parametrize("stated", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, TONE.nbytes + 44])
def test_a_streamed_wav_and_one_that_counts_its_header_load(stated):
    assert np.array_equal(listen(wav(TONE, stated)), TONE / 32768)


def test_a_streamed_mp3_whose_note_is_only_a_forecast_loads():
    content = sound(2, kind="mp3", codec="libmp3lame")
    flags = content.index(b"Info") + 7
    forecast = content[:flags] + b"\3" + content[flags + 1 : flags + 5] + (64_000).to_bytes(4) + content[flags + 9 :]
    assert len(listen(forecast)) == pytest.approx(32_000, abs=2048)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *[(kind, "pcm_s16le") for kind in ("caf", "avi")],
        ("au", "pcm_s16be"),
        *[(kind, "libopus") for kind in ("ogg", "webm")],
        *[(kind, "libmp3lame") for kind in ("mp3", "asf", "wav")],
        ("flv", "aac"),
    ],
)
def test_a_sound_that_was_written_into_a_pipe_loads(kind, codec):
    assert len(listen(written(kind, codec, Pipe()))) == pytest.approx(64_000, abs=2048)


def test_nist_sphere_loads_or_gives_the_true_reason():
    assert np.array_equal(listen(sphere()), TONE / 32768)
    assert_bad_once_cut(listen, sphere())
    with pytest.raises(EveryRankFault, match=r"compressed NIST SPHERE; convert it .* sph2pipe"):
        listen(sphere("pcm,embedded-shorten-v2.00"))


@pytest.mark.parametrize("stored", [wav, lambda samples: {"array": samples, "sampling_rate": 16_000}])
def test_floats_on_the_scale_of_integers_are_bad_on_every_rank_and_a_loud_mix_is_not(stored):
    loud = TONE / np.float32(4000)
    assert np.array_equal(listen(stored(loud)), loud)
    with pytest.raises(EveryRankFault, match=r"reach 1[12],\d+, and must be from -1 to 1; divide"):
        listen(stored(TONE.astype(np.float32)))


def test_a_lossy_file_on_the_scale_of_integers_is_bad():
    out = io.BytesIO()
    with av.open(out, "w", format="adts") as container:
        stream = container.add_stream("aac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None] / np.float32(100), "fltp", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(DecodingRankFault, match="must be from -1 to 1"):
        listen(out.getvalue())


def test_16_bit_values_in_a_wider_array_are_not_taken_for_silence():
    assert np.array_equal(listen({"array": TONE.astype(np.int32) << 16, "sampling_rate": 16_000}), TONE / 32768)
    with pytest.raises(EveryRankFault, match="give it as int16"):
        listen({"array": TONE.astype(np.int32), "sampling_rate": 16_000})


@pytest.mark.parametrize(
    ("use", "make", "reason"),
    [
        (listen, lambda: sound(4, kind="flac", codec="flac"), "damaged from"),
        (listen, lambda: sound(4, kind="ogg", codec="flac"), "fails its checksum"),
        (listen, lambda: sound(4, kind="flv", codec="aac"), "damaged from"),
        (last_frame, lambda: video(150, 10, (160, 128), kind="matroska", codec="mpeg4"), "damaged from"),
        (last_frame, lambda: video(90, 10, (160, 128), kind="avi", codec="mpeg4"), "of its 90 frames are found"),
        (last_frame, lambda: video(20, kind="gif", codec="gif", pixels="rgb8"), "damaged at byte"),
        (listen, lambda: written("webm", "libopus", Pipe()), "damaged"),
    ],
    ids=["flac", "ogg", "flv", "mkv", "avi", "gif", "streamed webm"],
)
def test_packets_that_are_lost_in_a_hole_make_a_bad_sample_on_every_rank(use, make, reason):
    content = make()
    with pytest.raises(EveryRankFault, match=reason):
        use(zeroed(content, len(content) // 2, 2048))


@pytest.mark.parametrize("codec", ["mpeg4", "mpeg2video", "libx264"])
def test_damage_that_a_decoder_would_conceal_is_bad_also_in_a_frame_that_is_only_built_on(codec):
    content = video(5, 25, (160, 128), codec=codec)
    with av.open(io.BytesIO(content)) as container:
        first = next(container.demux())
    with pytest.raises(FIRST_FRAME_FAULT, match="cannot be read"):
        last_frame(zeroed(content, first.pos + first.size * 4 // 5, first.size // 8))


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_hole_in_a_slice_is_bad_though_the_decoder_has_no_complaint(codec):
    quiet = {"x265-params": "log-level=0:pools=none"} if codec == "libx265" else {}
    content = video(5, 25, (160, 128), codec=codec, options={"crf": "5", **quiet})
    with av.open(io.BytesIO(content)) as container:
        first = next(container.demux())
    with pytest.raises(FIRST_FRAME_FAULT, match="a part of a frame is zeroed"):
        last_frame(zeroed(content, first.pos + first.size - 400, 200))


def test_a_video_does_not_begin_at_its_second_keyframe_because_its_first_is_damaged():
    content = video(20, options={"g": "10"})
    with av.open(io.BytesIO(content)) as container:
        first = next(container.demux())
    with pytest.raises(EveryRankFault, match="its first frame is damaged"):
        last_frame(zeroed(content, first.pos, first.size))
