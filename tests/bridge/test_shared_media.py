"""Split ranks that encode a sample's media once give the gradients of one stock model that gets each sequence alone."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from mimo_loader import MimoLoader, OrderConfig
from mimo_loader.models.processor import load_processor
from support import loading
from support.gradients import TOLERANCE, difference, gradients_of, merged, stock_model
from support.loading import colocated, config, layout, read
from support.models import saved_model
from support.ranks import needs_megatron, on_ranks
from support.sequences import apart, pairs, reasoned, thinking_processor

pytestmark = needs_megatron
SLOW, BETA = {"marks": pytest.mark.slow}, 0.3
PACKS = {"packing": "full", "global_batch_size": 6}


def settings(**options):
    return config(
        **{"global_batch_size": 12, "seq_length": 288, "order": OrderConfig(dataloader_type="single"), **options}
    )


def move_away(weights):
    """From the reference. By value, so that it is the same under every layout."""
    for weight in weights:
        weight.data += 0.05 * weight.data * (40 * weight.data).sin()


def split(rank, own, job, source, model, spoil):
    from mimo_bridge import cpu_mode
    from mimo_bridge.sft.options import TrainOptions
    from mimo_bridge.sft.train import make_trainer

    with cpu_mode(), MimoLoader(own, job, source=source) as loader:
        options = TrainOptions(hf_model=model, dpo_beta=BETA, moe_aux_loss_coeff=0 if model else None)
        trainer, items = make_trainer(options, loader), []
        if own.objective == "preference":
            trainer.fix_reference()
            move_away(trainer.weights.values())
        for chunk in trainer.chunks:
            if chunk.role.module == "images" and chunk.role.tp_rank == 0:
                chunk.module.register_forward_pre_hook(
                    lambda _, __, inputs: items.extend(inputs["grid_thw"]), with_kwargs=True
                )
        batches = loading.take(loader, own.global_batch_size // own.micro_batch_size)
        for batch in batches if spoil else ():
            spoil(batch)
        means = trainer.run(iter(batches), len(batches)).means
        loader.check_alignment()
    return means, gradients_of(trainer), loading.ids(batches), len(items)


def unsplit(rank, own, source, model):
    from mimo_bridge import cpu_mode
    from mimo_bridge.sft import tiny
    from mimo_bridge.sft.groups import Grids

    plain = {"objective": "sft", "packing": "none", "balance": False, "micro_batch_size": 1, "global_batch_size": 1}
    alone = dataclasses.replace(own, **plain, batch_format="transformers" if model else "megatron")
    batches, has_pairs = read(alone, source=loading.flat(map(apart, source))), own.objective == "preference"

    def log_probabilities(batch):
        ids = batch["input_ids"]
        assert len(ids) == 1 and "embedding_indices" not in batch
        learnt = (batch["labels"][:, 1:] if model else batch["labels"][:, :-1]) >= 0
        learnt = learnt | learnt.roll(1) if has_pairs else learnt  # as in TRL, with the line break after its end
        if model:
            logits = network(**{key: batch[key] for key in batch.keys() - {"labels", "position_ids"}}).logits
            return -F.cross_entropy(logits[:, :-1][learnt], ids[:, 1:][learnt], reduction="none").double()
        losses, _ = network(**batch | {"labels": ids.roll(-1), "loss_mask": torch.ones(ids.shape)})
        return -losses[:, :-1][learnt].double()

    def scores():
        return torch.stack([log_probabilities(batch).sum() for batch in batches])

    with cpu_mode():
        if model:
            network = AutoModelForImageTextToText.from_pretrained(model)
            weights = dict(network.named_parameters())
        else:
            grids, processor = Grids(colocated(1, 1)), load_processor(own)
            built = {role.module: tiny.build(grids, role, processor, own.seq_length) for role in grids.layout.roles(0)}
            tokens = {"images": processor.builder.placeholder_ids["images"]}
            network = stock_model(built["language"], {"images": built["images"].module}, tokens)
            weights = built["language"].weights | built["images"].weights
        if has_pairs:
            reference = scores().detach()
            move_away(weights.values())
            rewards = BETA * (scores() - reference)
            margins = rewards[::2] - rewards[1::2]
            means = {"loss": -F.logsigmoid(margins), "reward_margin": margins, "reward_accuracy": 1.0 * (margins > 0)}
        else:
            means = {"loss": -torch.cat(list(map(log_probabilities, batches)))}
        means["loss"].mean().backward()
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}
    return {name: values.mean().item() for name, values in means.items()}, gradients


def error(own, job, source, model=None, spoil=None):
    """Of the gradients. Unless the batches are spoilt, all else must be right."""
    results = on_ranks(job.world_size, split, own, job, source, model, spoil)
    served = sorted({number for _, _, ids, _ in results for number in ids})
    ((means, expected),) = on_ranks(1, unsplit, own, [source[n] for n in served], model)
    media = [{*row["images"], *row.get("videos", ()), *row.get("rejected_images", ())} for row in source]
    passes = 2 if own.objective == "preference" else 1  # one is the reference's
    assert sum(items for *_, items in results) == passes * sum(len(media[n]) for n in served)
    assert spoil or results[-1][0] == pytest.approx(means, rel=1e-4, abs=1e-5)
    return difference(merged(gradients for _, gradients, _, _ in results), expected)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (layout(2, 3), {}),
        pytest.param(layout(2, 3), PACKS, **SLOW),
        pytest.param(colocated(2, 3), PACKS | {"balance": True}, **SLOW),
        pytest.param(layout(2, 1, tp=2, pp=2, cp=2), {}, **SLOW),
    ],
    ids=str,
)
def test_reasoned_chats(job, options):
    own, source = settings(processor=thinking_processor(), **options), reasoned(24)
    assert loading.one(source[2], processor=own.processor).num_tokens > own.seq_length  # so larger than a pack
    assert error(own, job, source) < TOLERANCE


def reverse_indices(batch):
    if "embedding_indices" in batch:
        batch["embedding_indices"]["images"] = batch["embedding_indices"]["images"].flip(0)


def lose_the_last_row(batch):
    if "embedding_indices" in batch:
        (indices := batch["embedding_indices"]["images"]).clamp_(max=indices.max() - 1)


def test_controls_with_wrong_indices_fail():
    check = functools.partial(error, settings(processor=thinking_processor()), layout(1, 1), reasoned(12))
    assert check(spoil=reverse_indices) > 1000 * TOLERANCE
    with pytest.raises(AssertionError, match=r"AlignmentError: The encoder 'images' gave \d+ embeddings, and this"):
        check(spoil=lose_the_last_row)


@pytest.mark.slow
def test_reasoned_chats_with_video_and_deep_stack(saved):
    own = settings(processor=saved("qwen", "qwen3_5_think", 128 * 128), micro_batch_size=2, global_batch_size=4)
    source = reasoned(4, ("v,i", "i,v,i", ",", "iv"))
    assert error(own, layout(2, 1, pp=2), source, saved_model("qwen3_vl")) < TOLERANCE


# A margin is a small difference of large sums.
PAIR_TOLERANCE = 10 * TOLERANCE


@pytest.mark.parametrize(
    ("job", "options", "kind"),
    [
        (layout(2, 3), {}, None),
        pytest.param(layout(2, 1, tp=2, pp=2, cp=2), {}, None, **SLOW),
        pytest.param(colocated(2, 3), PACKS | {"seq_length": 200}, None, **SLOW),
        pytest.param(layout(1, 1, pp=2), {"packing": "in_batch", "global_batch_size": 6}, "qwen3_vl_moe", **SLOW),
    ],
    ids=str,
)
def test_dpo(job, options, kind):
    model = kind and saved_model(kind)
    own = settings(objective="preference", **options, **{"processor": model} if kind else {})
    assert error(own, job, pairs(24), model) < PAIR_TOLERANCE


def test_dpo_gives_a_skipped_row_no_weight():
    source = pairs(12)
    source[1]["chosen"] = source[6]["chosen"] = source[11]["chosen"] = None
    own = settings(objective="preference", on_bad_sample="skip", use_index=False)
    assert error(own, layout(1, 2), source) < PAIR_TOLERANCE
