"""Judges a trainer's settings and its model, for what the loader cannot honour or would pass over in silence."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..config import LoaderConfig
from ..errors import ConfigError
from ..models.checks import check_loaded_model
from ..models.processor import load_processor
from .batches import check_config
from .trl import is_dpo, trl_bases

# The trainers' arguments that the loader cannot honour, and what to do instead.
_REFUSED = {
    "chat_template_path": "give the LoaderConfig a processor that has this template",
    "data_seed": "set the LoaderConfig's order.seed",
    "dataset_text_field": "name that column in the dataset's columns",
    "eval_packing": "set the LoaderConfig's packing",
    "max_length": "set the LoaderConfig's seq_length",
    "packing": "set the LoaderConfig's packing",
    "pad_to_multiple_of": "for rows of one length, set the LoaderConfig's pad_to_seq_length",
    "pad_token": "set the pad token in the LoaderConfig's processor",
    "padding_free": "unless the rows are preference pairs, set the LoaderConfig's packing",
    "per_device_train_batch_size": "set the LoaderConfig's micro_batch_size",
    "precompute_ref_log_probs": "let the reference run in each step; with PEFT it needs no second model",
    "train_sampling_strategy": "set the LoaderConfig's order, or balance=True to even out lengths",
    "truncation_mode": "let the LoaderConfig's seq_length and its dataset's overlong decide what is cut",
}
# These get only a warning, since the run is right without them.
_OVERRULED = {
    "average_tokens_across_devices": "take the loss as the mean over the whole global batch",
    "dataloader_num_workers": "set the LoaderConfig's workers.num_workers",
    "ignore_data_skip": "let a resume seek, which takes no time",
    "per_device_eval_batch_size": "set the LoaderConfig's micro_batch_size",
}


def check_objective(trainer: object, config: LoaderConfig) -> None:
    check_config(config)
    if is_dpo(trainer) and config.objective != "preference":
        raise ConfigError(
            f"DPOTrainer takes pairs, but the LoaderConfig has objective={config.objective!r}; set "
            "objective='preference', or use MimoTrainer alone."
        )
    packages = {own.__module__.partition(".")[0] for own in type(trainer).__mro__ if "compute_loss" in vars(own)}
    if config.objective == "preference" and not is_dpo(trainer) and packages <= {"mimo_loader", "transformers", "trl"}:
        raise ConfigError(
            f"objective='preference' serves pairs without labels, and {type(trainer).__name__} has no loss for them; "
            "use `class Mine(MimoTrainer, trl.DPOTrainer)`, or put a class with your own compute_loss in its place."
        )


def check_arguments(args: Any, options: dict[str, Any], config: LoaderConfig | None, dp: int) -> None:
    """`options` are the constructor's other keywords."""
    processor = options.get("processing_class")
    refusals = {
        "data_collator is given, but the loader collates; leave it out": options.get("data_collator"),
        "formatting_func is given, but the loader reads the rows; pass a function as the dataset's schema": (
            options.get("formatting_func")
        ),
        "processing_class would be saved, but not trained with; give it as the LoaderConfig's processor": (
            processor is not None and config and processor is not config.processor
        ),
        "completion_only_loss is False, but the loader supervises only the answers; leave it out": (
            getattr(args, "completion_only_loss", None) is False
        ),
        "one process has several GPUs; launch one for each with torchrun": args.n_gpu > 1,
        "auto_find_batch_size is on, but the LoaderConfig gives the sizes; turn it off": args.auto_find_batch_size,
        "filler can be told from rows only in joined batches; set batch_eval_metrics=False and "
        "eval_do_concat_batches=True": args.batch_eval_metrics or not args.eval_do_concat_batches,
    }
    if found := [reason for reason, holds in refusals.items() if holds]:
        raise ConfigError(f"MimoTrainer cannot run: {found[0]}.")
    if config is None:
        return
    agreeing = {
        "average_tokens_across_devices": not options.get("compute_loss_func"),  # with which Trainer honours it
        "data_seed": config.order.seed,
        "dataloader_num_workers": config.workers.num_workers,
        "max_length": config.seq_length,
        "per_device_eval_batch_size": config.micro_batch_size // dp,
        "per_device_train_batch_size": config.micro_batch_size // dp,
        "train_sampling_strategy": "sequential" if config.order.dataloader_type == "single" else None,
    }
    for field in dataclasses.fields(args):
        name, advice = field.name, _REFUSED.get(field.name) or _OVERRULED.get(field.name)
        if advice and (value := getattr(args, name)) not in (field.default, None, agreeing.get(name)):
            message = f"{name}={value!r} has no effect on the loader. Leave it out, and {advice}."
            if name in _REFUSED:
                raise ConfigError(message)
            warnings.warn(message, stacklevel=4)


def set_batch_sizes(args: Any, per_device: int, accumulation: int) -> None:
    """DeepSpeed's "auto" keys were filled in when `args` was made, so its config is read again."""
    args.per_device_train_batch_size, args.gradient_accumulation_steps = per_device, accumulation
    if args.deepspeed:
        from accelerate.utils import DeepSpeedPlugin
        from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

        args.hf_deepspeed_config = engine = HfTrainerDeepSpeedConfig(args.deepspeed)
        engine.config.setdefault("gradient_accumulation_steps", "auto")  # Accelerate would make it 1
        engine.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=engine)


def tp_size_of(trainer: object, module: object, args: Any) -> int:
    """That of a model which `from_pretrained` has split. Its TP peers must be neighbours."""
    model = pretrained_in(module)
    tp = getattr(model, "tp_size", None) or 1
    if tp == 1:
        return 1
    mesh, first = getattr(model, "_device_mesh", None), args.process_index // tp * tp
    peers = mesh and dist.get_process_group_ranks(mesh.get_group("tp" if mesh.ndim > 1 else 0))
    refusals = {
        f"its TP peers are the ranks {peers}, and not neighbours; make tp the last dimension of its mesh": (
            peers != list(range(first, first + tp))
        ),
        "TRL's trainers are served only with data parallelism; use FSDP or ZeRO, or MimoTrainer alone": trl_bases(
            trainer
        ),
        "eval_use_gather_object would give each row once for every TP peer; turn it off": args.eval_use_gather_object,
    }
    if found := [reason for reason, holds in refusals.items() if holds]:
        raise ConfigError(f"The model is loaded with tp_size={tp}, but {found[0]}.")
    return tp


def check_model(
    module: torch.nn.Module,
    configs: Iterable[LoaderConfig],
    deepspeed: Mapping[str, Any],
    tp: int,
    parallelism: Any = None,
) -> None:
    """`deepspeed` is its JSON config, or empty. `tp` ranks get the same batch. `parallelism` is Accelerate's."""
    model = pretrained_in(module)
    loaded = getattr(getattr(model, "config", None), "distributed_config", None)
    # Each setting's size, and the size that is served.
    sizes = {
        "The model is loaded with tp_size": (getattr(model, "tp_size", None), tp),
        "The model is loaded with pp_size": (getattr(loaded, "pp_size", None), 1),
        "DeepSpeed has autotp_size": (deepspeed.get("tensor_parallel", {}).get("autotp_size"), 1),
        "DeepSpeed has sequence_parallel_size": (deepspeed.get("sequence_parallel_size"), 1),
        "Accelerate's parallelism_config has tp_size x cp_size x sp_size": (
            parallelism and parallelism.non_data_parallel_size,
            tp,
        ),
    }
    for setting, (size, served) in sizes.items():
        if size and size not in (1, served):
            raise ConfigError(
                f"{setting}={size}, so several ranks need the same samples, and each would get its own. Use DDP, FSDP "
                "or ZeRO. For tensor parallelism, give MimoTrainer a model that from_pretrained has split, or use "
                "Lightning's ModelParallelStrategy. For any other kind, use MimoLoader in a loop of your own."
            )
    for config in configs:
        if model is not None and config.packing != "none":
            check_loaded_model(config, load_processor(config), model.config, getattr(model, "use_kernels", False))


def pretrained_in(module: object) -> PreTrainedModel | None:
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    return next((own for own in parts if isinstance(own, PreTrainedModel)), None)


def is_sharded(module: torch.nn.Module, deepspeed: Mapping[str, Any]) -> bool:
    """By ZeRO-3, or already by FSDP2. A trainer knows whether it will apply FSDP itself."""
    is_zero3 = deepspeed.get("zero_optimization", {}).get("stage") == 3
    return is_zero3 or any(isinstance(own, FSDPModule) for own in module.modules())
