"""A clear error where the extra `megatron` is missing."""

import importlib.util
import sys

from mimo_loader import ConfigError


def require_megatron() -> None:
    if not all(map(importlib.util.find_spec, ("megatron", "triton"))) or not importlib.util.find_spec("megatron.core"):
        raise ConfigError(
            "This needs megatron-core 0.21 and triton, on Python 3.12 or later (this is "
            f"{sys.version.split()[0]}). In mimo-loader's checkout, run: pip install '.[megatron]'"
        )
