"""A tiny new model: small encoders that fit any processor, and Megatron's own `GPTModel`."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from mimo_loader import ConfigError
from mimo_loader.layout import IMAGES, LANGUAGE, Role
from mimo_loader.models.processor import Processor

from .groups import Grids, ModelChunk, generator_for, split_dim, transformer_config

_WIDTH, _HEADS, _LAYERS, _FEATURES = 64, 4, 4, 8


def build(grids: Grids, role: Role, processor: Processor, seq_length: int, modality: str | None = None) -> ModelChunk:
    """A stage of the language model, or of the encoder that the rank's module has for a modality."""
    language, groups = grids.layout.modules[LANGUAGE], grids.groups_of(role.module)
    if _HEADS % language.tp or _LAYERS % language.pp:
        raise ConfigError(
            f"The tiny model has {_HEADS} heads and {_LAYERS} layers, which tp={language.tp} and "
            f"pp={language.pp} must divide; use 1, 2 or 4."
        )
    config = transformer_config(grids.layout, _WIDTH, num_layers=_LAYERS, num_attention_heads=_HEADS)
    module: nn.Module
    if role.module != LANGUAGE:
        module = nn.Sequential()
        if role.first_stage:
            module = AudioEncoder(processor) if modality == "audio" else Encoder(processor)
        module.connector = nn.Linear(_WIDTH, _WIDTH) if role.last_stage else nn.Identity()
    else:
        layer = get_gpt_layer_local_spec()
        layer.submodules.self_attention.submodules.core_attention = Attention
        module = Decoder(
            config,
            layer,
            vocab_size=-(-processor.builder.backend.get_vocab_size() // 128) * 128,
            max_sequence_length=seq_length + 128,  # with room for padding
            pre_process=role.first_stage,
            post_process=role.last_stage,
            pg_collection=groups,
        )
    first_layer = role.pp_rank * _LAYERS // language.pp
    weights = {
        f"{role.module}." + re.sub(r"(?<=layers\.)\d+", lambda n: str(first_layer + int(n[0])), name): weight
        for name, weight in module.named_parameters()
    }
    for name, weight in weights.items():
        _initialise(name, weight, groups.tp)
    # Ranks exchange float32, also where autocast has made something narrower.
    module.register_forward_hook(lambda _, __, output: output.float())
    return ModelChunk(role, groups, module, config, weights)


def _initialise(name: str, weight: Any, tp_group: Any) -> None:
    if weight.ndim == 1:
        nn.init.constant_(weight, float(name.endswith("weight")))
        return
    dim = split_dim(weight)
    dim, tp_size, tp_rank = (0, 1, 0) if dim is None else (dim, tp_group.size(), tp_group.rank())
    shape = [size * tp_size if number == dim else size for number, size in enumerate(weight.shape)]
    whole = torch.randn(shape, generator=generator_for(name))
    weight.data.copy_(whole.chunk(tp_size, dim)[tp_rank] * (0.05 if name.startswith(LANGUAGE) else 0.2))


class Encoder(nn.Module):
    """Averages each placeholder's share of the pixels down to a few numbers for each colour."""

    connector: nn.Module

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.tower = nn.Linear(3 * _FEATURES, _WIDTH)
        self._patches = getattr(processor.stock.image_processor, "merge_size", 1) ** 2
        self._per_tile = max(
            processor.builder.placeholder_runs(processor.family.adapters[IMAGES].measure([(300, 400)])[0])
        )

    def forward(self, hidden_states: Any = None, pixel_values: Any = None, **_: Any) -> torch.Tensor:
        if hidden_states is not None:
            planes = hidden_states.view(len(hidden_states) // self._patches, self._patches, 3, -1)
            pooled = F.adaptive_avg_pool1d(planes.transpose(1, 2).flatten(2), _FEATURES)
        else:
            tiles = pixel_values.flatten(0, -4)
            tiles = tiles[tiles.flatten(1).any(dim=1)]  # all zeros is padding
            pooled = F.adaptive_avg_pool2d(tiles, (self._per_tile, _FEATURES)).transpose(1, 2).flatten(0, 1)
        return self.connector(F.gelu(self.tower(pooled.flatten(1).float())))


class AudioEncoder(nn.Module):
    """Averages each placeholder's share of a clip's frames."""

    connector: nn.Module

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self._adapter: Any = processor.family.adapters["audio"]
        if not hasattr(self._adapter, "tokens_for"):
            raise ConfigError(f"The tiny model takes Whisper's features, and {processor.name} gives others.")
        self.tower = nn.Linear(_FEATURES, _WIDTH)

    def forward(self, input_features: torch.Tensor, feature_attention_mask: torch.Tensor) -> torch.Tensor:
        clips = zip(input_features, feature_attention_mask.sum(dim=1).tolist(), strict=True)
        pooled = [
            F.adaptive_avg_pool2d(features[None, :, :frames], (_FEATURES, self._adapter.tokens_for(frames)))[0].T
            for features, frames in clips
        ]
        return self.connector(F.gelu(self.tower(torch.cat(pooled).float())))


class Decoder(GPTModel):
    def forward(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return super().forward(*arguments, **options, output_processor=_supervised_losses)


def _supervised_losses(
    hidden_states: Any, output_layer: Any, labels: Any, loss_mask: Any, compute_language_model_loss: Any, **_: Any
) -> torch.Tensor:
    """Logits only where there is a loss: for a large vocabulary the rest would be most of the work."""
    wanted = loss_mask.bool()
    wanted[0, 0] = True  # so that a share without supervised tokens still has a backward pass
    logits, _ = output_layer(hidden_states.transpose(0, 1)[wanted].unsqueeze(1))
    losses = compute_language_model_loss(labels[wanted].unsqueeze(0), logits)
    return torch.zeros_like(loss_mask).masked_scatter(wanted, losses)


class Attention(nn.Module):
    """Causal attention that, unlike Megatron's local one, takes packed rows and context parallelism."""

    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._cp = pg_collection.cp

    def forward(self, query: Any, key: Any, value: Any, *_: Any, packed_seq_params: Any = None, **__: Any) -> Any:
        if packed_seq_params is not None:  # [tokens, heads, width]
            lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
            samples = zip(*(tensor.transpose(0, 1).split(lengths, 1) for tensor in (query, key, value)), strict=True)
            return torch.cat([attend(q, k, v, is_causal=True) for q, k, v in samples], 1).transpose(0, 1)
        mask, ranks = None, self._cp.size()
        if ranks > 1:  # this rank holds two of 2 x CP chunks: its own from each end
            chunks = torch.arange(len(query) * ranks, device=query.device).view(2 * ranks, -1)
            positions = torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], 1)  # by rank
            key, value = (gather_from_sequence_parallel_region(own, group=self._cp) for own in (key, value))
            mask = positions[self._cp.rank(), :, None] >= positions.flatten()
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        result = attend(query, key, value, attn_mask=mask, is_causal=mask is None)
        return result.permute(2, 0, 1, 3).flatten(2)
