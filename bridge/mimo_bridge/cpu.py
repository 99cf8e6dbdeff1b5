"""Runs megatron-core, which assumes CUDA and NCCL throughout, on the CPU over gloo."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding, get_pos_emb_on_this_cp_rank
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.utils import GlobalMemoryBuffer

from mimo_loader.common import patched

from .megatron_lm import on_cpu
from .timeouts import GROUP_MAKERS


@contextlib.contextmanager
def cpu_mode() -> Iterator[None]:
    """Hold every redirect that megatron-core and Megatron-LM's loop need on a CPU, and undo them on exit.

    GPU runs never enter it. It also hides the host's GPUs, since torch would otherwise take the redirected device for
    one of them.
    """
    # torch lists its constructors once, on the first `with torch.device(...)`. If it met the redirects there,
    # it would never again place the real ones, and models built on the meta device would come out wrong.
    with torch.device("cpu"):
        torch.empty(0)
    redirects: list[tuple[Any, str, Any]] = [
        (torch.cuda, "is_available", lambda: False),
        (torch.cuda, "device_count", lambda: 0),
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "current_stream", lambda device=None: torch.cpu.current_stream()),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state()),
        (torch.cuda, "set_rng_state", lambda state, device=None: None),  # whoever saves it saves the CPU's too
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _cpu_type(torch.Tensor.type)),
        (CudaRNGStatesTracker, "fork", lambda *_, **__: contextlib.nullcontext()),
        (RotaryEmbedding, "_get_cached_emb", _uncached_rope),
        (parallel_state, "_GLOBAL_MEMORY_BUFFER", GlobalMemoryBuffer()),
        (parallel_state, "_set_global_memory_buffer", _renew_memory_buffer),
        (DistributedOptimizer, "state_dict", _with_adam_state(DistributedOptimizer.state_dict)),
        (DistributedOptimizer, "load_state_dict", _with_own_steps(DistributedOptimizer.load_state_dict)),
    ]
    for name in GROUP_MAKERS:
        redirects.append((dist, name, _swapping(getattr(dist, name), "backend", "nccl", "gloo")))
    for name in ("zeros", "ones", "empty", "tensor"):
        redirects.append((torch, name, _swapping(getattr(torch, name), "device", "cuda", "cpu")))
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in redirects:
            undo.enter_context(patched(owner, name, replacement))
        undo.enter_context(on_cpu.redirected())
        yield


def _swapping(function: Callable[..., Any], keyword: str, old: str, new: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if str(options.get(keyword)).startswith(old):
            options[keyword] = new
        return function(*arguments, **options)

    return call


def _renew_memory_buffer() -> None:
    """Megatron's own insists that there is none yet."""
    parallel_state._GLOBAL_MEMORY_BUFFER = GlobalMemoryBuffer()


def _with_adam_state(save: Callable[..., Any]) -> Callable[..., Any]:
    """A load asks for the state too. Unlike Transformer Engine's Adam, torch's has none before its first step."""

    def state_dict(self: Any) -> Any:
        if isinstance(adam := self.optimizer, torch.optim.Adam | torch.optim.AdamW):
            for weight in (weight for group in adam.param_groups for weight in group["params"]):
                if not adam.state[weight]:
                    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                    adam.state[weight] = {"step": torch.zeros(()), **moments}
        return save(self)

    return state_dict


def _with_own_steps(load: Callable[..., Any]) -> Callable[..., Any]:
    """A load gives all weights one step tensor, which torch's Adam would then increase once for each."""

    def load_state_dict(self: Any, stored: Any) -> None:
        load(self, stored)
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].clone()

    return load_state_dict


def _uncached_rope(rope: Any, length: int, offset: int, packed: bool, cp_group: Any) -> tuple[torch.Tensor, float]:
    """The cache is keyed by CUDA device."""
    embedding, scale = rope._get_emb_and_scale(length, offset)
    group = rope.cp_group if cp_group is None else cp_group
    if group is not None and group.size() > 1 and not packed:
        embedding = get_pos_emb_on_this_cp_rank(embedding, 0, group)
    return embedding, scale


def _cpu_type(method: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers recognise parameters by names such as `torch.cuda.FloatTensor`."""

    def call(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = method(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) else result

    return call
