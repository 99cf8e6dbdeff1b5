"""What an ordinary Bridge config must be for the loader's batches. All of it is checked before the model is built."""

import functools
from collections.abc import Callable
from typing import Any

from mimo_loader import ConfigError, LoaderConfig
from mimo_loader.layout import LANGUAGE
from mimo_loader.models.processor import Processor, load_processor

from ..adapter import BRIDGE
from ..checks import check_batch_sizes, check_per_token_loss, check_shapes, check_towers
from ..run import Run
from .checks import check_evaluation, check_patches

_PACKS = "Bridge would pack batches that the loader has laid out; set the loader's packing instead"
_SHARES = "the loader does not know which samples each rank would take"
# Settings that must be off, and why.
_REFUSED = {
    "dataset.enable_in_batch_packing": _PACKS,
    "dataset.enable_offline_packing": _PACKS,
    "dataset.enable_global_batch_packing": _PACKS,
    "dataset.packing_buffer_size": _PACKS,
    "model.sequence_packing_scheduler": _PACKS,
    "model.dynamic_context_parallel": _SHARES,
    "model.dist_train.use_dist_train": _SHARES,
    "dist.eval_context_parallel_size": _SHARES,
    "model.vision_cuda_graph_impl": "it needs media of one shape",
    "model.overlap_moe_expert_parallel_comm": "vlm_step would give the model neither media nor the bounds of packs",
    "train.num_epochs": "Bridge does not know the data; set train_iters=probe_horizon(config, epochs).iterations",
    "inprocess_restart.enabled": "the loader's workers and guard would not be restarted",
}
_TOKEN_NAMES = {"images": "image_token_id", "video": "video_token_id"}


def check_given(cfg: Any, forward_step: Callable[..., Any]) -> None:
    """Before Bridge reads the config, and while that has the user's own dataset."""
    while isinstance(forward_step, functools.partial):
        forward_step = forward_step.func
    home = getattr(forward_step, "__module__", None) or ""
    if home.startswith("megatron.bridge.") and home != "megatron.bridge.training.vlm_step":
        raise ConfigError(
            f"The forward step is from {home}, which reads other batches than the loader's; use forward_step from "
            "megatron.bridge.training.vlm_step."
        )
    _check_off(cfg)
    stages, experts = cfg.model.pipeline_model_parallel_size, cfg.model.expert_model_parallel_size
    if max(stages, experts) > 1 and not cfg.model.variable_seq_lengths:
        raise ConfigError(
            f"With pp={stages} and ep={experts}, ranks would expect batches of one shape from each other, and the "
            "loader's differ; set cfg.model.variable_seq_lengths=True."
        )


def check_resolved(cfg: Any, run: Run) -> None:
    """Once Bridge has filled in its defaults."""
    from megatron.bridge.training.gtp import is_gtp_remat_active

    model, sizes = cfg.model, run.layout.modules[LANGUAGE]
    _check_off(cfg)
    if is_gtp_remat_active(model):
        raise ConfigError(f"cfg.model has GTP weight sharding, under which {_SHARES}; turn it off.")
    check_batch_sizes(BRIDGE, cfg.train, run.config, sizes.dp)
    check_per_token_loss(model, "Set cfg.model.calculate_per_token_loss=True.")
    if sizes.pp == 2 and (model.virtual_pipeline_model_parallel_size or 1) > 1 and not model.overlap_p2p_comm:
        raise ConfigError(
            "In a virtual pipeline on pp=2, Megatron's two ranks would take each other's activations for gradients. "
            "Set cfg.model.overlap_p2p_comm=True and batch_p2p_comm=False, or use more stages."
        )
    is_frozen = all(getattr(model, name, False) for name in ("freeze_vision_model", "freeze_vision_projection"))
    check_towers(run, cfg.ddp, cfg.ddp.use_megatron_fsdp or cfg.dist.use_torch_fsdp2, is_frozen)
    run.fixed_shape = check_shapes(run, model, model.seq_length)
    for config in run.configs:
        _check_model(model, config, sizes.pp)
    if run.validation is not None:
        check_evaluation(cfg, run.validation, sizes.dp)


def _check_off(cfg: Any) -> None:
    for path, reason in _REFUSED.items():
        value = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), cfg)
        if value and value != "none":
            raise ConfigError(f"cfg.{path} is {value!r}; turn it off, because {reason}.")


def _check_model(model: Any, config: LoaderConfig, stages: int) -> None:
    is_gemma = any(kind.__module__.startswith("megatron.bridge.models.gemma_vl.") for kind in type(model).__mro__)
    if is_gemma and config.packing != "none":
        raise ConfigError(
            f"packing={config.packing!r} cannot keep samples apart in Bridge's Gemma models, which build one attention "
            "mask for a whole row; set packing='none'."
        )
    processor = load_processor(config)
    for modality in _TOKEN_NAMES.keys() & processor.family.adapters.keys():
        _check_media(model, processor, modality, stages)


def _check_media(model: Any, processor: Processor, modality: str, stages: int) -> None:
    name, ours = _TOKEN_NAMES[modality], processor.builder.placeholder_ids[modality]
    if (theirs := getattr(model, name, ours)) != ours:
        raise ConfigError(
            f"cfg.model.{name} is {theirs}, and the processor {processor.name} marks {modality} with token {ours}. "
            f"Name the model's own processor, or set that id to {ours}."
        )
    adapter = processor.family.adapters[modality]
    check_patches({"config": getattr(model, "vision_config", None)}, adapter.settings() or {}, processor.name)
    has_grids = any(own.endswith("grid_thw") for own in getattr(processor.stock, "model_input_names", ()))
    if stages > 1 and has_grids and not adapter.grid_fields([adapter.examples.cheapest]):
        raise ConfigError(
            f"With pp={stages}, later stages need the grids of {modality}, which the loader cannot tell for "
            f"{processor.name} without decoding. Use the model's stock processor, or pipeline_model_parallel_size=1."
        )
