"""The recipe's own settings: the `train` section of a config file, and the flags that override it."""

import argparse
import dataclasses
from dataclasses import dataclass
from typing import Any

from mimo_loader import ConfigError, Layout, LoaderConfig
from mimo_loader.config.base import Config, at_least

_HELP = {
    "hf_model": "a pretrained SmolVLM, Idefics3, Qwen2-VL or Qwen2.5-VL (a tiny new model)",
    "train_iters": "optimizer steps in all, with those before a resume (40)",
    "train_full_dataset": "train for one epoch instead",
    "lr": "AdamW's learning rate (3e-3 for the tiny model, else 2e-5)",
    "freeze_vision": "keep the vision tower fixed; the connector still learns",
    "freeze_llm": "keep the language model fixed",
    "do_validation": "measure the held-out loss before and after training",
    "validation_path": "the held-out data (the dataset's validation split)",
    "eval_interval": "also measure it every N iterations",
    "checkpoint_dir": "where to save checkpoints, which resume under any layout",
    "checkpoint_interval": "save every N iterations (only at the end)",
    "load_checkpoint": "resume from this folder; given alone, from --checkpoint-dir if that holds one",
    "restart_if_changed": "if the data or its order has changed since the checkpoint, start it afresh",
    "output_dir": "where to save the trained --hf-model, for from_pretrained",
    "log_file": "append each iteration's loss and sample ids, as JSON Lines",
}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Config):
    hf_model: str | None = None
    train_iters: int | None = at_least(0, None)
    train_full_dataset: bool = False
    lr: float | None = at_least(0, None)
    freeze_vision: bool = False
    freeze_llm: bool = False
    do_validation: bool = False
    validation_path: str | None = None
    eval_interval: int | None = at_least(1, None)
    checkpoint_dir: str | None = None
    checkpoint_interval: int | None = at_least(1, None)
    load_checkpoint: str | bool = False
    restart_if_changed: bool = False
    output_dir: str | None = None
    log_file: str | None = None

    def _validate(self) -> None:
        if self.train_full_dataset and self.train_iters is not None:
            raise ConfigError("--train-full-dataset and --train-iters both set the run's length; keep one.")
        needs = {
            "checkpoint_interval": "checkpoint_dir",
            "eval_interval": "do_validation",
            "validation_path": "do_validation",
            "output_dir": "hf_model",
            **({"load_checkpoint": "checkpoint_dir"} if self.load_checkpoint is True else {}),
        }
        for name, other in needs.items():
            if getattr(self, name) and not getattr(self, other):
                raise ConfigError(f"{_flag(name)} has no effect without {_flag(other)}; pass that too.")


@dataclass(frozen=True)
class Run:
    config: LoaderConfig
    layout: Layout
    options: TrainOptions


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training (defaults in brackets)")
    kinds: dict[Any, dict[str, Any]] = {
        bool: {"action": "store_true"},
        int | None: {"type": int, "metavar": "N"},
        float | None: {"type": float, "metavar": "X"},
        str | None: {"metavar": "PATH"},
        str | bool: {"nargs": "?", "const": True, "metavar": "PATH"},
    }
    for field in dataclasses.fields(TrainOptions):
        group.add_argument(_flag(field.name), default=None, help=_HELP[field.name], **kinds[field.type])


def read_train_options(args: argparse.Namespace, section: dict[str, Any]) -> TrainOptions:
    given = {name: value for name in _HELP if (value := getattr(args, name)) is not None}
    length = {"train_iters", "train_full_dataset"}
    replaced = length if length & given.keys() else set()
    return TrainOptions.from_dict({**{k: v for k, v in section.items() if k not in replaced}, **given})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
