"""One rank's part of the model, and its steps on Megatron's schedule."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.mimo.config.base_configs import MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.pipeline_parallel.schedules import forward_backward_pipelining_without_interleaving
from megatron.core.process_groups_config import MultiModuleProcessGroupCollection, ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig

from mimo_loader import Batch, Layout
from mimo_loader.layout import DIMENSIONS, LANGUAGE

from ..communicator import CanonicalPipelineCommunicator
from ..model import CanonicalMimoModel


class Piece(NamedTuple):
    """The module that this rank runs."""

    module: torch.nn.Module
    config: TransformerConfig
    weights: dict[str, torch.nn.Parameter]  # under their names in the unsplit model
    tied: str | None = None  # the weight that the first and last pipeline stage both hold


class Loss(NamedTuple):
    """Over all supervised tokens, by their weights."""

    total: float
    tokens: float

    @property
    def mean(self) -> float:
        return self.total / (self.tokens or 1)


class Groups:
    """Every module's grid, and this rank's process groups. All ranks must make it together."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.role = layout, layout.role(dist.get_rank())
        self.grids: dict[str, HyperCommGrid] = {}
        wanted = {"tp": ["tp"], "cp": ["cp"], "pp": ["pp"], "dp": ["dp"], "dp_cp": ["dp", "cp"], "tp_cp": ["tp", "cp"]}
        for name, module in layout.modules.items():
            shape = [getattr(module, dimension) for dimension in DIMENSIONS]
            self.grids[name] = HyperCommGrid(shape, list(DIMENSIONS), module.rank_offset)
            for dimensions in wanted.values():
                self.grids[name].create_pg(dimensions)
        own = {name: self.grids[self.role.module].get_pg(dimensions) for name, dimensions in wanted.items()}
        self.own = ProcessGroupCollection(**own, embd=None, pos_embd=None)


def transformer_config(layout: Layout, hidden_size: int, **sizes: Any) -> TransformerConfig:
    language = layout.modules[LANGUAGE]
    config = TransformerConfig(
        **{"num_layers": language.pp, "num_attention_heads": 1, **sizes},
        hidden_size=hidden_size,
        tensor_model_parallel_size=language.tp,
        pipeline_model_parallel_size=language.pp,
        context_parallel_size=language.cp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        batch_p2p_sync=False,
        calculate_per_token_loss=True,
    )
    config.variable_seq_lengths = True  # afterwards, because the check on it is about MoE
    return config


class _Built:
    """Lets a `ModuleSpec` hand over a module that exists already."""

    def __new__(cls, built: torch.nn.Module, **_: Any) -> Any:
        return built


class Trainer:
    """`placeholders` has each encoder's token id, and `encoder_keys` where batches hold its inputs."""

    def __init__(
        self, groups: Groups, piece: Piece, placeholders: Mapping[str, int], encoder_keys: Mapping[str, str]
    ) -> None:
        self.groups, self.piece, self.role = groups, piece, groups.role
        self.device = next(piece.module.parameters()).device
        built = ModuleSpec(_Built, params={"built": piece.module, "config": piece.config})
        # Despite its name, that class only runs an encoder and flattens its output.
        encoders = {
            name: ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {key: built}})
            for name, key in encoder_keys.items()
        }
        specs = MimoModelConfig(
            language_model_spec=built,
            modality_submodules_spec=encoders,
            special_token_ids=dict(placeholders),
            module_to_grid_map=groups.grids,
        )
        self.model = CanonicalMimoModel(specs, groups.own.cp, groups.own.tp, groups.own.tp_cp)
        self._communicator = CanonicalPipelineCommunicator(
            groups.grids,
            {**{name: [LANGUAGE] for name in placeholders}, LANGUAGE: []},
            piece.config,
            dim_mapping={"s": 0, "b": 1, "h": 2},
            module_output_ndim=dict.fromkeys(placeholders, 2),
        )

    def run(self, batches: Iterator[Batch], micro_batches: int, *, training: bool = True) -> Loss:
        """In training, it also leaves the gradients of the mean loss on the weights."""
        module = self.role.module
        self.model.train(training).zero_grad()
        with torch.set_grad_enabled(training):
            sums = forward_backward_pipelining_without_interleaving(
                forward_step_func=_forward_step,
                data_iterator=batches,
                model=self.model,
                num_microbatches=micro_batches,
                seq_length=0,  # neither size is used with variable_seq_lengths
                micro_batch_size=0,
                forward_only=not training,
                p2p_communicator=self._communicator,
                pg_collection=MultiModuleProcessGroupCollection(
                    {module: self.groups.own}, LANGUAGE if module == LANGUAGE else None
                ),
            )
        totals = sum(sums if self.role.tp_rank == 0 else [], torch.zeros(2, dtype=torch.float64, device=self.device))
        dist.all_reduce(totals)
        loss, tokens = totals.tolist()
        if training:
            self._average_gradients(tokens or 1)
        return Loss(loss, tokens)

    def _average_gradients(self, tokens: float) -> None:
        learning = {name: weight for name, weight in self.piece.weights.items() if weight.requires_grad}
        # An encoder whose share had no media has no gradients, but must still take part.
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in learning.values()]
        for work in [dist.all_reduce(g, group=self.groups.own.dp_cp, async_op=True) for g in gradients]:
            work.wait()
        for weight, gradient in zip(learning.values(), gradients, strict=True):
            weight.grad = gradient.div_(tokens)
        if self.piece.tied in learning and not (self.role.first_stage and self.role.last_stage):
            self._sum_over_pipeline_ends(learning[self.piece.tied].grad)

    def _sum_over_pipeline_ends(self, gradient: Any) -> None:
        stages, other = self.groups.own.pp, torch.empty_like(gradient)
        peer = dist.get_process_group_ranks(stages)[-1 if self.role.first_stage else 0]
        exchange = [dist.P2POp(dist.isend, gradient, peer, stages), dist.P2POp(dist.irecv, other, peer, stages)]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        gradient += other


def _forward_step(batches: Iterator[Batch], model: CanonicalMimoModel) -> tuple[Any, Any]:
    output, loss_mask = model(**next(batches))
    return output, functools.partial(_loss, loss_mask)


def _loss(loss_mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), torch.stack([total.detach(), tokens]).double()
