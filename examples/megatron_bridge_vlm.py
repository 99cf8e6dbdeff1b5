"""Train a tiny Qwen2.5-VL in Megatron-Bridge's ordinary loop, with its stock `vlm_step`. It runs on a CPU.

    torchrun --nproc-per-node 4 examples/megatron_bridge_vlm.py --pp 2 --packing in_batch

In a job of your own, `cfg` comes from one of Bridge's recipes, and nothing of `tiny_bridge` is needed.
"""

import argparse
import dataclasses

import torch.distributed as dist
from transformers import AutoProcessor

import mimo_bridge
from mimo_loader import DatasetConfig, LoaderConfig
from mimo_loader.cli import demo
from tiny_bridge import stand_ins


def parse_flags(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--packing", default="none")
    parser.add_argument("--train-iters", type=int, default=10)
    parser.add_argument("--checkpoint-dir", help="to save to, and to resume from at any DP size")
    return parser.parse_args(argv)


def loader_config(flags):
    return LoaderConfig(
        dataset=DatasetConfig(path=demo.dataset(None)),
        processor=demo.processor(None),
        seq_length=512,
        micro_batch_size=4,  # across all DP ranks
        global_batch_size=16,
        packing=flags.packing,
    )


def bridge_config(flags, config):
    from megatron.bridge.training import config as bridge

    from tiny_bridge import unsplit

    model = unsplit.provider(AutoProcessor.from_pretrained(config.processor), config.seq_length)
    model.tensor_model_parallel_size, model.pipeline_model_parallel_size = flags.tp, flags.pp
    model.calculate_per_token_loss = model.variable_seq_lengths = True  # the loader needs these two
    dp = dist.get_world_size() // (flags.tp * flags.pp)
    return bridge.ConfigContainer(
        model=model,
        dataset=None,  # the loader's config stands for it
        train=bridge.TrainingConfig(
            micro_batch_size=config.micro_batch_size // dp,  # Bridge's is for one rank
            global_batch_size=config.global_batch_size,
            train_iters=flags.train_iters,
        ),
        validation=bridge.ValidationConfig(eval_interval=5, eval_iters=1),
        optimizer=bridge.OptimizerConfig(lr=3e-3, min_lr=3e-3, use_distributed_optimizer=True),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.0, end_weight_decay=0.0, override_opt_param_scheduler=True
        ),
        checkpoint=bridge.CheckpointConfig(
            save=flags.checkpoint_dir,
            load=flags.checkpoint_dir,
            # These three let a checkpoint load under another layout.
            dist_ckpt_optim_fully_reshardable=True,
            save_rng=False,
            load_rng=False,
        ),
        dist=bridge.DistributedInitConfig(distributed_backend="gloo"),
        logger=bridge.LoggerConfig(log_interval=1),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=model.vocab_size),
    )


def train(flags):
    stand_ins.install()
    from megatron.bridge.training.vlm_step import forward_step

    from tiny_bridge.unsplit import on_cpu

    config = loader_config(flags)
    validation = dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, split="validation"))
    with on_cpu():
        loader = mimo_bridge.pretrain(bridge_config(flags, config), forward_step, config, validation)
    stats = loader.stats()
    print(f"rank {loader.role.rank} read {stats['samples']} samples and decoded {stats['images_decoded']} images")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(parse_flags())
    dist.destroy_process_group()
