"""Every key that changes what a row means is read or refused, and a refusal names the `ignore` that settles it."""

import ast
import datetime
import json
import re
import shutil

import datasets
import fsspec
import numpy as np
import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, Layout, LoaderConfig
from mimo_loader.batch.sample import SampleReader
from support import clips, loading
from support.chats import ANSWER, IMAGE, TEXT, asking, messages
from support.clips import omni_config
from support.loading import assert_same, config, encoded, picture, read

QA = {"question": "Q", "answer": "A"}
ASK, LOOK = {"role": "user", "content": "Q"}, {"name": "look", "arguments": {"city": "Bern"}}
TONE, FILM = clips.sound(2.0), clips.video(20, kind="matroska", seconds_of_sound=2)


def conversation(row, **dataset):
    return SampleReader(config(dataset=DatasetConfig(**dataset)), [row]).catalog.datasets[0].conversation(row)


def answering(content, **keys):
    return {"messages": [ASK, {"role": "assistant", "content": content, **keys}]}


def sounding(**keys):
    return {"messages": asking({"type": "audio", "audio": "a.wav", **keys}, TEXT)}


def one(row, **options):
    return dict(read(omni_config(**{"micro_batch_size": 1, **options}), source=[row])[0])


@pytest.mark.parametrize(
    "row",
    [
        answering("", tool_calls=[{"name": "look", "args": {"city": "Bern"}, "type": "tool_call"}]),
        answering(None, tool_calls=[{"function": {"name": "look", "arguments": {}, "input": '{"city": "Bern"}'}}]),
        answering([{"type": "tool_use", "name": "look", "input": {"city": "Bern"}}]),
        answering([{"type": "tool_call", "value": json.dumps(LOOK)}]),
    ],
)
def test_a_tool_call_keeps_its_arguments(row):
    call = {"type": "function", "function": LOOK}
    assert conversation(row).messages[1] == {"role": "assistant", "content": [], "tool_calls": [call]}


@pytest.mark.parametrize(
    ("turn", "text"),
    [
        ({"role": "tool", "content": {"sky": "grün", "text": "wet"}}, '{"sky": "grün", "text": "wet"}'),
        ({"role": "tool", "content": [{"type": "city", "km": 2}]}, '[{"type": "city", "km": 2}]'),
        ({"role": "tool", "content": [1, 2, 3]}, "[1, 2, 3]"),
        ({"role": "tool", "content": [{"type": "text", "text": "wet"}]}, "wet"),
        ({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "wet"}]}, "wet"),
    ],
)
def test_a_tools_result_is_text_in_a_turn_of_its_own(turn, text):
    row = {"messages": [*answering(None, tool_calls=[LOOK])["messages"], turn, ANSWER]}
    _, _, result, _ = conversation(row).messages
    assert (result["role"], result["content"]) == ("tool", [{"type": "text", "text": text}])


def test_anthropics_parts_give_the_tokens_of_a_call_and_its_result(saved):
    folder = saved("qwen", "qwen3_vl")
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {"city": "Bern"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": {"sky": "grey"}}
    batch = loading.one({"messages": [*answering([call])["messages"], *asking(result)]}, processor=folder)
    assert 'user\n<tool_response>\n{"sky": "grey"}\n</tool_response><|im_end|>' in loading.text(batch, folder)
    learnt = f"<tool_call>\n{json.dumps(LOOK)}\n</tool_call><|im_end|>A<|im_end|>"
    assert loading.text(batch, folder, supervised=True) == learnt


@pytest.mark.parametrize(
    "row",
    [
        *({**QA, key: "Because."} for key in ("reasoning", "Reasoning Content", "thinking")),
        *(answering("A", **{key: "Because."}) for key in ("reasoning", "reasoning_content", "thinking")),
        {**answering("A", reasoning="Because.", reasoning_details=[{"text": "Because."}]), "reasoning": "Because."},
        answering([{"type": "thinking", "thinking": "Because.", "signature": "x"}, "A"]),
        answering([{"type": "thinking", "thinking": [{"type": "text", "text": "Because."}]}, "A"]),
        answering([{"type": "reasoning", "text": "Because."}, {"type": "text", "text": "A"}]),
        answering([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Because."}]}, "A"]),
        answering([{"text": "Because.", "thought": True}, {"text": "A"}]),
    ],
)
def test_every_spelling_of_reasoning_arrives_and_one_ignore_drops_it(row):
    plain = {"role": "assistant", "content": [{"type": "text", "text": "A"}]}
    assert conversation(row).messages[1] == {**plain, "reasoning_content": "Because."}
    without = conversation(row, ignore=["reasoning"])
    assert without.messages[1] == plain and not without.unread


def test_reasoning_stays_with_a_call_that_has_a_turn_of_its_own():
    row = {"messages": messages(("user", "Q"), ("assistant", "A"), ("tool_call", json.dumps(LOOK), {"thinking": "R"}))}
    assert conversation(row).messages[1]["reasoning_content"] == "R"


def test_a_column_is_reasoning_only_where_nothing_else_has_dealt_with_it():
    for row, settings in [
        ({**QA, "reasoning": "off"}, {}),
        ({**QA, "answer": "<think>Because.</think>A", "reasoning": "Because."}, {}),
        ({"question": "Q", "reasoning": "Because."}, {"columns": {"answer": "reasoning"}}),
        ({"reasoning": "Because."}, {"schema": lambda row: [ASK, ANSWER]}),
    ]:
        assert "reasoning_content" not in conversation(row, **settings).messages[1]
    assert conversation({**QA, "cot": "R"}, columns={"reasoning": "cot"}).messages[1]["reasoning_content"] == "R"


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (answering("A", mood="calm", draft="B"), ["turn.mood", "turn.draft"]),
        (answering("A", type="summary"), ["turn.type"]),
        (answering("A", reasoning="R", thinking="S"), ["turn.thinking"]),
        ({**answering("A", reasoning="R"), "thinking": "S"}, ["thinking"]),
        ({"messages": [ASK, ANSWER] * 2, "reasoning": "Because."}, ["reasoning"]),
        ({"messages": [{**ASK, "tool_calls": [LOOK]}, ANSWER]}, ["turn.tool_calls"]),
        (answering(None, tool_calls=[{"name": "look", "params": {"city": "Bern"}}]), ["tool_call.params"]),
        ({"messages": asking({"type": "image", "image": IMAGE, "bbox": [0, 0, 9, 9]}, TEXT)}, ["part.bbox"]),
        ({**QA, "image": {"bytes": IMAGE, "rotate": 90}}, ["image.rotate"]),
        ({**QA, "audio": {"path": "a.wav", "channel": 1}}, ["audio.channel"]),
        ({**QA, "video": [{"path": "1.jpg", "timestamp": 0.4}], "fps": 1}, ["image.timestamp"]),
        (sounding(start=5, stop=7), ["part.stop"]),
        (sounding(timestamps=[5, 7]), ["part.timestamps"]),
        ({**sounding(start=1), "audio_start": 5}, ["audio_start"]),
        ({**QA, "video": "a.mp4", "video_start_sec": 5, "video_end_sec": 7}, ["video_start_sec", "video_end_sec"]),
        ({**QA, "video": "a.mp4", "audio": "b.wav", "offset": 5, "duration": 2}, ["offset"]),
        ({**QA, "audio": "a.wav", "audio_start": 5, "length": 2}, ["length"]),
        ({**QA, "audio": "a.wav", "onset": 5, "offset": 7}, ["onset", "offset"]),
        *(
            ({**QA, "video": "a.mp4", name: value}, [name])
            for name, value in {
                **{"start_frame": 50, "stop": 7, "startTime": "00:05", "Begin (s)": "5", "end_ms": 7000, "t0": 5},
                **{"frame_idx": 3, "timestamp": 12.5, "relevant_windows": [[5, 7]], "clip": {"start": 5}},
                **{"first_frame": 5, "time_from": 5, "tmin": 5, "st": 5, "bound": [5, 7], "start": "PT5S"},
                **{"timestamps": "['0:05', '0:07']", "metadata": {"start": 5, "end": 7}},
            }.items()
        ),
        *(
            ({"question": "Q", **dict.fromkeys(names, "red"), "answer": 0}, names)
            for names in (
                ["a0", "a1", "a2", "a3", "a4"],
                ["Option A", "Option B"],
                ["choice_1", "choice_2"],
                ["ending0", "ending1"],
                ["answerA", "answerB"],
                ["a", "b", "c"],
                ["option_one", "option_two"],
                ["choice_a_text", "choice_b_text"],
            )
        ),
        ({**QA, "answer_choices": ["red", "blue"]}, ["answer_choices"]),
        ({**QA, "answer_choices": "['red', 'blue']"}, ["answer_choices"]),
        ({"question": "Q", "answers": ["red", "blue"], "answer": 0}, ["answers"]),
        ({**QA, "instruction": "Answer in German."}, ["instruction"]),
        ({**QA, "context": "One text.", "passage": "Another."}, ["passage"]),
        ({**QA, "video_path": "frames/17"}, ["video_path"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_refusal_names_the_ignore_that_settles_it(row, names):
    with pytest.raises(DataError, match=re.escape(f"{names[0]!r} ")) as refusal:
        conversation(row, ignore=["id"])
    advice = ast.literal_eval(str(refusal.value).partition("ignore=")[2])
    assert advice == ["id", *names]
    assert {*conversation(row, ignore=advice).unread} <= {"duration"}


def test_naming_the_schema_does_not_let_options_go_unseen():
    with pytest.raises(DataError, match="'choices' changes what the row means"):
        conversation({"question": "Q", "answer": 0, "choices": ["red", "blue"]}, schema="qa")


def test_plain_metadata_changes_nothing():
    about = {"id": 7, "duration": 20.5, "width": 64, "upload_date": "20240131", "timestamp": 1706700000}
    columns = {"start_date": "2024-01-31", "end_year": 2024, "num_frames": 600, "fps": "30000/1001", "segment_id": 3}
    columns |= {"time": datetime.datetime(2024, 1, 31), "segments": [{"start": 0, "text": "Hi"}], "seconds": 20}
    columns |= {"x1": 0, "x2": 5, "tag1": "cat", "tag2": "pet", "c": 3, "h": 48, "answer_start": 17, "ts": "3 Jan 2022"}
    part = {"type": "video", "video": {"path": "a.mp4", "fps": 30, **about}, "filename": "a.mp4", **about}
    found = conversation({"messages": [{**ASK, "content": [part, TEXT], **about}, ANSWER], **about, **columns})
    assert found.messages == conversation({**QA, "video": "a.mp4"}).messages
    assert (found.media[0].source.start, found.media[0].source.end) == (None, None)


@pytest.mark.parametrize(
    "row",
    [
        {**QA, "instruction": "Q", "answers": ["a", "the first"], "choice": "mine"},
        {**QA, "video": "a.mp4", "probe": {"start_time": "0.000", "duration": "20.0"}},
        {"messages": [{**ASK, "text": "Q"}, {**ANSWER, "value": "A"}], "context": "What the turns were made from."},
    ],
)
def test_what_only_repeats_or_describes_the_sample_is_harmless(row):
    assert [turn["content"][-1]["text"] for turn in conversation(row).messages] == ["Q", "A"]


def test_a_context_may_be_mapped_to_nothing():
    assert conversation({**QA, "context": "C"}, columns={"context": None}).messages == conversation(QA).messages


def test_turns_as_lists_of_unequal_lengths_are_refused():
    with pytest.raises(DataError, match=r"lengths \{'role': 2, 'content': 3\}"):
        conversation({"messages": {"role": ["user", "assistant"], "content": ["Q", "A", "And more."]}})


def test_media_may_stand_in_an_answer_only_if_that_is_context():
    spoken = {"from": "Assistant", "type": "audio", "value": "a.wav"}
    with pytest.raises(DataError, match=r"an answer has a part of the type 'audio'.*weight=0"):
        conversation({"messages": [ASK, spoken, ASK, ANSWER]})
    assert len(conversation({"messages": [ASK, {**spoken, "weight": 0}, ASK, ANSWER]}).media) == 1


def test_a_turn_that_is_a_sound_joins_its_question():
    turns = [("User", "text", "Q"), ("User", "audio", TONE), ("User", "text", "R"), ("Assistant", "text", "A")]
    row = {"conversations": [dict(zip(("from", "type", "value"), turn, strict=True)) for turn in turns]}
    row["conversations"][1] |= {"offset": 0.5, "duration": 1}
    wave = {"array": clips.all_samples(TONE)[8000:24_000], "sampling_rate": 16_000}
    assert_same(one(row), one({"question": "Q<audio>R", "answer": "A", "audio": wave}))


@pytest.mark.parametrize(
    ("row", "times"),
    [
        ({**QA, "audio": "a.wav", "offset": 5, "duration": 2}, (5, 7)),
        ({**QA, "audio": "a.wav", "offset": 0, "duration": 2}, (0, 2)),
        ({**QA, "video": "a.mp4", "video_start": 5, "duration": 2}, (5, 7)),
        ({**QA, "audio": {"path": "a.wav", "offset": 5, "duration": 2}}, (5, 7)),
        (sounding(offset=5, duration=2), (5, 7)),
        ({**sounding(start=5, end=7), "duration": 20}, (5, 7)),
        (sounding(start="1:02:03,5", end=datetime.timedelta(hours=2)), (3723.5, 7200)),
        (sounding(start="0,125", end="1070,5"), (0.125, 1070.5)),
        (sounding(start=np.float32("nan"), end="01:30"), (None, 90)),
    ],
)
def test_a_clip_has_the_times_that_its_row_gives(row, times):
    clip = conversation(row).media[0].source
    assert (clip.start, clip.end) == times


def test_a_time_that_could_be_two_numbers_is_refused():
    with pytest.raises(DataError, match="start is '1,500'; give seconds"):
        conversation(sounding(start="1,500"))


def test_an_offset_holds_for_a_stored_file_and_not_for_what_a_function_has_cut():
    row, wave = {**QA, "audio": "a.wav", "offset": 5, "duration": 2}, {"array": np.zeros(9), "sampling_rate": 16_000}
    assert conversation(row, schema=lambda row: {**row, "audio": "b/a.wav"}).media[0].source.end == 7
    assert conversation(row, schema=lambda row: {**row, "audio": wave}).media[0].source.start is None
    assert conversation(row, columns={"audio_start": "offset"}).media[0].source.end == 7


def test_a_spreadsheets_headers_and_times_cut_the_clip(tmp_path):
    (tmp_path / "a.wav").write_bytes(TONE)
    lines = ["Audio,Audio Start,Audio End,Question,Answer", "a.wav,00:00:00.50,00:00:01.56,Q,A", "a.wav,NaN,NaN,Q,A"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    found = read(omni_config(tmp_path / "a.csv", micro_batch_size=1), evaluation=True)
    for batch, wave in zip(found, (clips.all_samples(TONE)[8000:24_960], clips.all_samples(TONE)), strict=True):
        assert_same(dict(batch), one({**QA, "audio": {"array": wave, "sampling_rate": 16_000}}))


def test_a_folder_of_frames_is_read_in_numeric_order(tmp_path):
    stills, folder = [encoded(picture(number, 56, 56)) for number in range(12)], tmp_path / "clip"
    folder.mkdir()
    for name, content in {
        "._1.jpg": b"x",
        "meta.json": b"{}",
        **{f"{n + 1}.jpg": stills[n] for n in range(12)},
    }.items():
        (folder / name).write_bytes(content)
    expected, name = one({**QA, "video": stills, "fps": 2}), str(folder)
    assert_same(one({**QA, "video": name, "fps": 2}), expected)
    assert_same(one({"messages": asking({"type": "video", "video": name, "fps": 2}, TEXT)}), expected)
    fsspec.filesystem("memory").put(name, name, recursive=True)
    in_a_store = DatasetConfig(image_root=f"memory://{tmp_path}")
    assert_same(one({**QA, "video": "clip", "fps": 2}, dataset=in_a_store), expected)
    fsspec.filesystem("memory").rm(name, recursive=True)

    with pytest.raises(DataError, match="without their rate; give it as `fps`"):
        one({**QA, "video": name})
    with pytest.raises(DataError, match="is a folder; name a file"):
        one({**QA, "image": name})
    shutil.move(folder / "5.jpg", folder / "cover.jpg")
    with pytest.raises(DataError, match=r"cover\.jpg is not numbered like the others"):
        one({**QA, "video": name, "fps": 2})
    (folder / "cover.jpg").unlink()
    with pytest.raises(DataError, match=r"the step from 4\.jpg to 6\.jpg"):
        one({**QA, "video": name, "fps": 2})


def test_a_parts_rate_beside_a_file_is_refused_until_it_is_ignored(tmp_path):
    (tmp_path / "a.mkv").write_bytes(FILM)
    row = {"messages": asking({"type": "video", "video": str(tmp_path / "a.mkv"), "frame_rate": 1}, TEXT)}
    with pytest.raises(DataError, match=r"'part\.frame_rate'.*name it `fps`"):
        one(row)
    assert_same(one(row, dataset=DatasetConfig(ignore=["part.frame_rate"])), one({**QA, "video": FILM}))


def test_a_film_that_is_listed_as_audio_too_is_heard_once(tmp_path):
    def heard(row, **options):
        return one({**QA, **row}, use_audio_in_video=True, **options)

    for name, content in {"a.mkv": FILM, "a.wav": TONE, "a.flac": clips.sound(1, kind="flac", codec="flac")}.items():
        (tmp_path / name).write_bytes(content)
    path, once = str(tmp_path / "a.mkv"), heard({"video": FILM})
    assert_same(heard({"video": path, "audio": f"{tmp_path}/./a.mkv", "question": "<video><audio>Q"}), once)
    assert_same(heard({"video": path, "audio": path, "video_end": 1}), heard({"video": path, "video_end": 1}))
    for other in ({"audio": str(tmp_path / "a.flac")}, {"audio": path, "audio_end": 1}):
        assert len(heard({"video": path, **other})["modality_inputs"]["audio"]["whisper"]["input_features"]) == 2

    extracted = {"video": path, "audio": str(tmp_path / "a.wav"), "question": "<video><audio>Q"}
    with pytest.raises(DataError, match=r"a\.wav has the name and the length of the sound in.*ignore"):
        heard(extracted)
    assert_same(heard(extracted, dataset=DatasetConfig(ignore=["audio"])), once)

    # With an index, a language rank would leave these columns unread.
    row = {"question": "<video><audio>Q", "answer": "A", "video": FILM, "audio": FILM}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    settings = omni_config(tmp_path / "a.parquet", micro_batch_size=1, use_audio_in_video=True, use_index=True)
    job = Layout({name: {"dp": 1} for name in ("images", "audio", "language")})
    assert_same(read(settings, job, 2)[0]["input_ids"], once["input_ids"])


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (QA, {}),
        ({"image": IMAGE, "prompt": "Q", "caption": "A"}, {}),
        ({"text": "A document."}, {}),
        ({"x": 1}, {"schema": lambda row: QA}),
    ],
)
def test_a_prompt_that_no_row_would_use_is_refused(row, settings):
    with pytest.raises(ConfigError, match=r"prompt='Be brief\.' would go unused.*Remove `prompt`"):
        conversation(row, prompt="Be brief.", **settings)


def test_a_prompt_serves_the_rows_that_have_none_and_the_default_may_be_written_out(tmp_path):
    source = [{"image": IMAGE, "prompt": own, "caption": "A"} for own in ("Own?", None)]
    batches = read(config(micro_batch_size=1, dataset=DatasetConfig(prompt="Set?")), source=source, evaluation=True)
    assert [re.findall(r"Own|Set", loading.text(batch)) for batch in batches] == [["Own"], ["Set"]]
    (tmp_path / "a.yaml").write_text("micro_batch_size: 1\ndataset: {prompt: Describe this image.}")
    assert SampleReader(LoaderConfig.from_yaml(tmp_path / "a.yaml"), [QA]).catalog.rows == 1
