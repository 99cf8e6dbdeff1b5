"""Trains a tiny Qwen2.5-Omni with sharded towers for two steps of SGD, in each host, and in one process."""

import contextlib
import dataclasses
import io
import itertools
import os
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers as t
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mimo_loader import DatasetConfig, MimoLoader, OrderConfig
from mimo_loader.cli.demo import tiny_omni
from mimo_loader.trainers import weighted_loss
from support import clips, frameworks
from support.loading import config, read

Omni = t.Qwen2_5OmniThinkerForConditionalGeneration
STEPS, RATE, GLOBAL_BATCH, HELD_OUT = 2, 0.1, 4, 3
MIXES = ["iv", "", "a", "i", "va", "", "v", "via"]  # so that neighbours never call the same towers


class Job(NamedTuple):
    training: object
    held_out: object
    folder: str

    def for_ranks(self, dp):
        """With one sample for each DP rank."""
        return [dataclasses.replace(own, micro_batch_size=dp) for own in (self.training, self.held_out)]


class Outcome(NamedTuple):
    weights: dict
    held_out: float
    labels: list | None = None  # of the rows that were predicted


def make_job(folder):
    processor, settings = (
        t.AutoProcessor.from_pretrained(tiny_omni(None)),
        Omni.config_class.from_pretrained(tiny_omni(None)),
    )
    settings.text_config.num_key_value_heads = 2  # TP splits these, and the vocabulary
    settings.text_config.vocab_size += settings.text_config.vocab_size % 2
    settings.text_config.initializer_range = 0.2
    torch.manual_seed(0)
    for part in (processor, Omni(settings)):
        part.save_pretrained(folder / "model")
    source, paths = clips.mixed_rows(3 * GLOBAL_BATCH + HELD_OUT, MIXES), []
    for name, rows in (("train", source[HELD_OUT:]), ("held", source[:HELD_OUT])):
        (folder / name).mkdir()
        paths.append(clips.write_mixed(folder / name, rows))
    options = {"micro_batch_size": GLOBAL_BATCH, "global_batch_size": GLOBAL_BATCH, "batch_format": "transformers"}
    options |= {"processor": str(folder / "model"), "order": OrderConfig(dataloader_type="single")}
    return Job(*(config(dataset=DatasetConfig(path=path), **options) for path in paths), str(folder))


def learnt(labels):
    return [[int(token) for token in row if token != -100] for row in labels]


def weights_of(model):
    whole = {name: own.full_tensor() if isinstance(own, DTensor) else own for name, own in model.named_parameters()}
    return {name: own.detach().clone() for name, own in whole.items()}


def one_process(job):
    model = Omni.from_pretrained(job.training.processor)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch in read(job.training, count=STEPS):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    (held_out,) = read(job.held_out, evaluation=True)
    return Outcome(weights_of(model), model(**held_out).loss.item(), learnt(held_out["labels"][:HELD_OUT]))


def run_all(rank, job, runs, resume):
    """Several in one launch. Each is a host's name and its arguments. With `resume`, the second step of each."""
    from accelerate.state import AcceleratorState

    frameworks.as_under_torchrun(rank)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes = {}
    for name, (host, *arguments) in runs.items():
        with contextlib.redirect_stdout(io.StringIO()), mock.patch.dict(os.environ):
            outcomes[name] = globals()[host](job, f"{job.folder}/{name}", resume, *arguments)
        AcceleratorState._reset_state(reset_partial_state=True)
    return outcomes


def shard(model, fsdp_mesh, tp_mesh=None):
    """Each block of each tower is gathered by itself."""
    for layer in model.get_decoder().layers if tp_mesh else ():
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, tp_mesh, plan)
    blocks = [own for own in model.modules() if type(own).__name__.endswith(("Block", "coderLayer"))]
    for part in (*blocks, model):
        fully_shard(part, mesh=fsdp_mesh)


def cut_rows(model, mesh):
    """Context parallelism, once the media are embedded. Gives the function that cuts a batch's tensors.

    The cut is torch's. Its ring attention needs a GPU, so attention over gathered keys stands in.
    """
    from torch.distributed.nn.functional import all_reduce
    from torch.distributed.tensor.experimental import context_parallel

    own = {}

    def cut(batch):
        columns = torch.arange(batch["input_ids"].shape[1])[None].clone()
        buffers = [columns, batch["shift_labels"].clone(), batch["position_ids"].clone()]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1, 1, 2], no_restore_buffers=set(buffers)):
            own.update(columns=columns[0], positions=buffers[2])
        return buffers[1]

    def take_own(module, arguments, options):
        embeddings = options["inputs_embeds"][:, own["columns"]]
        return (), {"inputs_embeds": embeddings, "position_ids": own["positions"], "use_cache": False}

    def attend(module, query, key, value, *_, **__):
        columns, length = own["columns"], key.shape[2] * mesh.size()
        spread = (
            part.new_zeros(*part.shape[:2], length, part.shape[3]).index_copy(2, columns, part) for part in (key, value)
        )
        key, value = (all_reduce(part, group=mesh.get_group()) for part in spread)
        mask = columns[:, None] >= torch.arange(length)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None

    t.AttentionInterface.register("gathered", attend)
    model.config.text_config._attn_implementation = "gathered"
    model.get_decoder().register_forward_pre_hook(take_own, with_kwargs=True)
    return cut


def plain(job, folder, resume, sizes):
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    model, cp, tp = Omni.from_pretrained(job.training.processor), sizes.get("cp", 1), sizes.get("tp", 1)
    saved = torch.load(f"{folder}.pt") if resume else None
    if saved:
        model.load_state_dict(saved["weights"], strict=False)
    if tp > 1:  # FSDP wants the TP dimension last, and the loader is given the mesh as it is
        turned = dist.DeviceMesh("cpu", mesh.mesh.T, mesh_dim_names=("dp_shard", "tp"))
        shard(model, turned["dp_shard"], turned["tp"])
    else:
        shard(model, init_device_mesh("cpu", (mesh.size(),)) if cp > 1 else mesh)
    cut = cut_rows(model, mesh["cp"]) if cp > 1 else None

    def summed_loss(batch):
        if cut is None:
            return model(**batch, num_items_in_batch=1).loss
        labels = cut(batch)
        logits = model(**{name: own for name, own in batch.items() if "labels" not in name}).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    dp = mesh.size() // cp // tp
    training, held_out = job.for_ranks(dp)
    with MimoLoader(training, mesh) as loader:
        if saved:
            loader.load_state_dict(saved["loader"])
        batches = list(itertools.islice(loader, GLOBAL_BATCH // dp))
        dist.all_reduce(tokens := torch.tensor(sum(batch.num_supervised_tokens for batch in batches)))
        for batch in batches:
            (summed_loss(batch) * mesh.size() * cp / tokens).backward()
        loader.check_alignment()
        torch.optim.SGD(model.parameters(), RATE).step()
        weights = weights_of(model)
        if dist.get_rank() == 0 and not resume:
            torch.save({"weights": weights, "loader": loader.state_dict()}, f"{folder}.pt")
    sums = torch.zeros(2)
    with torch.no_grad(), MimoLoader(held_out, mesh, evaluation=True) as loader:
        for batch in loader:
            sums += torch.tensor([summed_loss(batch) * cp, batch.num_supervised_tokens])
    dist.all_reduce(sums)
    return Outcome(weights, (sums[0] / sums[1]).item())


@contextlib.contextmanager
def as_on_gpus():
    """Accelerate takes up FSDP and TP, and joins DeepSpeed's ranks, only on GPUs. The rest is its own code."""
    from accelerate import DistributedType, ParallelismConfig, PartialState
    from accelerate.state import AcceleratorState

    stock = AcceleratorState.__init__

    def init(state, *arguments, fsdp_plugin=None, **options):
        stock(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    with (
        mock.patch.object(AcceleratorState, "__init__", init),
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)),
        mock.patch.object(ParallelismConfig, "_validate_accelerator"),
    ):
        yield


def trainer(job, folder, resume, loading, given):
    """`loading` are the sizes that `from_pretrained` splits by. Trainer cannot resume that, so it takes both steps."""
    from mimo_loader.trainers.transformers import MimoTrainer

    if "deepspeed" in given:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    options = {"learning_rate": RATE, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    options |= {"max_steps": STEPS if resume or loading else 1, "save_strategy": "no" if loading else "steps"}
    options |= {"use_cpu": "deepspeed" not in given, "report_to": [], "disable_tqdm": True, "save_steps": 1}
    training, held_out = job.for_ranks(dist.get_world_size() // loading.get("tp_size", 1))
    with as_on_gpus():
        args = t.TrainingArguments(folder, **options | given)
        split = {"distributed_config": t.distributed.DistributedConfig(**loading)} if loading else {}
        model = Omni.from_pretrained(training.processor, **split)
        for name, weight in model.named_parameters():  # FSDP's checkpoint wants an optimizer state for each that learns
            weight.requires_grad_("audio_bos_eos_token" not in name)
        keywords = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": RATE, "momentum": 1e-12})}
        own = MimoTrainer(model, args, train_dataset=training, preprocess_logits_for_metrics=_likeliest, **keywords)
        own.train(resume_from_checkpoint=resume and not loading)
        if "fsdp" in given:
            towers = (model.get_encoder(modality=name) for name in ("image", "audio"))
            assert all(
                tower is not model and any(isinstance(part, FSDPModule) for part in tower.modules()) for tower in towers
            )
        if "deepspeed" in given:
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                weights = weights_of(model)
        else:
            assert any(isinstance(weight, DTensor) for weight in model.parameters())
            weights = weights_of(model)
        predicted = own.predict(held_out)
    assert len(predicted.predictions) == HELD_OUT
    return Outcome(weights, predicted.metrics["test_loss"], learnt(predicted.label_ids))


def _likeliest(logits, labels):
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def lightning(job, folder, resume, dp, tp):
    import lightning as pl
    from torchmetrics import MeanMetric

    from mimo_loader.trainers.lightning import MimoDataModule

    class Module(pl.LightningModule):
        def configure_model(self):
            self.model, self.held_out = Omni.from_pretrained(job.training.processor).train(), MeanMetric()
            shard(
                self.model, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"] if tp > 1 else None
            )

        def training_step(self, batch):
            return weighted_loss(self.model(**batch).loss, batch)

        def on_validation_start(self):
            self.weights = weights_of(self.model)

        def validation_step(self, batch):
            self.held_out.update(weighted_loss(self.model(**batch).loss, batch), batch.num_supervised_tokens)
            self.log("val_loss", self.held_out, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options |= {"enable_checkpointing": False, "val_check_interval": GLOBAL_BATCH // dp, "accelerator": "cpu"}
    strategy, module = pl.pytorch.strategies.ModelParallelStrategy(dp, tp), Module()
    own = pl.Trainer(max_steps=STEPS if resume else 1, devices=dp * tp, strategy=strategy, **options)
    own.fit(module, MimoDataModule(*job.for_ranks(dp)), ckpt_path=folder if resume else None)
    if not resume:
        own.save_checkpoint(folder)
    return Outcome(module.weights, own.callback_metrics["val_loss"].item())
