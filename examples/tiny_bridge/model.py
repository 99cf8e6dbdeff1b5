"""A tiny Bridge provider for a Qwen-VL or Qwen-Omni processor. Every layout starts from the same weights."""

import torch
from megatron.bridge.models.megatron_mimo.megatron_mimo_provider import MegatronMIMOProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig

from mimo_bridge.sft.tiny import Attention

from .weights import seed_by_name

WIDTH, LAYERS = 32, 2


class Encoder(MegatronModule):
    """Stands for a vision tower: one embedding for each 2x2 patches."""

    def __init__(self, config, patch_size, width=WIDTH, pg_collection=None):
        super().__init__(config)
        self.project = torch.nn.Linear(4 * 3 * 2 * patch_size**2, width)

    def forward(self, hidden_states, grid_thw):
        return self.project(hidden_states.reshape(-1, self.project.in_features)).tanh()


class AudioEncoder(MegatronModule):
    """Stands for Whisper's encoder: one embedding for each four frames, of which the last may be only three."""

    def __init__(self, config, features, pg_collection=None):
        super().__init__(config)
        self.project = torch.nn.Linear(features, WIDTH)

    def forward(self, input_features, feature_attention_mask):
        clips = zip(input_features, feature_attention_mask.sum(dim=1).tolist(), strict=True)
        return self.project(torch.cat([features[:, 2:frames:4].T for features, frames in clips])).tanh()


class Decoder(GPTModel):
    def forward(self, position_ids, **inputs):
        return super().forward(position_ids=position_ids[0], **inputs)  # of M-RoPE's three axes, it knows one


def provider(parallelism, processor, seq_length):
    language = parallelism.module_parallelisms["language"]
    stages = language.pipeline_model_parallel_size
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = Attention  # the local one refuses packed rows
    decoder = {
        "config": _config(tensor_model_parallel_size=language.tensor_model_parallel_size, stages=stages),
        "transformer_layer_spec": layer,
        "vocab_size": -(-len(processor.tokenizer) // 128) * 128,
        "max_sequence_length": seq_length,
    }
    encoder = ModuleSpec(Encoder, {"config": _config(), "patch_size": processor.image_processor.patch_size})
    encoders, tokens = {"images": {"qwen_visual": encoder}}, {"images": processor.image_token}
    if "audio" in parallelism.module_parallelisms:
        features = processor.feature_extractor.feature_size
        encoders["audio"] = {"whisper": ModuleSpec(AudioEncoder, {"config": _config(), "features": features})}
        tokens["audio"] = processor.audio_token
    model = MegatronMIMOProvider(
        language_model_spec=ModuleSpec(Decoder, decoder),
        modality_submodules_spec={
            name: ModuleSpec(VisionModalitySubmodules, submodules={"encoders": own}) for name, own in encoders.items()
        },
        special_token_ids={name: processor.tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
        megatron_mimo_parallelism_config=parallelism,
        bf16=False,
    )
    model.register_pre_wrap_hook(initialise)
    return model


def _config(stages=1, **sizes):
    return TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=2,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        batch_p2p_sync=False,
        calculate_per_token_loss=True,
        **sizes,
    )


def initialise(models):
    decoder = models[0].language_model
    return [seed_by_name(models[0], 0.05 if decoder else 0.01, decoder)]
