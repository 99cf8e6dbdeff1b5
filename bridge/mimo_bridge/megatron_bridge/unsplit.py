"""Runs Megatron-Bridge's ordinary `pretrain` on the loader, with batches for its `vlm_step`.

Bridge gets our iterators in place of those that it would build. It never holds the loader's config, which it would
write to `run_config.yaml` with any credentials. Nor does it keep the loader's state, since it would start the data
afresh where that is missing.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from megatron.bridge.data.base import DataloaderConfig
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import losses, setup, train, vlm_step
from megatron.bridge.training import pretrain as bridge
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import get_model_config

from mimo_loader import Batch, ConfigError, Layout, LoaderConfig, MimoLoader
from mimo_loader.common import patched
from mimo_loader.layout import LANGUAGE

from ..adapter import BRIDGE, Batches, check_length, open_training, open_validation
from ..timeouts import group_timeout
from .losses import ExactMean, refuse_pairs
from .unsplit_checks import check_given, check_resolved

_VISUAL_NAMES = {field.name for field in dataclasses.fields(GenericVisualInputs)}


def pretrain_unsplit(
    cfg: Any,
    forward_step: Callable[..., Any],
    config: LoaderConfig,
    validation: LoaderConfig | None,
    accept_changes: bool,
    callbacks: Any,
) -> MimoLoader:
    has_pairs = any(each and each.objective == "preference" for each in (config, validation))
    if has_pairs and forward_step is vlm_step.forward_step:
        refuse_pairs()
    check_given(cfg, forward_step)
    minutes = max(cfg.dist.distributed_timeout_minutes, math.ceil(group_timeout(config).total_seconds() / 60))
    with contextlib.ExitStack() as stack:
        run = _Run(_for_vlm_step(config), validation and _for_vlm_step(validation), accept_changes, stack)
        hooks: list[tuple[Any, str, Any]] = [
            (cfg, "dataset", DataloaderConfig(dataloader_type="external")),
            (cfg.dist, "distributed_timeout_minutes", minutes),
            (bridge, "get_dataset_provider", lambda dataset: lambda: None),
            (setup, "setup_data_iterators", run.open),
            (losses, "masked_next_token_loss", refuse_pairs if has_pairs else run.mean.loss),
        ]
        if cfg.checkpoint.pretrained_checkpoint:  # as in `finetune`; `pretrain` passes over one that is missing
            hooks.append((cfg, "_checkpoint_load_required", True))
        for owner, name, wrapper in (
            (bridge, "runtime_config_update", run.resolve),
            (train, "train_step", run.step),
            (train, "_dummy_train_step", run.skip),
            (evaluation, "evaluate", run.evaluate),
            (vlm_step, "_filter_visual_kwargs_for_model", _drop_no_media),
        ):
            stock = getattr(owner, name)
            hooks.append((owner, name, functools.wraps(stock)(functools.partial(wrapper, stock))))
        for hook in hooks:
            stack.enter_context(patched(*hook))
        bridge.pretrain(cfg, forward_step, callbacks)
    return run.training.loader


class _Run:
    """One launch. A method that takes `stock` stands in for that function of Bridge's."""

    layout: Layout
    training: Batches
    held_out: Batches | None = None

    def __init__(
        self, config: LoaderConfig, validation: LoaderConfig | None, accept_changes: bool, stack: contextlib.ExitStack
    ) -> None:
        self._config, self._validation, self._accepts, self._stack = config, validation, accept_changes, stack
        self.mean = ExactMean(losses.masked_next_token_loss)

    def resolve(self, stock: Callable[..., Any], cfg: Any) -> None:
        """The checks wait for Bridge's defaults, such as the DP size and what `comm_overlap` turns on."""
        stock(cfg)
        self.layout = _layout_of(cfg)
        check_resolved(cfg, self._config, self._validation, self.layout)

    def open(self, cfg: Any, train_state: Any, dp_group: Any, **_: Any) -> tuple[Any, Any, None]:
        step, consumed = train_state.step, train_state.consumed_train_samples
        self.training = open_training(BRIDGE, self._config, self.layout, cfg.checkpoint, step, consumed, self._accepts)
        loader = self._stack.enter_context(self.training.loader)
        ours, theirs = (loader.role.dp_rank, self.layout.modules[LANGUAGE].dp), (dp_group.rank(), dp_group.size())
        if ours != theirs:
            raise ConfigError(
                f"Rank {loader.role.rank} has the DP rank and size {theirs} in Bridge's groups, and {ours} by its "
                "config, so it would get another rank's samples. Let Bridge make the model-parallel groups."
            )
        loader.check_alignment()
        check_length(loader, step, cfg.train.train_iters)
        if self._validation:
            evaluated, size = train_state.consumed_valid_samples, cfg.validation.eval_global_batch_size
            self.held_out = open_validation(loader, self._validation, evaluated, size)
            self._stack.enter_context(self.held_out.loader).check_alignment()
        train_state.do_train, train_state.do_valid, train_state.do_test = True, self.held_out is not None, False
        return _Iterator(self.training), self.held_out and _Iterator(self.held_out), None

    def step(self, stock: Callable[..., Any], *arguments: Any) -> Any:
        _, _, model, optimizer, _, state, *_ = arguments
        model_config = get_model_config(model[0])
        stock_step = optimizer.step
        finalize = functools.partial(self.mean.finalize, model_config.finalize_model_grads_func)

        def guarded_step() -> Any:
            position = state.train_state.consumed_train_samples + get_current_running_global_batch_size()
            self.training.check_step(BRIDGE, position)
            return stock_step()

        with patched(optimizer, "step", guarded_step), patched(model_config, "finalize_model_grads_func", finalize):
            return stock(*arguments)

    def skip(self, stock: Callable[..., Any], state: Any, iterator: Any, *arguments: Any, **options: Any) -> None:
        """Bridge would read and decode the batches, and on the middle stages not even that."""
        self.training.skip()
        stock(state, None, *arguments, **options)

    def evaluate(self, stock: Callable[..., Any], state: Any, *arguments: Any, **options: Any) -> Any:
        if self.held_out is None:  # a callback's own evaluation
            return stock(state, *arguments, **options)
        start = self.held_out.loader.consumed_samples - state.train_state.consumed_valid_samples
        result = stock(state, *arguments, **options)
        self.held_out.check_step(BRIDGE, start + state.train_state.consumed_valid_samples)
        return result


class _Iterator(RerunDataIterator):
    def __init__(self, batches: Batches) -> None:
        super().__init__(map(_with_visual_inputs, batches))
        self.loader = batches.loader


def _with_visual_inputs(batch: Batch) -> Batch:
    tensors = batch["visual_inputs"]
    if unknown := sorted(tensors.keys() - _VISUAL_NAMES):
        raise ConfigError(
            f"The processor gives {unknown}, and Bridge's vlm_step passes on only {sorted(_VISUAL_NAMES)}. Name the "
            "processor of one of Bridge's vision-language models."
        )
    batch["visual_inputs"] = GenericVisualInputs(**tensors) if tensors else None
    return batch


def _drop_no_media(stock: Callable[..., Any], model: Any, given: Mapping[str, Any]) -> Any:
    """`vlm_step` leaves out whatever the model's `forward` does not name."""
    kept = stock(model, given)
    if lost := sorted(name for name in given.keys() - kept.keys() if name.startswith("pixel_values")):
        raise ConfigError(
            f"The batch has {lost[0]}, which the model's forward does not take, so it would learn from placeholders. "
            "Use a model that takes them, or leave those media out with the dataset's ignore."
        )
    return kept


def _for_vlm_step(config: LoaderConfig) -> LoaderConfig:
    if config.batch_format == "transformers":
        raise ConfigError("batch_format='transformers' is for transformers' models; leave it unset for pretrain().")
    return dataclasses.replace(config, batch_format="vlm_step")


def _layout_of(cfg: Any) -> Layout:
    model = cfg.model
    sizes = {"tp": model.tensor_model_parallel_size, "cp": model.context_parallel_size}
    outer = [("dp", cfg.data_parallel_size), ("pp", model.pipeline_model_parallel_size)]
    sizes |= reversed(outer) if cfg.dist.use_tp_pp_dp_mapping else outer
    return Layout.from_grids({LANGUAGE: SimpleNamespace(dim_names=sizes, shape=sizes.values(), rank_offset=0)})
