"""Carries embeddings between Megatron MIMO modules of any DP sizes, and plugs the loader into Megatron."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from mimo_loader import ConfigError

if TYPE_CHECKING:
    from .communicator import CanonicalBridgeCommunicator, CanonicalPipelineCommunicator
    from .cpu import cpu_mode
    from .megatron_bridge.loop import pretrain
    from .megatron_lm.loop import pretrain_megatron_lm
    from .model import CanonicalMimoModel

__all__ = [
    "CanonicalBridgeCommunicator",
    "CanonicalMimoModel",
    "CanonicalPipelineCommunicator",
    "cpu_mode",
    "pretrain",
    "pretrain_megatron_lm",
]

# Imported late, since torch and megatron-core take seconds, and the latter may be absent.
_NEED_TORCH = {"pretrain": ".megatron_bridge.loop"}
_NEED_MEGATRON = {
    "CanonicalBridgeCommunicator": ".communicator",
    "CanonicalMimoModel": ".model",
    "CanonicalPipelineCommunicator": ".communicator",
    "cpu_mode": ".cpu",
    "pretrain_megatron_lm": ".megatron_lm.loop",
}


def require_megatron() -> None:
    if not all(map(importlib.util.find_spec, ("megatron", "triton"))) or not importlib.util.find_spec("megatron.core"):
        raise ConfigError(
            "This needs megatron-core 0.21 and triton, on Python 3.12 or later (this is "
            f"{sys.version.split()[0]}). In mimo-loader's checkout, run: pip install '.[megatron]'"
        )


def __getattr__(name: str) -> Any:
    if name in _NEED_MEGATRON:
        require_megatron()
    elif name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module((_NEED_MEGATRON | _NEED_TORCH)[name], __name__), name)
