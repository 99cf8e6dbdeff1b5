"""The loader under Megatron-Bridge's own training loop.

NOT RUN: that loop needs GPUs and Transformer Engine. It also refuses DP sizes that do not divide each
other, so <2,3> needs examples/megatron_loop.py instead.
"""

from megatron.bridge.training.megatron_mimo_step import forward_step
from megatron.bridge.training.pretrain_megatron_mimo import pretrain_megatron_mimo

from mimo_bridge import data_iterators_fn
from mimo_loader import DatasetConfig, LoaderConfig


def train(cfg):
    """`cfg` is the `ConfigContainer` that your Megatron MIMO job already builds."""
    cfg.dataset.megatron_mimo_scalable_dp = True  # each rank's batch is already its share
    cfg.dataset.enable_in_batch_packing = False  # the loader packs
    config = LoaderConfig(
        dataset=DatasetConfig(name="cord_v2"),
        processor="Qwen/Qwen2.5-VL-3B-Instruct",
        seq_length=4096,
        micro_batch_size=cfg.train.micro_batch_size,
        global_batch_size=cfg.train.global_batch_size,
        packing="in_batch",
        device="cuda",
        pixel_dtype="bfloat16",
    )
    pretrain_megatron_mimo(cfg, forward_step, data_iterators_fn(config))
