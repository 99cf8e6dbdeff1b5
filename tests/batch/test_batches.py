"""What each rank's batch holds."""

import dataclasses
import itertools
import logging

import pytest
import torch

from mimo_loader import Layout, MimoLoader, OrderConfig, WorkerConfig
from support import loading
from support.loading import ONE, assert_same, config, layout, read, rows

SINGLE = OrderConfig(dataloader_type="single")


def present(batch):
    return {key for key, value in batch.items() if value is not None}


def test_each_stage_gets_just_its_fields():
    job = Layout.parse(["images=pp=2", "audio=dp=1", "language=pp=3"])
    batches = [read(config(), job, rank, source=rows(6))[0] for rank in range(6)]
    assert list(map(present, batches)) == [
        {"input_ids", "modality_inputs"},
        set(),
        {"input_ids"},
        {"input_ids", "position_ids", "modality_token_indices"},
        {"position_ids"},
        {"position_ids", "labels", "loss_mask"},
    ]
    assert all(batch.sample_ids == batches[0].sample_ids for batch in batches)
    assert_same(read(config(mtp=True), job, 5, source=rows(6))[0]["input_ids"], batches[3]["input_ids"])


def test_an_encoders_later_stage_reads_nothing(tmp_path):
    with MimoLoader(
        config(loading.write_jsonl(tmp_path, rows(12))), Layout.parse(["images=pp=2", "language=dp=1"]), 1
    ) as loader:
        before = loader.stats()["bytes_read"]
        assert len(list(loader)) == 2 and loader.stats()["bytes_read"] == before


def test_labels_are_shifted_and_a_last_position_has_no_loss():
    batch = read(config(), source=rows(6))[0]
    ids, labels, mask = batch["input_ids"], batch["labels"], batch["loss_mask"]
    assert (ids.dtype, labels.dtype, mask.dtype) == (torch.int64, torch.int64, torch.float32)
    assert torch.equal(labels[mask.bool()], ids.roll(-1, 1)[mask.bool()]) and not mask[:, -1].any()
    assert batch.num_supervised_tokens == mask.sum() and batch.num_images == len(loading.pixels(batch)["grid_thw"])


def test_token_indices_cover_the_batch():
    batch = read(config(), layout(1, 1), 1, source=rows(6))[0]
    media, text = (batch["modality_token_indices"][name] for name in ("images", "text"))
    assert torch.cat([media, text]).sort().values.tolist() == list(range(batch["input_ids"].numel()))
    assert loading.text({"input_ids": batch["input_ids"].flatten()[media]}) == "<|image_pad|>" * len(media)
    assert 4 * len(media) == len(loading.pixels(read(config(), layout(1, 1), 0, source=rows(6))[0])["hidden_states"])


@pytest.mark.parametrize("packing", ["none", "in_batch"])
def test_tp_and_cp_peers_get_identical_batches_padded_for_them(packing):
    job = layout(1, 2, tp=2, cp=2)
    batches = [read(config(packing=packing), job, rank, source=rows(12)) for rank in range(1, 6)]
    for peer in batches[1:4]:
        assert_same(batches[0], peer)
    assert loading.ids(batches[4]) != loading.ids(batches[0])
    for batch in batches[0]:
        assert batch["input_ids"].shape[1] % 8 == 0
        assert packing == "none" or not (batch["cu_seqlens_padded"] % 8).any()


@pytest.mark.parametrize("packing", ["in_batch", "full"])
def test_padding_keeps_packed_positions_within_seq_length(saved, packing):
    settings = config(
        processor=saved("gemma3"), packing=packing, pad_to_seq_length=True, seq_length=256, micro_batch_size=3
    )
    batch = read(settings, source=rows(60))[0]
    assert batch["input_ids"].shape == (1, 768) and batch["position_ids"].max() < batch["max_seqlen"] <= 256
    starts, lengths = batch["cu_seqlens_padded"][0, :-1], batch["cu_seqlens"][0].diff()
    alone = read(config(processor=saved("gemma3"), micro_batch_size=1), source=rows(60), evaluation=True)
    for sample_id, start, length in zip(batch.sample_ids, starts, lengths, strict=True):
        assert torch.equal(batch["input_ids"][:, start : start + length], alone[sample_id]["input_ids"])


@pytest.mark.parametrize("kind", ["words", "one word", "spelt tokens", "late image"])
def test_a_very_long_row_keeps_the_tokens_that_it_would_have_whole(saved, kind):
    answer = {"words": "Some words, 12 ünï. ", "one word": "ab", "spelt tokens": "<|im_end|>"}.get(kind, "So. ") * 9000
    turns = [{"role": "user", "content": "<image>Q"}, {"role": "assistant", "content": answer}] * (
        1 + (kind == "late image")
    )
    row = {"messages": turns, "images": rows(1, [len(turns) // 2])[0]["images"]}
    cut, whole = (
        loading.one(row, processor=saved("qwen"), seq_length=length, dataset={"overlong": "truncate"})
        for length in (100, 1 << 18)
    )
    assert torch.equal(cut["input_ids"], whole["input_ids"][:, :100]) and cut.num_images == 1
    assert torch.equal(cut["labels"][:, :99], whole["labels"][:, :99])


def test_padding_to_seq_length():
    settings = config(pad_to_seq_length=True, seq_length=300)
    assert read(settings, source=rows(6))[0]["labels"].shape == (6, 300)
    packed = read(dataclasses.replace(settings, packing="in_batch"), source=rows(6))[0]
    assert packed["labels"].shape == (1, 1800) and packed["cu_seqlens_padded"][0, -1] == 1800


@pytest.mark.parametrize("packing", ["none", "in_batch", "full"])
def test_scalable_dp_changes_the_work_and_not_the_batches(packing):
    for rank in range(5):
        on, off = (
            MimoLoader(config(scalable_dp=flag, packing=packing, seq_length=200), layout(), rank, source=rows(30))
            for flag in (True, False)
        )
        assert_same(list(on), list(off))
        assert on.stats()["images_decoded"] < off.stats()["images_decoded"] or rank >= 2


@pytest.mark.parametrize("scalable", [True, False])
@pytest.mark.parametrize(("images", "expected"), [((0, 0, 1, 1), [0, 2]), ((3, 1), [3, 1]), ((0, 0), [0, 0])])
def test_each_rank_holds_its_own_rows_images(images, expected, scalable):
    settings = config(micro_batch_size=len(images), order=SINGLE, scalable_dp=scalable)
    for rank, count in enumerate(expected):
        batch = read(settings, layout(2, 1), rank, source=rows(len(images), images))[0]
        assert (len(loading.pixels(batch)["grid_thw"]) if count else batch["modality_inputs"]) == (count or None)


def test_in_batch_packing_joins_the_samples_with_nothing_crossing_between_them():
    apart, packed = (read(config(packing=packing), source=rows(6))[0] for packing in ("none", "in_batch"))
    edges = packed["cu_seqlens"][0].tolist()
    assert edges[-1] == packed["input_ids"].shape[1] == apart.num_tokens
    assert packed["cu_seqlens"].dtype == packed["max_seqlen"].dtype == torch.int32
    assert packed["max_seqlen"].tolist() == [apart["input_ids"].shape[1]]
    for row, (start, stop) in enumerate(itertools.pairwise(edges)):
        for name in ("input_ids", "labels", "loss_mask", "position_ids"):
            assert torch.equal(packed[name][..., 0, start:stop], apart[name][..., row, : stop - start])
    stages = [read(config(packing="in_batch"), layout(1, 1, pp=2), rank, source=rows(6))[0] for rank in range(3)]
    assert_same(stages[0]["input_ids"], apart["input_ids"])
    assert_same(stages[1]["cu_seqlens"], stages[2]["cu_seqlens"])


def test_the_encoder_key_is_configurable():
    assert list(loading.one(rows(1)[0], encoder_key="clip")["modality_inputs"]["images"]) == ["clip"]


def test_a_batch_that_is_kept_is_never_overwritten_by_a_later_one():
    with MimoLoader(config(workers=WorkerConfig()), ONE, source=rows(60, [1], (56, 56))) as loader:
        batches = loader.stream()
        view = loading.pixels(next(batches))["hidden_states"][3:]
        copy = view.clone()
        for _ in range(12):
            next(batches)
    assert torch.equal(view, copy)


@pytest.mark.parametrize("count", [3, 10, 12])
@pytest.mark.parametrize("workers", [WorkerConfig(), WorkerConfig(persistent_workers=False)])
def test_evaluation_serves_each_row_once_with_weightless_filler(count, workers):
    settings, source, job = config(micro_batch_size=4, workers=workers), rows(count), layout(2, 4)
    assert [i for step in loading.joined(settings, job, source=source, evaluation=True) for i in step] == list(
        range(count)
    )
    weight = 0
    for rank in range(2, 6):
        with MimoLoader(settings, job, rank, source=source, evaluation=True) as loader:
            first = list(loader)
            assert_same(first, list(loader))
            next(iter(loader))  # an abandoned pass changes nothing
            assert_same(first, list(loader))
            assert len(first) == len(loader) == -(-count // 4)
        weight += sum(batch["loss_mask"].sum() for batch in first)
    assert weight == sum(len(row["answer"]) + 1 for row in source)


def test_ddp_shards_do_not_overlap_and_each_epoch_reshuffles_unasked(caplog):
    caplog.set_level(logging.INFO)
    settings = config(micro_batch_size=4, global_batch_size=12, batch_format="transformers")
    loaders = [MimoLoader(settings, Layout.data_parallel(2), rank, source=rows(24)) for rank in (0, 1)]
    first, second = ([loading.ids(list(loader)) for loader in loaders] for _ in range(2))
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == list(range(24)) and first != second
    assert caplog.text.count("2 per rank x 2 DP x 3 accumulation steps = 12") == 1
