"""Runs Megatron-Bridge's real ordinary loop, `vlm_step` and Qwen2.5-VL on gloo ranks, many times in one launch."""

import contextlib
import dataclasses
import functools
import io
import logging
import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from mimo_loader import MimoLoaderError
from mimo_loader.cli import demo
from support.processors import trl_template
from support.ranks import on_ranks


@functools.cache
def video_processor():
    """The built-in one as Qwen2.5-VL's, which takes video."""
    import transformers as t

    own = t.AutoProcessor.from_pretrained(demo.processor(None))
    videos = t.Qwen2VLVideoProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    parts, folder = (own.image_processor, own.tokenizer, videos), Path(os.environ["MIMO_LOADER_CACHE"], "with-video")
    t.Qwen2_5_VLProcessor(*parts, chat_template=trl_template("qwen2_5_vl")).save_pretrained(folder)
    return str(folder)


def launch(size, data, **jobs):
    """For each job, what each rank saw. `data` has loader settings for all jobs, and a job has `run`'s arguments."""
    ranks = on_ranks(size, _rank, data, jobs)
    return {name: [own[name] for own in ranks] for name in jobs}


def _rank(rank, data, jobs):
    return {name: run(**{**job, "loader": data | job.get("loader", {})}) for name, job in jobs.items()}


def run(flags="", loader=None, bridge=None, held_out=None, change=None, wrap=None):
    """`bridge` has settings by their dotted names. `change(cfg, config)` may return another loader config, and
    `wrap(forward_step)` another step."""
    import megatron_bridge_vlm as example
    from tiny_bridge import stand_ins

    stand_ins.install()
    from megatron.bridge.training import vlm_step

    import mimo_bridge
    from tiny_bridge.unsplit import on_cpu

    parsed = example.parse_flags(f"--train-iters 4 {flags}".split())
    config = dataclasses.replace(example.loader_config(parsed), **{"global_batch_size": 8, **(loader or {})})
    cfg = example.bridge_config(parsed, config)
    cfg.validation.eval_interval = 1
    for path, value in (bridge or {}).items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, cfg), name, value)
    config = (change and change(cfg, config)) or config
    validation = held_out and dataclasses.replace(config, dataset=held_out)

    seen = SimpleNamespace(losses=[], norms=[], validation=[], ids=[], error=None, stats=None, is_built=False)
    cfg.model.register_pre_wrap_hook(lambda chunks: setattr(seen, "is_built", True) or chunks)
    step = wrap(vlm_step.forward_step) if wrap else vlm_step.forward_step
    warnings.simplefilter("ignore")
    logging.disable()
    reading = functools.partial(_read, seen, vlm_step.get_batch_from_iterator)
    with on_cpu(), mock.patch.object(vlm_step, "get_batch_from_iterator", reading):
        before = _hooks(cfg)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                seen.stats = mimo_bridge.pretrain(cfg, step, config, validation, callbacks=_recording(seen)).stats()
        except (MimoLoaderError, FileNotFoundError, SystemExit) as error:
            seen.error = error
        assert _hooks(cfg) == before
    dist.barrier()
    for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD}:  # their threads would slow later jobs
        dist.destroy_process_group(group)
    return seen


def _read(seen, stock, iterator, *arguments, **options):
    batch = next(iterator)
    if torch.is_grad_enabled():
        seen.ids.append(batch.sample_ids)
    return stock(iter([batch]), *arguments, **options)


def _recording(seen):
    from megatron.bridge.training.callbacks import Callback

    class Recording(Callback):
        def on_train_step_end(self, context):
            if context.grad_norm is not None:
                seen.norms.append(float(context.grad_norm))
            seen.losses += map(float, context.loss_dict.values())

        def on_eval_end(self, context):
            seen.validation += map(float, context.total_loss_dict.values())

    return [Recording()]


def _hooks(cfg):
    """Everything that `pretrain` may patch."""
    from megatron.bridge.training import eval as evaluation
    from megatron.bridge.training import losses, pretrain, setup, train, vlm_step

    owners = (evaluation, losses, pretrain, setup, train, vlm_step)
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return functions, cfg.dataset, cfg.dist.distributed_timeout_minutes, cfg._checkpoint_load_required
