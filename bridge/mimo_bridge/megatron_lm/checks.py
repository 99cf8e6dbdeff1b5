"""Compares Megatron-LM's config with the loader's, so that a mismatch stops a job before its model is built."""

from collections.abc import Mapping
from typing import Any

from megatron.core.distributed import TorchFullyShardedDataParallelConfig

from mimo_loader import ConfigError, Layout, LoaderConfig
from mimo_loader.layout import LANGUAGE

from ..adapter import MEGATRON_LM
from ..checks import check_batch_sizes, check_mtp, check_not_colocated, check_per_token_loss, check_shapes, check_towers
from ..communicator import CanonicalPipelineCommunicator
from ..run import Run


def check_config(cfg: Any, args: Any, run: Run, options: Mapping[str, Any]) -> None:
    _check_features(cfg, args, options)
    _check_modules(cfg, run.layout, options)
    _check_batches(cfg, args, run.config, run.layout)
    _check_evaluation(cfg, run.validation, run.layout, options)
    check_towers(run, cfg.ddp, cfg.ddp.use_megatron_fsdp or isinstance(cfg.ddp, TorchFullyShardedDataParallelConfig))
    check_model(cfg.model.transformer, run)


def check_model(model: Any, run: Run) -> None:
    """`model` is a `TransformerConfig`. A model provider may make its own, so the built model's is checked too."""
    check_per_token_loss(model, "Pass --calculate-per-token-loss, and build the model from cfg.model.transformer.")
    check_mtp(run, model)
    run.fixed_shape = check_shapes(run, model, model.max_seq_length_per_sample)
    if (run.layout.modules[LANGUAGE].pp > 1 or len(run.layout.modules) > 1) and not model.variable_seq_lengths:
        raise ConfigError(
            "The model has variable_seq_lengths=False, so its pipeline expects one shape, and the loader's batches "
            "differ in length. There is no flag for it; set cfg.model.transformer.variable_seq_lengths = True."
        )


def _check_features(cfg: Any, args: Any, options: Mapping[str, Any]) -> None:
    """Each of these would read, move or reshape batches behind the loader's back."""
    model = cfg.model.transformer
    refused = {
        "cfg.data.dataset": (cfg.data.dataset is not None, "the samples come from the loader's config"),
        "args.dataloader_save": (getattr(args, "dataloader_save", None), "the loader keeps its states under --save"),
        "--dynamic-context-parallel": (model.dynamic_context_parallel, "a rank's share of a batch is fixed"),
        "--sequence-packing-scheduler": (model.sequence_packing_scheduler, "the loader packs, with packing='full'"),
        "GTP weight rematerialization": (model.gtp_weight_remat_size > 1, "a layout has only TP, CP, DP and PP"),
        "next_train_iterator": (options.get("next_train_iterator"), "the loader gives the training batches"),
        "run_train_loop_without_updates": (options.get("run_train_loop_without_updates"), "it draws no batches"),
    }
    for name, (is_set, reason) in refused.items():
        if is_set:
            raise ConfigError(f"{MEGATRON_LM.entry} cannot honour {name}: {reason}. Leave it out.")


def _check_modules(cfg: Any, layout: Layout, options: Mapping[str, Any]) -> None:
    communicator = options.get("p2p_communicator")
    is_split = len(layout.modules) > 1 or hasattr(options.get("pg_collection"), "module_pgs")
    if is_split and not isinstance(communicator, CanonicalPipelineCommunicator):
        raise ConfigError(
            f"p2p_communicator is a {type(communicator).__name__}, which cannot route ragged embeddings between "
            "modules. Pass a mimo_bridge.CanonicalPipelineCommunicator, which takes the stock one's arguments."
        )
    check_not_colocated(MEGATRON_LM, layout)
    language = layout.modules[LANGUAGE]
    if cfg.get_batch_parallel_size() != language.dp:
        raise ConfigError(
            f"Megatron-LM counts {cfg.get_batch_parallel_size()} DP ranks, and the language model has {language.dp}. "
            f"Make cfg.model a MimoBuildConfig with mimo_llm_world_size={language.size} and that model's sizes."
        )


def _check_batches(cfg: Any, args: Any, config: LoaderConfig, layout: Layout) -> None:
    train, dp = cfg.train, layout.modules[LANGUAGE].dp
    is_scheduled = train.step_batch_size_schedule is not None
    if is_scheduled and config.global_batch_size is not None:
        raise ConfigError(
            f"The loader has global_batch_size={config.global_batch_size}, and --step-batch-size-schedule sets that "
            "size as the run goes on; leave the loader's out."
        )
    check_batch_sizes(MEGATRON_LM, train, config, dp)
    if not is_scheduled and train.global_batch_size is None and config.global_batch_size:
        raise ConfigError(f"cfg.train.global_batch_size is None; set it to the loader's, {config.global_batch_size}.")
    if args.train_full_dataset and (train.train_iters or train.train_samples or is_scheduled):
        raise ConfigError(
            "--train-full-dataset counts the global batches of one epoch, so it cannot go with --train-iters, "
            "--train-samples or --step-batch-size-schedule; leave one side out."
        )


def _check_evaluation(cfg: Any, validation: LoaderConfig | None, layout: Layout, options: Mapping[str, Any]) -> None:
    settings = cfg.validation
    if settings.multiple_validation_sets:
        raise ConfigError(
            f"{MEGATRON_LM.entry} takes one validation config; leave --multiple-validation-sets out. "
            "--full-validation works without it."
        )
    evaluates = bool(settings.full_validation or settings.eval_iters)
    if validation is None:
        if evaluates and not options.get("run_eval"):
            raise ConfigError(
                f"Megatron-LM would evaluate (eval_iters={settings.eval_iters}, full_validation="
                f"{settings.full_validation}), and there is no validation config; give one, or pass --eval-iters 0."
            )
        return
    if not evaluates:
        raise ConfigError(
            f"A validation config is given, but eval_iters={settings.eval_iters}, so Megatron-LM would not evaluate; "
            "pass --eval-iters or --full-validation."
        )
    if options.get("run_eval"):
        raise ConfigError("run_eval replaces the evaluation that would read the validation config; leave one out.")
    if options.get("process_non_loss_data_func") and not options.get("non_loss_data_func"):
        raise ConfigError(
            "With process_non_loss_data_func, the last rank alone draws further validation batches, and would be ahead "
            "of the others from then on. Collect that data with non_loss_data_func."
        )
    each, dp = settings.eval_micro_batch_size or cfg.train.micro_batch_size, layout.modules[LANGUAGE].dp
    if each * dp != validation.micro_batch_size:
        raise ConfigError(
            f"Megatron-LM would evaluate {each} samples on each of {dp} DP ranks, and the validation config's "
            f"micro_batch_size is {validation.micro_batch_size} for all ranks; set that to {each * dp}."
        )
