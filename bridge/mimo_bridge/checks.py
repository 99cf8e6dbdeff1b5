"""What every Megatron training loop's config must be for the loader's batches. `model` is a `TransformerConfig`."""

from typing import Any

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader
from mimo_loader.config.derived import global_batch_size
from mimo_loader.layout import LANGUAGE

from .adapter import Loop
from .run import Run


def check_batch_sizes(loop: Loop, train: Any, config: LoaderConfig, dp: int = 1) -> None:
    """`train` is `cfg.train`. Give `dp` where its micro-batch size is one rank's; the loader's is for all ranks."""
    if getattr(train, "rampup_batch_size", None) is not None:
        raise ConfigError(
            f"cfg.train.rampup_batch_size is {train.rampup_batch_size}, which {loop.name} accepts and ignores; "
            "leave it out."
        )
    if train.micro_batch_size is not None and train.micro_batch_size * dp != config.micro_batch_size:
        whole = train.micro_batch_size * dp
        theirs = f"{train.micro_batch_size} on each of {dp} DP ranks, or {whole} in all" if dp > 1 else whole
        raise ConfigError(
            f"cfg.train.micro_batch_size is {theirs}, and the loader's is {config.micro_batch_size} for all ranks, so "
            f"{loop.name} would miscount samples; set the loader's micro_batch_size={whole}."
        )
    if train.global_batch_size not in (None, global_batch_size(config)):
        raise ConfigError(
            f"cfg.train.global_batch_size is {train.global_batch_size}, and the loader's is "
            f"{global_batch_size(config)}, so {loop.name} would miscount samples; make the two equal."
        )


def check_per_token_loss(model_config: Any, fix: str) -> None:
    if not getattr(model_config, "calculate_per_token_loss", True):
        raise ConfigError(
            "The language model has calculate_per_token_loss=False, so each rank averages over its own tokens and "
            f"the loss depends on the layout. {fix}"
        )


def check_length(loader: MimoLoader, step: int, train_iters: int) -> None:
    config = loader.config
    if config.order.dataloader_type == "single":
        last = step + len(loader) * config.micro_batch_size // global_batch_size(config)
        if last < train_iters:
            raise ConfigError(
                f"The 'single' order ends at iteration {last}, before cfg.train.train_iters={train_iters}; lower "
                "that, or set the loader's dataloader_type='cyclic'."
            )


def check_not_colocated(loop: Loop, layout: Layout) -> None:
    if layout.colocated:
        raise ConfigError(
            f"The modules share their ranks in {layout}, which {loop.name}'s loop cannot run. Give each its own "
            "rank_offset, or train with mimo-sft or a loop of your own on CanonicalMimoModel."
        )


def check_mtp(run: Run, model: Any) -> None:
    if model.mtp_num_layers and run.layout.modules[LANGUAGE].pp > 1 and not all(own.mtp for own in run.configs):
        raise ConfigError(
            f"The model has mtp_num_layers={model.mtp_num_layers}, so its last pipeline stage needs input_ids; set the "
            "loader's mtp=True."
        )


def check_shapes(run: Run, model: Any, seq_length: int | None) -> str | None:
    """Refuse batches that the model's fixed buffers would not fit. Gives the setting that needs one shape, if any."""
    if seq_length and (longest := max(own.seq_length for own in run.configs)) > seq_length:
        raise ConfigError(
            f"The loader has seq_length={longest}, and the model takes samples of at most {seq_length} tokens; set the "
            f"loader's seq_length={seq_length}."
        )
    if model.cuda_graph_impl == "full_iteration":
        raise ConfigError(
            "cuda_graph_impl='full_iteration' captures media too, and those differ in shape; turn it off."
        )
    # A graph also holds the bounds of packed samples. The other two need only a fixed number of tokens.
    packings, other_fix = ["none", "in_batch"], "turn it off"
    is_hybrid = (model.moe_token_dispatcher_type, model.moe_flex_dispatcher_backend) == ("flex", "hybridep")
    if model.cuda_graph_impl not in (None, "none"):
        setting, packings = f"cuda_graph_impl={model.cuda_graph_impl!r}", ["none"]
    elif model.tp_comm_overlap:
        setting = "tp_comm_overlap"
    elif is_hybrid and run.layout.modules[LANGUAGE].dp > 1 and not model.moe_hybridep_pad_uneven_dispatch_inputs:
        setting, other_fix = "HybridEP", "set moe_hybridep_pad_uneven_dispatch_inputs=True"
    else:
        return None
    length = seq_length or run.config.seq_length
    for own in run.configs:
        if not (own.pad_to_seq_length and own.seq_length == length and own.packing in packings):
            raise ConfigError(
                f"{setting} needs batches of one shape, and the loader's differ; {other_fix}, or give the loader "
                f"pad_to_seq_length=True, seq_length={length} and a packing in {packings}."
            )
        if own.objective == "preference":
            raise ConfigError(f"{setting} needs one sequence for each sample, and a pair has two; {other_fix}.")
    return setting


def check_towers(run: Run, ddp: Any, is_fsdp: bool, is_frozen: bool = False) -> None:
    """A rank whose share has no media does not call the towers, so their hooks start no collective there."""
    if is_fsdp:  # it gathers frozen weights too
        if any(module.dp > 1 for module in run.layout.modules.values()):
            raise ConfigError(
                "Under FSDP, ranks would wait for a tower that a rank without media does not call. Turn FSDP off, and "
                "use the distributed optimizer."
            )
        return
    towers = sorted(run.layout.modules.keys() - {LANGUAGE}) or ["images"]
    if ddp.overlap_grad_reduce and not (is_frozen or set(towers) <= set(run.config.frozen_encoders)):
        raise ConfigError(
            "overlap_grad_reduce is on, so Megatron would wait for a tower's gradients, which a micro-batch without "
            "media does not give. Turn it and overlap_param_gather off, or freeze every tower with its projection and "
            f"give the loader frozen_encoders={towers}."
        )
