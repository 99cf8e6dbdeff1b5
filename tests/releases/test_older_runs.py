"""A run that an earlier release began keeps its epochs, and goes on truncating, in evaluation too."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, TrainingArguments

from mimo_loader import DataError, StateError
from mimo_loader.loader.saved_states import write_state
from mimo_loader.trainers.batches import CHECKPOINT_KEY
from mimo_loader.trainers.transformers import MimoTrainer
from support import loading
from support.loading import ONE, config
from support.models import saved_model
from support.ranks import needs_megatron, sft

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASE = json.loads((FIXTURES / "trainers_v1.json").read_text())
SAVED = CASE["saved"] | {"epoch_steps": 3}  # today's epochs have 2 steps, as when a dataset is at weight 0
SIZES = {"micro_batch_size": 3, "global_batch_size": 6, "seq_length": 200}


@pytest.fixture
def data(tmp_path):
    """The run's config, and one with a held-out row that is too long."""
    long = loading.write_jsonl(tmp_path, [{"question": "Q", "answer": "a" * 300}])
    return config(FIXTURES / "b.jsonl", **SIZES), config(long, **SIZES)


def test_under_trainer(data, tmp_path):
    def trainer(**options):
        args = TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], disable_tqdm=True, **options)
        model = AutoModelForImageTextToText.from_pretrained(saved_model("bytes"))
        return MimoTrainer(model, args, train_dataset=data[0], eval_dataset=data[1])

    (first := trainer(max_steps=2)).train()
    with pytest.raises(DataError, match="overlong"):
        first.evaluate()
    path = tmp_path / "run" / "checkpoint-2" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"][CHECKPOINT_KEY] = SAVED
    path.write_text(json.dumps(state))

    (resumed := trainer(num_train_epochs=2, save_strategy="no")).train(resume_from_checkpoint=True)
    assert (resumed.state.global_step, resumed.loader.consumed_samples) == (6, 36)
    assert resumed.evaluate()["eval_loss"] > 0


@pytest.mark.filterwarnings("ignore")
def test_under_lightning(data, tmp_path, monkeypatch):
    import lightning as pl

    from mimo_loader.trainers.lightning import MimoDataModule

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def validation_step(self, batch):
            self.held_out = batch.num_tokens

        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return pl.Trainer(max_epochs=2, accelerator="cpu", enable_checkpointing=False, **quiet, **options)

    path, module = tmp_path / "stopped.ckpt", Module()
    (first := trainer(max_steps=1)).fit(Module(), MimoDataModule(data[0]))
    first.save_checkpoint(path)
    torch.save(torch.load(path) | {CHECKPOINT_KEY: SAVED}, path)
    (resumed := trainer()).fit(module, MimoDataModule(*data), ckpt_path=path)
    assert (module.planned, resumed.global_step, module.held_out) == (6, 6, 200)

    monkeypatch.setattr(pl.pytorch.strategies.Strategy, "restore_checkpoint_after_setup", True)  # as under FSDP
    with pytest.raises(StateError, match=r"epochs had 3 steps.*planned with 2.*max_steps"):
        trainer().fit(Module(), MimoDataModule(*data), ckpt_path=path)


def test_under_bridge(data, tmp_path):
    from mimo_bridge.adapter import BRIDGE, open_training, open_validation

    write_state(tmp_path / "mimo_loader", 2, SAVED["state"])
    checkpoint = SimpleNamespace(save=None, load=str(tmp_path), save_interval=None)
    training = open_training(BRIDGE, data[0], ONE, checkpoint, 2, 12)
    held_out = open_validation(training.loader, data[1], 0, data[1].micro_batch_size)
    assert next(held_out).num_tokens == 200


@needs_megatron
@pytest.mark.slow
def test_under_the_recipe(data, tmp_path):
    flags = "--component images=dp=1 --component language=dp=1 --micro-batch-size 3 --global-batch-size 6"
    flags += f" --seq-length 200 --num-workers 0 --dataset-path {FIXTURES}/b.jsonl --checkpoint-dir {tmp_path}/run"
    sft(f"{flags} --train-iters 2")
    write_state(tmp_path / "run", 2, SAVED["state"])
    flags += f" --load-checkpoint --do-validation --validation-path {data[1].dataset.path}"
    assert len(sft(f"{flags} --train-iters 3", "validation_loss")) == 2


def test_the_refusal_of_a_state_with_the_old_holdout_names_the_setting_that_continues_it():
    case = json.loads((FIXTURES / "states_v2_more.json").read_text())["holdout"]
    own = {"path": FIXTURES / "b.jsonl", "holdout": 0.3}
    with pytest.raises(StateError, match="set holdout_by='row_number'"):
        loading.read(config(dataset=own), state=case["state"])
    batches = loading.read(config(dataset={**own, "holdout_by": "row_number"}), count=4, state=case["state"])
    assert loading.ids(batches) == case["next_ids"]


def test_a_balanced_global_batch_that_began_in_the_streams_own_order_is_finished():
    case = json.loads((FIXTURES / "states_v2_more.json").read_text())["in turn"]
    settings = config(FIXTURES / "b.jsonl", micro_batch_size=2, global_batch_size=4, balance=True)
    with pytest.warns(UserWarning, match="earlier release"):
        found = loading.flat(loading.joined(settings, loading.layout(2, 1), 7, state=case["state"]))
    assert found[:2] == case["next_ids"][:2]  # the rest of that batch
    for start in range(2, 14, 4):
        assert sorted(found[start : start + 4]) == sorted(case["next_ids"][start : start + 4])
