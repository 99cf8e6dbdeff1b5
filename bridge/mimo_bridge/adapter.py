"""What every Megatron training loop needs of the loader: batches, saved states and the guard.

Megatron's checkpoints hold only a count of samples. So rank 0 writes a state under the save path when a launch starts
and at every save interval. A resume loads the last state at or before its iteration, and plans on from there to the
checkpoint's count. That also covers a save on a signal, and the rerun state machine's save in the middle of a step.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mimo_loader import Batch, ConfigError, Layout, LoaderConfig, MimoLoader, StateError
from mimo_loader.config.derived import datasets_of, global_batch_size
from mimo_loader.config.secrets import hide
from mimo_loader.loader.internals import Request, fill_passes, restore, truncate_like
from mimo_loader.loader.saved_states import BRIDGE_SUBFOLDER, read_state, saved_iterations
from mimo_loader.manifests import expand


class Loop(NamedTuple):
    """How errors name a training loop, and our function that runs it."""

    name: str
    entry: str
    needs_state: bool = False  # to resume, even in an order that a count would give


BRIDGE = Loop("Bridge", "pretrain()")
MEGATRON_LM = Loop("Megatron-LM", "pretrain_megatron_lm()", needs_state=True)


class Batches(Iterator[Batch]):
    """The `data_iterator` that a forward step receives. Its `loader` has the stats and the state."""

    fixed_shape: str | None = None  # the setting, if any, that needs batches of one shape

    def __init__(self, loader: MimoLoader, on_move: Callable[[bool], None] = lambda skipped: None) -> None:
        self.loader, self._on_move = loader, on_move
        self._stream = loader.stream()

    def __next__(self) -> Batch:
        batch = next(self._stream)
        if self.fixed_shape and any(batch.sequence_samples.count(n) > 1 for n in range(len(batch.sample_ids))):
            raise ConfigError(
                f"One of the samples {list(batch.sample_ids)} has several sequences, as a chat with reasoning may, and "
                f"{self.fixed_shape} needs batches of one shape. Turn it off, or set the dataset's learn='last'."
            )
        self._on_move(False)
        return batch

    def skip(self) -> None:
        """One global batch."""
        self.loader.skip(1)
        self._on_move(True)

    def check_step(self, loop: Loop, position: int) -> None:
        """The guard, a collective. `position` is the loop's count of samples after this step or evaluation."""
        # No loop draws batches on an encoder's later stages. Theirs are empty, and only keep the count.
        while not self.loader.role.reads_text and self.loader.consumed_samples < position:
            next(self)
        self.loader.check_alignment()
        if self.loader.consumed_samples != position:
            raise StateError(
                f"The loader is at {self.loader.consumed_samples} samples and {loop.name} at {position}, so a "
                "checkpoint would resume elsewhere. Draw one batch in each forward step, and pass over batches with "
                "cfg.train.iterations_to_skip."
            )


def open_training(
    loop: Loop,
    config: LoaderConfig,
    layout: Layout,
    checkpoint: Any,
    step: int,
    consumed: int,
    accept_changes: bool = False,
) -> Batches:
    """From the end of iteration `step`, with `consumed` samples behind it. `checkpoint` is `cfg.checkpoint`."""
    if step:
        loader = _resumed_loader(loop, config, layout, checkpoint, step, consumed, accept_changes)
    else:
        loader = MimoLoader(config, layout)
    return _saving_states(loader, checkpoint, step)


def resized(loader: MimoLoader, config: LoaderConfig, checkpoint: Any, step: int) -> Batches:
    """Close `loader`, and go on from the end of iteration `step` with the batch size of `config`."""
    loader.close()
    following = MimoLoader(config, loader.layout)
    following.load_state_dict(loader.state_dict())
    return _saving_states(following, checkpoint, step)


def _saving_states(loader: MimoLoader, checkpoint: Any, step: int) -> Batches:
    states = _StateWriter(loader, checkpoint, step)
    states.write_if_due()
    return Batches(loader, states.write_if_due)


def open_validation(training: MimoLoader, config: LoaderConfig, consumed: int, batch_size: int) -> Batches:
    """From the loop's count of evaluated samples. `batch_size` is that of an evaluation's global batch.

    Each pass is filled up to whole global batches, so a count means the same rows at every micro-batch size.
    """
    loader = MimoLoader(config, training.layout, evaluation=True)
    truncate_like(training, loader)
    fill_passes(loader, batch_size, consumed)
    return Batches(loader)


class _StateWriter:
    """`settings` is `cfg.checkpoint`, and the loader stands at the end of `first_step`."""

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
    loop: Loop, config: LoaderConfig, layout: Layout, settings: Any, step: int, consumed: int, accept_changes: bool
) -> MimoLoader:
    """A loader that stands where the checkpoint of iteration `step` was saved."""
    folder = _states_folder(_run_folder(settings.load or settings.save or "."))
    earlier = [iteration for iteration in saved_iterations(folder) if iteration <= step]
    if earlier:
        state, loader = read_state(folder, earlier[-1]), MimoLoader(config, layout)
        request = Request(
            accept_changes,
            consumed=consumed,
            iteration=step,
            how_to_accept=f"give {loop.entry} accept_changes=True",
            how_to_restart="give the checkpoint as cfg.checkpoint.pretrained_checkpoint to start a new run from it",
        )
        restore(loader, state, request)
        return loader
    if len(datasets_of(expand(config))) > 1:
        raise StateError(
            f"There is no loader state in {hide(folder)}, and a blend cannot resume from a count alone, since its "
            "weights may have changed. Copy that folder along with the checkpoint."
        )
    is_shuffled = config.order.dataloader_type == "cyclic" and config.order.shuffle == "full"
    if is_shuffled or loop.needs_state:
        raise StateError(
            f"There is no loader state in {hide(folder)}, so nothing shows that the run had this order, and samples "
            f"could repeat. Copy that folder along with the checkpoint. If the job began on {loop.name}'s own loader, "
            "set shuffle='megatron' and its origin. If the folder is lost and the seed and data are the run's, make "
            f"it with MimoLoader(config, layout, 0, consumed_samples={consumed}).save_state(that_folder, {step})."
        )
    return MimoLoader(config, layout, consumed_samples=consumed)


def _states_folder(checkpoints: str | os.PathLike[str]) -> str:
    """As text, since a `Path` would spoil a URL such as msc://profile/run."""
    return posixpath.join(os.fspath(checkpoints).rstrip("/"), BRIDGE_SUBFOLDER)


def _run_folder(load: str | os.PathLike[str]) -> str:
    """Bridge also loads from the folder of one iteration."""
    return re.sub(r"/iter_\d{7,}/*$", "", os.fspath(load))
