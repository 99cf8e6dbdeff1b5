"""What each rank of `mimo-sft` does, from joining the others to saving the model."""

import contextlib
import dataclasses
import logging
import os
import re
from typing import Any

import torch
import torch.distributed as dist

from mimo_loader import ConfigError, MimoLoader, StateError, probe_horizon
from mimo_loader.cli.flags import with_demo_parts
from mimo_loader.config import global_batch_size, order_kind
from mimo_loader.layout import LANGUAGE, encoders
from mimo_loader.prepare.processor import encoder_key, load_processor
from mimo_loader.prepare.shares import first_modalities

from ..cpu import cpu_mode
from ..patching import group_timeout, patient_groups
from . import checkpoints, pretrained, tiny
from .options import Run, TrainOptions
from .report import Report
from .trainer import Groups, Trainer
from .validation import Validation

logger = logging.getLogger("mimo_loader")
_DEFAULT_ITERATIONS = 40
_CONNECTOR = re.compile(r"\.(connector|merger|audio_tower\.proj)\.")


def train(run: Run, rendezvous: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus, neighbours = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_gpu = gpus >= neighbours
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    elif gpus and rank == 0:
        logger.warning("NCCL needs a GPU for each of %d ranks and there are %d, so the CPU is used.", neighbours, gpus)
    timeout = group_timeout(run.config)
    dist.init_process_group("nccl" if on_gpu else "gloo", rendezvous, timeout, rank=rank, world_size=size)
    config = dataclasses.replace(
        with_demo_parts(run.config, run.layout, announce=rank == 0), device="cuda" if on_gpu else "cpu"
    )
    with contextlib.nullcontext() if on_gpu else cpu_mode(), patient_groups(timeout), contextlib.ExitStack() as stack:
        loader = stack.enter_context(MimoLoader(config, run.layout))
        held_out = Validation(loader, run.options, stack) if run.options.do_validation else None
        _loop(run.options, loader, held_out)
    dist.barrier()
    dist.destroy_process_group()


def _loop(options: TrainOptions, loader: MimoLoader, held_out: Validation | None) -> None:
    config, trainer = loader.config, _make_trainer(options, loader)
    learning = [weight for weight in trainer.piece.weights.values() if weight.requires_grad]
    rate = (2e-5 if options.hf_model else 3e-3) if options.lr is None else options.lr
    optimizer = torch.optim.AdamW(learning, rate, weight_decay=0.0) if learning else None
    first = _resume(options, trainer, optimizer, loader)
    micro_batches = global_batch_size(config) // config.micro_batch_size
    last = _last_iteration(options, loader, first, micro_batches)
    report = Report(loader, options.log_file, first, last)

    def validate(iteration: int) -> None:
        if held_out is not None:
            report.validation(iteration, *held_out.run(trainer))

    validate(first)
    batches = report.watch(loader.stream()) if first < last else iter(())
    for iteration in range(first + 1, last + 1):
        if iteration in options.iterations_to_skip:
            loader.skip(1)
            report.skipped(iteration)
        else:
            loss = trainer.run(batches, micro_batches).mean
            loader.check_alignment()
            if optimizer:
                optimizer.step()
            report.iteration(iteration, loss)
        if options.checkpoint_dir and (iteration == last or iteration % (options.checkpoint_interval or last) == 0):
            checkpoints.save(options.checkpoint_dir, iteration, trainer, optimizer, loader)
        if iteration == last or iteration % (options.eval_interval or last) == 0:
            validate(iteration)
    report.summary()
    if options.output_dir:
        _export(options, trainer, loader)


def _make_trainer(options: TrainOptions, loader: MimoLoader) -> Trainer:
    groups, processor, config = Groups(loader.layout), load_processor(loader.config), loader.config
    modalities = first_modalities(config, loader.layout, processor)
    if idle := [name for name in encoders(loader.layout) if name not in modalities]:
        raise ConfigError(
            f"The layout has the module {idle[0]!r}, and {processor.name} takes only "
            f"{', '.join(processor.modalities)}; leave that module out."
        )
    modality = modalities.get(groups.role.module)  # None for the language model
    if options.hf_model:
        piece = pretrained.build(groups, options.hf_model, modality)
    else:
        piece = tiny.build(groups, processor, config.seq_length, modality)
    piece.module.to(config.device)
    for name, weight in piece.weights.items():
        in_tower = options.freeze_vision and not _CONNECTOR.search(name)
        weight.requires_grad_(not (options.freeze_llm if groups.role.module == LANGUAGE else in_tower))
    placeholders = {module: processor.builder.placeholder_ids[name] for module, name in modalities.items()}
    keys = {module: encoder_key(config, processor, name) for module, name in modalities.items()}
    return Trainer(groups, piece, placeholders, keys)


def _resume(options: TrainOptions, trainer: Trainer, optimizer: Any, loader: MimoLoader) -> int:
    """Load the checkpoint, if one is asked for, and give its iteration."""
    source = options.checkpoint_dir if options.load_checkpoint is True else options.load_checkpoint
    target = options.checkpoint_dir
    if target and checkpoints.latest(target) and not (source and os.path.realpath(source) == os.path.realpath(target)):
        raise StateError(
            f"{target} already holds a checkpoint, which this run would replace. Pass --load-checkpoint to go "
            "on from it, or choose another --checkpoint-dir."
        )
    summary = checkpoints.latest(source) if source else None
    if source and summary:
        checkpoints.load(source, summary, trainer, optimizer)
        loader.restore_state(source, summary["iteration"], restart_if_changed=options.restart_if_changed)
        return summary["iteration"]
    if isinstance(options.load_checkpoint, str):
        raise StateError(f"{source} holds no checkpoint; pass the folder that --checkpoint-dir named.")
    return 0


def _last_iteration(options: TrainOptions, loader: MimoLoader, first: int, micro_batches: int) -> int:
    # Counted from the loader's place, since the iterations before a resume may have had another size.
    end_of_epoch = first + len(loader) // micro_batches
    if options.train_full_dataset:
        if first == 0:
            return probe_horizon(loader.config).iterations
        return end_of_epoch if loader.epoch == 0 else first
    last = _DEFAULT_ITERATIONS if options.train_iters is None else options.train_iters
    if order_kind(loader.config.order) == "single" and last > end_of_epoch:
        raise ConfigError(
            f"The 'single' order ends at iteration {end_of_epoch}, before the {last} asked for; pass "
            "--train-full-dataset, a lower --train-iters or --dataloader-type cyclic."
        )
    return last


def _export(options: TrainOptions, trainer: Trainer, loader: MimoLoader) -> None:
    own = trainer.piece.weights if checkpoints.file_of(trainer.role) else {}
    pieces: Any = [None] * loader.layout.world_size if trainer.role.rank == 0 else None
    dist.gather_object({name: weight.detach().cpu() for name, weight in own.items()}, pieces)
    if pieces:
        weights = {name: weight for piece in pieces for name, weight in piece.items()}
        pretrained.save(str(options.hf_model), weights, load_processor(loader.config).stock, str(options.output_dir))
        print(f"Saved the model to {options.output_dir}.", flush=True)
