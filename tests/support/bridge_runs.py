"""Runs Megatron-Bridge's real loop on gloo ranks, with the example's tiny model and its stand-ins."""

import contextlib
import dataclasses
import io
import warnings
from typing import NamedTuple

from mimo_loader import Layout, MimoLoaderError
from support.ranks import on_ranks


class Outcome(NamedTuple):
    """What one rank saw."""

    losses: list
    norms: list
    validation: list
    forwards: int
    error: Exception | None
    note: object


def job(components, flags=""):
    """The example's flags, Bridge's config and the loader's, for a caller to change."""
    from transformers import AutoProcessor

    import megatron_bridge as example
    from tiny_bridge import stand_ins

    stand_ins.install()
    from tiny_bridge import model

    parsed = example.parse_flags(f"--tiny --seq-length 512 --train-iters 3 {flags}".split())
    parsed.component = components.split()
    config = example.loader_config(parsed, on_gpu=False)
    parallelism = example.parallelism_config(Layout.parse(components.split()))
    provider = model.provider(parallelism, AutoProcessor.from_pretrained(config.processor), 1024)
    validation = None
    if parsed.eval_interval:
        validation = dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, split="validation"))
    return example.bridge_config(parsed, provider), config, validation


def run(components, flags="", options=None, change=None, accept_changes=False):
    """Each rank's `Outcome`. `change(rank, cfg, config)` may alter `cfg`, and return another loader config."""
    size = Layout.parse(components.split()).world_size
    return on_ranks(size, _rank, components, flags, options or {}, change, accept_changes)


def _rank(rank, components, flags, options, change, accept_changes):
    cfg, config, validation = job(components, flags)
    from megatron.bridge.training import eval as evaluation
    from megatron.bridge.training import train_megatron_mimo as training
    from megatron.bridge.training.megatron_mimo_step import forward_step

    import mimo_bridge

    config = dataclasses.replace(config, **options)
    config = (change and change(rank, cfg, config)) or config
    steps, passes, seen = _record(training, "train_step_megatron_mimo"), _record(evaluation, "evaluate"), []

    def forward(state, data_iterator, model):
        seen.append((data_iterator.loader, type(model)))
        return forward_step(state, data_iterator, model)

    error = note = None
    warnings.simplefilter("ignore")
    with mimo_bridge.cpu_mode(), contextlib.redirect_stdout(io.StringIO()):
        before = _hooks(cfg)
        try:
            loader = mimo_bridge.pretrain(cfg, forward, config, validation, accept_changes=accept_changes)
            assert seen[0][0] is loader
            note = {"stats": loader.stats(), "classes": [kind.__name__ for kind in seen[0][1].__mro__]}
            if accept_changes:
                note["iterations"] = list(map(loader.iterations_of, range(loader._source.rows)))
        except MimoLoaderError as raised:
            error = raised
        assert _hooks(cfg) == before
    losses = [float(step[0]["lm loss"]) for step in steps if step[0]]
    held_out = [float(result[0]["lm loss"]) for result in passes if result[0]]
    return Outcome(losses, [float(step[2]) for step in steps if step[2] is not None], held_out, len(seen), error, note)


def _record(module, name):
    results, function = [], getattr(module, name)

    def recording(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    setattr(module, name, recording)
    return results


def _hooks(cfg):
    """Everything that `pretrain` may patch."""
    import torch.distributed as dist
    from megatron.bridge.training import (
        megatron_mimo_parallel_utils,
        megatron_mimo_step,
        setup_megatron_mimo,
        train_megatron_mimo,
    )
    from megatron.core.models.mimo.optimizer import MimoOptimizer

    owners = (dist, setup_megatron_mimo, train_megatron_mimo, MimoOptimizer)
    owners += (
        megatron_mimo_parallel_utils,
        megatron_mimo_step,
        type(cfg.model.megatron_mimo_parallelism_config),
    )
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return functions, list(cfg.model._pre_wrap_hooks), cfg.dataset
