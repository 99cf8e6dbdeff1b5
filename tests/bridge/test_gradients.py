"""Real ranks over gloo give one process's gradients. Loss alone would hardly show a mispairing."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText

from mimo_loader import ConfigError, Layout, MimoLoader, OrderConfig
from mimo_loader.models.processor import load_processor
from support.gradients import TOLERANCE, difference, gradients_of, merged, run_split, stock_model, unsplit_transformers
from support.loading import ONE, colocated, config, layout, rows
from support.models import saved_model
from support.ranks import needs_megatron, on_ranks

SINGLE = OrderConfig(dataloader_type="single")


def add_second_modality(batch, token, width):
    """Give each sample as many placeholders of another encoder as its id says, in place of its first tokens."""
    counts = [sample_id % 3 for sample_id in batch.sample_ids]
    for row, count in enumerate(counts):
        batch["input_ids"][row, :count] = token
    batch["modality_token_indices"] = None
    rows = [torch.full((count, width), 0.1 * i) for i, count in zip(batch.sample_ids, counts, strict=True)]
    return {"qwen_visual": {"input": torch.cat(rows)}}


def second_encoder():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 64)


def unsplit_tiny(rank, source, two_encoders=False):
    """The stock `MimoModel` in one process, on one unpacked batch, with no bridge and no schedule."""
    from mimo_bridge import cpu_mode
    from mimo_bridge.sft import tiny
    from mimo_bridge.sft.groups import Grids

    with cpu_mode(), MimoLoader(config(micro_batch_size=len(source), order=SINGLE), ONE, source=source) as loader:
        grids, processor, batch = Grids(colocated(1, 1)), load_processor(loader.config), next(iter(loader))
        built = {role.module: tiny.build(grids, role, processor, 256) for role in grids.layout.roles(0)}
        images, language = built["images"], built["language"]
        encoders, tokens = {"images": images.module}, {"images": processor.builder.placeholder_ids["images"]}
        weights = language.weights | images.weights
        if two_encoders:
            encoders["second"], tokens["second"] = second_encoder(), 300
            batch["modality_inputs"]["second"] = add_second_modality(batch, 300, 5)
            weights |= dict(encoders["second"].named_parameters("second"))
        losses, mask = stock_model(language, encoders, tokens)(**batch)
        loss = (losses * mask).sum() / mask.sum()
        loss.backward()
    return loss.item(), {name: weight.grad for name, weight in weights.items()}


def staged(images, language, stages=2):
    return Layout({"images": {"dp": images, "pp": stages}, "language": {"dp": language}})


def tiny_config(**options):
    return config(**{"global_batch_size": 24, "seq_length": 256, "order": SINGLE, **options})


@needs_megatron
@pytest.mark.parametrize(
    ("job", "options", "images"),
    [
        (layout(2, 3), {}, None),
        pytest.param(layout(3, 2), {}, None, marks=pytest.mark.slow),
        pytest.param(layout(1, 2, pp=2), {}, None, marks=pytest.mark.slow),
        pytest.param(layout(2, 1), {}, None, marks=pytest.mark.slow),
        pytest.param(layout(2, 1, tp=2), {}, None, marks=pytest.mark.slow),
        pytest.param(layout(2, 1, cp=2), {}, None, marks=pytest.mark.slow),
        (layout(2, 1, tp=2, pp=2, cp=2), {}, None),
        (layout(2, 3), {}, (0, 0, 0, 1, 2, 1, 0, 0, 0, 0, 0, 0)),  # text-only shards, then a whole micro-batch
        pytest.param(layout(2, 3), {"balance": True}, None, marks=pytest.mark.slow),
        pytest.param(layout(2, 3), {"packing": "in_batch"}, None, marks=pytest.mark.slow),
        (layout(2, 3, pp=2), {"packing": "full", "balance": True, "global_batch_size": 12}, None),
        (colocated(6, 3), {}, (0, 0, 0, 1, 2, 1, 0, 0, 0, 0, 0, 0)),
        pytest.param(colocated(4, 1), {"micro_batch_size": 12}, None, marks=pytest.mark.slow),
        pytest.param(colocated(1, 4), {"micro_batch_size": 12}, (0, 0, 0, 3, 0, 1), marks=pytest.mark.slow),
        pytest.param(colocated(2, 2), {"scalable_dp": False}, (0, 0, 0, 3, 0, 1), marks=pytest.mark.slow),
        (colocated(2, 3), {"packing": "full", "balance": True, "global_batch_size": 12}, None),
        (staged(2, 3), {}, (0, 0, 0, 1, 2, 1, 0, 0, 0, 0, 0, 0, 3, 1, 0, 2, 0, 1)),
        pytest.param(staged(1, 2, 3), {"packing": "in_batch", "micro_batch_size": 2}, None, marks=pytest.mark.slow),
        pytest.param(staged(3, 2), {}, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_split_ranks_give_one_processs_gradients(job, options, images):
    source = rows(48, images or (1, 0, 2, 1, 3))
    loss, gradients, ids = run_split(tiny_config(**options), job, source)
    ((expected_loss, expected),) = on_ranks(1, unsplit_tiny, [source[i] for i in ids])
    assert len(ids) >= 24 and loss == pytest.approx(expected_loss, rel=TOLERANCE)
    assert difference(gradients, expected) < TOLERANCE


@needs_megatron
def test_the_recipes_mean_is_weighted_by_each_answers_weight():
    source = rows(24)
    for number, row in enumerate(source):
        answer = {"role": "assistant", "content": row.pop("answer"), "weight": 0.001 * (1 + number % 3)}
        row["messages"] = [{"role": "user", "content": row.pop("question")}, answer]
    loss, gradients, _ = run_split(tiny_config(), layout(1, 2), source)
    ((expected_loss, expected),) = on_ranks(1, unsplit_tiny, source)
    assert loss == pytest.approx(expected_loss, rel=TOLERANCE) and difference(gradients, expected) < TOLERANCE


@needs_megatron
def test_a_mispaired_control_fails_that_check():
    source = rows(24, [1], (56, 56))
    ((_, expected),) = on_ranks(1, unsplit_tiny, source)
    assert difference(run_split(tiny_config(), layout(), source)[1], expected) < TOLERANCE
    assert difference(run_split(tiny_config(), layout(), source, fault="swap")[1], expected) > 1000 * TOLERANCE


@needs_megatron
@pytest.mark.parametrize(
    ("job", "source"), [(layout(1, 2), rows(24)), (layout(2, 2), rows(24)), (layout(2, 1), rows(24, [1], (56, 56)))]
)
def test_the_stock_bridge_and_model_take_our_batches_wherever_they_can_route(job, source):
    ((_, expected),) = on_ranks(1, unsplit_tiny, source)
    assert difference(run_split(tiny_config(), job, source, fault="stock")[1], expected) < TOLERANCE


def two_encoder_step(rank, job, source):
    from mimo_bridge import cpu_mode
    from mimo_bridge.encoders import EncoderInput
    from mimo_bridge.sft import tiny
    from mimo_bridge.sft.groups import Grids
    from mimo_bridge.sft.trainer import Trainer

    with cpu_mode(), MimoLoader(tiny_config(), job, source=source) as loader:
        grids, batches, processor = Grids(job), list(loader), load_processor(loader.config)
        chunk = tiny.build(grids, job.role(rank), processor, 256)
        inputs = [add_second_modality(batch, 300, 5) for batch in batches]
        if loader.role.module == "second":
            module = second_encoder()
            chunk = chunk._replace(module=module, weights=dict(module.named_parameters("second")))
            for batch, own in zip(batches, inputs, strict=True):
                batch["modality_inputs"] = {"second": own}
        placeholders = {"images": processor.builder.placeholder_ids["images"], "second": 300}
        trainer = Trainer(
            grids, [chunk], {name: EncoderInput([name], i, "qwen_visual") for name, i in placeholders.items()}, "cpu"
        )
        trainer.run(iter(batches), 4)
        loader.check_alignment()
    return gradients_of(trainer)


@pytest.mark.slow
@needs_megatron
def test_two_encoders_route_into_one_language_model():
    for sizes in ((2, 3, 1), (2, 1, 3)):
        job = Layout({name: {"dp": dp} for name, dp in zip(("images", "second", "language"), sizes, strict=True)})
        ((_, expected),) = on_ranks(1, unsplit_tiny, rows(24), True)
        assert difference(merged(on_ranks(6, two_encoder_step, job, rows(24))), expected) < TOLERANCE


@pytest.fixture(scope="module", params=["qwen2_5_vl", "idefics3"])
def model(request):
    return saved_model(request.param)


def test_a_packed_batch_gives_a_transformers_model_the_unpacked_gradients(model):
    packed, apart = (unsplit_transformers(model, rows(6), packing=packing)[1] for packing in ("in_batch", "none"))
    assert difference(packed, apart) < TOLERANCE


def test_gemma_3_is_packed_only_where_transformers_keeps_its_images_apart(monkeypatch):
    def error():
        packed, apart = (unsplit_transformers(saved_model("gemma3"), rows(4), packing=p) for p in ("in_batch", "none"))
        return difference(packed[1], apart[1])

    try:
        assert error() < TOLERANCE
    except ConfigError as refusal:
        monkeypatch.setattr("mimo_loader.models.checks._masks_keep_indices", lambda: True)
        assert "wrong attention" in str(refusal) and error() > 100 * TOLERANCE


def ddp_step(rank, folder, source):
    network = torch.nn.parallel.DistributedDataParallel(AutoModelForImageTextToText.from_pretrained(folder))
    settings = config(processor=folder, micro_batch_size=4, batch_format="transformers", order=SINGLE)
    batches = list(MimoLoader(settings, Layout.data_parallel(2), source=source))
    tokens = torch.tensor(sum(batch.num_supervised_tokens for batch in batches))
    dist.all_reduce(tokens)
    for batch in batches:
        (2 * network(**batch, num_items_in_batch=tokens).loss).backward()
    return {name: weight.grad for name, weight in network.module.named_parameters()}


@pytest.mark.slow
def test_plain_ddp_gives_one_processs_gradients_though_shards_have_no_image(model):
    source = rows(12, (0, 0, 1, 1, 0, 0, 0, 0, 2, 1, 0, 3))
    source[0]["answer"], source[2]["answer"] = "a " * 4, "b " * 94  # a mean of the ranks' means would be far off
    for gradients in on_ranks(2, ddp_step, model, source):
        assert difference(gradients, unsplit_transformers(model, source)[1]) < TOLERANCE
