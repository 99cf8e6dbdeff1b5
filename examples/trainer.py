"""transformers' Trainer, with a holdout. Run it again to resume, on 1, 2, 3 or 6 ranks.

torchrun --nproc-per-node 2 examples/trainer.py MODEL DATA FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, TrainingArguments

from mimo_loader import DatasetConfig, LoaderConfig
from mimo_loader.trainers.transformers import MimoTrainer

name, path, folder = sys.argv[1:]
config = LoaderConfig(
    dataset=DatasetConfig(path=path, holdout=0.2), processor=name, micro_batch_size=6, global_batch_size=12
)
on_gpu = torch.cuda.device_count() > 0
args = TrainingArguments(
    folder, num_train_epochs=2, logging_steps=1, save_steps=2, eval_strategy="epoch", report_to=[], use_cpu=not on_gpu
)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
trainer = MimoTrainer(model, args, train_dataset=config, eval_dataset=config)
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
