"""Holds the loader's order to that of the job that it takes over. A checkpoint has that job's flags."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from mimo_loader import LoaderConfig, StateError
from mimo_loader.common import patched


@contextlib.contextmanager
def checking_origin(config: LoaderConfig, on_takeover: Callable[[], None]) -> Iterator[None]:
    """While a checkpoint is loaded to resume from. Megatron-LM does not look at the flags of one that it finetunes."""
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    stock = checkpointing.check_checkpoint_args

    def check(saved: Any, *arguments: Any, **options: Any) -> None:
        stock(saved, *arguments, **options)
        # Any other checkpoint needs a state, and is refused later if it has none.
        if config.order.origin_framework is not None and saved.dataloader_type != "external":
            _check_origin(config, saved)
            on_takeover()

    with patched(checkpointing, "check_checkpoint_args", check):
        yield


def _check_origin(config: LoaderConfig, saved: Any) -> None:
    if saved.dataloader_type != "cyclic":
        raise StateError(
            f"The checkpoint's job had --dataloader-type {saved.dataloader_type or 'single'}, and shuffle='megatron' "
            "goes on with the cyclic order, so samples would repeat. Use the loader's dataloader_type='single'."
        )
    wanted = {
        "data_sharding": saved.data_sharding,
        "origin_framework": "megatron-lm",
        "origin_dp_size": saved.data_parallel_size,
        "origin_micro_batch_size": saved.micro_batch_size * saved.data_parallel_size,
    }
    if wrong := [name for name, value in wanted.items() if getattr(config.order, name) != value]:
        fields = ", ".join(f"{name}={value!r}" for name, value in wanted.items())
        raise StateError(
            f"The loader's order has {wrong[0]}={getattr(config.order, wrong[0])!r}, which the checkpoint's job did "
            f"not have, so samples would repeat. Use OrderConfig(shuffle='megatron', {fields})."
        )
