"""The process groups of a run, and the chunk of the model that a rank holds in each of its modules."""

from typing import Any, NamedTuple

import torch
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig

from mimo_loader import Layout
from mimo_loader.common.hashing import digest
from mimo_loader.layout import DIMENSIONS, LANGUAGE, Role

_GROUPS = {"tp": ["tp"], "cp": ["cp"], "pp": ["pp"], "dp": ["dp"], "dp_cp": ["dp", "cp"], "tp_cp": ["tp", "cp"]}


class ModelChunk(NamedTuple):
    """What a rank runs of one module."""

    role: Role
    groups: ProcessGroupCollection
    module: torch.nn.Module
    config: TransformerConfig
    weights: dict[str, torch.nn.Parameter]  # under their names in the unsplit model
    tied: str | None = None  # the weight that the first and last pipeline stage both hold


class Grids:
    """Every module's grid. All ranks must make it together."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.by_module: dict[str, HyperCommGrid] = {}
        for name, module in layout.modules.items():
            shape = [getattr(module, dimension) for dimension in DIMENSIONS]
            self.by_module[name] = HyperCommGrid(shape, list(DIMENSIONS), module.rank_offset)
            for dimensions in _GROUPS.values():
                self.by_module[name].create_pg(dimensions)

    def groups_of(self, module: str) -> ProcessGroupCollection:
        """This rank's, in a module that it runs."""
        own = {name: self.by_module[module].get_pg(dimensions) for name, dimensions in _GROUPS.items()}
        return ProcessGroupCollection(**own, embd=None, pos_embd=None)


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


def split_dim(weight: Any) -> int | None:
    """Along which tensor parallelism cuts a weight."""
    return weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None


def owned_weights(chunk: ModelChunk) -> dict[str, torch.nn.Parameter]:
    """Those that no earlier rank holds too. Over all ranks, they are the model once."""
    role = chunk.role
    return {
        name: weight
        for name, weight in chunk.weights.items()
        if role.dp_rank == role.cp_rank == 0
        and (role.tp_rank == 0 or split_dim(weight) is not None)
        and (role.first_stage or name != chunk.tied)
    }


def generator_for(name: str) -> torch.Generator:
    """New weights are drawn by their names, so that every layout starts from the same model."""
    return torch.Generator().manual_seed(int(digest(name)[:8], 16))
