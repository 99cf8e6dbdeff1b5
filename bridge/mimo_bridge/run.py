"""One launch of a Megatron training loop: its batches, and our hooks in that loop."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from mimo_loader import ConfigError, Layout, LoaderConfig
from mimo_loader.common import patched

from .adapter import Batches, Loop, open_training, open_validation
from .mean import ExactMean


class Run(contextlib.ExitStack):
    """Leaving it closes the loaders and undoes every hook.

    The guard is a collective, so a hook calls it where all ranks meet. Inside an iterator it would deadlock, because
    pipeline stages draw their batches at different times.
    """

    layout: Layout
    training: Batches
    held_out: Batches | None = None
    fixed_shape: str | None = None  # the setting, if any, that needs batches of one shape

    def __init__(self, loop: Loop, config: LoaderConfig, validation: LoaderConfig | None, accept_changes: bool) -> None:
        super().__init__()
        self.loop, self.config, self.validation, self._accepts = loop, config, validation, accept_changes
        self.mean = ExactMean()
        for each in self.configs:
            if not isinstance(each, LoaderConfig):
                raise ConfigError(f"{loop.entry} takes LoaderConfigs for its data, not a {type(each).__name__}.")

    @property
    def configs(self) -> list[LoaderConfig]:
        return [self.config] if self.validation is None else [self.config, self.validation]

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        self.enter_context(patched(owner, name, replacement))

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """`hook` stands in for that function, and gets it as a first argument, `stock`."""
        stock = getattr(owner, name)
        self.patch(owner, name, functools.wraps(stock)(lambda *given, **options: hook(stock, *given, **options)))

    def hook_losses(self) -> None:
        schedules = importlib.import_module("megatron.core.pipeline_parallel.schedules")
        self.wrap(schedules, "forward_step_calc_loss", self.mean.calc_loss)

    def open_training(self, cfg: Any, step: int, consumed: int) -> None:
        batches = open_training(self.loop, self.config, self.layout, cfg.checkpoint, step, consumed, self._accepts)
        self.training = self.guarded(batches)

    def open_validation(self, cfg: Any, evaluated: int) -> None:
        if self.validation is not None:
            size = cfg.validation.eval_global_batch_size
            self.held_out = self.guarded(open_validation(self.training.loader, self.validation, evaluated, size))

    def guarded(self, batches: Batches) -> Batches:
        self.enter_context(batches.loader).check_alignment()
        batches.fixed_shape = self.fixed_shape
        return batches

    @contextlib.contextmanager
    def evaluating(self, train_state: Any) -> Iterator[None]:
        """Run the guard after an evaluation, unless that has brought data of its own."""
        counted = train_state.consumed_valid_samples
        start = self.held_out.loader.consumed_samples if self.held_out else 0
        yield
        if self.held_out:
            self.held_out.check_step(self.loop, start + train_state.consumed_valid_samples - counted)
