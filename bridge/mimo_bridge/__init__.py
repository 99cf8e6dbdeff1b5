"""Carries embeddings between Megatron MIMO modules of any DP sizes, and plugs the loader into Megatron."""

import importlib
from typing import TYPE_CHECKING, Any

from .requirements import require_megatron

if TYPE_CHECKING:
    from .communicator import CanonicalBridgeCommunicator, CanonicalPipelineCommunicator
    from .cpu import cpu_mode
    from .megatron_bridge.loop import pretrain
    from .model import CanonicalMimoModel

__all__ = [
    "CanonicalBridgeCommunicator",
    "CanonicalMimoModel",
    "CanonicalPipelineCommunicator",
    "cpu_mode",
    "pretrain",
]

# Imported late, since torch and megatron-core take seconds, and the latter may be absent.
_NEED_TORCH = {"pretrain": ".megatron_bridge.loop"}
_NEED_MEGATRON = {
    "CanonicalBridgeCommunicator": ".communicator",
    "CanonicalMimoModel": ".model",
    "CanonicalPipelineCommunicator": ".communicator",
    "cpu_mode": ".cpu",
}


def __getattr__(name: str) -> Any:
    if name in _NEED_MEGATRON:
        require_megatron()
    elif name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module((_NEED_MEGATRON | _NEED_TORCH)[name], __name__), name)
