"""Lightning on the loader."""

from typing import Any

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from ..config import LoaderConfig
from ..errors import ConfigError, StateError
from ..layout import LANGUAGE
from ..loader import MimoLoader
from ..loader.internals import truncate_like
from .batches import (
    CHECKPOINT_KEY,
    EvaluationBatches,
    TrainingBatches,
    accumulation_of,
    check_config,
    with_sharded_default,
)
from .checks import check_model, is_sharded


class MimoDataModule(LightningDataModule):
    """The config gives the batch sizes, and so `accumulate_grad_batches`. In a fit, `loader` has the stats.

    def training_step(self, batch):
        return weighted_loss(self.model(**batch).loss, batch)

    trainer.fit(module, MimoDataModule(config, validation=held_out), ckpt_path="last")

    With `accept_changes`, a resume goes on with data that has changed since the checkpoint.
    """

    loader: MimoLoader

    def __init__(
        self, config: LoaderConfig, validation: LoaderConfig | None = None, *, accept_changes: bool = False
    ) -> None:
        super().__init__()
        for own in [config] if validation is None else [config, validation]:
            check_config(own)
        self._config, self._validation, self._accepts = config, validation, accept_changes
        self._opened: dict[str, TrainingBatches | EvaluationBatches] = {}

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        ranks = trainer.strategy.distributed_sampler_kwargs if trainer.world_size > 1 else {"num_replicas": 1}
        dp = ranks["num_replicas"]
        if dp != trainer.world_size and not isinstance(trainer.strategy, ModelParallelStrategy):
            raise ConfigError(
                f"{type(trainer.strategy).__name__} splits a sample over ranks, and it is not known over which. Use "
                "ModelParallelStrategy, or strategy='ddp'."
            )
        will_shard = isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)
        sharded = will_shard or is_sharded(trainer.lightning_module, self._deepspeed())
        parallelism = trainer.world_size, trainer.global_rank, sharded, trainer.world_size // dp
        if self._validation is not None:
            self._opened["validation"] = EvaluationBatches(self._validation, *parallelism)
        if stage == "fit":
            if trainer.overfit_batches:
                raise ConfigError(
                    "overfit_batches cannot hold the stream to the same batches; leave it out, and slice the dataset, "
                    "as in split='train[:24]'."
                )
            given = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = accumulation_of(self._config, given, "accumulate_grad_batches")
            config = with_sharded_default(self._config, sharded or bool(self._deepspeed()))
            self._opened["training"] = batches = TrainingBatches(config, *parallelism)
            self.loader = batches.loader
            for earlier in trainer.callbacks:  # a further fit() on the same data goes on in the stream
                if isinstance(earlier, _StateKeeper) and trainer.global_step and earlier.config == self._config:
                    batches.restore(earlier.saved(trainer), self._accepts)
            others = [callback for callback in trainer.callbacks if not isinstance(callback, _StateKeeper)]
            trainer.callbacks = [_StateKeeper(self._config, batches, self._accepts), *others]

    def train_dataloader(self) -> Any:
        return self._checked(self._opened["training"])

    def val_dataloader(self) -> Any:
        if "validation" not in self._opened:
            return []
        if "training" in self._opened:
            truncate_like(self.loader, self._opened["validation"].loader)
        return self._checked(self._opened["validation"])

    def test_dataloader(self) -> Any:
        return self.val_dataloader()

    def teardown(self, stage: str) -> None:
        for batches in self._opened.values():
            batches.loader.close()

    def _checked(self, batches: Any) -> Any:
        """Not in `setup`, since `configure_model` may make the model after that."""
        tp = batches.loader.layout.modules[LANGUAGE].tp
        check_model(self.trainer.lightning_module, [batches.loader.config], self._deepspeed(), tp)
        return batches

    def _deepspeed(self) -> dict[str, Any]:
        return getattr(self.trainer.strategy, "config", None) or {}


class _StateKeeper(Callback):
    """Puts the loader's state into checkpoints, and keeps Lightning's count of batches true to it."""

    def __init__(self, config: LoaderConfig, batches: TrainingBatches, accept_changes: bool) -> None:
        self.config, self._batches, self._accepts = config, batches, accept_changes
        self._first = 0  # Lightning's count of batches at the launch

    def on_train_start(self, trainer: Any, module: Any) -> None:
        each = self._batches.accumulation
        self._first = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if (
            trainer.num_training_batches % each or trainer.accumulate_grad_batches != each
        ) and not trainer.fast_dev_run:
            raise ConfigError(
                f"An epoch of {trainer.num_training_batches} batches would end inside a global batch of {each}; make "
                f"limit_train_batches a multiple of {each}."
            )

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """After a resume from an epoch's last batch, Lightning does not count the next epoch as begun. A second
        resume would then start that one over."""
        for counts in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
            counts.ready = counts.started = counts.processed + 1

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = self.saved(trainer)

    def saved(self, trainer: Any) -> dict[str, Any]:
        """A checkpoint holds no gradients, so a global batch that has not had its step is served again."""
        processed = trainer.fit_loop.epoch_loop.batch_progress.total.processed - self._first
        is_unfinished = processed < self._batches.drawn * self._batches.accumulation
        return self._batches.saved(before_last=is_unfinished)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        planned, each = len(self._batches), self._batches.accumulation
        self._batches.restore(checkpoint.get(CHECKPOINT_KEY), self._accepts)
        # Under FSDP and DeepSpeed, Lightning may have counted the run's steps before it loads the checkpoint.
        if planned != len(self._batches) and trainer.train_dataloader is not None and trainer.max_steps < 0:
            raise StateError(
                f"The run's epochs had {len(self._batches) // each} steps, and Lightning has planned with "
                f"{planned // each}, so its end and its schedule would move. Give its length as max_steps."
            )
        saved, loop = checkpoint[CHECKPOINT_KEY], checkpoint["loops"]["fit_loop"]
        progress = loop["epoch_loop.batch_progress"]
        _recount(progress, saved["global_batch_size"] // saved["micro_batch_size"], each)
        if 0 < progress["current"]["processed"] < len(self._batches) and not progress["is_last_batch"]:
            # Lightning counts an epoch as done if it was told to stop inside it, and would end the run that much early.
            for counts in loop["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1


def _recount(progress: dict[str, Any], saved_steps: int, steps: int) -> None:
    """Lightning counts micro-batches. Bring its counts to the last whole global batch, in today's micro-batches."""
    for counts in (progress["total"], progress["current"]):
        whole, rest = divmod(counts["processed"], saved_steps)
        is_unfinished = bool(rest) or counts["ready"] > counts["processed"]
        # A checkpoint from the end of a batch has not yet counted that one as completed.
        lag = 0 if is_unfinished else counts["processed"] - counts["completed"]
        counts.update(dict.fromkeys(counts, whole * steps), completed=whole * steps - lag)
        if is_unfinished:
            progress["is_last_batch"] = False
