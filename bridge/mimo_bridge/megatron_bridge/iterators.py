"""The loader's batches, as the iterators that Bridge's `pretrain_megatron_mimo` draws from, and their saved states.

Bridge's checkpoints hold only a count of samples. So rank 0 writes a state under the save path when a launch starts
and at every save interval. A resume loads the last state at or before its iteration, and plans on from there to the
checkpoint's count; that also covers a save on a signal.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from mimo_loader import Batch, Layout, LoaderConfig, MimoLoader, StateError
from mimo_loader.config import datasets_of, global_batch_size
from mimo_loader.config.secrets import hide
from mimo_loader.loader.iteration import Request, restore, truncate_like
from mimo_loader.loader.saved_states import BRIDGE_SUBFOLDER, read_state, saved_iterations
from mimo_loader.manifests import expand


class Batches(Iterator[Batch]):
    """The `data_iterator` that a forward step receives. Its `loader` has the stats and the state."""

    def __init__(self, loader: MimoLoader, on_move: Callable[[bool], None] = lambda skipped: None) -> None:
        self.loader, self._on_move = loader, on_move
        self._stream = loader.stream()

    def __next__(self) -> Batch:
        batch = next(self._stream)
        self._on_move(False)
        return batch

    def skip(self) -> None:
        """One global batch."""
        self.loader.skip(1)
        self._on_move(True)


def open_batches(
    cfg: Any,
    layout: Layout,
    train_state: Any,
    config: LoaderConfig,
    validation: LoaderConfig | None,
    accept_changes: bool = False,
) -> tuple[Batches, Batches | None]:
    """The training and validation batches, from where `train_state` says that each of them was."""
    step = train_state.step if train_state else 0
    loader = (
        _resumed_loader(config, layout, cfg.checkpoint, train_state, accept_changes)
        if step
        else MimoLoader(config, layout)
    )
    states = _StateWriter(loader, cfg.checkpoint, step)
    states.write_if_due()
    training = Batches(loader, states.write_if_due)
    if validation is None:
        return training, None
    evaluated = getattr(train_state, "consumed_valid_samples", 0)
    held_out = MimoLoader(validation, layout, evaluation=True, consumed_samples=evaluated)
    truncate_like(loader, held_out)
    return training, Batches(held_out)


class _StateWriter:
    """`settings` is Bridge's `cfg.checkpoint`, and the loader stands at the end of `first_step`."""

    def __init__(self, loader: MimoLoader, settings: Any, first_step: int) -> None:
        self._loader, self._first_step, self._first_sample = loader, first_step, loader.consumed_samples
        self._interval = settings.save_interval
        self._folder = _states_folder(settings.save) if settings.save and loader.role.rank == 0 else None
        # An abandoned run may have left later states, which must not outlive the steps that replace it.
        self._rewritten = {first_step, *(saved_iterations(self._folder) if self._folder else ())}

    def write_if_due(self, skipped: bool = False) -> None:
        """Call it whenever the loader has moved. A count would not tell of a skip, so that is always written."""
        served = self._loader.consumed_samples - self._first_sample
        steps, partial = divmod(served, global_batch_size(self._loader.config))
        step = self._first_step + steps
        due = skipped or step in self._rewritten or (self._interval and step % self._interval == 0)
        if self._folder and due and not partial:
            self._loader.save_state(self._folder, step)


def _resumed_loader(
    config: LoaderConfig, layout: Layout, settings: Any, train_state: Any, accept_changes: bool
) -> MimoLoader:
    """A loader that stands where the checkpoint behind `train_state` was saved."""
    step, consumed = train_state.step, train_state.consumed_train_samples
    folder = _states_folder(_run_folder(settings.load or settings.save or "."))
    earlier = [iteration for iteration in saved_iterations(folder) if iteration <= step]
    if earlier:
        state, loader = read_state(folder, earlier[-1]), MimoLoader(config, layout)
        request = Request(
            accept_changes,
            consumed=consumed,
            iteration=step,
            how_to_accept="give pretrain() accept_changes=True",
            how_to_restart="give the checkpoint as cfg.checkpoint.pretrained_checkpoint to start a new run from it",
        )
        restore(loader, state, request)
        return loader
    if len(datasets_of(expand(config))) > 1:
        raise StateError(
            f"There is no loader state in {hide(folder)}, and a blend cannot resume from a count alone, since its "
            "weights may have changed. Copy that folder along with the checkpoint."
        )
    if config.order.dataloader_type == "cyclic" and config.order.shuffle == "full":
        raise StateError(
            f"There is no loader state in {hide(folder)}, so nothing shows that the run had this order, and samples "
            "could repeat. Copy that folder along with the checkpoint. If the job began on Bridge's own loader, set "
            "shuffle='megatron' and its origin. If the folder is lost and the seed and data are the run's, make it "
            f"with MimoLoader(config, layout, 0, consumed_samples={consumed}).save_state(that_folder, {step})."
        )
    return MimoLoader(config, layout, consumed_samples=consumed)


def _states_folder(checkpoints: str | os.PathLike[str]) -> str:
    """As text, since a `Path` would spoil a URL such as msc://profile/run."""
    return posixpath.join(os.fspath(checkpoints).rstrip("/"), BRIDGE_SUBFOLDER)


def _run_folder(load: str | os.PathLike[str]) -> str:
    """Bridge also loads from the folder of one iteration."""
    return re.sub(r"/iter_\d{7,}/*$", "", os.fspath(load))
