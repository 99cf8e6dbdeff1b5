"""Samples that are longer than seq_length."""

import pytest

from mimo_loader import DataError, MimoLoader, OrderConfig, StateError
from support import loading
from support.loading import ONE, config, ids, layout, read, rows

SINGLE = OrderConfig(dataloader_type="single")
TRUNCATE = {"overlong": "truncate"}
# Row 3 can be truncated, and row 4 cannot.
ROWS = [{"question": "q" * (50 if n == 4 else 1), "answer": "a" * (50 if n == 3 else 1)} for n in range(8)]


def short(overlong="error", **options):
    return config(dataset={"overlong": overlong}, seq_length=30, micro_batch_size=2, order=SINGLE, **options)


@pytest.mark.parametrize("use_index", [False, True])
def test_by_default_the_error_gives_the_row_the_lengths_and_the_choices(use_index):
    with pytest.raises(
        DataError, match=r"row 3\b.*has 72 tokens, and seq_length=30.*to 'shrink', 'drop' or 'truncate'"
    ):
        read(short(use_index=use_index), source=ROWS[:4])


@pytest.mark.parametrize(
    ("use_index", "expected"), [(False, [[0, 1], [2], [5], [6, 7]]), (True, [[0, 1], [2, 5], [6, 7]])]
)
@pytest.mark.parametrize("options", [{"overlong": "drop", "max_skips": 0}, {"on_bad_sample": "skip"}], ids=str)
def test_dropping_or_skipping_leaves_them_out_for_every_module(options, use_index, expected):
    assert loading.joined(short(use_index=use_index, **options), layout(1, 2), source=ROWS) == expected


def test_dropped_samples_are_counted_and_are_no_skips():
    with MimoLoader(short("drop"), ONE, source=ROWS) as loader:
        list(loader)
        assert [loader.stats()[name] for name in ("dropped", "truncated", "skips")] == [2, 0, {}]


@pytest.mark.parametrize("use_index", [False, True])
def test_skipped_ones_count_against_max_skips(use_index):
    with pytest.raises(DataError, match=r"max_skips=1\b"):
        read(short(on_bad_sample="skip", max_skips=1, use_index=use_index), source=ROWS)


def test_dropping_every_row_of_an_index_is_refused():
    with pytest.raises(DataError, match=r"2 of the 2 rows .* are bad \{'too long': 2\}"):
        read(short("drop", use_index=True), source=ROWS[3:5])


def test_each_dataset_of_a_blend_has_its_own_choice(tmp_path):
    paths = [loading.write_jsonl(tmp_path, ROWS[:4], name) for name in ("a.jsonl", "b.jsonl")]
    blend = [{"path": paths[0], "overlong": "drop"}, {"path": paths[1], **TRUNCATE}]
    assert sorted(ids(read(config(dataset=blend, seq_length=30, micro_batch_size=2)))) == [0, 1, 2, 4, 5, 6, 7]


def test_one_index_serves_every_choice_but_a_run_keeps_its_rows(tmp_path):
    options = {"use_index": True, "cache_dir": tmp_path}
    with MimoLoader(short("truncate", **options), ONE, source=ROWS[:4]) as loader:
        state = loader.state_dict()
    with pytest.raises(StateError, match="bad rows leave other rows"):
        read(short("drop", **options), source=ROWS[:4], state=state)
    assert len(list(tmp_path.glob("index/*/index.json"))) == 1


@pytest.mark.parametrize("use_index", [False, True])
def test_a_cut_in_text_truncates_and_is_counted(use_index):
    with MimoLoader(short("truncate", use_index=use_index), ONE, source=ROWS[2:4]) as loader:
        batch = next(iter(loader))
        assert batch["input_ids"].shape == (2, 30) and loader.stats()["truncated"] == 1
    assert loading.text(batch, supervised=True) == "a<|im_end|>" + "a" * 10


def test_an_image_wholly_past_the_cut_is_left_out():
    turns = [{"role": role, "content": text} for role, text in [("user", "<image>"), ("assistant", "a" * 50)] * 2]
    row = {"messages": turns, "images": rows(1, [2], (56, 56))[0]["images"]}
    batch = loading.one(row, seq_length=40, dataset=TRUNCATE)
    assert loading.pixels(batch)["grid_thw"].tolist() == [[1, 4, 4]] and batch.num_images == 1


@pytest.mark.parametrize(("length", "harm"), [(10, "split one of its images"), (30, "remove every answer token")])
def test_a_cut_that_would_do_harm_is_a_bad_sample_for_every_module(length, harm):
    settings = config(micro_batch_size=1, seq_length=length, dataset=TRUNCATE)
    for rank in (0, 1):
        with pytest.raises(DataError, match=rf"row 0 \(rank {rank}\).*seq_length={length};.*'truncate' would {harm}"):
            read(settings, layout(1, 1), rank, source=rows(1, size=(56, 56)))
