"""A sample with several sequences, in batches, in the index, in packs and in the commands."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, DataError, Layout, MimoLoader
from mimo_loader.cli import demo
from mimo_loader.cli.main import main
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of, source_of
from support import loading
from support.chats import SEEN, chat, messages
from support.loading import ONE, encoded, layout, picture, pixels, read, text, write_jsonl

TEMPLATE = {"chat_template": (Path(__file__).parents[1] / "fixtures/release_0_2/thinking.jinja").read_text()}
THINKING = {"processor_kwargs": TEMPLATE}


def reasoned(images, name=0):
    """A round for each count of images."""
    turns = []
    for number, count in enumerate(images):
        turns += [("user", "<image>" * count + f"Q{number}"), ("assistant", f"A{number}", {"reasoning": f"R{number}"})]
    pictures = [encoded(picture(10 * name + n, 56, 56 + 28 * (n % 2))) for n in range(sum(images))]
    return {"messages": messages(*turns), "images": pictures}


def one(row, **options):
    return loading.one(row, **THINKING | options)


def config(path=None, **options):
    return loading.config(path, **THINKING | options)


def row_of(batch, number):
    return {key: batch[key][number] for key in ("input_ids", "labels", "loss_mask")}


def test_each_answer_is_learnt_once_with_its_reasoning_and_the_image_is_there_once():
    batch = one(reasoned([1, 0]))
    first, second = row_of(batch, 0), row_of(batch, 1)
    assert text(first).startswith(chat(("user", f"{SEEN}Q0"), ("assistant", "<think>R0</think>A0")))
    assert text(second) == chat(
        ("user", f"{SEEN}Q0"), ("assistant", "A0"), ("user", "Q1"), ("assistant", "<think>R1</think>A1")
    )
    assert [text(own, supervised=True) for own in (first, second)] == [f"R{n}</think>A{n}<|im_end|>" for n in (0, 1)]
    assert (batch.sample_ids, batch.sequence_samples, batch.num_images) == ([0], [0, 0], 1)
    assert batch["embedding_indices"]["images"].tolist() == [0, 1, 2, 3] * 2 and len(pixels(batch)["grid_thw"]) == 1


@pytest.mark.parametrize(
    ("dataset", "own", "learnt"),
    [
        ({"learn": "last"}, {}, "R1</think>A1<|im_end|>"),
        ({"chat_template_kwargs": {"keep_thoughts": True}}, {}, "R0</think>A0<|im_end|>R1</think>A1<|im_end|>"),
        (
            {"chat_template_kwargs": {"keep_thoughts": False}},
            {"chat_template_kwargs": '{"keep_thoughts": true, "of another row": null}'},
            "R0</think>A0<|im_end|>R1</think>A1<|im_end|>",
        ),
        ({"ignore": ["reasoning"]}, {}, "A0<|im_end|>A1<|im_end|>"),
    ],
)
def test_one_sequence_is_enough_where_no_reasoning_is_lost(dataset, own, learnt):
    batch = one(reasoned([1, 0]) | own, dataset=dataset)
    assert batch.sequence_samples == [0] and "embedding_indices" not in batch and text(batch, supervised=True) == learnt


def test_an_option_that_the_template_does_not_read_is_refused():
    with pytest.raises(ConfigError, match="'keep_thought', which is no option"):
        one(reasoned([0]), dataset={"chat_template_kwargs": {"keep_thought": True}})
    with pytest.raises(DataError, match="'messages', which is no option"):
        one(reasoned([0]) | {"chat_template_kwargs": {"messages": []}})


def test_seq_length_bounds_each_sequence_and_a_cut_keeps_the_earlier_answers():
    row = reasoned([1, 0, 1])
    longest = one(row)["input_ids"].shape[1]
    assert one(row, seq_length=longest).num_tokens > longest
    with pytest.raises(DataError, match="seq_length"):
        one(row, seq_length=longest - 30)
    cut = one(row, seq_length=longest - 30, dataset={"overlong": "truncate"})
    assert text(cut, supervised=True) == "R0</think>A0<|im_end|>R1</think>A1<|im_end|>" and cut.num_images == 1
    shrunk = one(row, seq_length=longest - 2, dataset={"overlong": "shrink"})
    assert shrunk.sequence_samples == [0] * 3 and text(shrunk, supervised=True) == text(one(row), supervised=True)


def patches(inputs):
    """Four patches make one embedding, so their sums stand for what an encoder would give."""
    return next(iter(inputs["images"].values()))["hidden_states"].unflatten(0, (-1, 4)).sum((1, 2))


@settings(max_examples=12)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=6, max_size=6),
    st.sampled_from(["none", "in_batch"]),
)
def test_gathered_embeddings_are_those_of_a_copy_for_each_sequence(rounds, packing):
    source = [reasoned([1, *own[1:]], name) for name, own in enumerate(rounds)]
    own, token = config(packing=packing), image_token()
    batches = [read(own, layout(), rank, source=source)[0] for rank in range(5)]
    # What the bridge does: the encoders' rows, cut by each slot's placeholders.
    sizes = torch.cat([(batch["input_ids"] == token).sum(1) for batch in batches[:2]]).view(3, 2).sum(1)
    received = torch.cat([patches(batch["modality_inputs"]) for batch in batches[:2]]).split(sizes.tolist())
    copies = config(packing=packing, batch_format="transformers")
    for rank, (batch, rows) in enumerate(zip(batches[2:], received, strict=True)):
        expected = read(copies, Layout.data_parallel(3), rank, source=source)[0]
        gathered = rows[batch["embedding_indices"]["images"]] if "embedding_indices" in batch else rows
        assert torch.equal(gathered, expected["pixel_values"].unflatten(0, (-1, 4)).sum((1, 2)))
        assert torch.equal(batch["input_ids"], expected["input_ids"])
        assert Counter(batch.sequence_samples) == {n: len(rounds[own]) for n, own in enumerate(batch.sample_ids)}


def image_token():
    return loading._tokenizer(demo.processor(None)).convert_tokens_to_ids("<|image_pad|>")


def test_each_image_is_decoded_once_in_both_formats():
    for batch_format in ("megatron", "transformers"):
        with MimoLoader(
            config(micro_batch_size=1, batch_format=batch_format), ONE, source=[reasoned([1, 1, 0])]
        ) as own:
            next(iter(own))
            assert own.stats()["images_decoded"] == 2


@pytest.mark.parametrize("order", [{}, {"shuffle": "block", "block_size": 2}])
def test_a_sample_stays_in_one_pack_and_a_larger_one_has_its_own(tmp_path, order):
    source = [reasoned([n % 2] * (1 + n % 4), n) for n in range(24)]
    own = config(write_jsonl(tmp_path, source), packing="full", balance=True, seq_length=200, order=order)
    assert sorted(loading.flat(loading.joined(own, layout(), 4))[:24]) == list(range(24))
    batches = read(own, layout(1, 6), 1, count=8) + read(own, layout(1, 6), 2, count=8)
    for batch in batches:
        assert Counter(batch.sequence_samples) == {n: 1 + own % 4 for n, own in enumerate(batch.sample_ids)}
        assert batch["cu_seqlens"].diff().max() <= 200 and (batch.num_tokens <= 200 or len(batch.sample_ids) == 1)
    assert max(batch.num_tokens for batch in batches) > 200


def test_the_index_counts_all_sequences_and_each_embedding_once(tmp_path):
    row = reasoned([1, 0, 0])
    with MimoLoader(config(write_jsonl(tmp_path, [row]), micro_batch_size=1, balance=True), ONE) as loader:
        costs, first = source_of(loader).measure(layout()), np.array([0])
    assert [load.tokens(first) for load in costs.loads] == [4, one(row).num_tokens] and costs.sequences(first) == 3


def test_the_guard_sees_a_difference_in_any_sequence():
    def claims(rank, thought):
        source = [reasoned([1, 0], n) for n in range(6)]
        for row in source:
            row["messages"][1]["reasoning"] = thought
        with MimoLoader(config(dataset={"version": 1}), layout(), rank, source=source) as loader:
            next(iter(loader))
            return claims_of(loader)

    assert not misalignment({rank: claims(rank, "R0") for rank in range(5)})
    assert "tokens" in str(misalignment({rank: claims(rank, "R0" if rank < 2 else "S0") for rank in range(5)}))


def test_check_and_preview_show_the_sequences(tmp_path, capsys):
    row = reasoned([1, 0, 0])
    config(write_jsonl(tmp_path, [row] * 6), seq_length=160).to_yaml(tmp_path / "a.yaml")
    assert not main(["check", "--config", str(tmp_path / "a.yaml"), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [report["spread"][name]["max"] for name in ("sequences", "tokens")] == [3, one(row).num_tokens]
    assert report["datasets"][0]["media_tokens"] == 6 * 3 * 4
    main(["preview", "--config", str(tmp_path / "a.yaml"), "--count", "1", "--output", str(tmp_path / "a.html")])
    page = (tmp_path / "a.html").read_text()
    assert "Sequence 3 of 3" in page and page.count("<img") == 1
