"""One rank's part of the model, and its steps on Megatron's schedule."""

import functools
from collections.abc import Iterator, Mapping, Sequence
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
from ..model import CanonicalMimoModel
from .groups import Grids, Piece


class Loss(NamedTuple):
    """Over all supervised tokens, by their weights."""

    total: float
    tokens: float

    @property
    def mean(self) -> float:
        return self.total / (self.tokens or 1)


class _Built:
    """Lets a `ModuleSpec` hand over a module that exists already."""

    def __new__(cls, built: torch.nn.Module, **_: Any) -> Any:
        return built


class Encoding(NamedTuple):
    """How batches address an encoder."""

    placeholder: int
    key: str


class Trainer:
    """`pieces` has one for each of the rank's seats. With `bf16`, the weights stay float32 under autocast."""

    def __init__(
        self, grids: Grids, pieces: Sequence[Piece], encodings: Mapping[str, Encoding], device: str, bf16: bool = False
    ) -> None:
        self.pieces, self.device, self._bf16 = pieces, device, bf16
        self.weights = {name: weight for piece in pieces for name, weight in piece.weights.items()}
        by_module, last = {piece.seat.role.module: piece for piece in pieces}, pieces[-1]
        specs = MimoModelConfig(
            language_model_spec=_spec_of(last),  # only language ranks build it, and the others read its config
            modality_submodules_spec={
                name: _encoder_spec(by_module.get(name, last), encoding.key) for name, encoding in encodings.items()
            },
            special_token_ids={name: encoding.placeholder for name, encoding in encodings.items()},
            module_to_grid_map=grids.by_module,
        )
        self._role, groups = last.seat.role, last.seat.groups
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
                {**{name: [LANGUAGE] for name in encodings}, LANGUAGE: []},
                last.config,
                dim_mapping={"s": 0, "b": 1, "h": 2},
                module_output_ndim=dict.fromkeys(encodings, 2),
            ),
            pg_collection=MultiModuleProcessGroupCollection({module: groups}, LANGUAGE if module == LANGUAGE else None),
        )

    def run(self, batches: Iterator[Batch], micro_batches: int, *, training: bool = True) -> Loss:
        """In training, it also leaves the gradients of the mean loss on the weights."""
        self.model.train(training).zero_grad()
        # Megatron's own layers carry autocast over into their backward pass only on a GPU.
        backward_cast = torch.autocast("cpu", torch.bfloat16, enabled=self._bf16 and self.device == "cpu")
        with torch.set_grad_enabled(training), backward_cast:
            sums = self._schedule(
                forward_step_func=self._forward_step,
                data_iterator=batches,
                model=self.model,
                num_microbatches=micro_batches,
                seq_length=0,  # neither size is used with variable_seq_lengths
                micro_batch_size=0,
                forward_only=not training,
            )
        totals = sum(sums if self._role.tp_rank == 0 else [], torch.zeros(2, dtype=torch.float64, device=self.device))
        dist.all_reduce(totals)
        loss, tokens = totals.tolist()
        if training:
            for piece in self.pieces:
                _average_gradients(piece, tokens or 1)
        return Loss(loss, tokens)

    def _forward_step(self, batches: Iterator[Batch], model: CanonicalMimoModel) -> tuple[Any, Any]:
        batch = next(batches)
        with torch.autocast(self.device, torch.bfloat16, enabled=self._bf16):
            output, loss_mask = model(**batch)
        return output, functools.partial(_loss, loss_mask)


def _spec_of(piece: Piece) -> ModuleSpec:
    return ModuleSpec(_Built, params={"built": piece.module, "config": piece.config})


def _encoder_spec(piece: Piece, key: str) -> ModuleSpec:
    """Despite its name, that class only runs an encoder on the first stage, and a projection on the last."""
    if piece.seat.role.first_stage:
        return ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {key: _spec_of(piece)}})
    return ModuleSpec(VisionModalitySubmodules, submodules={"input_projections": [_spec_of(piece)]})


def _average_gradients(piece: Piece, tokens: float) -> None:
    learning = {name: weight for name, weight in piece.weights.items() if weight.requires_grad}
    # An encoder whose share had no media has no gradients, but must still take part.
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in learning.values()]
    for work in [dist.all_reduce(g, group=piece.seat.groups.dp_cp, async_op=True) for g in gradients]:
        work.wait()
    for weight, gradient in zip(learning.values(), gradients, strict=True):
        weight.grad = gradient.div_(tokens)
    if piece.tied in learning and piece.seat.groups.pp.size() > 1:
        _sum_over_pipeline_ends(piece, learning[piece.tied].grad)


def _sum_over_pipeline_ends(piece: Piece, gradient: Any) -> None:
    stages, other = piece.seat.groups.pp, torch.empty_like(gradient)
    peer = dist.get_process_group_ranks(stages)[-1 if piece.seat.role.first_stage else 0]
    exchange = [dist.P2POp(dist.isend, gradient, peer, stages), dist.P2POp(dist.irecv, other, peer, stages)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    gradient += other


def _loss(loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), torch.stack([total.detach(), tokens]).double()
