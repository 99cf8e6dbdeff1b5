"""Gradients from real ranks over gloo, and from one unsplit model."""

import itertools

import torch
from transformers import AutoModelForImageTextToText

from mimo_loader import MimoLoader
from support import loading
from support.loading import config, read
from support.ranks import on_ranks

TOLERANCE = 1e-5


def difference(gradients, expected):
    """The largest relative error of the encoder's gradient and the language model's, each as one vector."""
    assert gradients.keys() == expected.keys()
    errors = []
    for encoder in (True, False):
        names = [
            n for n in expected if any(w in n for w in ("images", "second", "vis", "connector", "projector")) == encoder
        ]
        ours, theirs = (torch.cat([side[name].flatten() for name in names]) for side in (gradients, expected))
        errors.append(((ours - theirs).norm() / theirs.norm()).item())
    return max(errors)


def split_step(rank, settings, job, source, model=None, fault=None, train=None):
    from mimo_bridge import cpu_mode
    from mimo_bridge.sft import trainer as trainers
    from mimo_bridge.sft.options import TrainOptions
    from mimo_bridge.sft.train import make_trainer

    if fault == "stock":
        from megatron.core.models.mimo import MimoModel
        from megatron.core.pipeline_parallel.multimodule_communicator import MultiModulePipelineCommunicator

        trainers.CanonicalMimoModel, trainers.CanonicalPipelineCommunicator = MimoModel, MultiModulePipelineCommunicator
    # The mispaired control: the two encoder ranks take each other's share.
    with (
        cpu_mode(),
        MimoLoader(settings, job, 1 - rank if fault == "swap" and rank < 2 else rank, source=source) as loader,
    ):
        trainer, count = (
            make_trainer(TrainOptions(hf_model=model, **train or {}), loader),
            settings.global_batch_size // settings.micro_batch_size,
        )
        if fault is None:  # an evaluation must leave nothing in the bridge's queues
            trainer.run(iter(read(settings, job, rank, 2, source=source[::-1] * 2)), 2, training=False)
        batches = loading.take(loader, count)
        loss = trainer.run(iter(batches), count).mean
        if fault is None:
            loader.check_alignment()
    return loss, gradients_of(trainer), loading.ids(batches)


def gradients_of(trainer):
    """For each of the rank's roles."""
    from mimo_bridge.sft.groups import split_dim

    return [
        (chunk.role, {name: (weight.grad, split_dim(weight)) for name, weight in chunk.weights.items()})
        for chunk in trainer.chunks
    ]


def merged(by_rank):
    """The unsplit model's gradients, after checking that replicas agree."""
    shards = {}
    for role, gradients in itertools.chain(*by_rank):
        for name, (gradient, dim) in gradients.items():
            first = shards.setdefault(name, {}).setdefault(role.tp_rank if dim is not None else 0, (gradient, dim))
            torch.testing.assert_close(gradient, first[0])
    learning = {name: parts for name, parts in shards.items() if parts[0][0] is not None}
    return {name: torch.cat([g for g, _ in parts.values()], parts[0][1] or 0) for name, parts in learning.items()}


def run_split(settings, job, source, model=None, fault=None, train=None):
    results = on_ranks(job.world_size, split_step, settings, job, source, model, fault, train)
    ids = {sample_id for _, _, own in results for sample_id in own}
    return results[-1][0], merged(gradients for _, gradients, _ in results), sorted(ids)


def stock_model(language, encoders, tokens):
    """Megatron's own `MimoModel`, around a language chunk and encoder modules."""
    from megatron.core.models.mimo import MimoModel, MimoModelConfig
    from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec

    from mimo_bridge.sft.trainer import _Built

    specs = {
        name: ModuleSpec(
            VisionModalitySubmodules, submodules={"encoders": {"qwen_visual": ModuleSpec(_Built, {"built": module})}}
        )
        for name, module in encoders.items()
    }
    spec = ModuleSpec(_Built, {"built": language.module, "config": language.config})
    return MimoModel(MimoModelConfig(spec, specs, special_token_ids=tokens), language.groups.cp, language.groups.tp)


def unsplit_transformers(folder, source, **options):
    network = AutoModelForImageTextToText.from_pretrained(folder)
    settings = config(processor=folder, micro_batch_size=len(source), batch_format="transformers", **options)
    loss = network(**read(settings, source=source)[0]).loss
    loss.backward()
    weights = dict(network.named_parameters())
    return loss.item(), {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}
