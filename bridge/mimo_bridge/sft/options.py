"""The recipe's own settings: the `train` section of a config file, and the flags that override it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mimo_loader import ConfigError, Layout, LoaderConfig
from mimo_loader.cli.flags import NUMBER, PATH, Flag
from mimo_loader.config.base import Config, at_least

_ON = {"action": "store_true"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _train_flag(name: str, text: str, parsing: Mapping[str, Any], replaces: str | None = None) -> Flag:
    return Flag(_flag(name), f"train.{name}", text, parsing, replaces)


TRAIN_FLAGS = [
    _train_flag("hf_model", "SmolVLM, Idefics3, Qwen2-VL, Qwen2.5-VL or -Omni; or tiny-omni (a tiny new model)", PATH),
    _train_flag(
        "train_iters", "optimizer steps in all, with those before a resume (40)", NUMBER, "train.train_full_dataset"
    ),
    _train_flag("train_full_dataset", "train for one epoch instead", _ON, "train.train_iters"),
    _train_flag("iterations_to_skip", "pass over these iterations and their batches", {**NUMBER, "nargs": "+"}),
    _train_flag("lr", "AdamW's learning rate (3e-3 for the tiny model, else 2e-5)", {"type": float, "metavar": "X"}),
    _train_flag("freeze_vision", "keep the vision tower fixed; the connector still learns", _ON),
    _train_flag("freeze_llm", "keep the language model fixed", _ON),
    _train_flag("do_validation", "measure the held-out loss before and after training", _ON),
    _train_flag("validation_path", "the held-out data (the holdout, or else the validation split)", PATH),
    _train_flag("eval_interval", "also measure it every N iterations", NUMBER),
    _train_flag("checkpoint_dir", "where to save checkpoints, which resume under any layout", PATH),
    _train_flag("checkpoint_interval", "save every N iterations (only at the end)", NUMBER),
    _train_flag(
        "load_checkpoint",
        "resume from this folder; given alone, from --checkpoint-dir if that holds one",
        {"nargs": "?", "const": True, **PATH},
    ),
    _train_flag(
        "restart_if_changed", "if the data or its order has changed since the checkpoint, start it afresh", _ON
    ),
    _train_flag("output_dir", "where to save the trained --hf-model, for from_pretrained", PATH),
    _train_flag("log_file", "append each iteration's loss and sample ids, as JSON Lines", PATH),
]


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Config):
    hf_model: str | None = None
    train_iters: int | None = at_least(0, None)
    train_full_dataset: bool = False
    iterations_to_skip: tuple[int, ...] = ()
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
        if min(self.iterations_to_skip, default=1) < 1:
            raise ConfigError(f"--iterations-to-skip has {min(self.iterations_to_skip)}, and iterations count from 1.")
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
