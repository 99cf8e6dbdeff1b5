"""`pretrain`, and how it runs Bridge's `pretrain_megatron_mimo`: for any DP sizes, with the guard on."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader import ConfigError, Layout, LoaderConfig, MimoLoader, ModuleParallelism
from mimo_loader.common import patched
from mimo_loader.config import global_batch_size
from mimo_loader.layout import LANGUAGE

from ..adapter import BRIDGE, Batches, check_length, given_configs
from ..timeouts import group_timeout, groups_with_timeout
from .checks import check_config
from .iterators import open_batches
from .losses import ExactMean, refuse_pairs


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
    configs = given_configs(BRIDGE, config, validation)
    if not hasattr(cfg.model, "megatron_mimo_parallelism_config"):
        _import_bridge("training.pretrain")
        from .unsplit import pretrain_unsplit

        return pretrain_unsplit(cfg, forward_step_func, config, validation, accept_changes, callbacks)
    if callbacks is not None:
        raise ConfigError("callbacks are given, and Bridge's MIMO loop calls none; leave them out.")
    if any(each.batch_format != "megatron" for each in configs):
        raise ConfigError("A MIMO model takes only batch_format='megatron'; leave the loader's batch_format unset.")
    loop = _import_bridge("training.pretrain_megatron_mimo")
    step = _import_bridge("training.megatron_mimo_step")
    has_pairs = any(each.objective == "preference" for each in configs)
    if has_pairs and forward_step_func is step.forward_step:
        refuse_pairs()
    if not dist.is_initialized():
        raise ConfigError("Bridge's MIMO loop needs torch.distributed; call init_process_group() before pretrain().")
    layout = _layout_of(cfg.model)
    if layout.colocated:
        raise ConfigError(
            f"The modules share their ranks in {layout}, which Bridge 0.8's loop cannot run. Give each its own "
            "rank_offset, or train with mimo-sft or a loop of your own on CanonicalMimoModel."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(_batches_taken_as_they_are(cfg, config))
        check_config(cfg, config, validation, layout)
        run = _GuardedRun(config, validation, accept_changes, stack)
        stack.enter_context(_canonical_routing(cfg.model))
        stack.enter_context(groups_with_timeout(group_timeout(config)))
        stack.enter_context(_exact_mean())
        if has_pairs:  # for a forward step that wraps Bridge's, or has imported its loss_func
            stack.enter_context(patched(step, "masked_next_token_loss", refuse_pairs))
        stack.enter_context(run.guarding())
        loop.pretrain_megatron_mimo(cfg, forward_step_func, run.build_data_iterators)
    return run.training.loader


class _GuardedRun:
    """One launch's batches, and the alignment checks on them.

    A check is a collective, so it stands where all ranks meet. Inside an iterator it would deadlock,
    because pipeline stages draw their batches at different times.
    """

    training: Batches
    held_out: Batches | None

    def __init__(
        self, config: LoaderConfig, validation: LoaderConfig | None, accept_changes: bool, stack: contextlib.ExitStack
    ) -> None:
        self._config, self._validation, self._accepts, self._stack = config, validation, accept_changes, stack

    def build_data_iterators(self, cfg: Any, infra: Any, train_state: Any = None) -> tuple[Batches, Batches | None]:
        layout = Layout.from_grids(infra.module_to_grid_map)
        self.training, self.held_out = open_batches(
            cfg, layout, train_state, self._config, self._validation, self._accepts
        )
        for batches in filter(None, (self.training, self.held_out)):
            self._stack.enter_context(batches.loader)
            batches.loader.check_alignment()
        check_length(self.training.loader, train_state.step if train_state else 0, cfg.train.train_iters)
        self._stepped_until = self.training.loader.consumed_samples
        return self.training, self.held_out

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Check before each optimizer step and after each evaluation."""
        from megatron.core.models.mimo.optimizer import MimoOptimizer

        training = _import_bridge("training.train_megatron_mimo")
        stock_step, stock_evaluate = MimoOptimizer.step, training.evaluate_and_print_results
        stock_train_step = training.train_step_megatron_mimo

        def train_step(**arguments: Any) -> Any:
            """Bridge's MIMO loop itself ignores `iterations_to_skip`."""
            state = arguments["global_state"]
            if state.train_state.step + 1 not in state.cfg.train.iterations_to_skip:
                return stock_train_step(**arguments)
            self._stepped_until += global_batch_size(self._config)
            self.training.skip()
            return {}, 1, None, None  # no losses, one skipped iteration, and no gradients

        def step(optimizer: Any) -> Any:
            self._stepped_until += global_batch_size(self._config)
            self.training.check_step(BRIDGE, self._stepped_until)
            return stock_step(optimizer)

        def evaluate(state: Any, **arguments: Any) -> Any:
            batches, counted = arguments["data_iterator"], state.train_state.consumed_valid_samples
            position = batches.loader.consumed_samples
            result = stock_evaluate(state=state, **arguments)
            batches.check_alignment(position + state.train_state.consumed_valid_samples - counted)
            return result

        with (
            patched(MimoOptimizer, "step", step),
            patched(training, "train_step_megatron_mimo", train_step),
            patched(training, "evaluate_and_print_results", evaluate),
        ):
            yield


@contextlib.contextmanager
def _canonical_routing(provider: Any) -> Iterator[None]:
    """Lift the three things in Bridge that hold DP sizes to divisors and images to equal sizes."""
    from ..communicator import CanonicalPipelineCommunicator
    from ..model import make_canonical

    setup, parallelism = _import_bridge("training.setup_megatron_mimo"), provider.megatron_mimo_parallelism_config
    stock_validate = type(parallelism)._validate_parallelism_constraints

    def validate_each_module_alone(self: Any) -> None:
        for name, module in self.module_parallelisms.items():
            stock_validate(dataclasses.replace(self, module_parallelisms={name: module}))

    # Last, so that it also reaches a model that one of the user's hooks has put in place.
    hooks = [*getattr(provider, "_pre_wrap_hooks", ()), lambda models: list(map(make_canonical, models))]
    with (
        patched(type(parallelism), "_validate_parallelism_constraints", validate_each_module_alone),
        patched(setup, "MultiModulePipelineCommunicator", CanonicalPipelineCommunicator),
        patched(provider, "_pre_wrap_hooks", hooks),
    ):
        yield


@contextlib.contextmanager
def _exact_mean() -> Iterator[None]:
    from megatron.bridge.training import megatron_mimo_parallel_utils as parallel
    from megatron.bridge.training import megatron_mimo_step as step

    mean, stock_finalize = ExactMean(step.masked_next_token_loss), parallel.finalize_model_grads_multimodule

    def finalize(model: Any, rounded: torch.Tensor, *arguments: Any, **options: Any) -> None:
        weights = mean.take_weights(rounded)
        stock_finalize(model, weights, *arguments, **options)  # which sums them over the ranks, in place
        if 0 < weights < 1:  # Megatron has then divided the language model's gradients by 1
            for module, grid in options["module_to_grid_tuple"]:
                if grid is options["infra"].module_to_grid_map[LANGUAGE]:
                    module.scale_gradients(1 / weights)

    with (
        patched(step, "masked_next_token_loss", mean.loss),
        patched(parallel, "finalize_model_grads_multimodule", finalize),
    ):
        yield


@contextlib.contextmanager
def _batches_taken_as_they_are(cfg: Any, config: LoaderConfig) -> Iterator[None]:
    """Of its dataset config, Bridge's loop reads only a length and whether to slice and pack."""
    dataset = cfg.dataset or _import_bridge("data.base").DataloaderConfig(dataloader_type="cyclic")
    with (
        patched(cfg, "dataset", dataset),
        patched(dataset, "seq_length", getattr(dataset, "seq_length", config.seq_length)),
        patched(dataset, "megatron_mimo_scalable_dp", True),
    ):
        yield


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
