"""The loader as the `build_data_iterators_fn` of Megatron-Bridge's `pretrain_megatron_mimo`.

Bridge's checkpoint holds only a count of samples. So rank 0 writes the loader's state under the save
folder when a launch starts and at every save interval. A resume loads the last state at or before its
iteration, and plans on from there to the checkpoint's count; that also covers a save on a signal.
"""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mimo_loader import ConfigError, Layout, LoaderConfig, StateError, checkpoint

if TYPE_CHECKING:
    from mimo_loader import Batch, MimoLoader

_FOLDER = "mimo_loader"


def data_iterators_fn(
    config: LoaderConfig, validation: LoaderConfig | None = None
) -> Callable[..., tuple[Iterator["Batch"], Iterator["Batch"] | None]]:
    """A `build_data_iterators_fn(cfg, infra, train_state=None)` that serves `config`'s stream."""

    def build_data_iterators(
        cfg: Any, infra: Any, train_state: Any = None
    ) -> tuple[Iterator["Batch"], Iterator["Batch"] | None]:
        from mimo_loader import MimoLoader

        _check(cfg, config, validation)
        layout = Layout.from_grids(infra.module_to_grid_map)
        step = train_state.step if train_state else 0
        loader = _resume(config, layout, cfg, train_state) if step else MimoLoader(config, layout)
        held_out = MimoLoader(validation, layout, evaluation=True).stream() if validation else None
        return _training_batches(loader, cfg.checkpoint, step), held_out

    return build_data_iterators


def _check(cfg: Any, config: LoaderConfig, validation: LoaderConfig | None) -> None:
    if not getattr(cfg.dataset, "megatron_mimo_scalable_dp", False):
        raise ConfigError(
            "cfg.dataset.megatron_mimo_scalable_dp is off, so Bridge would slice each rank's share a second "
            "time; set it to True, whatever the loader's scalable_dp is."
        )
    if getattr(cfg.dataset, "enable_in_batch_packing", False):
        raise ConfigError(
            "cfg.dataset.enable_in_batch_packing is on, so Bridge would pack batches that the loader has laid "
            "out; turn it off, and set the loader's packing='in_batch'."
        )
    expected = [
        ("train", "micro_batch_size", config.micro_batch_size),
        ("train", "global_batch_size", config._global_batch_size),
        ("train", "rampup_batch_size", None),
        *([("validation", "eval_micro_batch_size", validation.micro_batch_size)] if validation else []),
    ]
    for section, name, ours in expected:
        theirs = getattr(getattr(cfg, section, None), name, None)
        if theirs not in (None, ours):
            raise ConfigError(
                f"cfg.{section}.{name} is {theirs}, and the loader's is {ours}, so Bridge would miscount "
                "samples; make the two equal."
            )


def _resume(config: LoaderConfig, layout: Layout, cfg: Any, train_state: Any) -> "MimoLoader":
    from mimo_loader import MimoLoader

    step, consumed = train_state.step, train_state.consumed_train_samples
    root = Path(cfg.checkpoint.load or cfg.checkpoint.save or ".")
    folder = (root.parent if root.name.startswith("iter_") else root) / _FOLDER
    earlier = [iteration for iteration in checkpoint.saved_iterations(folder) if iteration <= step]
    if earlier:
        state, loader = checkpoint.read_state(folder, earlier[-1]), MimoLoader(config, layout)
        loader._restore(state, False, consumed)
        return loader
    if len(config._datasets) > 1:
        raise StateError(
            f"There is no loader state in {folder}, and a blend cannot resume from a count alone, since its "
            "weights may have changed. Copy that folder along with the checkpoint."
        )
    loader = MimoLoader(config, layout, consumed_samples=consumed)
    if config.order._kind == "full" and loader.role.rank == 0:
        warnings.warn(
            f"There is no loader state in {folder}, so the seed and data cannot be checked. If the job began on "
            "Bridge's own loader, set shuffle='megatron' and its origin, or samples will repeat.",
            stacklevel=3,
        )
    return loader


def _training_batches(loader: "MimoLoader", settings: Any, first_step: int) -> Iterator["Batch"]:
    folder = Path(settings.save) / _FOLDER if settings.save and loader.role.rank == 0 else None
    # An abandoned run may have left later states, which must not outlive the steps that replace it.
    rewritten = {first_step, *(checkpoint.saved_iterations(folder) if folder else ())}
    begun, size = loader.consumed_samples, loader.config._global_batch_size

    def save_if_due() -> None:
        steps, partial = divmod(loader.consumed_samples - begun, size)
        step = first_step + steps
        if folder and not partial and (step in rewritten or step % (settings.save_interval or step + 1) == 0):
            loader.save_state(folder, step)

    def batches() -> Iterator["Batch"]:
        with loader:
            for batch in loader.stream():
                save_if_due()
                yield batch

    save_if_due()
    return batches()
