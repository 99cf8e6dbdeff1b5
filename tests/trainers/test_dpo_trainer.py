"""Pairs under TRL's DPOTrainer, against the stock trainer with its own collator."""

import contextlib
import dataclasses
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainerCallback, TrainingArguments

from mimo_loader import ConfigError, OrderConfig
from mimo_loader.trainers import weighted_loss
from mimo_loader.trainers.batches import EvaluationBatches, TrainingBatches
from mimo_loader.trainers.transformers import MimoTrainer
from mimo_loader.trainers.trl import ENCODE_ONCE, encoding_once
from support import clips, frameworks, loading
from support.models import saved_model
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SINGLE = OrderConfig(dataloader_type="single")
# Pair 1 cannot be read and pair 6 cannot be decoded. Pairs 8 to 11 are unreadable too, and fill a micro-batch.
FAULTY = (1, 6, 8, 9, 10, 11)
STEPS = [[0, 2, 3, 4, 5, 7], [12, 13, 14, 15]]
BY_PAIRS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins", "logps/chosen")


@pytest.fixture
def trl():
    if not frameworks.has_trl():
        pytest.skip("needs TRL")
    return pytest.importorskip("trl")


def pairs(count, images=(1, 2, 0, 0, 1)):
    def side(text):
        return [{"role": "assistant", "content": text}]

    return [
        {
            "images": row["images"],
            "prompt": [{"role": "user", "content": row["question"]}],
            "chosen": side(row["answer"] + " Yes." * (number % 4) ** 2),  # a mean by tokens would be far off
            "rejected": side("No" + "!" * (number % 3)),
        }
        for number, row in enumerate(loading.rows(count, images))
    ]


def settings_for(folder, source, kind="bytes", **options):
    path = loading.write_jsonl(folder, source)
    sizes = {"micro_batch_size": 4, "global_batch_size": 8, "order": SINGLE} | options
    return loading.config(path, processor=saved_model(kind), objective="preference", **sizes)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    source = pairs(17)
    for number in FAULTY:
        whole = source[0]["images"][0]
        source[number]["images"] = [whole[: len(whole) // 2] if number == 6 else b"no image"]
    return settings_for(tmp_path_factory.mktemp("pairs"), source, on_bad_sample="skip")


def models(settings):
    """The policy, and a reference that differs from it."""
    policy, reference = (AutoModelForImageTextToText.from_pretrained(settings.processor) for _ in range(2))
    torch.manual_seed(1)
    for weight in reference.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return policy, reference


def arguments(folder, kind=None, **options):
    from trl import DPOConfig

    usual = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "max_steps": 2}
    plain = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    return (kind or DPOConfig)(str(folder), **usual | plain | options)


def ours(*given, **options):
    from trl import DPOTrainer

    return type("Own", (MimoTrainer, DPOTrainer), {})(*given, **options)


def stock_loss(settings, folder, source, **options):
    """The policy, and a function from pairs' numbers to stock DPOTrainer's loss and metrics on those in one batch."""
    from datasets import Dataset
    from trl import DPOTrainer

    policy, reference = models(settings)
    processor, stand_in = AutoProcessor.from_pretrained(settings.processor), Dataset.from_dict({"images": [[]]})
    stock = DPOTrainer(policy, reference, arguments(folder, **options), None, stand_in, None, processor)

    def on(numbers):
        rows = [{**source[n], "images": [Image.open(io.BytesIO(own)) for own in source[n]["images"]]} for n in numbers]
        loss = stock.compute_loss(policy.train(), stock.data_collator(rows))
        return loss, {"loss": loss.item()} | {name: stock._metrics["train"][name][-1] for name in BY_PAIRS[1:]}

    return policy, on


@pytest.fixture(scope="module")
def expected(settings, tmp_path_factory):
    if not frameworks.has_trl():
        pytest.skip("needs TRL")
    policy, on = stock_loss(settings, tmp_path_factory.mktemp("stock"), pairs(17))
    logs, before = [], frameworks.flat(policy)
    for numbers in STEPS:
        loss, metrics = on(numbers)
        loss.backward()
        torch.optim.SGD(policy.parameters(), 0.05).step()
        policy.zero_grad()
        logs.append(metrics)
    return logs, on([*STEPS[0], *STEPS[1], 16])[1], frameworks.flat(policy) - before


class StoppingAfterOne(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 1


def launch(rank, settings, folder, stop=False, resume=False):
    if dist.is_initialized():
        frameworks.as_under_torchrun(rank)
    policy, reference = models(settings)
    before, data = frameworks.flat(policy), {"train_dataset": settings, "eval_dataset": settings}
    trainer = ours(policy, reference, arguments(folder, save_steps=1), **data, callbacks=[StoppingAfterOne()] * stop)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        trainer.train(resume_from_checkpoint=resume)
        if stop:
            return None
        trainer.evaluate()
        history, predicted = trainer.state.log_history, trainer.predict(settings)
    logs = [{name: record[name] for name in BY_PAIRS} for record in history if "loss" in record]
    held_out = {name: history[-1][f"eval_{name}"] for name in BY_PAIRS}
    return logs, held_out, frameworks.flat(policy) - before, len(predicted.predictions)


def check(found, expected):
    assert found[0] == [pytest.approx(own, rel=1e-4, abs=1e-4) for own in expected[0]]
    assert found[1] == pytest.approx(expected[1], rel=1e-4, abs=1e-4)
    torch.testing.assert_close(found[2], expected[2], atol=2e-6, rtol=1e-3)
    assert found[3] == 2 * (17 - len(FAULTY))


def test_losses_rewards_and_updates_are_the_stock_trainers_on_the_pairs_that_remain(settings, expected, tmp_path):
    assert abs(expected[0][0]["rewards/margins"]) > 0.01 and expected[2].abs().max() > 1e-3
    check(launch(0, settings, tmp_path), expected)


@pytest.mark.slow
def test_so_they_are_on_two_ranks_that_stop_and_resume(settings, expected, tmp_path):
    on_ranks(2, launch, settings, tmp_path, True)
    for found in on_ranks(2, launch, dataclasses.replace(settings, micro_batch_size=2), tmp_path, False, True):
        check(found, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_losses_that_span_a_batch_are_weighted_by_its_pairs_and_survive_one_without_any(trl, settings, tmp_path):
    mixed = {"loss_type": ["ipo", "sft", "aot"], "loss_weights": [0.1, 1, 1]}
    stock, on = stock_loss(settings, tmp_path, pairs(17), **mixed)
    for shares in ([[0, 2, 3], [4, 5, 7]], [STEPS[1]]):
        (sum(on(own)[0] for own in shares) / len(shares)).backward()
        torch.optim.SGD(stock.parameters(), 0.05).step()
        stock.zero_grad()
    trainer = ours(*models(settings), arguments(tmp_path, **mixed), train_dataset=settings)
    trainer.train()
    torch.testing.assert_close(frameworks.flat(trainer.model), frameworks.flat(stock), atol=1e-5, rtol=0)


def tower_rows(model):
    """Grows by the length of what each call of the tower takes."""
    seen, tower = [], model.get_encoder(modality="image")
    tower.register_forward_pre_hook(lambda _, a, k: seen.append(len([*a, *k.values()][0])), with_kwargs=True)
    return seen


def gradients(model):
    return {name: own.grad for name, own in model.named_parameters() if own.grad is not None}


@pytest.mark.parametrize(
    "kind", [own if own == "qwen3_vl" else pytest.param(own, marks=pytest.mark.slow) for own in ENCODE_ONCE]
)
def test_a_tower_that_encodes_each_image_once_gets_the_same_gradients(kind, tmp_path):
    source, found, has_video = pairs(4, (2, 0, 1, 1)), [], kind.startswith("qwen3")
    for number in (0, 1) * has_video:  # these models encode it with their function for images
        (tmp_path / f"{number}.mp4").write_bytes(clips.video(8, 4, (64, 64), number))
        source[number]["videos"] = [f"{number}.mp4"]
    settings = settings_for(tmp_path, source, kind, global_batch_size=4)
    model, batch = models(settings)[0], next(iter(TrainingBatches(settings, 1, 0)))
    labels, seen = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, -100), tower_rows(model)
    for way in (contextlib.nullcontext(), encoding_once(model, None)):
        model.zero_grad()
        with way:
            (loss := model(**batch, labels=labels).loss).backward()
        found.append((loss, gradients(model)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert model.config.model_type == kind and len(seen) == 2 * (calls := 1 + has_video)
    assert seen[:calls] == [2 * rows for rows in seen[calls:]]


@pytest.mark.parametrize(("change", "share"), [({}, 0.5), ({"disable_dropout": False}, 1), (None, 1)], ids=str)
def test_images_are_encoded_once_only_where_both_sides_have_the_same(trl, tmp_path, change, share):
    source = [{**row, "images": [loading.encoded(loading.picture(n, 56, 56))]} for n, row in enumerate(pairs(2))]
    if change is None:
        source[1]["rejected_images"] = ["train.jsonl-0-0.png"]
    settings = settings_for(tmp_path, source, micro_batch_size=2, global_batch_size=2)
    both = models(settings)
    seen = [tower_rows(model) for model in both]
    ours(*both, args=arguments(tmp_path, **change or {}), eval_dataset=settings).evaluate()
    assert seen == [[share * len(next(iter(EvaluationBatches(settings, 1, 0)))["pixel_values"])]] * 2


def sharded_gradient(rank, settings):
    model, ranks = models(settings)[0], dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        mesh = dist.device_mesh.init_device_mesh("cpu", (ranks,))
        for part in (*model.model.visual.blocks, model):
            fully_shard(part, mesh=mesh)
    for batch in TrainingBatches(settings, ranks, rank, ranks > 1):
        labels = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, -100)
        with encoding_once(model if ranks > 1 else None):
            (model(**batch, labels=labels).loss * batch.num_supervised_tokens * ranks).backward()
    gradient = model.model.visual.blocks[0].attn.proj.weight.grad
    return gradient.full_tensor() if ranks > 1 else gradient


@pytest.mark.slow
def test_a_sharded_tower_keeps_in_step_when_only_one_rank_has_images_to_share(tmp_path):
    settings = settings_for(tmp_path, pairs(4, (2, 0, 0, 1)), micro_batch_size=2, global_batch_size=2)
    found = on_ranks(2, sharded_gradient, settings)[0]
    torch.testing.assert_close(found, sharded_gradient(0, settings), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_adapter_needs_no_reference_and_resumes(trl, settings, tmp_path, is_wrapped):
    peft = pytest.importorskip("peft")

    def run(folder, resume=False, **options):
        model, lora = models(settings)[0], peft.LoraConfig(target_modules=["q_proj", "qkv"], r=2)
        model, lora = (peft.get_peft_model(model, lora), None) if is_wrapped else (model, lora)
        trainer = ours(model, arguments(folder, save_steps=1), train_dataset=settings, peft_config=lora, **options)
        trainer.train(resume_from_checkpoint=resume)
        return frameworks.flat(trainer.model), trainer.state.log_history[1].get("rewards/margins")

    whole = run(tmp_path / "whole")
    run(tmp_path / "parts", callbacks=[StoppingAfterOne()])
    torch.testing.assert_close(run(tmp_path / "parts", True)[0], whole[0], atol=0, rtol=0)
    assert abs(whole[1]) > 0


def test_the_reference_is_given_as_in_trl_or_is_the_policys_copy(trl, settings, tmp_path):
    (policy, reference), args, data = models(settings), arguments(tmp_path), {"train_dataset": settings}
    for given, named in [
        ((policy, reference), {"args": args}),
        ((policy, args), {"ref_model": reference}),
        ((), {"model": policy, "ref_model": reference, "args": args}),
    ]:
        trainer = ours(*given, **named, **data)
        assert trainer.ref_model is reference and trainer.args is args
    assert frameworks.flat(ours(policy, None, args, **data).ref_model).equal(frameworks.flat(policy))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_resume_with_a_moving_reference_is_warned_of(trl, settings, tmp_path):
    trainer = ours(*models(settings), arguments(tmp_path, sync_ref_model=True, max_steps=1), train_dataset=settings)
    trainer.train()
    with pytest.warns(UserWarning, match="sync_ref_model=True moves the reference"):
        trainer.train(resume_from_checkpoint=True)


def test_settings_that_the_loader_cannot_honour_are_refused(trl, settings, tmp_path):
    refused = {"precompute_ref_log_probs": True, "max_length": 64, "truncation_mode": "keep_end", "padding_free": True}
    for name, value in (refused | {"pad_to_multiple_of": 8, "pad_token": "a"}).items():
        with pytest.raises(ConfigError, match=f"{name}={value!r} .* Leave it out"):
            ours(None, None, arguments(tmp_path, **{name: value}), train_dataset=settings)


def test_data_for_another_objective_is_refused(trl, settings, tmp_path):
    chats, args = dataclasses.replace(settings, objective="sft"), arguments(tmp_path)
    for data in ({"train_dataset": chats}, {"train_dataset": settings, "eval_dataset": {"a": chats}}):
        with pytest.raises(ConfigError, match="DPOTrainer takes pairs, but the LoaderConfig has objective='sft'"):
            ours(None, None, args, **data)
    with pytest.raises(ConfigError, match="DPOTrainer takes pairs"):
        ours(*models(settings), args, train_dataset=settings).evaluate(chats)
    for kind in (MimoTrainer, type("Own", (MimoTrainer, trl.SFTTrainer), {"__module__": __name__})):
        with pytest.raises(ConfigError, match=f"{kind.__name__} has no loss for them"):
            kind(None, args, train_dataset=settings)


def length_gap(batch):
    """A stand-in for a loss, as a mean over the batch's pairs."""
    chosen, rejected = batch["completion_mask"].sum(1).float().chunk(2)
    return (chosen - rejected).mean()


def gaps(numbers):
    """The built-in processor's tokens are bytes."""
    sides = [[len(pairs(17, [0])[n][side][0]["content"]) for side in ("chosen", "rejected")] for n in numbers]
    return sum(chosen - rejected for chosen, rejected in sides) / len(sides)


@pytest.mark.filterwarnings("ignore")
def test_a_loss_of_ones_own_is_weighted_by_pairs(settings, tmp_path):
    class Gap(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = length_gap(inputs) + 0 * next(model.parameters()).sum()
            return (loss, {}) if return_outputs else loss

    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[], max_steps=1, save_strategy="no", disable_tqdm=True)
    trainer = type("Own", (MimoTrainer, Gap), {})(models(settings)[0], args, train_dataset=settings)
    assert trainer.train().training_loss == pytest.approx(gaps(STEPS[0]), rel=1e-4)
    assert trainer.evaluate(settings)["eval_loss"] == pytest.approx(gaps([*STEPS[0], *STEPS[1], 16]))


@pytest.mark.filterwarnings("ignore")
def test_lightning_weights_by_pairs(settings):
    import lightning as pl
    from torchmetrics import MeanMetric

    from mimo_loader.trainers.lightning import MimoDataModule

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.held_out = torch.nn.Parameter(torch.zeros(())), MeanMetric()

        def training_step(self, batch):
            return weighted_loss(self.weight * length_gap(batch), batch)

        def validation_step(self, batch):
            self.held_out.update(weighted_loss(length_gap(batch), batch), batch.num_pairs)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer, module = pl.Trainer(max_epochs=1, accelerator="cpu", num_sanity_val_steps=0, **quiet), Module()
    trainer.fit(module, MimoDataModule(dataclasses.replace(settings, micro_batch_size=2), settings))
    assert -module.weight.item() == pytest.approx(sum(map(gaps, STEPS)))
    assert module.held_out.compute().item() == pytest.approx(gaps([*STEPS[0], *STEPS[1], 16]))
