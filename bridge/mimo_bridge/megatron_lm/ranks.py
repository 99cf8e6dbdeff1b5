"""The layout of a Megatron-LM job, and the proof that its process groups have it."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from mimo_loader import ConfigError, Layout
from mimo_loader.layout import LANGUAGE


def layout_of(cfg: Any, communicator: Any) -> Layout:
    """A MIMO job's is in its communicator. Any other's comes from the config, since no group exists yet."""
    if grids := getattr(communicator, "module_to_grid_map", None):
        return Layout.from_grids(grids)
    model = cfg.model.transformer
    sizes = {
        "tp": model.tensor_model_parallel_size,
        "cp": model.context_parallel_size,
        "dp": cfg.get_data_parallel_size(),
        "pp": model.pipeline_model_parallel_size,
    }
    order = ["tp", "cp", "pp", "dp"] if cfg.dist.use_tp_pp_dp_mapping else list(sizes)
    grid = SimpleNamespace(dim_names=order, shape=[sizes[name] for name in order], rank_offset=0)
    return Layout.from_grids({LANGUAGE: grid})


def check_groups(layout: Layout, groups: Any) -> None:
    """A job may bring groups of its own. The guard would not notice, since it compares only what the loader serves."""
    role = layout.role(dist.get_rank())
    groups = getattr(groups, "module_pgs", {}).get(role.module, groups)
    for name in ("dp", "pp"):
        group = getattr(groups, name)
        theirs = group.rank(), group.size()
        ours = getattr(role, f"{name}_rank"), getattr(layout.modules[role.module], name)
        if theirs != ours:
            raise ConfigError(
                f"Rank {role.rank} is number {theirs[0]} of {theirs[1]} in its {name} group, and the config makes it "
                f"{ours[0]} of {ours[1]}, so it would get another rank's batches. Let Megatron-LM make the groups, or "
                "give its flags the sizes and the order (--use-tp-pp-dp-mapping) that yours have."
            )
