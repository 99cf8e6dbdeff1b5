"""Runs transformers' Trainer, TRL's and Lightning's on one rank, and notes what each step held."""

import contextlib
import importlib.util
import io
import os
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText, TrainerCallback, TrainingArguments

from mimo_loader.trainers import weighted_loss

EPOCHS, RATE = 3, 0.05


class Outcome(NamedTuple):
    ids: list  # of each micro-batch on this rank
    steps: list  # each one's number, epoch and rate
    losses: list
    held_out: float | None
    weights: torch.Tensor


class Stopped(Exception):
    pass


def has_trl():
    from packaging.version import Version
    from transformers import __version__

    return importlib.util.find_spec("trl") and Version(__version__) >= Version("5.15")


def as_under_torchrun(rank):
    """The rank has joined its group already."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", HF_HUB_DISABLE_TELEMETRY="1", CUDA_VISIBLE_DEVICES="")


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def run(rank, framework, *arguments, **options):
    as_under_torchrun(rank)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        return (lightning if framework == "lightning" else trainer)(framework, *arguments, **options)


def trainer(framework, config, folder, stop=None, resume=False, **given):
    from mimo_loader.trainers.transformers import MimoTrainer

    ids, steps, kind, base = [], [], TrainingArguments, ()
    if framework == "trl":
        from trl import SFTConfig, SFTTrainer

        kind, base = SFTConfig, (SFTTrainer,)

    class Watching(MimoTrainer, *base):
        def compute_loss(self, model, inputs, *arguments, **options):
            ids.extend([inputs.sample_ids] if model.training else [])
            return super().compute_loss(model, inputs, *arguments, **options)

    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **_):
            steps.append((state.global_step, round(state.epoch, 6), round(lr_scheduler.get_last_lr()[0], 9)))
            control.should_training_stop |= state.global_step == stop

    options = {"num_train_epochs": EPOCHS, "learning_rate": RATE, "optim": "sgd", "max_grad_norm": 0, "bf16": False}
    args = kind(folder, **options, logging_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    model = AutoModelForImageTextToText.from_pretrained(config.processor)
    own = Watching(model, args, train_dataset=config, eval_dataset=config, callbacks=[Stopping()], **given)
    own.train(resume_from_checkpoint=resume)
    losses = [record["loss"] for record in own.state.log_history if "loss" in record]
    return Outcome(ids, steps, losses[len(losses) - len(steps) :], own.evaluate()["eval_loss"], flat(model))


def lightning(framework, config, folder, stop=None, resume=False, saving=None, **given):
    """`stop` counts steps, and a fraction ends the run inside one."""
    import lightning as pl
    from torchmetrics import MeanMetric

    from mimo_loader.trainers.lightning import MimoDataModule

    ids, steps, parts = [], [], []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForImageTextToText.from_pretrained(config.processor).train()
            self.held_out = MeanMetric()
            for name, weight in self.named_parameters():  # Omni never uses this one, and DDP would wait for it
                weight.requires_grad_("audio_bos_eos_token" not in name)

        def training_step(self, batch, number):
            each = self.trainer.accumulate_grad_batches
            if stop and self.global_step + number % each / each >= stop:
                raise Stopped
            ids.append(batch.sample_ids)
            loss = weighted_loss(self.model(**batch).loss, batch)
            parts.append(loss.detach().clone())
            dist.all_reduce(parts[-1])
            if (number + 1) % each == 0:
                epoch = self.current_epoch + (number + 1) / self.trainer.num_training_batches
                steps.append((self.global_step + 1, round(epoch, 6), round(self.lr_schedulers().get_last_lr()[0], 9)))
            return loss

        def validation_step(self, batch):
            self.held_out.update(weighted_loss(self.model(**batch).loss, batch), batch.num_supervised_tokens)
            self.log("val_loss", self.held_out, batch_size=1)

        def configure_optimizers(self):
            optimizer, total = torch.optim.SGD(self.parameters(), RATE), self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / total)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    kinds = {
        None: pl.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True),
        "epochs": pl.pytorch.callbacks.ModelCheckpoint(folder, save_last=True),
        "on exception": pl.pytorch.callbacks.OnExceptionCheckpoint(folder, "last"),
    }
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    ranks, module = dist.get_world_size(), Module()
    own = pl.Trainer(max_epochs=EPOCHS, accelerator="cpu", devices=ranks, callbacks=[kinds[saving]], **quiet)
    with contextlib.suppress(Stopped):
        own.fit(module, MimoDataModule(config, config, **given), ckpt_path=f"{folder}/last.ckpt" if resume else None)
    each = own.accumulate_grad_batches
    losses = [sum(parts[at : at + each]).item() / (each * ranks) for at in range(0, len(steps) * each, each)]
    held_out = own.callback_metrics.get("val_loss")
    return Outcome(ids[: len(steps) * each], steps, losses, held_out and held_out.item(), flat(module))
