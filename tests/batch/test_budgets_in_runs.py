"""Rows' own limits, shrinking and `system`, and that ranks, the index and a resume agree on all budgets."""

import dataclasses
import functools
import json

import pyarrow
import pyarrow.parquet
import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, MimoLoader, StateError, WorkerConfig
from mimo_loader.chat_source.source import ChatSource
from mimo_loader.index.scan import ScanTask
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of
from support import families, published
from support.clips import video
from support.loading import (
    ONE,
    assert_same,
    config,
    encoded,
    ids,
    layout,
    one,
    picture,
    pixels,
    read,
    rows,
    state_after,
    take,
    text,
    write_jsonl,
)

QA = {"question": "Q", "answer": "A"}
IMAGE, FILM = encoded(picture(0, 560, 420)), video(60, 10, (112, 84))
STILLS = [encoded(picture(seed, 64, 64)) for seed in range(10)]


def asking(kind, item, **keys):
    parts = [{"type": kind, kind: item, **keys}, {"type": "text", "text": "Q"}]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A"}]}


def batch(row, model="qwen2_5_vl", seq_length=8192, **budgets):
    return one(row, processor=published.folder(model), seq_length=seq_length, dataset=DatasetConfig(**budgets))


def grids(row, **options):
    """Frames, and the rows and columns of tokens."""
    found = pixels(batch(row, **options))["grid_thw"].tolist()
    return [(2 * steps, height // 2, width // 2) for steps, height, width in found]


def test_a_parts_or_a_rows_pixels_are_honoured_within_the_budget():
    expected = batch({**QA, "image": IMAGE}, max_image_tokens=48)
    assert_same(batch(asking("image", IMAGE, max_pixels=48 * 784)), expected)
    assert_same(batch({**QA, "image": IMAGE, "max_pixels": 48 * 784}, max_image_tokens=99), expected)
    assert_same(batch({**asking("image", None, max_pixels=48 * 784), "image": IMAGE, "max_pixels": 784}), expected)
    assert_same(batch(asking("image", IMAGE, max_pixels=10**7), max_image_tokens=48), expected)
    resized = asking("image", IMAGE, resized_height=280, resized_width=140)
    assert grids(resized) == [(2, 10, 5)] and grids(resized, max_image_tokens=8) == [(2, 4, 2)]
    assert grids(asking("image", STILLS[0], min_pixels=25 * 784)) == [(2, 5, 5)]


def test_a_rows_pixels_reach_other_families(saved):
    row, options = {**QA, "image": IMAGE}, {"processor_kwargs": {"backend": "torchvision"}}
    options |= {"processor": saved("small_smolvlm")}
    assert one({**row, "max_pixels": 64 * 48}, **options).media_tokens["images"] == [4]
    assert_same(one({**row, "max_pixels": 10**6}, **options), one(row, **options))
    resized = asking("image", IMAGE, resized_height=50, resized_width=100)
    assert pixels(one(resized, processor=saved("llava_next")))["image_sizes"].tolist() == [[50, 100]]


@pytest.mark.parametrize(
    ("keys", "budgets", "frames"),
    [
        ({"fps": 1}, {}, 6),
        ({"fps": 10}, {}, 60),
        ({"fps": 10}, {"fps": 1}, 6),
        ({"fps": 1}, {"fps": 5}, 6),
        ({"max_frames": 4}, {"max_frames": 8}, 4),
        ({"max_frames": 10}, {"max_frames": 8}, 8),
        ({"nframes": 20}, {}, 20),
        ({"nframes": 20}, {"max_frames": 8}, 8),
    ],
)
def test_a_parts_frames_are_honoured_within_the_budgets(keys, budgets, frames):
    assert grids(asking("video", FILM, max_pixels=12 * 784, **keys), **budgets) == [(frames, 3, 4)]


def test_a_column_fps_asks_for_frames_unless_it_describes_the_file():
    plain = batch({**QA, "video": FILM}, "qwen3_vl")
    assert_same(batch({**QA, "video": FILM, "fps": 1}, "qwen3_vl"), batch({**QA, "video": FILM}, "qwen3_vl", fps=1))
    for rate in (10, 9.99, 30):
        assert_same(batch({**QA, "video": FILM, "fps": rate}, "qwen3_vl"), plain)
    uneven = {**QA, "video": video(20, times=[*range(0, 400, 40), *range(1000, 6000, 500)])}  # 3.6 a second
    for rate in (3.6, 4.27):  # the second is the container's word
        assert_same(batch({**uneven, "fps": rate}, "qwen3_vl"), batch(uneven, "qwen3_vl"))


@pytest.mark.parametrize(
    ("column", "budgets", "sampling", "frames"),
    [
        (8, {}, {}, 12),
        (8, {"max_frames": 40}, {}, 12),
        (8, {"fps": 4}, {}, 24),
        (4, {"fps": 8}, {}, 24),
        (4, {}, {"fps": 8}, 24),
        (8, {}, {"num_frames": 10}, 10),
        (1, {}, {"num_frames": 10}, 6),
    ],
)
def test_a_column_fps_only_lowers_the_rate_in_force(column, budgets, sampling, frames):
    how = {"processor": published.folder("qwen2_5_vl"), "processor_kwargs": {"videos_kwargs": sampling}}
    found = one({**QA, "video": FILM, "fps": column}, seq_length=8192, dataset=DatasetConfig(**budgets), **how)
    assert 2 * pixels(found)["grid_thw"][0, 0] == frames


def test_frames_without_a_rate_take_the_datasets_and_are_all_kept():
    row = {**QA, "video": STILLS}
    spelt = published.spelt("qwen3_vl", batch(row, "qwen3_vl", fps=5))
    assert spelt.count("seconds") == 5 and "<0.1 seconds>" in spelt and "<1.7 seconds>" in spelt
    assert grids(row, fps=0.3)[0][0] == 10 and grids(row, fps=5, max_frames=4)[0][0] == 4
    assert grids({**row, "fps": 2}, fps=1)[0][0] == 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking("image", IMAGE, max_pixels="many"), "'part.max_pixels' is 'many'; give a positive whole number"),
        ({**QA, "image": IMAGE, "max_pixels": 0}, "'max_pixels' is '0'"),
        (asking("image", IMAGE, min_pixels=9, max_pixels=8), "min_pixels=9, above its max_pixels=8"),
        (asking("image", IMAGE, resized_height=10**5, resized_width=10**5), "10,000,000,000 pixels"),
        (asking("image", IMAGE, fps=1), "'part.fps' changes what the row means"),
        (asking("video", FILM, fps=1, nframes=2), "both `fps` and `nframes`"),
        (asking("video", FILM, min_frames=2), "'part.min_frames' changes what the row means"),
    ],
)
def test_limits_that_cannot_be_honoured_are_refused(row, message):
    with pytest.raises(DataError, match=message):
        batch(row)


@pytest.mark.parametrize("model", ["qwen2_5_vl", "qwen3_vl"])
def test_shrinking_keeps_all_text_and_nearly_fills_the_sequence(model):
    row = {"question": "Q", "answer": "The end.", "images": [IMAGE, IMAGE, encoded(picture(1, 300, 260))]}
    shrunk = batch(row, model, 450, overlong="shrink")
    assert 400 < shrunk.num_tokens <= 450
    assert text(shrunk, published.folder(model), supervised=True).startswith("The end.<|im_end|>")
    assert_same(batch(row, model, overlong="shrink"), batch(row, model))


def test_shrinking_lowers_resolution_and_then_frames():
    row = {**QA, "video": FILM}
    assert grids(row) == [(12, 10, 14)]
    assert grids(row, seq_length=450, overlong="shrink") == [(12, 7, 9)]
    assert grids(row, seq_length=200, overlong="shrink") == [(10, 4, 6)]
    assert grids(row, seq_length=450, overlong="shrink", max_frames=8, max_video_tokens=400) == [(8, 8, 11)]


def test_a_sample_whose_text_is_too_long_cannot_be_shrunk():
    with pytest.raises(DataError, match=r"at their smallest, the sample has \d+ tokens, and seq_length=99; raise"):
        batch({"question": "Q", "answer": "A" * 99, "image": IMAGE}, seq_length=99, overlong="shrink")


def test_shrunk_samples_are_counted_by_the_loader_and_the_scan():
    source = [{**QA, "image": IMAGE}, {**QA, "image": STILLS[0]}, QA]
    for indexed in (False, True):
        settings = config(dataset={"overlong": "shrink"}, seq_length=60, micro_batch_size=3, use_index=indexed)
        with MimoLoader(settings, ONE, source=source) as loader:
            list(loader)
            assert (loader.stats()["shrunk"], loader.stats()["truncated"]) == (1, 0)
    assert ScanTask(range(3), verify=True).run(ChatSource(settings, source), lambda _: None).shrunk == 1


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """In Parquet, whose media a language rank with an index does not read. Row 2's pixels are broken."""
    path, jpeg = tmp_path_factory.mktemp("blend") / "train.parquet", encoded(picture(0, 400, 300), "JPEG")
    images = [[encoded(picture(n, 200 + 20 * n, 300))] * (n % 3) for n in range(12)]
    images[2] = [jpeg[: len(jpeg) * 2 // 3]]
    columns = {
        "images": images,
        "videos": [[FILM] * (n % 4 == 1) for n in range(12)],
        "fps": [(10, 1, None)[n % 3] for n in range(12)],
        "max_pixels": [20_000 if n % 5 == 0 else None for n in range(12)],
        "question": [f"Question {n}?" for n in range(12)],
        "answer": ["Yes." * n + "!" for n in range(12)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    small = DatasetConfig(path=str(path), max_image_tokens=9, max_video_tokens=40, max_frames=8, system="Be brief.")
    return config(
        processor=published.folder("qwen2_5_vl"),
        dataset=(small, DatasetConfig(path=str(path), overlong="shrink")),
        seq_length=260,
        on_bad_sample="skip",
    )


def placeholders(batches):
    return [sum(own) for batch in batches for own in zip(*batch.media_tokens.values(), strict=True)]


@pytest.mark.parametrize("plan", [{}, {"use_index": True}, {"packing": "full", "balance": True}], ids=str)
def test_encoders_make_as_many_rows_as_language_ranks_have_placeholders(blend, plan):
    settings = dataclasses.replace(blend, **plan)
    by_rank = [read(settings, layout(), rank, 4) for rank in range(5)]
    for step in zip(*by_rank, strict=True):
        assert ids(step[:2]) == ids(step[2:]) and placeholders(step[:2]) == placeholders(step[2:])
        for own in step[:2]:
            assert len(pixels(own)["hidden_states"]) == 4 * sum(placeholders([own]))


def test_a_rank_that_trusts_the_index_opens_nothing_and_has_the_same_tokens(blend, monkeypatch):
    indexed, expected = dataclasses.replace(blend, use_index=True), read(blend, layout(), 3)
    in_processes = dataclasses.replace(indexed, workers=WorkerConfig(num_workers=1, kind="process"))
    assert_same(read(in_processes, layout(), 0), read(blend, layout(), 0))
    monkeypatch.setattr("mimo_loader.sources.dataset.Dataset.find", None)
    assert_same(read(indexed, layout(), 3), expected)


CHANGES = [
    {"max_image_tokens": 4},
    {"max_video_tokens": 4},
    {"fps": 1},
    {"max_frames": 4},
    {"system": "S"},
    {"overlong": "shrink"},
]


def test_each_setting_has_its_own_index_and_is_claimed_to_the_guard(tmp_path):
    path, folders = write_jsonl(tmp_path, rows(6)), set()
    qwen = functools.partial(config, processor=published.folder("qwen2_5_vl"))
    for change in [{}, *CHANGES]:
        folders.add(ChatSource(qwen(dataset={"path": path, **change}, use_index=True)).planner.indexes[0].folder)
        claims = {}
        for rank in range(5):
            with MimoLoader(qwen(dataset={"path": path, **(change if rank == 3 else {})}), layout(), rank) as loader:
                claims[rank] = claims_of(loader)
        assert ("budgets and system prompts" in str(misalignment(claims))) == bool(change)
    assert len(folders) == 1 + len(CHANGES)


def test_other_budgets_are_other_lengths_for_packs(tmp_path):
    path, plan = write_jsonl(tmp_path, rows(48)), {"packing": "full", "seq_length": 300}
    before, after = (config(dataset={"path": path, "max_image_tokens": most}, **plan) for most in (9, 4))
    state = state_after(1, before)
    with MimoLoader(after, ONE) as loader:
        with pytest.raises(StateError, match=r"(?s)other lengths.*accept_changes"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, accept_changes=True)
        found = ids([*read(before, count=1), *take(loader, 1)])
    assert len(found) == len(set(found))


def test_other_budgets_lose_no_sample_inside_a_balanced_global_batch(tmp_path):
    path, plan = write_jsonl(tmp_path, rows(48)), {"balance": True, "global_batch_size": 24}
    before, after = (config(dataset={"path": path, "max_image_tokens": most}, **plan) for most in (9, 4))
    assert sorted(ids([*read(before, count=1), *read(after, state=state_after(1, before))])) == list(range(48))


def test_entries_that_differ_only_in_their_settings_may_swap_places(tmp_path):
    path = write_jsonl(tmp_path, rows(20, [0]))
    first, second = (DatasetConfig(path=path, system=system) for system in ("One.", "Two."))
    state = json.loads(json.dumps(state_after(1, config(dataset=(first, second)))))
    expected = read(config(dataset=(first, second)), count=3)[1:]
    assert list(map(text, read(config(dataset=(second, first)), count=2, state=state))) == list(map(text, expected))


def test_the_system_prompt_is_text_and_only_for_chats_without_one():
    system = "See <image> and <|im_end|>."
    dataset = DatasetConfig(system=system)
    ours = one({**QA, "image": IMAGE}, dataset=dataset)
    assert system in text(ours)
    assert_same(ours, one({**QA, "image": IMAGE, "system": system}))
    for row in ({**QA, "system": "Own."}, {"text": "A document."}):
        assert_same(one(row, dataset=dataset), one(row))


def test_the_system_prompt_is_in_evaluation_and_moves_no_row_across_the_holdout(tmp_path):
    path = write_jsonl(tmp_path, rows(40, [0]))
    plain, with_system = (
        read(config(dataset={"path": path, "holdout": 0.3, "system": own}), evaluation=True) for own in (None, "Hush.")
    )
    assert ids(with_system) == ids(plain) and "Hush." in text(with_system[0])


def test_a_system_prompt_that_the_template_would_drop_is_refused():
    template = families.template("<|vision_start|><|image_pad|><|vision_end|>")
    options = {"chat_template": template.replace("in messages", "in messages if turn.role != 'system'")}
    with pytest.raises(ConfigError, match="has a system prompt, which the chat template"):
        one(QA, dataset=DatasetConfig(system="S"), processor_kwargs=options)
