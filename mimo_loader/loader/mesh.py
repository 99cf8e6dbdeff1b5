"""A torch `DeviceMesh` as a layout: which of its ranks need the same samples, and whether they shard weights."""

import math

from torch.distributed.device_mesh import DeviceMesh

from ..errors import ConfigError
from ..layout import DIMENSIONS, Layout, unsplit_layout

# The names of torchtitan, Accelerate and Lightning. DP ranks are counted along these, the first one slowest.
_NAMES = {
    "dp": ("dp_replicate", "dp", "batch", "data_parallel", "dp_shard", "fsdp", "dp_shard_mod_ep", "dp_shard_in_ep"),
    "cp": ("cp",),
    "tp": ("tp", "tensor_parallel"),
    "pp": ("pp",),
}
_KNOWN = [name for kind in reversed(DIMENSIONS) for name in _NAMES[kind]]


def layout_of(mesh: DeviceMesh, launched: int) -> Layout:
    """`launched` is the number of ranks in the job."""
    names, ranks = mesh.mesh_dim_names, mesh.mesh
    if not names:
        raise ConfigError(
            f"The mesh of shape {tuple(ranks.shape)} has no names, so it is not known which ranks need the same "
            "samples. Give it mesh_dim_names, as in ('dp_shard', 'tp')."
        )
    sizes = {name: size for name, size in zip(names, ranks.shape, strict=True) if size > 1}
    _check_names(names, sizes)
    if sorted(ranks.flatten().tolist()) != list(range(launched)):
        raise ConfigError(
            f"The mesh {names} has {ranks.numel()} of the job's {launched} ranks, so it is not known which samples the "
            "others need. Pass the whole mesh, and not a slice of it."
        )
    order = [list(sizes).index(name) for name in _KNOWN if name in sizes]
    by_kind = {kind: math.prod(sizes.get(name, 1) for name in own) for kind, own in _NAMES.items()}
    # FSDP may run along any DP dimension but dp_replicate, and it also runs along cp.
    shards_weights = by_kind["dp"] * by_kind["cp"] > sizes.get("dp_replicate", 1)
    return unsplit_layout(by_kind, shards_weights, ranks.squeeze().permute(order).flatten().tolist())


def _check_names(names: tuple[str, ...], sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if name not in _KNOWN:
            raise ConfigError(
                f"The mesh has {name}={size}, and it is not known which samples such ranks share. Pass a mesh whose "
                f"dimensions are among {', '.join(_KNOWN)}, from before any were flattened or regrouped for experts."
            )
    if "fsdp" in sizes and "cp" not in names:
        raise ConfigError(
            f"The mesh has fsdp={sizes['fsdp']} and no cp. In torchtitan that dimension includes the CP ranks, which "
            "need the same samples. Pass its mesh ('pp', 'batch', 'cp', 'tp'); in a mesh of your own, name it dp_shard."
        )
