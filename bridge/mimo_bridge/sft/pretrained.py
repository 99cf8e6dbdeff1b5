"""A transformers model, cut into an encoder and the pipeline stages of its decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mimo_loader import ConfigError
from mimo_loader.layout import LANGUAGE

from .trainer import Groups, Piece, transformer_config

# Model type -> the attribute of its decoder. Qwen3-VL is absent: its tower also feeds inner layers.
_DECODERS = {
    "idefics3": "text_model",
    "smolvlm": "text_model",
    "qwen2_vl": "language_model",
    "qwen2_5_vl": "language_model",
    "qwen2_5_omni_thinker": "language_model",
}
_TOWERS = {"visual": "images", "audio_tower": "audio"}  # of a model that has both


def load(name: str) -> Any:
    from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2_5OmniThinkerForConditionalGeneration

    try:
        kind = AutoConfig.from_pretrained(name).model_type
        if kind == "qwen2_5_omni":  # without the part that speaks
            return Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        if kind in _DECODERS:
            return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {error} Give a hub name or a saved folder.") from error
    raise ConfigError(f"{name!r} is a {kind} model, and this recipe can split only {', '.join(_DECODERS)}.")


def build(groups: Groups, name: str, modality: str | None) -> Piece:
    """The encoder of a modality, or else a stage of the language model."""
    model = load(name)
    names = {id(weight): name for name, weight in model.named_parameters()}
    decoder = getattr(model.model, _DECODERS[model.config.model_type])
    embedding, stages = decoder.embed_tokens.weight, groups.layout.modules[LANGUAGE].pp
    if stages > len(decoder.layers):
        raise ConfigError(f"pp={stages} is more than the {len(decoder.layers)} layers of {name!r}; lower it.")
    tied = names[id(embedding)] if model.lm_head.weight is embedding else None
    delattr(model.model, _DECODERS[model.config.model_type])
    for tower, own in _TOWERS.items():
        if own != modality and hasattr(model.model, tower):
            delattr(model.model, tower)
    kind = AudioEncoder if modality == "audio" else Encoder
    module = kind(model.model) if modality else Stage(decoder, model.lm_head, groups)
    weights = {names[id(weight)]: weight for weight in module.parameters()}
    return Piece(module, transformer_config(groups.layout, decoder.config.hidden_size), weights, tied)


def save(name: str, weights: dict[str, torch.Tensor], processor: Any, folder: str) -> None:
    model = load(name)
    for key, weight in model.named_parameters():
        weight.data = weights.get(key, weight.data)  # a tower that had no module stays as it was
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


class Encoder(nn.Module):
    """The vision tower and the connector: the model without its decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, hidden_states: Any = None, grid_thw: Any = None, **inputs: Any) -> torch.Tensor:
        if hidden_states is not None:
            inputs = {"pixel_values": hidden_states, "image_grid_thw": grid_thw}
        features = self.model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([rows.flatten(0, -2) for rows in features])


class AudioEncoder(Encoder):
    def forward(self, hidden_states: Any = None, grid_thw: Any = None, **inputs: Any) -> torch.Tensor:
        return self.model.get_audio_features(**inputs, return_dict=True).last_hidden_state


class Stage(nn.Module):
    """Some of the decoder's layers, behind the interface that `MimoModel` expects of a language model."""

    def __init__(self, decoder: Any, head: nn.Module, groups: Groups) -> None:
        super().__init__()
        role, stages, count = groups.role, groups.own.pp.size(), len(decoder.layers)
        own = slice(role.pp_rank * count // stages, (role.pp_rank + 1) * count // stages)
        decoder.layers = decoder.layers[own]
        if getattr(decoder.config, "layer_types", None):
            decoder.config.layer_types = decoder.config.layer_types[own]
        if not role.first_stage:
            decoder.embed_tokens = None
        if not role.last_stage:
            decoder.norm = nn.Identity()
        self.decoder, self.head = decoder, head if role.last_stage else None
        self._received: Any = None

    def embedding(self, input_ids: torch.Tensor, position_ids: Any) -> torch.Tensor:
        return self.decoder.embed_tokens(input_ids).transpose(0, 1)

    def set_input_tensor(self, hidden_states: torch.Tensor) -> None:
        self._received = hidden_states

    def forward(
        self, position_ids: Any, decoder_input: Any, labels: Any, loss_mask: Any, packed_seq_params: Any, **_: Any
    ) -> torch.Tensor:
        hidden = (self._received if decoder_input is None else decoder_input).transpose(0, 1)
        if packed_seq_params is not None and position_ids.ndim == 3:
            # transformers keeps packed samples apart by restarting positions, and with M-RoPE wants a 4th row.
            lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
            counting = torch.cat([torch.arange(length) for length in lengths]).to(position_ids)
            position_ids = torch.cat([counting.view(1, 1, -1), position_ids])
        hidden = self.decoder(inputs_embeds=hidden, position_ids=position_ids, use_cache=False).last_hidden_state
        if self.head is None:
            return hidden.transpose(0, 1).contiguous()
        wanted = loss_mask.bool()
        losses = F.cross_entropy(self.head(hidden[wanted]), labels[wanted], reduction="none")
        return torch.zeros_like(loss_mask).masked_scatter(wanted, losses)
