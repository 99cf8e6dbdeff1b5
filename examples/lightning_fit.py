"""Lightning, with a holdout. Run it again to resume, on 1, 2, 3 or 6 ranks.

torchrun --nproc-per-node 2 examples/lightning_fit.py MODEL DATA FOLDER
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric
from transformers import AutoModelForImageTextToText

from mimo_loader import DatasetConfig, LoaderConfig
from mimo_loader.trainers import weighted_loss
from mimo_loader.trainers.lightning import MimoDataModule


class FineTune(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
        self.held_out = MeanMetric()

    def training_step(self, batch):
        return weighted_loss(self.model(**batch).loss, batch)

    def validation_step(self, batch):
        self.held_out.update(weighted_loss(self.model(**batch).loss, batch), batch.num_supervised_tokens)
        self.log("val_loss", self.held_out, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


name, path, folder = sys.argv[1:]
config = LoaderConfig(
    dataset=DatasetConfig(path=path, holdout=0.2), processor=name, micro_batch_size=6, global_batch_size=12
)
saving = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
trainer = lightning.Trainer(max_epochs=2, devices=ranks, callbacks=[saving], default_root_dir=folder)
trainer.fit(FineTune(name), MimoDataModule(config, validation=config), ckpt_path="last")
if trainer.is_global_zero and "val_loss" in trainer.callback_metrics:
    print(f"{trainer.global_step} steps, held-out loss {trainer.callback_metrics['val_loss']:.4f}")
