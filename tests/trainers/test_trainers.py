"""The real frameworks, on gloo ranks, against one plain torch loop."""

import copy
import dataclasses
import functools
import pickle

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from mimo_loader import ConfigError, DatasetConfig, MimoLoader, StateError
from mimo_loader.trainers import weighted_loss
from mimo_loader.trainers.batches import TrainingBatches
from mimo_loader.trainers.transformers import MimoTrainer
from support import frameworks, loading
from support.frameworks import EPOCHS, RATE, has_trl
from support.loading import ONE, config, read, rows
from support.models import saved_model
from support.plain_training import check, plain_loop
from support.ranks import on_ranks

SLOW = {"marks": pytest.mark.slow}


def settings_for(folder, kind="bytes"):
    source = rows(48, (1, 0, 0, 0, 2, 0, 0))
    for number, row in enumerate(source):
        row["answer"] += " and so on" * (number % 5) ** 2  # a mean of the ranks' means would be far off
    dataset = DatasetConfig(path=loading.write_jsonl(folder, source), holdout=0.15)
    return config(dataset=dataset, processor=saved_model(kind), global_batch_size=12)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return settings_for(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def expected(settings):
    return plain_loop(settings)


@pytest.mark.parametrize(
    "framework",
    [
        "trainer",
        pytest.param("lightning", **SLOW),
        pytest.param("trl", marks=[pytest.mark.slow, pytest.mark.skipif(not has_trl(), reason="needs TRL")]),
    ],
)
def test_stopped_on_two_ranks_and_resumed_on_three_a_run_equals_one_process(framework, settings, expected, tmp_path):
    first = on_ranks(2, frameworks.run, framework, settings, str(tmp_path), 4)
    rest = on_ranks(
        3, frameworks.run, framework, dataclasses.replace(settings, micro_batch_size=3), str(tmp_path), None, True
    )
    check([first, rest], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "stops", "saving"),
    [
        ("trainer", [1, 3, 6, 8], []),
        ("lightning", [1, 3, 6, 8], []),
        ("lightning", [3, 6], ["epochs"]),
        ("lightning", [1.5, 2.5, 3, 5.5, 7], ["on exception"]),
    ],
    ids=str,
)
def test_a_run_resumes_at_an_epochs_end_and_inside_a_step(framework, stops, saving, settings, expected, tmp_path):
    launches = [
        on_ranks(1, frameworks.run, framework, settings, str(tmp_path), stop, number > 0, *saving)
        for number, stop in enumerate([*stops, None])
    ]
    check(launches, expected)


@pytest.mark.slow
def test_a_model_that_ignores_the_count_of_tokens_gets_the_same_mean(tmp_path):
    settings = settings_for(tmp_path, "gemma3")
    check([on_ranks(2, frameworks.run, "trainer", settings, str(tmp_path))], plain_loop(settings))


def test_metrics_and_predictions_have_every_row_once(settings, tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
    trainer = MimoTrainer(
        AutoModelForImageTextToText.from_pretrained(settings.processor),
        args,
        eval_dataset={"a": settings},
        compute_metrics=lambda seen: {"rows": len(seen.label_ids), "predicted": len(seen.predictions)},
        preprocess_logits_for_metrics=lambda logits, labels: (
            logits[0] if isinstance(logits, tuple) else logits
        ).argmax(-1),
    )
    metrics = trainer.evaluate()
    assert metrics["eval_a_rows"] == metrics["eval_a_predicted"] == len(trainer.predict(settings).predictions) == 7


def test_ids_and_counts_survive_moving_and_copying(settings):
    from accelerate.utils import send_to_device
    from lightning.pytorch.plugins import HalfPrecision
    from lightning.pytorch.utilities import move_data_to_device

    plain, batch = read(settings, count=1)[0], next(iter(TrainingBatches(settings, 1, 0)))
    ways = [copy.copy, copy.deepcopy, lambda own: own.copy(), lambda own: pickle.loads(pickle.dumps(own))]
    ways += [lambda own: move_data_to_device(own, "meta"), lambda own: send_to_device(own, "meta")]
    rebuilt = [HalfPrecision().convert_input(batch), type(batch)(dict(batch))]
    for found in [*(way(own) for way in ways for own in (plain, batch)), *rebuilt]:
        assert (found.sample_ids, found.num_tokens, found.num_media) == (
            plain.sample_ids,
            plain.num_tokens,
            plain.num_media,
        )
    assert loading.pixels(plain.to("meta"))["hidden_states"].is_meta and not plain["input_ids"].is_meta


def test_ids_and_counts_survive_a_move_to_another_device_and_then_a_rebuild(settings, tmp_path, monkeypatch):
    from accelerate.utils import convert_to_fp32
    from torch.distributed.utils import _recursive_to

    batch, trainer = next(iter(TrainingBatches(settings, 1, 0))), trainer_for(settings, tmp_path)
    monkeypatch.setattr(TrainingArguments, "device", torch.device("meta"))
    for moved in (batch.to("meta"), trainer._prepare_inputs(batch)):
        (under_ddp,) = _recursive_to(moved, torch.device("meta"), False)
        for found in (moved, convert_to_fp32(moved), under_ddp):
            assert found["input_ids"].is_meta and vars(found) == vars(batch)


def test_a_step_that_takes_the_batch_compiles_once(settings):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def model(labels, **_):
        return labels.float().mean()

    def step(batch):
        return weighted_loss(model(**batch), batch)

    one_shape = dataclasses.replace(settings, seq_length=512, pad_to_seq_length=True)
    batches, compiled = list(TrainingBatches(one_shape, 1, 0)), torch.compile(step, backend=backend)
    assert len({float(batch.loss_weight) for batch in batches}) > 2
    assert [compiled(batch) for batch in batches] == [step(batch) for batch in batches]
    assert len(graphs) == 1


def test_a_batch_without_supervised_tokens_has_no_loss_and_no_gradient(settings):
    batch, loss = next(iter(TrainingBatches(settings, 1, 0))), torch.tensor(torch.nan, requires_grad=True)
    batch.loss_weight *= 0
    (weighted := weighted_loss(loss, batch)).backward()
    assert weighted == loss.grad == 0


@pytest.mark.parametrize("options", [{}, {"packing": "full", "seq_length": 250, "pack_window": 8}], ids=str)
def test_the_epochs_whole_length_holds_while_len_counts_down(options):
    with MimoLoader(config(micro_batch_size=2, global_batch_size=4, **options), ONE, source=rows(43, [0])) as loader:
        for _ in range(5):
            whole, epoch = len(loader), loader.epoch
            lengths = [loader.epoch_length for _ in loader if loader.epoch == epoch]
            assert lengths == [whole] * (whole - 1)


def test_what_would_miscount_or_replay_is_refused(settings, tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[], gradient_accumulation_steps=4)
    with pytest.raises(ConfigError, match="set global_batch_size=24"):
        MimoTrainer(None, args, train_dataset=settings)
    with pytest.raises(ConfigError, match="given as a list"):
        MimoTrainer(None, args, train_dataset=[1])
    batches = TrainingBatches(settings, 1, 0)
    with pytest.raises(StateError, match="no loader state"):
        batches.restore(None)
    with pytest.raises(StateError, match=r"seed: saved 1, now 1234\n.*or load only the checkpoint's weights"):
        batches.restore(TrainingBatches(dataclasses.replace(settings, order={"seed": 1}), 1, 0).saved())
    with pytest.raises(StateError, match="has version 2, and this release reads 1"):
        batches.keep_epoch_length({"version": 2})
    with pytest.raises(StateError, match="Set global_batch_size=6"):
        batches.restore(TrainingBatches(dataclasses.replace(settings, global_batch_size=6), 1, 0).saved())
    with pytest.raises(ConfigError, match="got a dict without a loss_weight"):
        weighted_loss(torch.ones(()), dict(next(iter(batches))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_lightning_goes_on_to_its_end_after_it_was_told_to_stop(settings, expected, tmp_path, stop):
    import lightning as pl

    from mimo_loader.trainers.lightning import MimoDataModule

    seen = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.extend(batch.sample_ids)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return pl.Trainer(max_epochs=EPOCHS, accelerator="cpu", enable_checkpointing=False, **quiet, **options)

    first, module = trainer(max_steps=stop), Module()
    first.fit(module, MimoDataModule(settings))
    first.save_checkpoint(tmp_path / "stopped.ckpt")
    trainer().fit(Module(), MimoDataModule(settings), ckpt_path=tmp_path / "stopped.ckpt")
    assert seen == expected[0]

    with pytest.raises(ConfigError, match="overfit_batches"):
        trainer(overfit_batches=2).fit(Module(), MimoDataModule(settings))

    del seen[12 * stop :]
    first.fit_loop.epoch_loop.max_steps = stop + 2
    first.fit(module, MimoDataModule(settings))
    assert seen == expected[0][: 12 * (stop + 2)]


def trainer_for(settings, folder, keywords=(), trl=False, **options):
    kind, bases = TrainingArguments, (MimoTrainer,)
    if trl:
        from trl import SFTConfig, SFTTrainer

        kind, bases = SFTConfig, (MimoTrainer, SFTTrainer)
    args = kind(folder, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **options)
    model = AutoModelForImageTextToText.from_pretrained(settings.processor)
    return type("Own", bases, {})(model, args, train_dataset=settings, **dict(keywords))


WITH_TRL = pytest.param(True, marks=[pytest.mark.slow, pytest.mark.skipif(not has_trl(), reason="needs TRL")])


@pytest.mark.parametrize("trl", [False, WITH_TRL])
def test_smoothed_labels_are_shifted_and_checkpoints_hold_the_processor_in_use(settings, expected, tmp_path, trl):
    options = {"assistant_only_loss": True} if trl else {}
    trainer = trainer_for(settings, tmp_path, trl=trl, max_steps=1, label_smoothing_factor=1e-9, **options)
    assert trainer.train().training_loss == pytest.approx(expected[1][0], abs=2e-4)

    changed = dataclasses.replace(settings, processor_kwargs={"rescale_factor": 0.5})
    trainer_for(changed, tmp_path, trl=trl).save_model(tmp_path / "saved")
    assert AutoProcessor.from_pretrained(tmp_path / "saved").image_processor.rescale_factor == 0.5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("trl", [False, WITH_TRL])
def test_settings_that_the_loader_would_pass_over_are_named(settings, tmp_path, trl):
    refused = {"data_seed": 7, "per_device_train_batch_size": 2, "train_sampling_strategy": "group_by_length"}
    if trl:
        refused |= {"max_length": 16, "packing": True, "chat_template_path": "a.jinja", "completion_only_loss": False}
        refused |= {"dataset_text_field": "a", "pad_to_multiple_of": 8, "pad_token": "a", "truncation_mode": "keep_end"}
    for name, value in refused.items():
        with pytest.raises(ConfigError, match=name):
            trainer_for(settings, tmp_path, trl=trl, **{name: value})
    with pytest.raises(ConfigError, match="processing_class would be saved"):
        trainer_for(settings, tmp_path, {"processing_class": AutoProcessor.from_pretrained(settings.processor)}, trl)
    overruled = {"dataloader_num_workers": 2, "ignore_data_skip": True, "average_tokens_across_devices": False}
    with pytest.warns(UserWarning) as warned:
        trainer = trainer_for(settings, tmp_path, trl=trl, data_seed=settings.order.seed, **overruled)
    assert {str(own.message).partition("=")[0] for own in warned} >= overruled.keys()

    trainer.is_distributed_loading_by_transformers = True
    with pytest.raises(StateError, match="cannot resume a model that from_pretrained has split"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.skipif(not has_trl(), reason="needs TRL")
def test_without_arguments_trls_trainer_has_its_own_defaults(settings, tmp_path, monkeypatch):
    import trl

    monkeypatch.setattr(trl, "SFTConfig", functools.partial(trl.SFTConfig, tmp_path, use_cpu=True, bf16=False))
    model = AutoModelForImageTextToText.from_pretrained(settings.processor)
    trainer = type("Own", (MimoTrainer, trl.SFTTrainer), {})(model, train_dataset=settings)
    assert trainer.args.learning_rate == trl.SFTConfig().learning_rate != TrainingArguments.learning_rate


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_run_goes_on_with_appended_rows_once_they_are_accepted(framework, tmp_path):
    def settings(count):
        dataset = DatasetConfig(path=loading.write_jsonl(tmp_path, rows(count, [0])), holdout=0.15)
        return config(dataset=dataset, processor=saved_model("bytes"), global_batch_size=12)

    (first,) = on_ranks(1, frameworks.run, framework, settings(48), str(tmp_path / "run"), 2)
    grown = settings(70)
    with pytest.raises(Exception, match=r"has grown by 22 rows(.|\n)*MimoDataModule accept_changes=True"):
        on_ranks(1, frameworks.run, framework, grown, str(tmp_path / "run"), 3, True)
    accepting = functools.partial(frameworks.run, accept_changes=True)
    (second,) = on_ranks(1, accepting, framework, grown, str(tmp_path / "run"), 3, True)
    (rest,) = on_ranks(1, frameworks.run, framework, grown, str(tmp_path / "run"), 6, True)
    trained = sorted({*range(70)} - {*loading.ids(read(grown, evaluation=True))})
    assert sorted(loading.flat(first.ids + second.ids + rest.ids)[: len(trained)]) == trained


@pytest.mark.skipif(not has_trl(), reason="needs TRL")
def test_a_trainer_tells_the_balancer_whether_its_ranks_meet(settings, tmp_path):
    import trl

    def told(bases, arguments, **given):
        model = AutoModelForImageTextToText.from_pretrained(settings.processor)
        data = dataclasses.replace(settings, **given)
        args = arguments(tmp_path, use_cpu=True, bf16=False, report_to=[])
        return type("Mine", bases, {})(model, args, train_dataset=data).get_train_dataloader().loader.config.sharded

    assert told((MimoTrainer,), TrainingArguments) is False
    assert told((MimoTrainer,), TrainingArguments, sharded=True) and told((MimoTrainer, trl.SFTTrainer), trl.SFTConfig)
