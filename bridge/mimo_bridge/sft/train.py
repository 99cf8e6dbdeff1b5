"""What each rank of `mimo-sft` does, from joining the others to saving the model."""

import contextlib
import dataclasses
import itertools
import os

import torch
import torch.distributed as dist

from mimo_loader import ConfigError, MimoLoader, StateError, probe_horizon
from mimo_loader.cli.flags import DEFAULT_ITERATIONS, with_demo_parts
from mimo_loader.config.derived import global_batch_size
from mimo_loader.layout import encoders
from mimo_loader.loader.internals import schedule_of
from mimo_loader.models.processor import load_processor
from mimo_loader.plan.past import Past

from ..cpu import cpu_mode
from ..encoders import encoder_inputs
from ..timeouts import group_timeout, groups_with_timeout
from . import checkpoints, pretrained, tiny
from .dpo import PreferenceTrainer
from .groups import Grids
from .launch import has_gpus_for
from .options import Run, TrainOptions
from .report import Report
from .summary import read_summary, run_folder
from .trainer import Optimizer, Trainer
from .tuning import tuned
from .validation import Validation


def train(run: Run, rendezvous: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = has_gpus_for(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), speak=rank == 0)
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    timeout = group_timeout(run.config)
    dist.init_process_group("nccl" if on_gpu else "gloo", rendezvous, timeout, rank=rank, world_size=size)
    config = dataclasses.replace(
        with_demo_parts(run.config, run.layout, announce=rank == 0), device="cuda" if on_gpu else "cpu"
    )
    if run.options.freeze_vision:
        config = dataclasses.replace(config, frozen_encoders=tuple(encoders(run.layout)))
    with (
        contextlib.nullcontext() if on_gpu else cpu_mode(),
        groups_with_timeout(timeout),
        contextlib.ExitStack() as stack,
    ):
        loader = stack.enter_context(MimoLoader(config, run.layout))
        held_out = Validation(loader, run.options, stack) if run.options.do_validation else None
        _loop(run.options, loader, held_out, stack)
    dist.barrier()
    dist.destroy_process_group()


def _loop(options: TrainOptions, loader: MimoLoader, held_out: Validation | None, stack: contextlib.ExitStack) -> None:
    config, trainer = loader.config, make_trainer(options, loader)
    optimizer = Optimizer(trainer, options)
    first = _resume(options, trainer, optimizer, loader)
    if isinstance(trainer, PreferenceTrainer):
        trainer.fix_reference()
    micro_batches = global_batch_size(config) // config.micro_batch_size
    last = _last_iteration(options, loader, first, micro_batches)
    report = stack.enter_context(contextlib.closing(Report(loader, options, first, last)))

    def validate(iteration: int) -> None:
        if held_out is not None:
            report.validation(iteration, held_out.run(trainer))

    if options.try_heaviest_batch and first < last:
        _try_heaviest(trainer, optimizer, loader, micro_batches)
    validate(first)
    batches = report.watch(loader.stream()) if first < last else iter(())
    for iteration in range(first + 1, last + 1):
        if iteration in options.iterations_to_skip:
            loader.skip(1)
            report.skipped(iteration)
        else:
            loss = trainer.run(batches, micro_batches)
            loader.check_alignment()
            report.iteration(iteration, loss, optimizer.step(iteration, last))
        if options.checkpoint_dir and (iteration == last or iteration % (options.checkpoint_interval or last) == 0):
            checkpoints.save(options, iteration, trainer, optimizer.state, loader)
        if iteration == last or iteration % (options.eval_interval or last) == 0:
            validate(iteration)
    report.summary()
    if options.output_dir:
        checkpoints.export(options, trainer, load_processor(config).stock)


def _try_heaviest(trainer: Trainer, optimizer: Optimizer, loader: MimoLoader, micro_batches: int) -> None:
    """As often as the pipeline holds at once, and beside the memory that Adam takes in its first step."""
    learning = [own for own in trainer.weights.values() if own.requires_grad and own not in optimizer.state]
    moments = [own.new_zeros(2, *own.shape) for own in learning]
    count = min(micro_batches, 1 + sum(module.pp for module in loader.layout.modules.values()))
    with torch.random.fork_rng([torch.cuda.current_device()] if trainer.device == "cuda" else []):
        for module in loader.layout.modules:
            trainer.run(itertools.repeat(loader.heaviest_batch(module)), count)
            if loader.role.rank == 0:
                print(f"The epoch's heaviest micro-batch for {module} fits.", flush=True)
    del moments


def make_trainer(options: TrainOptions, loader: MimoLoader) -> Trainer:
    grids, processor, config = Grids(loader.layout), load_processor(loader.config), loader.config
    inputs = encoder_inputs(config, loader.layout)
    if idle := [name for name in encoders(loader.layout) if name not in inputs]:
        raise ConfigError(
            f"The layout has the module {idle[0]!r}, and {processor.name} takes only "
            f"{', '.join(processor.modalities)}; leave that module out."
        )
    chunks = []
    for role in loader.layout.roles(dist.get_rank()):
        modality = inputs[role.module].modalities[0] if role.module in inputs else None
        if options.hf_model:
            chunk = pretrained.build(grids, role, options.hf_model, modality, options.moe_aux_loss_coeff)
        else:
            chunk = tiny.build(grids, role, processor, config.seq_length, modality)
        chunks.append(tuned(chunk, options))
        chunk.module.to(config.device)
    parts = grids, chunks, inputs, config.device, options.bf16
    if config.objective == "sft":
        return Trainer(*parts)
    if coeff := getattr(chunks[-1].module, "aux_coeff", 0):
        raise ConfigError(
            f"The loss that balances experts has the weight {coeff:g}, and --objective preference trains without that "
            "loss; pass --moe-aux-loss-coeff 0."
        )
    return PreferenceTrainer(*parts, beta=options.beta)


def _resume(options: TrainOptions, trainer: Trainer, optimizer: Optimizer, loader: MimoLoader) -> int:
    """Load the checkpoint, if one is asked for, and give its iteration."""
    source, target = options.resumed_folder, options.checkpoint_dir
    summary = read_summary(source) if source else None
    if isinstance(options.load_checkpoint, str) and not summary:
        raise StateError(
            f"{source} holds no checkpoint that can be resumed; pass the folder that --checkpoint-dir named, or one of "
            "its iter_ folders that has a summary.json."
        )
    if not (source and summary):
        _check_is_free(target, None)
        return 0
    folder = run_folder(source, summary)
    goes_on_in_place = folder == source and _is_same(source, target)
    if not goes_on_in_place:
        _check_is_free(target, folder)
    reference = trainer.reference if isinstance(trainer, PreferenceTrainer) else None
    checkpoints.load(folder, summary, options, trainer.chunks, optimizer.state, reference)
    loader.restore_state(
        folder, summary.iteration, accept_changes=options.accept_changes, restart_if_changed=options.restart_if_changed
    )
    if late := list(filter(Past.of(schedule_of(loader)).has_trained, options.iterations_to_skip)):
        raise StateError(
            f"--iterations-to-skip has {late[0]}, which the checkpoint of iteration {summary.iteration} has trained "
            f"on. Remove it, or go back with --load-checkpoint {folder}/iter_NNNNNNN and a new --checkpoint-dir."
        )
    return summary.iteration


def _check_is_free(target: str | None, earlier_run: str | None) -> None:
    """For a run that does not go on from the last checkpoint in its own folder."""
    if target and (read_summary(target) or _is_same(target, earlier_run)):
        raise StateError(
            f"{target} already holds a checkpoint, which this run would replace. To go on from its last one, pass "
            "--load-checkpoint without a folder. Otherwise choose a new --checkpoint-dir."
        )


def _is_same(folder: str, other: str | None) -> bool:
    return other is not None and os.path.realpath(folder) == os.path.realpath(other)


def _last_iteration(options: TrainOptions, loader: MimoLoader, first: int, micro_batches: int) -> int:
    # Counted from the loader's place, since the iterations before a resume may have had another size.
    end_of_epoch = first + len(loader) // micro_batches
    if options.train_full_dataset:
        if first == 0:
            return probe_horizon(loader.config).iterations
        return end_of_epoch if loader.epoch == 0 else first
    last = DEFAULT_ITERATIONS if options.train_iters is None else options.train_iters
    if loader.config.order.dataloader_type == "single" and last > end_of_epoch:
        raise ConfigError(
            f"The 'single' order ends at iteration {end_of_epoch}, before the {last} asked for; pass "
            "--train-full-dataset, a lower --train-iters or --dataloader-type cyclic."
        )
    return last
