"""A tiny VLM in Megatron-LM's own loop, on CPU ranks. Further flags are Megatron-LM's, such as --save and --load.

Run: torchrun --nproc-per-node 2 examples/megatron_lm.py --data train.jsonl --processor QWEN_PROCESSOR --train-iters 5
"""

import sys

import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import get_args
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from transformers import AutoProcessor

import mimo_bridge
from mimo_bridge.sft.tiny import Attention
from mimo_loader import DatasetConfig, LoaderConfig

FLAGS = """
--num-layers 4 --hidden-size 32 --num-attention-heads 2 --seq-length 512 --max-position-embeddings 512
--hidden-dropout 0 --attention-dropout 0 --untie-embeddings-and-output-weights --micro-batch-size 2 --lr 3e-3
--calculate-per-token-loss --eval-iters 0 --log-interval 1 --tokenizer-type NullTokenizer --vocab-size 512
--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable --no-save-rng --no-load-rng --no-one-logger
--distributed-backend gloo --transformer-impl local --use-cpu-initialization --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-persist-layer-norm --no-rope-fusion
"""


class TinyVlm(GPTModel):
    def __init__(self, config, **stage):
        processor = AutoProcessor.from_pretrained(get_args().processor)
        vocabulary = -(-len(processor.tokenizer) // 128) * 128
        layer = get_gpt_layer_local_spec()
        layer.submodules.self_attention.submodules.core_attention = Attention  # the local one refuses packed rows
        super().__init__(config, layer, vocabulary, 512, position_embedding_type="rope", **stage)
        if self.pre_process:  # it stands for a vision tower: one embedding for each 2x2 patches
            self.tower = torch.nn.Linear(24 * processor.image_processor.patch_size**2, config.hidden_size)

    def forward(self, batch):
        embeddings = self.embedding(batch["input_ids"], None) if self.pre_process else None
        if self.pre_process and batch["modality_inputs"]:
            pixels = batch["modality_inputs"]["images"]["qwen_visual"]["hidden_states"]
            images = self.tower(pixels.view(-1, self.tower.in_features))
            rows = embeddings.transpose(0, 1)
            embeddings = rows.flatten(0, 1).index_copy(0, batch["modality_token_indices"]["images"], images)
            embeddings = embeddings.view_as(rows).transpose(0, 1).contiguous()
        return super().forward(None, None, None, embeddings, batch["labels"], packed_seq_params=pack_bounds(batch))


def pack_bounds(batch):
    """Without them, packed samples would attend to each other."""
    if batch["cu_seqlens"] is None:
        return None
    bounds, padded, longest = batch["cu_seqlens"][0], batch["cu_seqlens_padded"][0], int(batch["max_seqlen"])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def forward_step(data_iterator, model):
    def loss(losses):
        total, tokens = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
        return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}

    batch = next(data_iterator)  # on every rank, and with labels that are already shifted
    return model(batch), loss


def own_flags(parser):
    parser.add_argument("--data", required=True)
    parser.add_argument("--processor", required=True)
    parser.add_argument("--packing", default="none")
    return parser


def main():
    sys.argv[1:1] = FLAGS.split()
    args = parse_and_validate_args(own_flags)
    cfg = pretrain_cfg_container_from_args(args)
    cfg.model.transformer.variable_seq_lengths = True  # for a pipeline; there is no flag
    set_run_config(cfg)
    config = LoaderConfig(
        dataset=DatasetConfig(path=args.data),
        processor=args.processor,
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size * args.data_parallel_size,  # ours is for all DP ranks
        global_batch_size=args.global_batch_size,
        packing=args.packing,
    )
    mimo_bridge.pretrain_megatron_lm(cfg, config, ModelType.encoder_or_decoder, forward_step, TinyVlm)


if __name__ == "__main__":
    with mimo_bridge.cpu_mode():
        main()
