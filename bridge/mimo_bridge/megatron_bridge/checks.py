"""Compares Megatron-Bridge's config with the loader's, so that a mismatch stops a job before its first step."""

from typing import Any

from mimo_loader import ConfigError, LoaderConfig
from mimo_loader.models.processor import Processor, load_processor

from ..adapter import BRIDGE
from ..checks import check_batch_sizes, check_mtp, check_not_colocated, check_per_token_loss, check_shapes
from ..encoders import EncoderInput, encoder_inputs
from ..run import Run

# What a vision encoder's config calls each size, and what the processor calls it.
_PATCH_SIZES = {
    "patch_size": "patch_size",
    "spatial_merge_size": "merge_size",
    "temporal_patch_size": "temporal_patch_size",
}


def check_config(cfg: Any, run: Run) -> None:
    """For the MIMO loop."""
    check_not_colocated(BRIDGE, run.layout)
    for config in run.configs:
        for module, ours in encoder_inputs(config, run.layout).items():
            _check_encoder(cfg.model, load_processor(config), module, ours)
    if getattr(cfg.dataset, "enable_in_batch_packing", False):
        raise ConfigError(
            "cfg.dataset.enable_in_batch_packing is on, so Bridge would pack batches that the loader has laid "
            "out; turn it off, and set the loader's packing='in_batch'."
        )
    check_batch_sizes(BRIDGE, cfg.train, run.config)
    if run.validation is not None:
        check_evaluation(cfg, run.validation)
    language = cfg.model.language_model_spec.params["config"]
    check_mtp(run, language)
    run.fixed_shape = check_shapes(run, language, None)
    for model in (language, cfg.model.standard_provider):
        check_per_token_loss(model, "Set it to True in the model's config, before the MIMO provider is made.")
    distributed = cfg.optimizer.use_distributed_optimizer or cfg.ddp.use_distributed_optimizer
    if not (distributed or cfg.optimizer.bf16 or cfg.optimizer.fp16):
        raise ConfigError(
            "In float32 without the distributed optimizer, Bridge's MIMO step keeps the gradients of earlier "
            "steps. Set cfg.optimizer.use_distributed_optimizer=True."
        )


def check_evaluation(cfg: Any, validation: LoaderConfig, dp: int = 1) -> None:
    """Bridge must really evaluate, on whole micro-batches of the loader's size. Its own size is for 1 of `dp` ranks."""
    if getattr(cfg.dataset, "dataloader_type", None) == "batch":
        raise ConfigError(
            "cfg.dataset.dataloader_type is 'batch', so Bridge's evaluation would take each micro-batch for a "
            "whole global batch; set it to 'cyclic'. The order is the loader's either way."
        )
    settings = cfg.validation
    if not (settings.eval_interval or cfg.train.eval_interval) or not settings.eval_iters:
        raise ConfigError(
            f"A validation config is given, but cfg.validation has eval_interval={settings.eval_interval} and "
            f"eval_iters={settings.eval_iters}, so Bridge would not evaluate; set both."
        )
    micro = dp * (settings.eval_micro_batch_size or cfg.train.micro_batch_size)
    whole = settings.eval_global_batch_size or cfg.train.global_batch_size
    if micro != validation.micro_batch_size or whole % micro:
        raise ConfigError(
            f"Bridge would evaluate {whole} samples at a time in micro-batches of {micro}, and the validation "
            f"config's micro_batch_size is {validation.micro_batch_size}; set cfg.validation.eval_micro_batch_size "
            f"to that{f' over {dp} DP ranks' if dp > 1 else ''}, and eval_global_batch_size to a multiple of it."
        )


def _check_encoder(provider: Any, processor: Processor, module: str, ours: EncoderInput) -> None:
    modality = ours.modalities[0]
    if module not in provider.modality_submodules_spec:
        raise ConfigError(
            f"The loader sends {modality} to the module {module!r}, and the model's encoders are "
            f"{list(provider.modality_submodules_spec)}; give that name to the one that takes them."
        )
    if (theirs := provider.special_token_ids.get(module)) != ours.placeholder:
        raise ConfigError(
            f"cfg.model.special_token_ids[{module!r}] is {theirs}, and the processor {processor.name} marks "
            f"{modality} with token {ours.placeholder}. Name the model's own processor, or set that id to "
            f"{ours.placeholder}."
        )
    encoders = (provider.modality_submodules_spec[module].submodules or {}).get("encoders", {})
    if encoders and list(encoders) != [ours.key]:
        raise ConfigError(
            f"The loader puts {modality} under the encoder key {ours.key!r}, and the module {module!r} has the "
            f"encoders {list(encoders)}. Give it one encoder, and set the loader's encoder_key to that one's name."
        )
    for spec in encoders.values():
        check_patches(spec.params or {}, processor.family.adapters[modality].settings() or {}, processor.name)


def check_patches(encoder_params: dict[str, Any], settings: dict[str, Any], name: str) -> None:
    encoder_config = encoder_params.get("transformer_config") or encoder_params.get("config")
    for their_name, our_name in _PATCH_SIZES.items():
        theirs = encoder_params.get(their_name, getattr(encoder_config, their_name, None))
        ours = settings.get(our_name)
        if isinstance(theirs, int) and isinstance(ours, int) and theirs != ours:
            raise ConfigError(
                f"The encoder has {their_name}={theirs}, and the processor {name} has "
                f"{our_name}={ours}, so its pixels would not fit. Name the model's own processor."
            )
