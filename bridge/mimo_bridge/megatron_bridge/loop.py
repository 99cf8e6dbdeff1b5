"""`pretrain`, and how it runs Bridge's `pretrain_megatron_mimo`: for any DP sizes, with the guard on."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader, ModuleParallelism
from mimo_loader.config.derived import global_batch_size
from mimo_loader.layout import LANGUAGE

from ..adapter import BRIDGE, Batches
from ..checks import check_length
from ..run import Run
from ..timeouts import group_timeout, groups_with_timeout
from .checks import check_config
from .losses import hook_losses


def pretrain(
    cfg: Any,
    forward_step_func: Callable[..., Any],
    config: LoaderConfig,
    validation: LoaderConfig | None = None,
    *,
    accept_changes: bool = False,
    callbacks: Any = None,
) -> MimoLoader:
    """Train with Megatron-Bridge's own loop, on the stream of `config`. Call it on every rank.

        torch.distributed.init_process_group("nccl", timeout=datetime.timedelta(minutes=30))
        loader = mimo_bridge.pretrain(cfg, forward_step, LoaderConfig(...))
        print(loader.stats())

    `cfg` is Bridge's `ConfigContainer`, and its `dataset` may be None. A `MegatronMIMOProvider` runs in Bridge's MIMO
    loop. Any other model runs in the ordinary loop, with batches for `vlm_step` and with Bridge's `callbacks`.
    A run resumes from `cfg.checkpoint.load` under any layout, and so does `validation`; with `accept_changes`, also
    on data that has changed. During the run, a forward step finds the loader at `data_iterator.loader`. Afterwards
    Bridge and `cfg` have none of our hooks. Preference pairs need a forward step with a loss of your own.
    """
    if not hasattr(cfg.model, "megatron_mimo_parallelism_config"):
        _import_bridge("training.pretrain")
        from .unsplit import UnsplitRun

        with UnsplitRun(BRIDGE, config, validation, accept_changes) as unsplit:
            unsplit.train(cfg, forward_step_func, callbacks)
        return unsplit.training.loader
    if callbacks is not None:
        raise ConfigError("callbacks are given, and Bridge's MIMO loop calls none; leave them out.")
    with _MimoRun(BRIDGE, config, validation, accept_changes) as run:
        run.train(cfg, forward_step_func)
    return run.training.loader


class _MimoRun(Run):
    """A method that takes `stock` stands in for that function of Bridge's."""

    def train(self, cfg: Any, forward_step: Callable[..., Any]) -> None:
        if any(each.batch_format != "megatron" for each in self.configs):
            raise ConfigError("A MIMO model takes only batch_format='megatron'; leave the loader's batch_format unset.")
        loop, step = _import_bridge("training.pretrain_megatron_mimo"), _import_bridge("training.megatron_mimo_step")
        hook_losses(self, step, forward_step is step.forward_step)
        if not dist.is_initialized():
            raise ConfigError(
                "Bridge's MIMO loop needs torch.distributed; call init_process_group() before pretrain()."
            )
        self.layout = _layout_of(cfg.model)
        # Of its dataset config, Bridge's loop reads only a length and whether to slice and pack.
        self.patch(
            cfg, "dataset", cfg.dataset or _import_bridge("data.base").DataloaderConfig(dataloader_type="cyclic")
        )
        self.patch(cfg.dataset, "seq_length", getattr(cfg.dataset, "seq_length", self.config.seq_length))
        self.patch(cfg.dataset, "megatron_mimo_scalable_dp", True)
        check_config(cfg, self)
        self._hook_routing(cfg.model)
        self.enter_context(groups_with_timeout(group_timeout(self.config)))
        training, parallel = map(
            _import_bridge, ("training.train_megatron_mimo", "training.megatron_mimo_parallel_utils")
        )
        self.wrap(training, "train_step_megatron_mimo", self._train_step)
        self.wrap(training, "evaluate_and_print_results", self._evaluate)
        self.wrap(parallel, "finalize_model_grads_multimodule", self._finalize)
        self.wrap(importlib.import_module("megatron.core.models.mimo.optimizer").MimoOptimizer, "step", self._step)
        loop.pretrain_megatron_mimo(cfg, forward_step, self._open)

    def _hook_routing(self, provider: Any) -> None:
        """Lift the three things in Bridge that hold DP sizes to divisors and images to equal sizes."""
        from ..communicator import CanonicalPipelineCommunicator
        from ..model import make_canonical

        def each_module_alone(stock: Callable[..., Any], parallelism: Any) -> None:
            for name, module in parallelism.module_parallelisms.items():
                stock(dataclasses.replace(parallelism, module_parallelisms={name: module}))

        self.wrap(
            type(provider.megatron_mimo_parallelism_config), "_validate_parallelism_constraints", each_module_alone
        )
        setup = _import_bridge("training.setup_megatron_mimo")
        self.patch(setup, "MultiModulePipelineCommunicator", CanonicalPipelineCommunicator)
        # Last, so that it also reaches a model that one of the user's hooks has put in place.
        hooks = [*getattr(provider, "_pre_wrap_hooks", ()), lambda models: list(map(make_canonical, models))]
        self.patch(provider, "_pre_wrap_hooks", hooks)

    def _open(self, cfg: Any, infra: Any, train_state: Any = None) -> tuple[Batches, Batches | None]:
        self.layout = Layout.from_grids(infra.module_to_grid_map)
        step, consumed = (train_state.step, train_state.consumed_train_samples) if train_state else (0, 0)
        self.open_training(cfg, step, consumed)
        self.open_validation(cfg, train_state.consumed_valid_samples if train_state else 0)
        check_length(self.training.loader, step, cfg.train.train_iters)
        self._stepped_until = self.training.loader.consumed_samples
        return self.training, self.held_out

    def _train_step(self, stock: Callable[..., Any], **arguments: Any) -> Any:
        """Bridge's MIMO loop itself ignores `iterations_to_skip`."""
        state = arguments["global_state"]
        self._stepped_until += global_batch_size(self.config)
        if state.train_state.step + 1 not in state.cfg.train.iterations_to_skip:
            return stock(**arguments)
        self.training.skip()
        return {}, 1, None, None  # no losses, one skipped iteration, and no gradients

    def _finalize(self, stock: Callable[..., Any], model: Any, rounded: Any, *arguments: Any, **options: Any) -> None:
        grids = options["infra"].module_to_grid_map
        language = (module for module, grid in options["module_to_grid_tuple"] if grid is grids[LANGUAGE])
        self.mean.divide(lambda weights: stock(model, weights, *arguments, **options), rounded, language)

    def _step(self, stock: Callable[..., Any], optimizer: Any) -> Any:
        self.training.check_step(BRIDGE, self._stepped_until)
        return stock(optimizer)

    def _evaluate(self, stock: Callable[..., Any], state: Any, **arguments: Any) -> Any:
        with self.evaluating(state.train_state):
            return stock(state=state, **arguments)


def _layout_of(provider: Any) -> Layout:
    """From the config, since the grids exist only once the model is being built."""
    parallelism = getattr(provider, "megatron_mimo_parallelism_config", None)
    if parallelism is None:
        raise ConfigError(
            f"cfg.model is a {type(provider).__name__} without a megatron_mimo_parallelism_config; pass a "
            "MegatronMIMOProvider that has one."
        )
    return Layout(
        {
            name: ModuleParallelism(
                tp=module.tensor_model_parallel_size,
                cp=module.context_parallel_size,
                dp=module.data_parallel_size,
                pp=module.pipeline_model_parallel_size,
                rank_offset=module.rank_offset,
            )
            for name, module in parallelism.module_parallelisms.items()
        }
    )


def _import_bridge(name: str) -> Any:
    try:
        return importlib.import_module(f"megatron.bridge.{name}")
    except ImportError as error:
        raise ConfigError(
            f"pretrain() needs Megatron-Bridge 0.8 and what that imports, but: {error}. Install it beside mimo-loader."
        ) from error
