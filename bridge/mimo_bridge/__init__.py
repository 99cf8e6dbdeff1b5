"""Carries embeddings between Megatron MIMO modules of any DP sizes, and plugs the loader into Megatron."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from mimo_loader import ConfigError

from .megatron_bridge import data_iterators_fn, pretrain

if TYPE_CHECKING:
    from .communicator import CanonicalBridgeCommunicator, CanonicalPipelineCommunicator
    from .cpu import cpu_mode
    from .model import CanonicalMimoModel

__all__ = [
    "CanonicalBridgeCommunicator",
    "CanonicalMimoModel",
    "CanonicalPipelineCommunicator",
    "cpu_mode",
    "data_iterators_fn",
    "pretrain",
]

# These import megatron-core, which takes seconds and may be absent.
_LATE = {
    "CanonicalBridgeCommunicator": ".communicator",
    "CanonicalMimoModel": ".model",
    "CanonicalPipelineCommunicator": ".communicator",
    "cpu_mode": ".cpu",
}


def _require_megatron() -> None:
    if not all(map(importlib.util.find_spec, ("megatron", "triton"))) or not importlib.util.find_spec("megatron.core"):
        raise ConfigError(
            "This needs megatron-core 0.21 and triton, on Python 3.12 or later (this is "
            f"{sys.version.split()[0]}). In mimo-loader's checkout, run: pip install '.[megatron]'"
        )


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_megatron()
    return getattr(importlib.import_module(_LATE[name], __name__), name)
