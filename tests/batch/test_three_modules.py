"""Images, video, sound and plain text in one stream, with all that the loader does for images."""

import base64
import http.server
import json
import re
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mimo_loader import DataError, DatasetConfig, Layout, MimoLoader, OrderConfig, StateError, WorkerConfig
from mimo_loader.cli.main import make_parser
from mimo_loader.media.files import MediaFinder
from mimo_loader.media.video import Video
from support import clips, loading
from support.clips import mixed_rows, omni_config, sound, video, write_mixed
from support.formats import tar_bytes
from support.loading import ONE, assert_same, ids, joined, read, take

JOB = Layout.parse(["images=dp=2", "audio=dp=3", "language=dp=4"])
OTHER = Layout.parse(["images=dp=3", "audio=dp=1", "language=dp=2"])
SINGLE = OrderConfig(dataloader_type="single")
SOURCE = mixed_rows(48)


def settings(path=None, **options):
    return omni_config(path, **{"micro_batch_size": 12, "global_batch_size": 12, **options})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"), SOURCE)


@pytest.mark.parametrize("options", [{}, {"packing": "in_batch"}, {"packing": "full", "balance": True}], ids=str)
def test_each_module_gets_the_same_samples_and_only_its_own_media(path, options):
    own = settings(path, seq_length=700, **options)
    assert len(joined(own, JOB, 2)) == 2
    decoded = {"images": ("images", "video"), "audio": ("audio",), "language": ()}
    for rank in range(JOB.world_size):
        with MimoLoader(own, JOB, rank) as loader:
            batches, stats, module = take(loader, 3), loader.stats(), loader.role.module
        for name in ("images", "video", "audio"):
            assert stats[f"{name}_decoded"] == (stats[name] if name in decoded[module] else 0)
        assert {key for batch in batches for key in batch["modality_inputs"] or ()} == {module} - {"language"}


def test_video_goes_to_its_own_module_if_there_is_one(path):
    job = Layout.parse(["images=dp=1", "video=dp=2", "audio=dp=1", "language=dp=1"])
    batch, language = (read(settings(path, order=SINGLE), job, rank, 1)[0] for rank in (1, 4))
    assert len(batch["modality_inputs"]["video"]["qwen_visual"]["grid_thw"]) == batch.num_media["video"] == 2
    assert {name for name, own in language["modality_token_indices"].items() if len(own)} == {*job.modules, "text"} - {
        "language"
    }


def test_sound_without_a_module_for_it_is_an_error_even_when_skipping(path):
    with pytest.raises(DataError, match="add one named 'audio'"):
        read(settings(path, on_bad_sample="skip"), loading.layout())


def test_with_an_index_a_rank_opens_only_the_files_that_it_decodes(path, monkeypatch):
    own, found, find = settings(path, use_index=True), [], MediaFinder.find
    read(own, JOB, 8, 1)
    monkeypatch.setattr(MediaFinder, "find", lambda *given: found.append(given[1].modality) or find(*given))
    for rank, expected in ((8, set()), (2, {"audio"}), (0, {"images", "video"})):
        found.clear()
        read(own, JOB, rank)
        assert set(found) == expected


@pytest.mark.parametrize("index", [False, True])
def test_a_videos_sound_goes_to_the_audio_module(index):
    source = [
        {"video": video(12, kind="matroska", seconds_of_sound=n % 3, seed=n), "question": "Q", "answer": "A"}
        for n in range(12)
    ]
    own = settings(use_audio_in_video=True, use_index=index, order=SINGLE)
    assert joined(own, JOB, source=source) == [list(range(12))]
    heard = read(own, JOB, 2, source=source)[0]["modality_inputs"]["audio"]["whisper"]
    assert heard["feature_attention_mask"].sum(1).tolist() == [100, 200]


def test_every_format_gives_the_same_batches(path, tmp_path):
    members, suffixes = [], {"images": "png", "videos": "mp4", "audios": "wav"}
    for number, row in enumerate(SOURCE):
        members += [(f"{number}.{i}.{end}", data) for key, end in suffixes.items() for i, data in enumerate(row[key])]
        members.append((f"{number}.json", json.dumps({key: row[key] for key in ("question", "answer")}).encode()))
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    pq.write_table(pa.Table.from_pylist(SOURCE), tmp_path / "a.parquet", row_group_size=8)
    for rank in (0, 3, 8):
        expected = read(settings(), JOB, rank, source=SOURCE)
        for stored in (path, tmp_path / "a.tar", tmp_path / "a.parquet"):
            for index in (False, True):
                assert_same(read(settings(stored, use_index=index), JOB, rank), expected)


@pytest.mark.parametrize("kind", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_workers_give_the_inline_batches(path, kind):
    for rank in (1, 3):
        workers = WorkerConfig(num_workers=2, kind=kind)
        assert_same(read(settings(path, workers=workers), JOB, rank), read(settings(path), JOB, rank))


def test_a_blend_resumes_under_another_layout(path, tmp_path):
    plain = loading.write_jsonl(tmp_path, loading.rows(20))
    blend = [DatasetConfig(path=path, weight=2), DatasetConfig(path=plain, weight=1)]
    own = settings(dataset=blend, packing="full", seq_length=700)
    with MimoLoader(own, JOB, 3) as loader:
        take(loader, 2)
        state = loader.state_dict()
    assert joined(own, OTHER, 2, state=state) == joined(own, JOB, 4)[2:]


def test_a_packed_run_does_not_resume_with_other_frames(path):
    with MimoLoader(settings(path, packing="full", seq_length=700), JOB, 8) as loader:
        take(loader, 1)
        state = loader.state_dict()
    fewer = settings(path, packing="full", seq_length=700, processor_kwargs={"videos_kwargs": {"fps": 1}})
    with pytest.raises(StateError, match="its samples have other lengths"):
        read(fewer, JOB, 8, 1, state)


def test_balancing_evens_out_the_sound_too():
    lengths = [6 if number % 12 < 3 else 0.2 for number in range(24)]
    source = [{"audio": sound(seconds), "question": "Q", "answer": "A"} for seconds in lengths]

    def heaviest(balance):
        by_rank = [read(settings(order=SINGLE, balance=balance), JOB, rank, source=source) for rank in (2, 3, 4)]
        return max(sum(batch.media_tokens["audio"]) for batches in by_rank for batch in batches)

    assert heaviest(True) < heaviest(False) / 2


def test_every_module_skips_the_same_rows_and_damage_within_gives_a_blank():
    source, broken = mixed_rows(12), bytearray(video(30, 4, (320, 240)))
    frames_end = broken.index(b"moov")
    broken[frames_end * 2 // 3 : frames_end - 8] = bytes(frames_end - 8 - frames_end * 2 // 3)
    source[1]["audios"], source[2]["videos"], source[5]["audios"][1] = [sound(2)[:9000]], [video(400, 2)], sound(31)
    source[3]["videos"] = [bytes(broken)]
    own = settings(on_bad_sample="skip", order=SINGLE)
    assert joined(own, JOB, source=source) == [[0, 3, 4, *range(6, 12)]]
    with MimoLoader(own, JOB, 0, source=source) as loader:
        list(loader)
        assert loader.stats()["skips"] == {"unreadable audio": 1, "too long": 1, "long audio": 1, "unreadable video": 1}
    verified = settings(on_bad_sample="skip", order=SINGLE, verify_index=True, micro_batch_size=4)
    assert ids(read(verified, source=source * 2))[:8] == [0, 4, *range(6, 12)]


def test_language_ranks_decode_no_frame(path, monkeypatch):
    monkeypatch.setattr(Video, "decode", None)
    assert sum(batch.num_media["video"] for batch in read(settings(path), JOB, 8))


def test_a_clip_of_a_remote_video_is_read_by_range():
    content, sent = video(600, 25, (320, 240), kind="mov", codec="png", pixels="rgb24"), []

    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = content[first : last + 1]
            sent.append(len(body))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        row = {"question": "Q", "answer": "A", "video_start": 12, "video_end": 12.2}
        own = omni_config(dataset=DatasetConfig(allow_remote_images=True), micro_batch_size=1)
        remote = read(own, source=[{**row, "video": f"http://127.0.0.1:{server.server_port}/a.mov"}])
        server.shutdown()
    assert_same(remote, read(own, source=[{**row, "video": content}]))
    assert sum(sent) < len(content) / 2


def test_the_commands_know_all_three(path, tmp_path, capsys):
    def run(command):
        job = "--component images=dp=2 --component audio=dp=3 --component language=dp=4"
        args = make_parser().parse_args(f"{command} {job} --dataset-path {path}".split())
        assert not args.run(args)
        return capsys.readouterr().out

    assert "audio" in run("plan")
    roles = {role["module"]: role for role in json.loads(run("dry-run --json --steps 2"))["roles"]}
    assert roles["images"]["video_decoded"] and roles["audio"]["audio_decoded"]
    assert not roles["language"]["video_decoded"] and not roles["language"]["audio_decoded"]
    assert {"image tokens", "video tokens", "audio tokens"} < json.loads(run("check --json"))["spread"].keys()
    run(f"preview --sample-ids 3 --output {tmp_path}/a.html")
    page = (tmp_path / "a.html").read_text()
    movie, tone = (
        base64.b64decode(re.search(f'data:{kind};base64,([^"]+)', page)[1]) for kind in ("video/mp4", "audio/wav")
    )
    assert len(clips.all_frames(movie)[0]) > 1 and "frames taken, each" in page
    assert clips.all_samples(tone) == pytest.approx(clips.all_samples(SOURCE[3]["audios"][0]), abs=1e-4)


def test_a_share_without_a_modality_has_no_inputs_but_an_entry_for_each_encoder():
    source = mixed_rows(12, ["i"])
    assert read(settings(), JOB, 2, source=source)[0]["modality_inputs"] is None
    indices = read(settings(), JOB, 8, source=source)[0]["modality_token_indices"]
    assert len(indices["images"]) and not len(indices["audio"])


def test_under_ddp_each_tower_that_the_data_uses_has_an_input():
    own = omni_config(micro_batch_size=1, batch_format="transformers", order=SINGLE)
    for batch in read(own, ONE, source=mixed_rows(4, ["via", "", "a", "v"])):
        assert "input_features" in batch and {"pixel_values", "pixel_values_videos"} & batch.keys()
