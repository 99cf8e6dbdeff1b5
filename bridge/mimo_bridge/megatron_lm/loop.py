"""Runs Megatron-LM's `pretrain` on the loader, with the guard on."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_model_config

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader, StateError, probe_horizon
from mimo_loader.common import patched
from mimo_loader.config.derived import global_batch_size

from ..adapter import MEGATRON_LM, Batches, resized
from ..checks import check_length
from ..ranks import check_groups, unsplit_layout
from ..run import Run
from . import mimo
from .checks import check_config, check_model
from .chunks import SharedBatches
from .takeover import checking_origin

# Megatron-LM divides an evaluation's losses by at least 1, and their weights may sum to less. A power of two changes
# no digit of the mean.
_REPORT_SCALE = 2**30


def pretrain_megatron_lm(
    cfg: Any,
    config: LoaderConfig,
    model_type: Any,
    forward_step: Callable[..., Any],
    model_provider: Callable[..., Any] | None = None,
    validation: LoaderConfig | None = None,
    *,
    accept_changes: bool = False,
    **options: Any,
) -> MimoLoader:
    """Train with Megatron-LM's own loop, on the stream of `config`. Call it on every rank.

        cfg = pretrain_cfg_container_from_args(parse_and_validate_args())
        set_run_config(cfg)
        loader = mimo_bridge.pretrain_megatron_lm(cfg, LoaderConfig(...), model_type, forward_step, model_provider)

    The arguments and `options` are those of `megatron.training.pretrain`, with `config` for the dataset provider.
    A forward step gets a `Batch` from `next(data_iterator)`, on every rank. A run resumes from `--load` under any
    layout, and so does `validation`; with `accept_changes`, also on data that has changed. Afterwards Megatron-LM has
    none of our hooks.
    """
    with _MegatronLmRun(MEGATRON_LM, config, validation, accept_changes) as run:
        run.train(cfg, model_type, forward_step, model_provider, **options)
    return run.training.loader


class _MegatronLmRun(Run):
    """A method that takes `stock` stands in for that function of Megatron-LM's."""

    def train(self, cfg: Any, *arguments: Any, **options: Any) -> None:
        self._cfg, self._host = cfg, _import_loop()
        host, args = self._host, self._host.get_args()
        if host.get_run_config() is not cfg:
            raise ConfigError(
                "cfg is not the config that Megatron-LM will read; pass the one given to set_run_config()."
            )
        if grids := getattr(options.get("p2p_communicator"), "module_to_grid_map", None):
            self.layout = Layout.from_grids(grids)
        else:
            self.layout = unsplit_layout(cfg, cfg.model.transformer, cfg.get_data_parallel_size())
        check_config(cfg, args, self, options)
        for settings in (cfg.data.dataloader, args):  # checkpoints then say so too
            self.patch(settings, "dataloader_type", "external")
        self._evaluates_all = cfg.validation.full_validation
        if self._evaluates_all:  # its own way needs several validation sets, and miscounts their micro-batches
            self.patch(cfg.validation, "full_validation", False)
            self.patch(cfg.validation, "eval_iters", 1)  # until the rows are counted
        self.hook_losses()
        self.patch(host, "_get_train_full_dataset_sample_count", self._one_epoch)
        self.patch(host, "dummy_train_step", self._skip)
        self.wrap(host, "setup_model_and_optimizer", self._setup)
        self.wrap(host, "train_step", self._train_step)
        self.wrap(host, "_get_samples_seen_in_iteration", self._count)  # the last thing before the optimizer steps
        self.wrap(host, "evaluate", self._evaluate)

        def provide(sizes: Any, vp_stage: int = 0) -> tuple[Any, Any, None]:
            if vp_stage == 0:
                self._open()
            return (
                self._training_chunks.of_chunk(vp_stage),
                self.held_out and self._held_out_chunks.of_chunk(vp_stage),
                None,
            )

        provide.is_distributed = True  # type: ignore[attr-defined]
        host.pretrain(cfg, provide, *arguments, **options)

    def _open(self) -> None:
        cfg, state = self._cfg, self._host.get_train_state()
        chunks = cfg.model.transformer.virtual_pipeline_model_parallel_size or 1
        if cfg.validation.skip_train:
            self.training = self.guarded(Batches(MimoLoader(self.config, self.layout)))
        else:
            self._resume(state.iteration, state.consumed_train_samples)
        self._training_chunks = SharedBatches(self.training, chunks)
        self.open_validation(
            cfg, 0 if self._evaluates_all or cfg.validation.skip_train else state.consumed_valid_samples
        )
        if self.held_out:
            self._held_out_chunks, loader = SharedBatches(self.held_out, chunks), self.held_out.loader
            if self._evaluates_all:
                slots = len(loader) * loader.config.micro_batch_size
                cfg.validation.eval_iters = slots // cfg.validation.eval_global_batch_size

    def _resume(self, step: int, consumed: int) -> None:
        if consumed and not step:
            raise StateError(
                f"The checkpoint is at iteration 0 but counts {consumed} samples, so it is neither a start nor a place "
                "to resume from. Pass --finetune to start a new run from its weights."
            )
        is_scheduled = self._cfg.train.step_batch_size_schedule is not None
        if is_scheduled:
            self.config = dataclasses.replace(self.config, global_batch_size=get_current_running_global_batch_size())
        self.open_training(self._cfg, step, consumed)
        if not is_scheduled:
            check_length(self.training.loader, step, self._cfg.train.train_iters)

    def _follow_schedule(self) -> None:
        """With --save, Megatron-LM exits where the batch size grows. Without it, the same launch goes on."""
        if (size := get_current_running_global_batch_size()) != global_batch_size(self.config):
            self.config = dataclasses.replace(self.config, global_batch_size=size)
            step = self._host.get_train_state().iteration
            batches = resized(self.training.loader, self.config, self._cfg.checkpoint, step)
            self.training = self._training_chunks.batches = self.guarded(batches)

    def _one_epoch(self, *_: Any) -> int:
        """Megatron-LM would add the ranks' lengths up in float32, and leave its scheduler without the sum."""
        samples = probe_horizon(self.config).iterations * global_batch_size(self.config)
        self._cfg.train.train_samples = samples
        self._cfg._resolve_scheduler_step_fields()
        return samples

    def _setup(self, stock: Callable[..., Any], *arguments: Any, pg_collection: Any, **options: Any) -> Any:
        groups = getattr(pg_collection, "module_pgs", {}).get(self.layout.role(dist.get_rank()).module, pg_collection)
        check_groups(self.layout, dp=groups.dp, pp=groups.pp)
        # A job that is taken over has no loader state yet.
        with checking_origin(self.config, lambda: setattr(self, "loop", self.loop._replace(needs_state=False))):
            model, *rest = stock(*arguments, pg_collection=pg_collection, **options)
        check_model(get_model_config(model[0]), self)
        self.enter_context(mimo.prepared(model[0], self.layout))
        return model, *rest

    def _train_step(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._follow_schedule()
        _, _, model, *_ = arguments
        with self.mean.dividing(get_model_config(model[0])):
            return stock(*arguments, **options)

    def _skip(self, data_iterator: Any) -> None:
        """Megatron-LM's own would read on the first TP rank alone."""
        self._follow_schedule()
        while get_rerun_state_machine().should_run_forward_backward(data_iterator):  # it counts iterations too
            pass
        self.training.skip()

    def _count(self, stock: Callable[..., int], *arguments: Any) -> int:
        samples = stock(*arguments)
        self.training.check_step(MEGATRON_LM, self._host.get_train_state().consumed_train_samples + samples)
        self._training_chunks.check_all_drawn()
        return samples

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.held_out is None:  # a `run_eval` has brought data of its own
            return stock(*arguments, **options)
        with self.evaluating(self._host.get_train_state()), patched(self.mean, "report_scale", _REPORT_SCALE):
            result = stock(*arguments, **options)
        self._held_out_chunks.check_all_drawn()
        return result


def _import_loop() -> Any:
    try:
        return importlib.import_module("megatron.training.training")
    except ImportError as error:
        raise ConfigError(
            f"{MEGATRON_LM.entry} needs megatron.training and what that imports, but: {error}. In mimo-loader's "
            "checkout, run: pip install '.[megatron]'"
        ) from error
