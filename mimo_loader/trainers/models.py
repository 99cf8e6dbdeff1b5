"""What the loader must know of the model that a trainer holds: how it is spread over ranks, and how it attends."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..config import LoaderConfig
from ..errors import ConfigError
from ..models.packed_models import check_loaded_model
from ..models.processor import load_processor


def check_model(
    module: torch.nn.Module, configs: Iterable[LoaderConfig], deepspeed: Mapping[str, Any], parallelism: Any = None
) -> None:
    """`deepspeed` is its JSON config, or empty. `parallelism` is Accelerate's."""
    model = next((own for own in module.modules() if isinstance(own, PreTrainedModel)), None)
    loaded = getattr(getattr(model, "config", None), "distributed_config", None)
    sizes = {
        "The model is loaded with tp_size": getattr(model, "tp_size", None),
        "The model is loaded with pp_size": getattr(loaded, "pp_size", None),
        "DeepSpeed has autotp_size": deepspeed.get("tensor_parallel", {}).get("autotp_size"),
        "DeepSpeed has sequence_parallel_size": deepspeed.get("sequence_parallel_size"),
        "Accelerate's parallelism_config has tp_size x cp_size x sp_size": (
            parallelism and parallelism.non_data_parallel_size
        ),
    }
    for setting, size in sizes.items():
        if size and size > 1:
            raise ConfigError(
                f"{setting}={size}, so several ranks need the same samples, and each would get its own. Only data "
                "parallelism is served; use DDP, FSDP or ZeRO, or train in Megatron."
            )
    for config in configs:
        if model is not None and config.packing != "none":
            check_loaded_model(config, load_processor(config), model.config)


def is_sharded(module: torch.nn.Module, deepspeed: Mapping[str, Any]) -> bool:
    """By ZeRO-3, or already by FSDP2. A trainer knows whether it will apply FSDP itself."""
    is_zero3 = deepspeed.get("zero_optimization", {}).get("stage") == 3
    return is_zero3 or any(isinstance(own, FSDPModule) for own in module.modules())
