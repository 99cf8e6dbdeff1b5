"""Bridge's own Qwen2.5-VL at a tiny size, and what its ordinary loop needs to run on a CPU."""

import contextlib
import functools
from unittest import mock

import torch
from megatron.bridge.models.qwen_vl.qwen25_vl_provider import Qwen25VLModelProvider
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import initialize, setup, train
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

import mimo_bridge
from mimo_bridge.sft.tiny import Attention

from .weights import seed_by_name

WIDTH, LAYERS = 32, 4


def provider(processor, seq_length):
    ids = processor.tokenizer.convert_tokens_to_ids
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "fullatt_block_indexes": [0]}
    fusions = ("gradient_accumulation", "masked_softmax", "bias_activation", "bias_dropout", "cross_entropy_loss")
    model = Qwen25VLModelProvider(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=2,
        mrope_section=[2, 3, 3],
        rotary_base=100,
        seq_length=seq_length,
        vocab_size=-(-len(processor.tokenizer) // 128) * 128,
        vision_config=Qwen2_5_VLVisionConfig(**tower, out_hidden_size=WIDTH),
        image_token_id=ids(processor.image_token),
        video_token_id=ids(processor.video_token),
        share_embeddings_and_output_weights=False,
        transformer_impl="local",
        transformer_layer_spec=layer_spec,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        batch_p2p_sync=False,
        persist_layer_norm=False,
        apply_rope_fusion=False,
        **{f"{name}_fusion": False for name in fusions},
    )
    model.register_pre_wrap_hook(lambda chunks: [seed_by_name(chunk, 0.2, chunk.language_model) for chunk in chunks])
    model.register_pre_wrap_hook(with_contiguous_outputs)
    return model


def with_contiguous_outputs(chunks):
    """The local layers keep the strides of the model's transposed embeddings, which gloo does not send."""
    for chunk in chunks:
        chunk.register_forward_hook(lambda _, __, output: output.contiguous())
    return chunks


def layer_spec(config):
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = Attention  # the local one refuses packed rows
    return layer


@contextlib.contextmanager
def on_cpu():
    """`cpu_mode`, without the kernels that Megatron compiles and without ModelOpt's distillation."""
    replacements = [
        (setup, "initialize_megatron", functools.partial(setup.initialize_megatron, allow_no_cuda=True)),
        (setup, "set_jit_fusion_options", _nothing),
        (initialize, "compile_helpers", _nothing),
        (train, "get_tensor_shapes_adjust_fn_for_distillation", _nothing),
        (evaluation, "get_tensor_shapes_adjust_fn_for_distillation", _nothing),
    ]
    with mimo_bridge.cpu_mode(), torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


def _nothing(*_, **__):
    return None
