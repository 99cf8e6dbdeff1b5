"""The parts of a transformers model, behind the interfaces that `MimoModel` expects.

Megatron passes one tensor from an encoder to the language model, and from stage to stage. Whatever else a model
needs there travels in further columns of its rows, which are zero for text: the features that DeepStack adds after
each of the first layers, and a mark on media for a model that lets an image's tokens see each other.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def row_width(model: Any) -> int:
    levels = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    return model.config.get_text_config().hidden_size * (1 + levels) + _marks_media(model.base_model)


def _marks_media(base: Any) -> bool:
    return "token_type_ids" in inspect.signature(base.forward).parameters


def _rows(features: Any) -> torch.Tensor:
    """From one tensor, or one for each item."""
    return torch.cat([own.reshape(-1, own.shape[-1]) for own in _each(features)]).float()


def _each(features: Any) -> Sequence[torch.Tensor]:
    return [features] if isinstance(features, torch.Tensor) else features


class Encoder(nn.Module):
    """The vision tower and the connector: the model without its decoder."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base

    def forward(self, hidden_states: Any = None, grid_thw: Any = None, **inputs: Any) -> torch.Tensor:
        if hidden_states is not None:
            inputs = {"pixel_values": hidden_states, "image_grid_thw": grid_thw}
        output = self.base.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return F.pad(torch.cat(list(map(_rows, levels)), 1), (0, int(_marks_media(self.base))), value=1)


class AudioEncoder(Encoder):
    def forward(self, hidden_states: Any = None, grid_thw: Any = None, **inputs: Any) -> torch.Tensor:
        return _rows(self.base.get_audio_features(**inputs, return_dict=True).last_hidden_state)


class Layer(nn.Module):
    """A decoder layer, or the place of one that another stage runs."""

    def __init__(self, number: int, layer: nn.Module) -> None:
        super().__init__()
        self.number, self.layer = number, layer

    def forward(self, hidden: Any, *arguments: Any, added_after: Sequence[torch.Tensor], **options: Any) -> Any:
        if isinstance(self.layer, nn.Identity):
            return hidden
        hidden = self.layer(hidden, *arguments, **options)
        return hidden + added_after[self.number] if self.number < len(added_after) else hidden


class Stage(nn.Module):
    """Some of the decoder's layers."""

    def __init__(self, model: Any, is_last: bool) -> None:
        super().__init__()
        self.model, self._is_last, self._marks = model, is_last, int(_marks_media(model.base_model))
        self._width, self._row_width = model.config.get_text_config().hidden_size, row_width(model)
        self._received: Any = None

    def embedding(self, input_ids: torch.Tensor, position_ids: Any) -> torch.Tensor:
        rows = self.model.get_decoder().embed_tokens(input_ids)
        return F.pad(rows, (0, self._row_width - self._width)).transpose(0, 1)

    def set_input_tensor(self, hidden_states: torch.Tensor) -> None:
        self._received = hidden_states

    def forward(
        self, position_ids: Any, decoder_input: Any, labels: Any, loss_mask: Any, packed_seq_params: Any, **_: Any
    ) -> torch.Tensor:
        rows = (self._received if decoder_input is None else decoder_input).transpose(0, 1)
        # Each packed sample runs alone. Recurrent layers would carry one's state into the next, whatever the mask.
        lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist() if packed_seq_params else [rows.shape[1]]
        hidden = torch.cat(list(map(self._layers, rows.split(lengths, 1), position_ids.split(lengths, -1))), 1)
        if not self._is_last:
            return torch.cat([hidden.float(), rows[..., self._width :]], -1).transpose(0, 1).contiguous()
        wanted = loss_mask.bool()
        losses = F.cross_entropy(self.model.lm_head(hidden[wanted]).float(), labels[wanted], reduction="none")
        return torch.zeros_like(loss_mask).masked_scatter(wanted, losses)

    def _layers(self, rows: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        hidden, *levels = rows[..., : self._row_width - self._marks].split(self._width, -1)
        inputs = {"inputs_embeds": hidden.contiguous(), "position_ids": position_ids}
        if self._marks:
            inputs["token_type_ids"] = rows[..., -1].long()
        return self.model.base_model(**inputs, added_after=levels, use_cache=False).last_hidden_state
