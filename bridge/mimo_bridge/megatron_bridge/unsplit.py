"""Runs Megatron-Bridge's ordinary `pretrain` on the loader, with batches for its `vlm_step`.

Bridge gets our iterators in place of those that it would build. It never holds the loader's config, which it would
write to `run_config.yaml` with any credentials. Nor does it keep the loader's state, since it would start the data
afresh where that is missing.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from megatron.bridge.data.base import DataloaderConfig
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import losses, setup, train, vlm_step
from megatron.bridge.training import pretrain as bridge
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import get_model_config

from mimo_loader import Batch, ConfigError, LoaderConfig
from mimo_loader.common import patched

from ..adapter import BRIDGE, Batches
from ..checks import check_length
from ..ranks import check_groups, unsplit_layout
from ..run import Run
from ..timeouts import group_timeout
from .losses import hook_losses
from .unsplit_checks import check_given, check_resolved

_VISUAL_NAMES = {field.name for field in dataclasses.fields(GenericVisualInputs)}


class UnsplitRun(Run):
    """A method that takes `stock` stands in for that function of Bridge's."""

    def train(self, cfg: Any, forward_step: Callable[..., Any], callbacks: Any) -> None:
        hook_losses(self, losses, forward_step is vlm_step.forward_step)
        check_given(cfg, forward_step)
        self.config, self.validation = _for_vlm_step(self.config), self.validation and _for_vlm_step(self.validation)
        minutes = math.ceil(group_timeout(self.config).total_seconds() / 60)
        self.patch(cfg.dist, "distributed_timeout_minutes", max(cfg.dist.distributed_timeout_minutes, minutes))
        self.patch(cfg, "dataset", DataloaderConfig(dataloader_type="external"))
        if cfg.checkpoint.pretrained_checkpoint:  # as in `finetune`; `pretrain` passes over one that is missing
            self.patch(cfg, "_checkpoint_load_required", True)
        self.patch(bridge, "get_dataset_provider", lambda dataset: lambda: None)
        self.patch(setup, "setup_data_iterators", self._open)
        self.wrap(bridge, "runtime_config_update", self._resolve)
        self.wrap(train, "train_step", self._train_step)
        self.wrap(train, "_dummy_train_step", self._skip)
        self.wrap(evaluation, "evaluate", self._evaluate)
        self.wrap(vlm_step, "_filter_visual_kwargs_for_model", _drop_no_media)
        bridge.pretrain(cfg, forward_step, callbacks)

    def _resolve(self, stock: Callable[..., Any], cfg: Any) -> None:
        """The checks wait for Bridge's defaults, such as the DP size and what `comm_overlap` turns on."""
        stock(cfg)
        self.layout = unsplit_layout(cfg, cfg.model, cfg.data_parallel_size)
        check_resolved(cfg, self)

    def _open(self, cfg: Any, train_state: Any, dp_group: Any, **_: Any) -> tuple[Any, Any, None]:
        check_groups(self.layout, dp=dp_group)
        self.open_training(cfg, train_state.step, train_state.consumed_train_samples)
        self.open_validation(cfg, train_state.consumed_valid_samples)
        check_length(self.training.loader, train_state.step, cfg.train.train_iters)
        train_state.do_train, train_state.do_valid, train_state.do_test = True, self.held_out is not None, False
        return _Iterator(self.training), self.held_out and _Iterator(self.held_out), None

    def _train_step(self, stock: Callable[..., Any], *arguments: Any) -> Any:
        _, _, model, optimizer, _, state, *_ = arguments
        stock_step = optimizer.step

        def guarded_step() -> Any:
            position = state.train_state.consumed_train_samples + get_current_running_global_batch_size()
            self.training.check_step(BRIDGE, position)
            return stock_step()

        with patched(optimizer, "step", guarded_step), self.mean.dividing(get_model_config(model[0])):
            return stock(*arguments)

    def _skip(self, stock: Callable[..., Any], state: Any, iterator: Any, *arguments: Any, **options: Any) -> None:
        """Bridge would read and decode the batches, and on the middle stages not even that."""
        self.training.skip()
        stock(state, None, *arguments, **options)

    def _evaluate(self, stock: Callable[..., Any], state: Any, *arguments: Any, **options: Any) -> Any:
        with self.evaluating(state.train_state):
            return stock(state, *arguments, **options)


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
