"""Fine-tune Qwen3.5-VL on CORD-v2 in Megatron-Bridge's own loop, at any DP sizes.

    torchrun --nproc-per-node 5 examples/megatron_bridge.py --component images=dp=2 --component language=dp=3

That needs a GPU for each rank, and has NOT been run. With --tiny, the same loop trains a tiny model on drawn
shapes, needs no download, and uses the CPU where there are too few GPUs. The tests run that. With a third module,
--component audio=dp=N, it trains on drawn clips and tones too.
"""

import argparse
import contextlib
import dataclasses
import datetime
import os

import torch
import torch.distributed as dist
from transformers import AutoProcessor

import mimo_bridge
from mimo_loader import DatasetConfig, Layout, LoaderConfig
from mimo_loader.cli import demo


def parse_flags(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--component", action="append", help="a module, as in language=pp=2,dp=3; repeat it")
    parser.add_argument("--scalable-dp", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tiny", action="store_true", help="a tiny new model, and by default drawn data")
    parser.add_argument("--hf-model", default="Qwen/Qwen3.5-0.8B")
    parser.add_argument("--dataset-path", help="your own data, instead of CORD-v2")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--micro-batch-size", type=int, default=6, help="across all DP ranks")
    parser.add_argument("--global-batch-size", type=int, default=12)
    parser.add_argument("--pack-sequences-in-batch", action="store_true")
    parser.add_argument("--train-iters", type=int, default=20)
    parser.add_argument("--lr", type=float, help="3e-3 for the tiny model, otherwise 5e-6")
    parser.add_argument("--eval-interval", type=int, help="measure the loss on the validation split this often")
    parser.add_argument("--validation-path", help="held-out data, for a dataset without that split")
    parser.add_argument("--checkpoint-dir", help="to save to, and to resume from under any layout")
    parser.add_argument("--checkpoint-interval", type=int)
    return parser.parse_args(argv)


def loader_config(flags, on_gpu):
    has_audio = any(component.startswith("audio=") for component in flags.component or ())
    drawn, small = (demo.mixed_dataset, demo.omni_processor) if has_audio else (demo.dataset, demo.processor)
    if flags.dataset_path or flags.tiny:
        dataset = DatasetConfig(path=flags.dataset_path or drawn(None))
    else:
        dataset = DatasetConfig(name="cord_v2")
    return LoaderConfig(
        dataset=dataset,
        processor=small(None) if flags.tiny else flags.hf_model,
        # At most 1,024 tokens an image, so that every receipt fits.
        processor_kwargs={} if flags.tiny else {"size": {"shortest_edge": 256 * 256, "longest_edge": 1024 * 1024}},
        seq_length=flags.seq_length,
        micro_batch_size=flags.micro_batch_size,
        global_batch_size=flags.global_batch_size,
        scalable_dp=flags.scalable_dp,
        packing="in_batch" if flags.pack_sequences_in_batch else "none",
        mtp=not flags.tiny,  # Qwen3.5 keeps its multi-token prediction layers
        device="cuda" if on_gpu else "cpu",
        pixel_dtype="float32" if flags.tiny else "bfloat16",
    )


def parallelism_config(layout):
    from megatron.bridge.models.megatron_mimo.megatron_mimo_config import (
        MegatronMIMOParallelismConfig,
        ModuleParallelismConfig,
    )

    modules = {
        name: ModuleParallelismConfig(
            tensor_model_parallel_size=module.tp,
            pipeline_model_parallel_size=module.pp,
            context_parallel_size=module.cp,
            expert_model_parallel_size=module.ep,
            expert_tensor_parallel_size=module.etp,
            data_parallel_size=module.dp,
            rank_offset=module.rank_offset,
        )
        for name, module in layout.modules.items()
    }
    return MegatronMIMOParallelismConfig(modules)


def qwen_provider(name, parallelism, seq_length):
    from megatron.bridge.models.megatron_mimo.conversion import MegatronMIMOBridge

    bridge = MegatronMIMOBridge.from_hf_pretrained(name, parallelism_config=parallelism)
    provider = bridge.to_megatron_mimo_provider()
    provider.standard_provider.seq_length = provider.standard_provider.language_max_sequence_length = seq_length
    # Language ranks build their config again from the first of these, and encoder ranks keep the second.
    for config in (provider.standard_provider, provider.language_model_spec.params["config"]):
        config.calculate_per_token_loss = True

    def load_weights(models):
        return [bridge.load_hf_weights(models, infra=provider.build_infra())]

    provider.register_pre_wrap_hook(load_weights)
    return provider


def bridge_config(flags, provider):
    from megatron.bridge.training import config as bridge

    rate = flags.lr or (3e-3 if flags.tiny else 5e-6)
    return bridge.ConfigContainer(
        model=provider,
        dataset=None,  # the loader's config stands for it
        train=bridge.TrainingConfig(
            micro_batch_size=flags.micro_batch_size,
            global_batch_size=flags.global_batch_size,
            train_iters=flags.train_iters,
        ),
        validation=bridge.ValidationConfig(eval_interval=flags.eval_interval, eval_iters=1),
        optimizer=bridge.OptimizerConfig(lr=rate, min_lr=rate, bf16=provider.bf16, use_distributed_optimizer=True),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.0, end_weight_decay=0.0, override_opt_param_scheduler=True
        ),
        checkpoint=bridge.CheckpointConfig(
            save=flags.checkpoint_dir,
            load=flags.checkpoint_dir,
            save_interval=flags.checkpoint_interval,
            # These three let a checkpoint load under another layout.
            dist_ckpt_optim_fully_reshardable=True,
            save_rng=False,
            load_rng=False,
        ),
        logger=bridge.LoggerConfig(log_interval=1),
        tokenizer=bridge.TokenizerConfig(),
    )


def train(flags, on_gpu):
    if flags.tiny:
        from tiny_bridge import stand_ins

        stand_ins.install()
    from megatron.bridge.training.megatron_mimo_step import forward_step

    config = loader_config(flags, on_gpu)
    parallelism = parallelism_config(Layout.parse(flags.component or ["images=dp=2", "language=dp=3"]))
    if flags.tiny:
        from tiny_bridge import model

        provider = model.provider(parallelism, AutoProcessor.from_pretrained(config.processor), flags.seq_length)
    else:
        provider = qwen_provider(flags.hf_model, parallelism, flags.seq_length)
    validation = None
    if flags.eval_interval:
        split = dataclasses.replace(config.dataset, split="validation")
        held_out = DatasetConfig(path=flags.validation_path) if flags.validation_path else split
        validation = dataclasses.replace(config, dataset=held_out)

    with contextlib.nullcontext() if on_gpu else mimo_bridge.cpu_mode():
        loader = mimo_bridge.pretrain(bridge_config(flags, provider), forward_step, config, validation)
    stats = loader.stats()
    print(f"rank {loader.role.rank} read {stats['samples']} samples and decoded {stats['images_decoded']} images")


if __name__ == "__main__":
    flags = parse_flags()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if not on_gpu and not flags.tiny:
        raise SystemExit(f"Qwen3.5 needs a GPU for each rank, and there are {torch.cuda.device_count()}; try --tiny.")
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Longer than the loader's timeout, so that its error, which names the row, comes first.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(minutes=30))
    train(flags, on_gpu)
    dist.destroy_process_group()
