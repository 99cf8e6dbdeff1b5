"""One rank's chunks of the model, their steps on Megatron's schedule, and their optimizer."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.models.mimo.config.base_configs import MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.pipeline_parallel import schedules
from megatron.core.process_groups_config import MultiModuleProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec

from mimo_loader import Batch
from mimo_loader.layout import LANGUAGE

from ..communicator import CanonicalPipelineCommunicator
from ..encoders import EncoderInput
from ..model import CanonicalMimoModel
from .groups import Grids, ModelChunk, owned_weights
from .options import TrainOptions


class Loss(NamedTuple):
    """Sums over all supervised tokens, by their weights, or over all pairs."""

    total: float
    weight: float
    others: Mapping[str, float]

    @property
    def mean(self) -> float:
        return self.total / (self.weight or 1)

    @property
    def means(self) -> dict[str, float]:
        return {name: own / (self.weight or 1) for name, own in {"loss": self.total, **self.others}.items()}

    @classmethod
    def joined(cls, parts: Sequence["Loss"]) -> "Loss":
        others = {name: sum(own.others[name] for own in parts) for name in parts[0].others}
        return cls(sum(own.total for own in parts), sum(own.weight for own in parts), others)


class _Built:
    """Lets a `ModuleSpec` hand over a module that exists already."""

    def __new__(cls, built: torch.nn.Module, **_: Any) -> Any:
        return built


class Trainer:
    """`chunks` has one for each of the rank's modules. With `bf16`, the weights stay float32 under autocast."""

    others: tuple[str, ...] = ()  # what its loss function sums, after the loss and its weight

    def __init__(
        self,
        grids: Grids,
        chunks: Sequence[ModelChunk],
        encoders: Mapping[str, EncoderInput],
        device: str,
        bf16: bool = False,
    ) -> None:
        self.chunks, self.device, self._bf16 = chunks, device, bf16
        self.weights = {name: weight for chunk in chunks for name, weight in chunk.weights.items()}
        self.reference: dict[Any, torch.Tensor] = {}  # by weight, what DPO compares it with
        by_module, last = {chunk.role.module: chunk for chunk in chunks}, chunks[-1]
        specs = MimoModelConfig(
            language_model_spec=_spec_of(last),  # only language ranks build it, and the others read its config
            modality_submodules_spec={
                name: _encoder_spec(by_module.get(name, last), encoder.key) for name, encoder in encoders.items()
            },
            special_token_ids={name: encoder.placeholder for name, encoder in encoders.items()},
            module_to_grid_map=grids.by_module,
        )
        self._role, groups = last.role, last.groups
        self.model = CanonicalMimoModel(specs, groups.cp, groups.tp, groups.tp_cp)
        if grids.layout.colocated:
            self.model.model_type = ModelType.encoder_or_decoder
            self._schedule = functools.partial(schedules.forward_backward_no_pipelining, pg_collection=groups)
            return
        module = self._role.module
        self._schedule = functools.partial(
            schedules.forward_backward_pipelining_without_interleaving,
            p2p_communicator=CanonicalPipelineCommunicator(
                grids.by_module,
                {**{name: [LANGUAGE] for name in encoders}, LANGUAGE: []},
                last.config,
                dim_mapping={"s": 0, "b": 1, "h": 2},
                module_output_ndim=dict.fromkeys(encoders, 2),
            ),
            pg_collection=MultiModuleProcessGroupCollection({module: groups}, LANGUAGE if module == LANGUAGE else None),
        )

    def run(self, batches: Iterator[Batch], micro_batches: int, *, training: bool = True) -> Loss:
        """In training, it also leaves the gradients of the mean loss on the weights."""
        self.model.train(training).zero_grad()
        return self._mean(self._pass(batches, micro_batches, _loss, training), training)

    def _pass(self, batches: Iterator[Batch], micro_batches: int, loss: Callable[..., Any], training: bool) -> Any:
        """What `loss` reports for each micro-batch. Only the last language stage calls it."""
        # Megatron's own layers carry autocast over into their backward pass only on a GPU.
        backward_cast = torch.autocast("cpu", torch.bfloat16, enabled=self._bf16 and self.device == "cpu")
        with torch.set_grad_enabled(training), backward_cast:
            return self._schedule(
                forward_step_func=functools.partial(self._forward_step, loss),
                data_iterator=batches,
                model=self.model,
                num_microbatches=micro_batches,
                seq_length=0,  # neither size is used with variable_seq_lengths
                micro_batch_size=0,
                forward_only=not training,
            )

    def _mean(self, sums: list[torch.Tensor], training: bool) -> Loss:
        """Joins the ranks' sums, and their gradients."""
        zeros = torch.zeros(2 + len(self.others), dtype=torch.float64, device=self.device)
        totals = sum(sums if self._role.tp_rank == 0 else [], zeros)
        dist.all_reduce(totals)
        loss, weight, *others = totals.tolist()
        if training:
            for chunk in self.chunks:
                _average_gradients(chunk, weight or 1)
        return Loss(loss, weight, dict(zip(self.others, others, strict=True)))

    def _forward_step(self, loss: Callable[..., Any], batches: Iterator[Batch], model: Any) -> tuple[Any, Any]:
        batch = next(batches)
        with torch.autocast(self.device, torch.bfloat16, enabled=self._bf16):
            output, loss_mask = model(**batch)
        return output, functools.partial(loss, batch, loss_mask)


def _spec_of(chunk: ModelChunk) -> ModuleSpec:
    return ModuleSpec(_Built, params={"built": chunk.module, "config": chunk.config})


def _encoder_spec(chunk: ModelChunk, key: str) -> ModuleSpec:
    """Despite its name, that class only runs an encoder on the first stage, and a projection on the last."""
    if chunk.role.first_stage:
        return ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {key: _spec_of(chunk)}})
    return ModuleSpec(VisionModalitySubmodules, submodules={"input_projections": [_spec_of(chunk)]})


def _average_gradients(chunk: ModelChunk, divisor: float) -> None:
    learning = {name: weight for name, weight in chunk.weights.items() if weight.requires_grad}
    # An encoder whose share had no media has no gradients, but must still take part.
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in learning.values()]
    for work in [dist.all_reduce(g, group=chunk.groups.dp_cp, async_op=True) for g in gradients]:
        work.wait()
    for weight, gradient in zip(learning.values(), gradients, strict=True):
        weight.grad = gradient.div_(divisor)
    if chunk.tied in learning and chunk.groups.pp.size() > 1:
        _sum_over_pipeline_ends(chunk, learning[chunk.tied].grad)


def _sum_over_pipeline_ends(chunk: ModelChunk, gradient: Any) -> None:
    stages, other = chunk.groups.pp, torch.empty_like(gradient)
    peer = dist.get_process_group_ranks(stages)[-1 if chunk.role.first_stage else 0]
    exchange = [dist.P2POp(dist.isend, gradient, peer, stages), dist.P2POp(dist.irecv, other, peer, stages)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    gradient += other


def _loss(batch: Batch, loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, ...]:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), torch.stack([total.detach(), tokens]).double()


class Update(NamedTuple):
    lr: float
    grad_norm: float  # before clipping


class Optimizer:
    """AdamW on one rank's weights, with a schedule and a gradient norm that are the whole model's.

    The rate is a function of the iteration, so a checkpoint needs nothing for it.
    """

    def __init__(self, trainer: Trainer, options: TrainOptions) -> None:
        self._trainer, self._options = trainer, options
        self._learning = [weight for weight in trainer.weights.values() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in self._learning if weight.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [weight for weight in self._learning if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, options.peak_lr)
        self.state = self._adam.state

    def step(self, iteration: int, last: int) -> Update:
        """All ranks must call it, also those on which nothing learns. `last` is the run's last iteration."""
        rate, norm = self._rate(iteration - 1, self._options.lr_decay_iters or last), self._gradient_norm()
        if self._options.clip_grad and self._learning:
            torch.nn.utils.clip_grads_with_norm_(self._learning, self._options.clip_grad, norm)
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        return Update(rate, norm.item())

    def _rate(self, done: int, decay_iters: int) -> float:
        from transformers import get_scheduler

        options, warm_up = self._options, self._options.lr_warmup_iters
        style = "constant_with_warmup" if options.lr_decay_style == "constant" else options.lr_decay_style
        end = max(decay_iters, warm_up + 1)
        share = get_scheduler(style, self._adam, warm_up, end).lr_lambdas[0](min(done, end))
        floor = options.min_lr if done >= warm_up else 0.0
        return floor + (options.peak_lr - floor) * share

    def _gradient_norm(self) -> torch.Tensor:
        owned = (weight for chunk in self._trainer.chunks for weight in owned_weights(chunk).values())
        gradients = [weight.grad for weight in owned if weight.grad is not None]
        squared = torch.nn.utils.get_total_norm(gradients).to(self._trainer.device).square()
        dist.all_reduce(squared)
        return squared.sqrt()
