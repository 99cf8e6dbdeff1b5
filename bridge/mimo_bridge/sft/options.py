"""The recipe's own settings: the `train` section of a config file, and the flags that override it."""

from dataclasses import dataclass
from typing import Any, Literal

from mimo_loader import ConfigError, Layout, LoaderConfig
from mimo_loader.cli.flags import RunLength, flag_name, flags_of
from mimo_loader.config.base import flag


class TrainOptions(RunLength):
    hf_model: str | None = flag(
        None, "a Qwen, Gemma 3, LLaVA or SmolVLM model to fine-tune, or tiny-omni (a tiny new model)"
    )
    iterations_to_skip: tuple[int, ...] = flag((), "pass over these iterations and their batches")
    try_heaviest_batch: bool = flag(False, "first run each module's heaviest micro-batch, to see that memory suffices")
    lr: float | None = flag(None, "AdamW's learning rate (3e-3 for the tiny model, else 2e-5)", ge=0)
    lr_warmup_iters: int = flag(0, "the iterations over which the learning rate rises from 0", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine"] = flag("constant", "how the learning rate falls after that")
    lr_decay_iters: int | None = flag(None, "the iteration after which the decay ends (the last)", ge=1)
    min_lr: float = flag(0.0, "the learning rate at the end of the decay", ge=0)
    weight_decay: float = flag(0.0, "AdamW's weight decay, on all but biases and norms", ge=0)
    clip_grad: float = flag(0.0, "the largest norm of all modules' gradients together; 0 is no limit", ge=0)
    moe_aux_loss_coeff: float | None = flag(
        None, "the weight of the loss that balances experts (the model's own)", ge=0
    )
    dpo_beta: float | None = flag(None, "with --objective preference, how firmly the reference holds the model (0.1)")
    bf16: bool = flag(False, "compute in bfloat16, and export in it")
    recompute_granularity: Literal["full"] | None = flag(None, "activation checkpointing: keep only each layer's input")
    lora: bool = flag(False, "train LoRA adapters, and merge them into the export")
    lora_dim: int | None = flag(None, "LoRA's rank (32)", ge=1)
    lora_alpha: float | None = flag(None, "LoRA's alpha (32)", ge=0)
    freeze_vision: bool = flag(False, "keep the vision and audio towers fixed; the connectors still learn")
    freeze_llm: bool = flag(False, "keep the language model fixed")
    do_validation: bool = flag(False, "measure the held-out loss before and after training")
    validation_path: str | None = flag(
        None, "the held-out data (the holdout, or else the validation split)", secrets=True
    )
    eval_interval: int | None = flag(None, "also measure the held-out loss every N iterations", ge=1)
    checkpoint_dir: str | None = flag(None, "where to save checkpoints, which resume under any layout")
    checkpoint_interval: int | None = flag(None, "save every N iterations (only at the end)", ge=1)
    most_recent_k: int | None = flag(None, "keep only the last N checkpoints (all)", ge=1)
    load_checkpoint: str | bool = flag(
        False,
        "resume from a run's folder or its iter_ folder; alone, from --checkpoint-dir if that holds one",
    )
    accept_changes: bool = flag(False, "if the data has changed since the checkpoint, go on with it")
    restart_if_changed: bool = flag(False, "if the data or its order has changed since the checkpoint, start it afresh")
    output_dir: str | None = flag(None, "where to save the trained --hf-model, for from_pretrained")
    log_file: str | None = flag(None, "append each iteration's loss, rate, gradient norm and sample ids, as JSON Lines")
    tensorboard_dir: str | None = flag(None, "where to log losses, rates and the loader's stats")

    @property
    def peak_lr(self) -> float:
        return (2e-5 if self.hf_model else 3e-3) if self.lr is None else self.lr

    @property
    def beta(self) -> float:
        return self.dpo_beta or 0.1

    @property
    def adapter_sizes(self) -> tuple[int, float]:
        """LoRA's rank and alpha. The defaults are Megatron-Bridge's."""
        return self.lora_dim or 32, 32 if self.lora_alpha is None else self.lora_alpha

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Those that each launch takes from its own flags."""
        schedule = ("lr_warmup_iters", "lr_decay_style", "lr_decay_iters", "min_lr")
        names = (*schedule, "weight_decay", "clip_grad", "moe_aux_loss_coeff", "freeze_vision", "freeze_llm")
        return {"lr": self.peak_lr, "dpo_beta": self.beta, **{name: getattr(self, name) for name in names}}

    @property
    def resumed_folder(self) -> str | None:
        return self.checkpoint_dir if self.load_checkpoint is True else self.load_checkpoint or None

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.iterations_to_skip, default=1) < 1:
            raise ConfigError(f"--iterations-to-skip has {min(self.iterations_to_skip)}, and iterations count from 1.")
        if self.lr_decay_style == "constant" and (self.min_lr or self.lr_decay_iters):
            raise ConfigError("--min-lr and --lr-decay-iters shape a decay; pass --lr-decay-style linear or cosine.")
        if self.min_lr > self.peak_lr:
            raise ConfigError(f"--min-lr {self.min_lr:g} is above the rate of {self.peak_lr:g}; lower it.")
        if self.dpo_beta is not None and not self.dpo_beta > 0:
            raise ConfigError(f"--dpo-beta is {self.dpo_beta:g}, and must be above 0; 0.1 is usual.")
        needs = {
            "most_recent_k": "checkpoint_dir",
            "lora": "hf_model",
            "moe_aux_loss_coeff": "hf_model",
            "lora_dim": "lora",
            "lora_alpha": "lora",
            "checkpoint_interval": "checkpoint_dir",
            "eval_interval": "do_validation",
            "validation_path": "do_validation",
            "output_dir": "hf_model",
            **({"load_checkpoint": "checkpoint_dir"} if self.load_checkpoint is True else {}),
        }
        for name, other in needs.items():
            if getattr(self, name) and not getattr(self, other):
                raise ConfigError(f"{flag_name(name)} has no effect without {flag_name(other)}; pass that too.")


TRAIN_FLAGS = flags_of(TrainOptions, "train.")


@dataclass(frozen=True)
class Run:
    config: LoaderConfig
    layout: Layout
    options: TrainOptions
