"""What Bridge's Qwen3-VL and Gemma 3 read of a batch that has come through its `vlm_step`.

Their layers need Transformer Engine, so only the code before the language model runs. Qwen2.5-VL trains whole, in
test_ordinary_loop.py.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mimo_loader import ConfigError, Layout, OrderConfig
from support import clips, loading
from support.ranks import HAS_BRIDGE, needs_megatron, on_ranks

pytestmark = [needs_megatron, pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge"), pytest.mark.slow]
STAGES = Layout.parse(["language=pp=2,dp=1"])


def stepped(rows, stage, **options):
    """What the step takes from the stage's batch."""
    from megatron.bridge.training import vlm_step

    import mimo_bridge
    from mimo_bridge.megatron_bridge.unsplit import _with_visual_inputs

    config = loading.config(batch_format="vlm_step", order=OrderConfig(dataloader_type="single"), **options)
    batches = map(_with_visual_inputs, loading.read(config, STAGES, stage, source=rows))
    with mimo_bridge.cpu_mode():
        return vlm_step.get_batch_from_iterator(batches, is_first_pp_stage=stage == 0, is_last_pp_stage=stage == 1)


def qwen3(rank, folder):
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import _is_mrope_position_ids
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.rope import get_rope_index
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.utils import reorganize_inputs
    from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    image, video, start = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"])
    rows = clips.mixed_rows(6, ("vi", "i", "", "ivv"))
    for stage, packing in ((0, "none"), (0, "in_batch"), (1, "none"), (1, "in_batch")):
        batch = stepped(rows, stage, processor=folder, packing=packing)
        ids, visual = batch["input_ids"], batch["visual_inputs"].normalized_for_model()
        visual.pop("mm_token_type_ids", None)  # which the model takes and ignores
        grids = {name: visual[name] for name in ("image_grid_thw", "video_grid_thw")}
        # It passes any other name on to its language model.
        assert visual.keys() - grids.keys() == (set() if stage else {"pixel_values", "pixel_values_videos"})
        packed = get_packed_seq_params(batch) if packing == "in_batch" else None
        theirs, _ = get_rope_index(2, image, video, start, ids, **grids, packed_seq_params=packed)
        ours = batch["position_ids"]
        real = ours.any(0)  # and so no padding
        assert _is_mrope_position_ids(ours) and ours[:, real].equal(theirs[:, real])
        if not stage:
            pixels, _, places = reorganize_inputs(ids, **visual, image_token_id=image, video_token_id=video)
            assert len(pixels) == 4 * places.sum() == len(visual["pixel_values"]) + len(visual["pixel_values_videos"])


def test_qwen3_vl_finds_its_media_and_would_derive_the_positions_that_it_is_given(saved):
    on_ranks(1, qwen3, saved("qwen", "qwen3_vl", 128 * 128))


def gemma3(rank, folder):
    from megatron.bridge.models.gemma_vl.modeling_gemma3_vl import Gemma3VLModel
    from megatron.bridge.training.vlm_step import _filter_visual_kwargs_for_model
    from transformers import AutoTokenizer

    def read(rows, stage):
        """What the language model gets. An image's embeddings are its first pixels, and a token's are its id."""
        batch, model = stepped(rows, stage, processor=folder, micro_batch_size=len(rows)), object.__new__(Gemma3VLModel)
        groups = SimpleNamespace(cp=torch.distributed.group.WORLD)
        sizes = {"window_size": 24, "params_dtype": torch.float32, "sequence_parallel": False}
        vars(model).update(
            pre_process=stage == 0,
            config=SimpleNamespace(image_token_id=image, _pg_collection=groups, **sizes),
            language_model=SimpleNamespace(
                embedding=lambda input_ids, **_: input_ids.T[..., None].float(), forward=dict
            ),
            get_image_features=lambda pixels, **_: mock.Mock(pooler_output=pixels[:, 0, 0, :16, None]),
        )
        visual = batch["visual_inputs"].normalized_for_model() if batch["visual_inputs"] else {}
        text = {name: batch[name] for name in ("input_ids", "position_ids", "attention_mask", "labels", "loss_mask")}
        return model.forward(**text, **_filter_visual_kwargs_for_model(model, visual))[0]

    image, rows = AutoTokenizer.from_pretrained(folder).image_token_id, loading.rows(4)
    first, last = read(rows, 0), read(rows, 1)
    assert not (first["decoder_input"] == image).any() and last["labels"].shape == last["position_ids"].shape
    for number, row in enumerate(rows):
        alone = read([row], 0)
        length = len(alone["decoder_input"])
        assert first["decoder_input"][:length, number].equal(alone["decoder_input"][:, 0])
        for stage in (first, last):
            biases = (own["extra_block_kwargs"]["attention_bias"] for own in (stage, alone))
            for bias, expected in zip(*biases, strict=True):
                assert bias[number, 0, :length, :length].equal(expected[0, 0])
                assert (bias[number, 0, :length, length:] < 0).all()  # no token sees the padding


def test_gemma_3_embeds_and_masks_each_row_as_it_does_alone_on_every_stage(saved):
    on_ranks(1, gemma3, saved("gemma3"))


def other_tensors(rank, folder):
    with pytest.raises(ConfigError, match=r"gives \['pixel_attention_mask'\]"):
        stepped(loading.rows(6), 0, processor=folder)


def test_a_tensor_that_the_step_cannot_pass_on_is_refused(saved):
    on_ranks(1, other_tensors, saved("offline_idefics3"))
