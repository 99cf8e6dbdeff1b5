"""The layout of a job whose model is not split into modules, and the proof that a job's process groups have it."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from mimo_loader import ConfigError, Layout
from mimo_loader.layout import LANGUAGE


def unsplit_layout(cfg: Any, model: Any, dp: int) -> Layout:
    """From the config, since no group exists yet. `model` is a `TransformerConfig`."""
    sizes = {"tp": model.tensor_model_parallel_size, "cp": model.context_parallel_size}
    outer = [("dp", dp), ("pp", model.pipeline_model_parallel_size)]
    sizes |= reversed(outer) if cfg.dist.use_tp_pp_dp_mapping else outer
    return Layout.from_grids({LANGUAGE: SimpleNamespace(dim_names=sizes, shape=sizes.values(), rank_offset=0)})


def check_groups(layout: Layout, **groups: Any) -> None:
    """A job may bring groups of its own. The guard would not notice, since it compares only what the loader serves."""
    role = layout.role(dist.get_rank())
    for name, group in groups.items():
        theirs = group.rank(), group.size()
        ours = getattr(role, f"{name}_rank"), getattr(layout.modules[role.module], name)
        if theirs != ours:
            raise ConfigError(
                f"Rank {role.rank} is number {theirs[0]} of {theirs[1]} in its {name} group, and the config makes it "
                f"{ours[0]} of {ours[1]}, so it would get another rank's samples. Let Megatron make the groups, or "
                "give its config the sizes and the order (use_tp_pp_dp_mapping) that yours have."
            )
