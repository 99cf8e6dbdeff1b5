"""One rank's chunk of a transformers model, an encoder or a pipeline stage, behind the interfaces of `MimoModel`.

One rule cuts them all. The model is built without weights, what other ranks run is taken out, and transformers
then reads the weights of what is left.

Megatron passes one tensor from an encoder to the language model, and from stage to stage. Whatever else a model
needs there travels in further columns of its rows, which start as zero for text: the features that DeepStack adds after
each of the first layers, and then one of two. A model that lets an image's tokens see each other has a mark on media.
A mixture of experts has its sample's auxiliary loss so far.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mimo_loader import ConfigError
from mimo_loader.common import patched
from mimo_loader.layout import LANGUAGE, Role
from mimo_loader.models.model_config import model_class, towers_of

from .groups import Grids, ModelChunk, transformer_config

# Others may do more between their modules than the rule knows of, and would then train wrongly without a sign.
_TESTED = (
    *("gemma3", "idefics3", "llava", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def load(
    name: str, dtype: torch.dtype = torch.float32, cut: Callable[[Any], None] = lambda model: None
) -> tuple[Any, set[str]]:
    """The model, and the stored weights that it has no place for. `cut` changes it before any weight is read."""
    kind, config = model_class(name)
    if config.model_type not in _TESTED:
        raise ConfigError(
            f"{name!r} is a {config.model_type} model, and this recipe can split only {', '.join(_TESTED)}. Train it "
            "unsplit, with transformers' Trainer or Lightning."
        )
    construct = kind.__init__

    def construct_and_cut(model: Any, *arguments: Any, **options: Any) -> None:
        construct(model, *arguments, **options)
        cut(model)

    try:
        with patched(kind, "__init__", construct_and_cut):
            model, found = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {error} Give a hub name or a saved folder.") from error
    if missing := sorted(found["missing_keys"]):
        raise ConfigError(
            f"{name!r} lacks {len(missing)} weights, such as {missing[0]}, which each rank would draw for itself. "
            "Load it with transformers once, and save it whole."
        )
    return model, set(found["unexpected_keys"])


def build(grids: Grids, role: Role, name: str, modality: str | None, aux_loss_coeff: float | None = None) -> ModelChunk:
    """The encoder of a modality, or else a stage of the language model."""
    groups, pp = grids.groups_of(role.module), grids.layout.modules[LANGUAGE].pp
    model, _ = load(name, cut=lambda own: _keep_encoder(own, modality) if modality else _keep_stage(own, role, pp))
    weights, decoder = dict(model.named_parameters()), model.get_decoder()
    config = transformer_config(grids.layout, _row_width(model))
    if modality:
        encoder = (AudioEncoder if modality == "audio" else Encoder)(model.base_model)
        return ModelChunk(role, groups, encoder, config, weights)
    tied = next((key for key, weight in weights.items() if _is_tied(model) and weight is model.lm_head.weight), None)
    decoder.layers = nn.ModuleList(Layer(number, layer) for number, layer in enumerate(decoder.layers))
    return ModelChunk(role, groups, Stage(model, role.last_stage, aux_loss_coeff), config, weights, tied)


def _keep_encoder(model: Any, modality: str) -> None:
    others = [tower for own, tower in towers_of(model).items() if own != modality]
    _remove(model, [model.get_decoder(), model.lm_head, *others])


def _keep_stage(model: Any, role: Role, stages: int) -> None:
    decoder = model.get_decoder()
    count = len(decoder.layers)
    if stages > count:
        raise ConfigError(f"pp={stages} is more than the model's {count} layers; lower it.")
    own = range(role.pp_rank * count // stages, (role.pp_rank + 1) * count // stages)
    foreign = [child for child in model.base_model.children() if child is not decoder]
    foreign += [layer for number, layer in enumerate(decoder.layers) if number not in own]
    foreign += [] if role.last_stage else [decoder.norm]
    # A tied weight is stored under one of its two names, so a stage that needs it keeps both.
    if not (_is_tied(model) and (role.first_stage or role.last_stage)):
        foreign += [] if role.first_stage else [decoder.embed_tokens]
        foreign += [] if role.last_stage else [model.lm_head]
    _remove(model, foreign)


def _remove(model: Any, modules: list[nn.Module]) -> None:
    """Each gives way to a module that passes its input on, so that the others keep their names."""
    for name in [name for name, module in model.named_modules() if module in modules]:
        model.set_submodule(name, nn.Identity())
    left = dict(model.named_parameters(remove_duplicate=False))
    model.all_tied_weights_keys = {copy: source for copy, source in model.all_tied_weights_keys.items() if copy in left}


def _is_tied(model: Any) -> bool:
    return "lm_head.weight" in model.all_tied_weights_keys


def _row_width(model: Any) -> int:
    levels = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    return model.config.get_text_config().hidden_size * (1 + levels) + _has_last_column(model.base_model)


def _has_last_column(base: Any) -> bool:
    return _marks_media(base) or _has_experts(base)


def _has_experts(base: Any) -> bool:
    return hasattr(base.config.get_text_config(), "num_experts_per_tok")


def _marks_media(base: Any) -> bool:
    return "token_type_ids" in inspect.signature(base.forward).parameters


def _rows(features: Any) -> torch.Tensor:
    """From one tensor, or one for each item."""
    items = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([own.reshape(-1, own.shape[-1]) for own in items]).float()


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
        rows = torch.cat(list(map(_rows, levels)), 1)
        return F.pad(rows, (0, int(_has_last_column(self.base))), value=float(_marks_media(self.base)))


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

    def __init__(self, model: Any, is_last: bool, aux_loss_coeff: float | None) -> None:
        super().__init__()
        base, self._text = model.base_model, model.config.get_text_config()
        if aux_loss_coeff and not _has_experts(base):
            raise ConfigError(f"{model.config.model_type} has no experts to balance; leave out --moe-aux-loss-coeff.")
        if aux_loss_coeff is None:
            aux_loss_coeff = self._text.router_aux_loss_coef if _has_experts(base) else 0.0
        self.model, self._is_last, self._marks, self.aux_coeff = model, is_last, _marks_media(base), aux_loss_coeff
        self._width, self._row_width = self._text.hidden_size, _row_width(model)
        self._features = self._row_width - _has_last_column(base)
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
        rows = torch.cat(list(map(self._layers, rows.split(lengths, 1), position_ids.split(lengths, -1))), 1)
        if not self._is_last:
            return rows.transpose(0, 1).contiguous()
        wanted = loss_mask.bool()
        logits = self.model.lm_head(rows[..., : self._width][wanted])
        losses = F.cross_entropy(logits.float(), labels[wanted], reduction="none")
        if self.aux_coeff:
            losses = losses + self.aux_coeff * rows[..., -1][wanted]
        return torch.zeros_like(loss_mask).masked_scatter(wanted, losses)

    def _layers(self, rows: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        """The rows after this stage. Each of the batch holds one sample."""
        hidden, *levels = rows[..., : self._features].split(self._width, -1)
        last, balances = rows[..., self._features :], self.training and self.aux_coeff > 0
        inputs: dict[str, Any] = {"inputs_embeds": hidden.contiguous(), "position_ids": position_ids}
        if self._marks:
            inputs["token_type_ids"] = last[..., 0].long()
        if balances:
            inputs["output_router_logits"] = True
        output = self.model.base_model(**inputs, added_after=levels, use_cache=False)
        for logits in output.router_logits if balances else ():
            imbalance = _imbalance(logits, position_ids, self._text.num_experts_per_tok)
            last = last + imbalance[:, None, None] / self._text.num_hidden_layers
        return torch.cat([output.last_hidden_state.float(), *levels, last], -1)


def _imbalance(router_logits: torch.Tensor, position_ids: torch.Tensor, top_k: int) -> torch.Tensor:
    """The Switch Transformer's loss in one layer, for each sample alone, so that it does not depend on the layout."""
    real = position_ids[0] > 0  # along three axes, only padding and a sample's first token are at 0
    real[:, 0] = True
    share = (real / real.sum(1, keepdim=True))[..., None]
    probabilities = router_logits.float().softmax(-1).unflatten(0, real.shape)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
    return ((chosen * share).sum(1) * (probabilities * share).sum(1)).sum(-1) * probabilities.shape[-1]
