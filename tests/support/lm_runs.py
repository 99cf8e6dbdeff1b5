"""Runs Megatron-LM's real loop on gloo ranks, with the example's tiny model. One launch of ranks runs several jobs."""

import contextlib
import dataclasses
import functools
import gc
import io
import logging
import sys
import traceback
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist

from mimo_loader import DatasetConfig, MimoLoaderError
from support import loading
from support.ranks import on_ranks

GLOBAL = 12


@dataclasses.dataclass
class Job:
    """`change(setup)` may alter any argument of `pretrain_megatron_lm`, or replace `setup.entry`."""

    flags: str
    loader: dict = dataclasses.field(default_factory=dict)
    change: object = None


@dataclasses.dataclass
class Outcome:
    """What one rank saw. The dicts are by iteration, counted from 1."""

    trained: dict = dataclasses.field(default_factory=dict)  # sample ids, with an entry for each chunk
    evaluated: list = dataclasses.field(default_factory=list)  # sample ids, for each evaluation
    losses: dict = dataclasses.field(default_factory=dict)
    norms: dict = dataclasses.field(default_factory=dict)
    validation: list = dataclasses.field(default_factory=list)
    is_built: bool = False
    leads: bool = True  # among the ranks with its share
    error: Exception | None = None
    exit_code: int | None = None
    stats: dict | None = None
    remembered: list | None = None  # the iterations in which, says the loader, it served the last sample


def run(size, data, **jobs):
    """For each job, every rank's `Outcome`. `data` is a folder with train.jsonl and validation.jsonl."""
    ranks = on_ranks(size, _rank, str(data), jobs)
    return {name: [rank[name] for rank in ranks] for name in jobs}


def trained(ranks):
    """Each iteration's sample ids, over all DP ranks."""
    steps = {}
    for rank in ranks:
        for iteration, chunks in rank.trained.items():
            steps.setdefault(iteration, []).extend(chunks[0] if rank.leads else [])
    return {iteration: sorted(ids) for iteration, ids in steps.items()}


def evaluated(ranks):
    return [sorted(loading.flat(own)) for own in zip(*(rank.evaluated for rank in ranks if rank.leads), strict=True)]


def _rank(rank, data, jobs):
    from megatron.training import training
    from transformers import AutoProcessor

    import mimo_bridge

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch._dynamo.config.disable = True  # compiling Megatron's fused functions would take most of the time
    AutoProcessor.from_pretrained = functools.cache(AutoProcessor.from_pretrained)
    gc.freeze()  # checkpoints collect garbage, which takes long among so many modules
    outcomes = {}
    for name, job in jobs.items():
        with mimo_bridge.cpu_mode(), contextlib.redirect_stdout(io.StringIO()):
            try:
                outcomes[name] = _job(data, job)
            except Exception:
                raise RuntimeError(f"in the job {name}:\n{traceback.format_exc()}") from None
            dist.barrier()
            training.destroy_global_state()
    return outcomes


def _job(data, job):
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import schedules
    from megatron.training import checkpointing, global_vars, training

    import megatron_lm as example
    import mimo_bridge
    from mimo_loader.cli import demo
    from tiny_bridge.weights import seed_by_name

    sys.argv[1:] = [*example.FLAGS.split(), "--data", data, "--processor", demo.processor(None), *job.flags.split()]
    sys.argv += ["--lr-decay-style", "constant", "--override-opt_param-scheduler", "--distributed-timeout-minutes", "2"]
    args, seen = example.parse_and_validate_args(example.own_flags), Outcome()
    args.rank = dist.get_rank()
    cfg = example.pretrain_cfg_container_from_args(args)
    cfg.model.transformer.variable_seq_lengths, cfg.model.transformer.batch_p2p_sync = True, False
    sizes = {"micro_batch_size": args.micro_batch_size * args.data_parallel_size, "seq_length": args.seq_length}
    whole = None if args.step_batch_size_schedule else args.global_batch_size
    config = loading.config(f"{data}/train.jsonl", **{**sizes, "global_batch_size": whole, **job.loader})
    held_out = loading.config(dataset=DatasetConfig(path=f"{data}/validation.jsonl"), packing=config.packing, **sizes)

    def model_provider(**arguments):
        seen.is_built = True
        model = example.TinyVlm(**arguments)
        return seed_by_name(model, 0.05, model)

    setup = SimpleNamespace(
        entry=mimo_bridge.pretrain_megatron_lm,
        cfg=cfg,
        args=args,
        config=config,
        validation=held_out if args.eval_iters or args.full_validation else None,
        forward_step=example.forward_step,
        model_provider=model_provider,
        options={},
    )
    if job.change:
        job.change(setup)
    global_vars.set_run_config(cfg)

    def forward_step(data_iterator, model):
        return setup.forward_step(_noting(data_iterator, model, seen), model)

    with _recording(training, seen):
        before = [dict(vars(owner)) for owner in (training, checkpointing, schedules, cfg.data.dataloader)]
        try:
            arguments = ModelType.encoder_or_decoder, forward_step, setup.model_provider, setup.validation
            loader = setup.entry(cfg, setup.config, *arguments, **setup.options)
            seen.stats = loader.stats() if loader is not None else None
            if loader is not None and seen.trained:
                seen.remembered = loader.iterations_of(seen.trained[max(seen.trained)][0][-1])
        except MimoLoaderError as error:
            seen.error = error
        except SystemExit as stop:
            seen.exit_code = stop.code
        for owner, old in zip((training, checkpointing, schedules), before, strict=False):
            assert all(vars(owner)[name] is value for name, value in old.items() if callable(value))
        assert cfg.data.dataloader.dataloader_type in (before[-1]["dataloader_type"], "single")
    return seen


def _noting(data_iterator, model, seen):
    from megatron.core.utils import get_attr_wrapped_model, unwrap_model
    from megatron.training.global_vars import get_train_state

    groups = get_attr_wrapped_model(model, "pg_collection")
    seen.leads = groups.tp.rank() == groups.pp.rank() == 0
    chunk = getattr(unwrap_model(model), "vp_stage", None) or 0
    while True:
        batch = next(data_iterator)
        if model.training:
            chunks = seen.trained.setdefault(get_train_state().iteration + 1, {})
            chunks.setdefault(chunk, []).extend(batch.sample_ids)
        elif chunk == 0:
            seen.evaluated[-1].extend(batch.sample_ids)
        yield batch


@contextlib.contextmanager
def _recording(training, seen):
    from mimo_loader.common import patched

    stock_step, stock_evaluate = training.train_step, training.evaluate

    def train_step(*arguments, iteration, **options):
        result = stock_step(*arguments, iteration=iteration, **options)
        if result[0]:
            seen.losses[iteration + 1] = float(result[0]["lm loss"])
        if result[5] is not None:
            seen.norms[iteration + 1] = float(result[5])
        return result

    def evaluate(*arguments, **options):
        seen.evaluated.append([])
        result = stock_evaluate(*arguments, **options)
        seen.validation.extend(map(float, result[0].values()))
        return result

    with patched(training, "train_step", train_step), patched(training, "evaluate", evaluate):
        yield
