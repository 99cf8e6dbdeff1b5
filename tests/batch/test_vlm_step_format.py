"""The batches for Megatron-Bridge's `vlm_step`. tests/bridge gives them to Bridge's own models."""

import dataclasses

import pytest
import torch

from mimo_loader import ConfigError, DataError, DatasetConfig, Layout, MimoLoader, OrderConfig
from support import clips, loading, sequences, vlm_runs

STAGES = Layout.parse(["language=pp=3,tp=2,dp=1"])


def config(**options):
    return loading.config(batch_format="vlm_step", order=OrderConfig(dataloader_type="single"), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"packing": "in_batch", "use_index": True}, {"dataset": {"max_image_tokens": 4, "max_video_tokens": 8}}],
    ids=str,
)
def test_later_stages_get_the_first_ones_ids_and_grids_and_decode_nothing(options, tmp_path):
    path = clips.write_mixed(tmp_path, clips.mixed_rows(6, ("i", "vv", "", "vii", "iv")))
    dataset = DatasetConfig(path=path, **options.get("dataset", {}))
    settings = config(**options | {"dataset": dataset, "processor": vlm_runs.video_processor()})
    (first,) = loading.read(settings, STAGES, 0)
    pixels = {name: first["visual_inputs"].pop(name) for name in ("pixel_values", "pixel_values_videos")}
    assert first["labels"] is None and all(map(len, pixels.values()))
    assert {"image_grid_thw", "video_grid_thw", "second_per_grid_ts"} <= first["visual_inputs"].keys()
    for rank in (2, 5):
        with MimoLoader(settings, STAGES, rank) as loader:
            (later,) = loader
            assert not loader.stats()["images_decoded"] and not loader.stats()["video_decoded"]
        assert (later["labels"] is not None) == (later["loss_mask"] is not None) == (rank == 5)
        loading.assert_same({**later, "labels": None, "loss_mask": None}, dict(first))


def test_it_has_the_tensors_that_transformers_gets_with_the_labels_shifted():
    rows, settings = sequences.reasoned(6, ("i,v", "", "ii,,i")), config(processor=sequences.thinking_processor())
    (ours,) = loading.read(settings, source=rows)
    (theirs,) = loading.read(dataclasses.replace(settings, batch_format="transformers"), source=rows)
    assert len(ours["input_ids"]) == 12 and ours["input_ids"].equal(theirs["input_ids"])
    assert ours["labels"][:, :-1].equal(theirs["labels"][:, 1:])
    assert ours["loss_mask"].equal((ours["labels"] != -100).float())
    assert ours["visual_inputs"].keys() == theirs.keys() - {"input_ids", "labels", "attention_mask", "position_ids"}
    assert all(tensor.equal(theirs[name]) for name, tensor in ours["visual_inputs"].items())


def test_a_pack_has_its_bounds_with_and_without_padding():
    rows = loading.rows(6)
    (batch,) = loading.read(config(packing="in_batch"), Layout.parse(["language=tp=4,dp=1"]), source=rows)
    alone = [loading.one(row, batch_format="vlm_step")["input_ids"][0] for row in rows]
    for side in ("q", "kv"):
        bounds, padded = batch[f"cu_seqlens_{side}"], batch[f"cu_seqlens_{side}_padded"]
        assert bounds.dtype == padded.dtype == torch.int32 and not bounds.equal(padded) and not (padded % 4).any()
        assert bounds.diff().tolist() == list(map(len, alone)) and batch[f"max_seqlen_{side}"] == padded.diff().max()
        pieces = batch["input_ids"][0].split(padded.diff().tolist())
        assert all(piece[: len(ids)].equal(ids) for piece, ids in zip(pieces, alone, strict=True))


def test_encoders_and_sound_are_refused():
    with pytest.raises(ConfigError, match="feeds an unsplit model"):
        loading.read(config(), loading.layout(), source=loading.rows(6))
    with pytest.raises(DataError, match="passes on only images and video"):
        loading.read(clips.omni_config(batch_format="vlm_step"), source=clips.mixed_rows(6, ("a",)))
