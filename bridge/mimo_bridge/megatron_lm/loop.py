"""Runs Megatron-LM's `pretrain` on the loader, with the guard on."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_model_config

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader, StateError, probe_horizon
from mimo_loader.common import patched
from mimo_loader.config import global_batch_size

from ..adapter import MEGATRON_LM, Batches, check_length, given_configs, open_training, open_validation, resized
from ..mean import Fractions
from . import mimo
from .checks import check_config, check_model
from .chunks import SharedBatches
from .losses import counting_weights
from .ranks import check_groups, layout_of
from .takeover import checking_origin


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
    given_configs(MEGATRON_LM, config, validation)
    loop = _import_loop()
    if loop.get_run_config() is not cfg:
        raise ConfigError("cfg is not the config that Megatron-LM will read; pass the one given to set_run_config().")
    args, layout = loop.get_args(), layout_of(cfg, options.get("p2p_communicator"))
    check_config(cfg, args, config, validation, layout, options)
    with contextlib.ExitStack() as stack:
        for settings in (cfg.data.dataloader, args):  # checkpoints then say so too
            stack.enter_context(patched(settings, "dataloader_type", "external"))
        run = _GuardedRun(loop, config, validation, layout, accept_changes, stack)
        stack.enter_context(run.hooks())
        step = counting_weights(forward_step, run.fractions)
        loop.pretrain(cfg, run.provider(), model_type, step, model_provider, **options)
    return run.training.batches.loader


class _GuardedRun:
    """One launch's batches, and the hooks in `loop` that keep them in step with it."""

    training: SharedBatches
    held_out: SharedBatches | None = None
    _takes_over = False  # whether the checkpoint's flags have shown that its job had the config's order

    def __init__(
        self,
        loop: Any,
        config: LoaderConfig,
        validation: LoaderConfig | None,
        layout: Layout,
        accept_changes: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        self._loop, self._cfg, self._stack = loop, loop.get_run_config(), stack
        self._config, self._validation, self._layout, self._accepts = config, validation, layout, accept_changes
        self._evaluates_all = self._cfg.validation.full_validation
        self.fractions = Fractions()

    def provider(self) -> Callable[..., Any]:
        def provide(sizes: Any, vp_stage: int = 0) -> tuple[Any, Any, None]:
            if vp_stage == 0:
                self._open()
            return self.training.of_chunk(vp_stage), self.held_out and self.held_out.of_chunk(vp_stage), None

        provide.is_distributed = True  # type: ignore[attr-defined]
        return provide

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        hooks: dict[str, Callable[..., Any]] = {
            "_get_train_full_dataset_sample_count": self._one_epoch,
            "setup_model_and_optimizer": self._setup,
            "train_step": self._train_step,
            "dummy_train_step": self._skip,
            "_get_samples_seen_in_iteration": self._count,  # the last thing before the optimizer steps
            "evaluate": self._evaluate,
        }
        with contextlib.ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(patched(self._loop, name, functools.partial(hook, getattr(self._loop, name))))
            if self._evaluates_all:  # its own way needs several validation sets, and miscounts their micro-batches
                stack.enter_context(patched(self._cfg.validation, "full_validation", False))
                stack.enter_context(patched(self._cfg.validation, "eval_iters", 1))  # until the rows are counted
            yield

    def _open(self) -> None:
        cfg, state = self._cfg, self._loop.get_train_state()
        chunks = cfg.model.transformer.virtual_pipeline_model_parallel_size or 1
        self.training = SharedBatches(self._entered(self._training_batches()), chunks)
        if self._validation is None:
            return
        size = cfg.validation.eval_global_batch_size
        evaluated = 0 if self._evaluates_all or cfg.validation.skip_train else state.consumed_valid_samples
        batches = open_validation(self.training.batches.loader, self._validation, evaluated, size)
        self.held_out = SharedBatches(self._entered(batches), chunks)
        if self._evaluates_all:
            cfg.validation.eval_iters = len(batches.loader) * self._validation.micro_batch_size // size

    def _training_batches(self) -> Batches:
        cfg, state = self._cfg, self._loop.get_train_state()
        if cfg.validation.skip_train:
            return Batches(MimoLoader(self._config, self._layout))
        step, consumed = state.iteration, state.consumed_train_samples
        if consumed and not step:
            raise StateError(
                f"The checkpoint is at iteration 0 but counts {consumed} samples, so it is neither a start nor a place "
                "to resume from. Pass --finetune to start a new run from its weights."
            )
        config = self._config
        if cfg.train.step_batch_size_schedule is not None:
            config = dataclasses.replace(config, global_batch_size=get_current_running_global_batch_size())
        loop = MEGATRON_LM._replace(needs_state=not self._takes_over)
        batches = open_training(loop, config, self._layout, cfg.checkpoint, step, consumed, self._accepts)
        if cfg.train.step_batch_size_schedule is None:
            check_length(batches.loader, step, cfg.train.train_iters)
        return batches

    def _entered(self, batches: Batches) -> Batches:
        self._stack.enter_context(batches.loader).check_alignment()
        return batches

    def _follow_schedule(self) -> None:
        """With --save, Megatron-LM exits where the batch size grows. Without it, the same launch goes on."""
        loader, size = self.training.batches.loader, get_current_running_global_batch_size()
        if size != global_batch_size(loader.config):
            config = dataclasses.replace(self._config, global_batch_size=size)
            step = self._loop.get_train_state().iteration
            self.training.batches = self._entered(resized(loader, config, self._cfg.checkpoint, step))

    def _one_epoch(self, *_: Any) -> int:
        """Megatron-LM would add the ranks' lengths up in float32, and leave its scheduler without the sum."""
        samples = probe_horizon(self._config).iterations * global_batch_size(self._config)
        self._cfg.train.train_samples = samples
        self._cfg._resolve_scheduler_step_fields()
        return samples

    def _setup(self, stock: Callable[..., Any], *arguments: Any, pg_collection: Any, **options: Any) -> Any:
        check_groups(self._layout, pg_collection)
        with checking_origin(self._config, lambda: setattr(self, "_takes_over", True)):
            model, *rest = stock(*arguments, pg_collection=pg_collection, **options)
        check_model(get_model_config(model[0]), self._config, self._validation, self._layout)
        self._stack.enter_context(mimo.prepared(model[0], self._layout))
        return model, *rest

    def _train_step(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._follow_schedule()
        _, _, model, *_ = arguments
        model_config = get_model_config(model[0])
        finalize = functools.partial(self.fractions.finalize, model_config.finalize_model_grads_func)
        with patched(model_config, "finalize_model_grads_func", finalize):
            return stock(*arguments, **options)

    def _skip(self, stock: Callable[..., Any], data_iterator: Any) -> None:
        """Megatron-LM's own would read on the first TP rank alone."""
        self._follow_schedule()
        while get_rerun_state_machine().should_run_forward_backward(data_iterator):  # it counts iterations too
            pass
        self.training.batches.skip()

    def _count(self, stock: Callable[..., int], *arguments: Any) -> int:
        samples = stock(*arguments)
        self.training.batches.check_step(MEGATRON_LM, self._loop.get_train_state().consumed_train_samples + samples)
        self.training.check_all_drawn()
        return samples

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.held_out is None:  # a `run_eval` has brought data of its own
            return stock(*arguments, **options)
        batches, state = self.held_out.batches, self._loop.get_train_state()
        offset = batches.loader.consumed_samples - state.consumed_valid_samples
        result = stock(*arguments, **options)
        batches.check_step(MEGATRON_LM, offset + state.consumed_valid_samples)
        self.held_out.check_all_drawn()
        return result


def _import_loop() -> Any:
    try:
        return importlib.import_module("megatron.training.training")
    except ImportError as error:
        raise ConfigError(
            f"{MEGATRON_LM.entry} needs megatron.training and what that imports, but: {error}. In mimo-loader's "
            "checkout, run: pip install '.[megatron]'"
        ) from error
