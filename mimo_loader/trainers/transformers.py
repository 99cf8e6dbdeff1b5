"""transformers' `Trainer` on the loader."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers import EvalPrediction, PreTrainedModel, Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from ..batch.rows import IGNORED
from ..common import patched
from ..config import LoaderConfig
from ..errors import ConfigError, StateError
from ..layout import check_micro_batch
from ..loader import MimoLoader
from ..loader.internals import truncate_like
from ..models.processor import load_processor
from . import trl
from .batches import (
    CHECKPOINT_KEY,
    EvaluationBatches,
    TrainingBatches,
    WeightedBatch,
    accumulation_of,
    loss_terms,
    weighted_loss,
    with_sharded_default,
)
from .checks import (
    check_arguments,
    check_model,
    check_objective,
    is_sharded,
    pretrained_in,
    set_batch_sizes,
    tp_size_of,
)


class MimoTrainer(Trainer):
    """A `Trainer` whose datasets are `LoaderConfig`s. The config, and not `args`, gives the batch sizes.

        trainer = MimoTrainer(model, args, train_dataset=config, eval_dataset=held_out)
        trainer.train(resume_from_checkpoint=True)

    For a subclass of `Trainer`, put this one first: `class Mine(MimoTrainer, trl.SFTTrainer)`, or
    `trl.DPOTrainer` for pairs. Once training has begun, `loader` has the stats. With `accept_changes`, a resume goes
    on with data that has changed.
    """

    loader: MimoLoader

    @trl.taking_reference
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        train_dataset: LoaderConfig | None = None,
        eval_dataset: LoaderConfig | dict[str, LoaderConfig] | None = None,
        accept_changes: bool = False,
        **options: Any,
    ) -> None:
        args = args or trl.default_arguments(self)
        held_out = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        configs = [own for own in (train_dataset, *held_out) if own is not None]
        for config in configs:
            check_objective(self, config)
        first = next(iter(configs), None)
        self._tp = tp_size_of(self, model, args)
        dp = args.world_size // self._tp
        check_arguments(args, options, first, dp)
        if hasattr(args, "pad_to_multiple_of"):  # TRL would turn "auto" into 128, and `args` could not be used again
            args.pad_to_multiple_of = None
        if first is not None:  # so that checkpoints hold the processor that was trained with
            options["processing_class"] = copy.deepcopy(load_processor(first).stock)
        if getattr(args, "assistant_only_loss", False):  # the loader does that, and TRL would ask it of the stand-in
            args.assistant_only_loss = False
        if train_dataset is not None:
            accumulation = accumulation_of(
                train_dataset, args.gradient_accumulation_steps, "gradient_accumulation_steps"
            )
            check_micro_batch(train_dataset.micro_batch_size, [dp])
            set_batch_sizes(args, train_dataset.micro_batch_size // dp, accumulation)
        args.ignore_data_skip = False  # nothing is replayed, and so Trainer keeps its count within the epoch
        # Constructors only look at the datasets. TRL leaves one alone that has images.
        stand_in = datasets.Dataset.from_dict({"images": [[]]})
        super().__init__(model, args=args, train_dataset=stand_in, eval_dataset=eval_dataset and stand_in, **options)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if train_dataset is not None:  # accelerator_config may have set it since
            accumulation_of(train_dataset, self.args.gradient_accumulation_steps, "accelerator_config's num_steps")
        self._check_model([] if first is None else [first])
        self._evaluations: dict[int, tuple[LoaderConfig, EvaluationBatches]] = {}
        self._evaluated: list[torch.Tensor] | None = None  # each batch's summed loss, its terms and its samples
        self._keeper = _StateKeeper(accept_changes)
        self.add_callback(self._keeper)
        if self.compute_loss_func is None:
            self.loss_is_scaled_for_ga = False
        if self.label_smoother:  # Trainer shifts the labels only for models that it lists as plain language models
            self.label_smoother: Any = functools.partial(self.label_smoother, shift_labels=True)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint and (self._tp > 1 or getattr(self, "is_distributed_loading_by_transformers", False)):
            raise StateError(
                "Trainer cannot resume a model that from_pretrained has split, since it saves no optimizer state for "
                "one. Load the checkpoint's weights and start a new run. For a run that must resume, use Trainer's "
                "fsdp or deepspeed, or Lightning's ModelParallelStrategy."
            )
        self._keeper.resumed = _saved_in(resume_from_checkpoint, self.args.output_dir)
        if self._keeper.resumed and getattr(self.args, "sync_ref_model", False):
            warnings.warn(
                "sync_ref_model=True moves the reference, and a checkpoint does not hold it, so this run goes on from "
                "the reference that it was given now. Leave sync_ref_model out for a run that must resume exactly.",
                stacklevel=2,
            )
        # The loader seeks, so there is nothing to pass over at a resume.
        with patched(transformers.trainer, "skip_first_batches", lambda batches, *_, **__: batches):
            return super().train(resume_from_checkpoint, *arguments, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Trainer loads a checkpoint's weights by the model's own names, and passes over those that differ. For
        Qwen2.5-VL, LLaVA and others, all that it saves do, so a resumed run would have its first weights again."""
        with contextlib.ExitStack() as stack:
            if _internal_call:
                save = functools.partialmethod(PreTrainedModel.save_pretrained, save_original_format=False)
                stack.enter_context(patched(PreTrainedModel, "save_pretrained", save))
            super().save_model(output_dir, _internal_call)

    def get_train_dataloader(self) -> TrainingBatches:
        if self.train_dataset is None:
            raise ConfigError("There is nothing to train on; pass a LoaderConfig as train_dataset.")
        ranks, rank, sharded, tp = self._parallelism()
        gathers = bool(trl.trl_bases(self))  # its metrics, at every micro-batch
        syncs = self.is_deepspeed_enabled or self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        config = with_sharded_default(self.train_dataset, sharded or gathers or syncs)
        self._keeper.batches = TrainingBatches(config, ranks, rank, sharded, tp)
        if self._keeper.resumed:  # Trainer counts its steps before it loads its state
            self._keeper.batches.keep_epoch_length(self._keeper.resumed)
        self.loader = self._keeper.batches.loader
        return self._keeper.batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvaluationBatches:
        named: Any = self.eval_dataset
        config = named[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or named
        if config is None:
            raise ConfigError("There is nothing to evaluate on; pass a LoaderConfig as eval_dataset.")
        if id(config) not in self._evaluations:
            check_objective(self, config)
            batches = EvaluationBatches(config, *self._parallelism())
            self._check_model([config])
            self._evaluations[id(config)] = config, batches
        batches = self._evaluations[id(config)][1]
        if hasattr(self, "loader"):
            truncate_like(self.loader, batches.loader)
        return batches

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationBatches:
        return self.get_eval_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        return len(dataloader) * dataloader.loader.config.micro_batch_size

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], Any]:
        """Without a count of tokens, Trainer averages over the accumulation steps, as the weights expect."""
        batches, tokens = super().get_batch_samples(*arguments, **options)
        return batches, tokens if self.compute_loss_func else None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Some models ignore `num_items_in_batch`, but all give their batch's mean, so that is weighted."""
        counts_itself = self.compute_loss_func is not None
        if counts_itself and self._evaluated is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        own_tokens = torch.tensor(max(1, inputs.num_supervised_tokens), device=self.args.device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self.args, "average_tokens_across_devices", False))
            if trl.is_dpo(self):
                stack.enter_context(trl.metrics_by_pairs(self, inputs.num_pairs))
                # With dropout the sides' embeddings differ, and a compiled model would be traced again in each step.
                if self.args.disable_dropout and not self.args.torch_compile:
                    stack.enter_context(trl.encoding_once(pretrained_in(self.model), pretrained_in(self.ref_model)))
            result = super().compute_loss(model, inputs, return_outputs, own_tokens if counts_itself else None)
        loss = weighted_loss(result[0] if return_outputs else result, inputs)
        if self._evaluated is not None:
            terms = loss_terms(inputs)
            self._evaluated.append(torch.tensor([loss.item() * terms, terms, len(inputs.sample_ids)]).double())
        return (loss, result[1]) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """Trainer computes no loss for a batch without labels, and filler is told by its labels."""
        if "completion_mask" not in inputs:
            return super().prediction_step(model, inputs, *arguments, **options)
        with patched(self, "label_names", ["completion_mask"]):
            loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        return loss, logits, labels if labels is None or inputs.num_pairs else torch.full_like(labels, IGNORED)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Trainer's own loss is the mean of the batches' means, and its rows include the filler."""
        evaluated: list[torch.Tensor] = []
        with contextlib.ExitStack() as stack:
            stack.callback(dataloader.loader.close)
            stack.enter_context(patched(self, "_evaluated", evaluated))
            if not self.args.eval_use_gather_object:
                stack.enter_context(patched(self, "gather_function", self._gather_rows))
            if metrics := self.compute_metrics:
                stack.enter_context(patched(self, "compute_metrics", functools.partial(_on_real_rows, metrics)))
            output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        own = torch.stack(evaluated).sum(dim=0).to(self.args.device)
        total, terms, samples = self.accelerator.reduce(own, "sum").tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = total / (terms or 1)
        predictions, labels = _real_rows(output.label_ids, output.predictions, output.label_ids)
        return output._replace(predictions=predictions, label_ids=labels, num_samples=int(samples) // self._tp)

    def _gather_rows(self, values: Any) -> Any:
        """A sample may have several rows, so ranks have unequally many. Those that are added look like filler."""

        def once(rows: torch.Tensor) -> torch.Tensor:
            return rows.unflatten(0, (self.args.world_size, -1))[:: self._tp].flatten(0, 1)

        joined = self.accelerator.gather(self.accelerator.pad_across_processes(values, dim=0, pad_index=IGNORED))
        return recursively_apply(once, joined) if self._tp > 1 else joined

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Trainer moves each tensor itself, and a moved `input_ids` carries no attributes."""
        moved = super()._prepare_inputs(inputs)
        return WeightedBatch(moved, **vars(inputs)) if isinstance(inputs, WeightedBatch) else moved

    def _check_model(self, configs: list[LoaderConfig]) -> None:
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        check_model(self.model, configs, self._deepspeed(), self._tp, parallelism)

    def _parallelism(self) -> tuple[int, int, bool, int]:
        """The number of ranks, this one, whether they shard the model, and how many are TP peers."""
        sharded = self.is_fsdp_enabled or is_sharded(self.model, self._deepspeed())
        return self.args.world_size, self.args.process_index, sharded, self._tp

    def _deepspeed(self) -> dict[str, Any]:
        return self.accelerator.state.deepspeed_plugin.deepspeed_config if self.is_deepspeed_enabled else {}


class _StateKeeper(TrainerCallback):
    """The loader's state lives in Trainer's, and so in each checkpoint's trainer_state.json."""

    batches: TrainingBatches
    resumed: dict[str, Any] | None = None

    def __init__(self, accept_changes: bool) -> None:
        self._accepts = accept_changes

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            self.batches.restore(state.stateful_callbacks.get(CHECKPOINT_KEY), self._accepts)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[CHECKPOINT_KEY] = self.batches.saved()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.batches.loader.close()


def _saved_in(checkpoint: str | bool | None, output_dir: str) -> dict[str, Any] | None:
    """Our entry, if Trainer would resume from one."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True else checkpoint
    if not folder or not (path := Path(folder, TRAINER_STATE_NAME)).is_file():
        return None
    return TrainerState.load_from_json(path).stateful_callbacks.get(CHECKPOINT_KEY)


def _on_real_rows(compute_metrics: Callable[[Any], Any], seen: Any) -> Any:
    predictions, labels, inputs = _real_rows(seen.label_ids, seen.predictions, seen.label_ids, seen.inputs)
    return compute_metrics(EvalPrediction(predictions, labels, inputs, seen.losses))


def _real_rows(labels: Any, *values: Any) -> tuple[Any, ...]:
    """Each value without its rows of filler, which have no label."""

    def kept(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(kept, value))
        has_rows = isinstance(value, np.ndarray) and len(value) == len(labels)
        return value[(labels != IGNORED).any(axis=1)] if has_rows else value

    return values if labels is None else kept(values)
