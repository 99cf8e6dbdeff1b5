"""The loader's batches, as the iterators that Bridge's `pretrain_megatron_mimo` draws from."""

from typing import Any

from mimo_loader import Layout, LoaderConfig

from ..adapter import BRIDGE, Batches, open_training, open_validation


def open_batches(
    cfg: Any,
    layout: Layout,
    train_state: Any,
    config: LoaderConfig,
    validation: LoaderConfig | None,
    accept_changes: bool = False,
) -> tuple[Batches, Batches | None]:
    """The training and validation batches, from where `train_state` says that each of them was."""
    step, consumed = (train_state.step, train_state.consumed_train_samples) if train_state else (0, 0)
    training = open_training(BRIDGE, config, layout, cfg.checkpoint, step, consumed, accept_changes)
    if validation is None:
        return training, None
    evaluated = getattr(train_state, "consumed_valid_samples", 0)
    return training, open_validation(training.loader, validation, evaluated, None)
