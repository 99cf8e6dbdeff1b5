"""`MimoModel`, for encoders whose DP size is larger than the language model's or does not divide it."""

import functools
from typing import Any

import torch
from megatron.core.models.mimo import MimoModel

from mimo_loader import AlignmentError
from mimo_loader.layout import LANGUAGE

from .communicator import SPLIT_SIZES


class CanonicalMimoModel(MimoModel):
    """A drop-in for `MimoModel` that always tells the bridge how many rows each slot has."""

    _token_indices: dict[str, torch.Tensor] | None = None

    @functools.wraps(MimoModel.forward, assigned=())
    def forward(self, *arguments: Any, **batch: Any) -> Any:
        # An encoder's batch has these where it takes more than its own placeholder, as with images and video.
        self._token_indices = batch.get("modality_token_indices")
        return super().forward(*arguments, **batch)

    def _attach_modality_split_sizes(
        self, output: torch.Tensor, input_ids: torch.Tensor | None, encoder_name: str
    ) -> None:
        token = self.special_token_ids.get(encoder_name)
        if token is None or output.ndim != 2 or not self.role.is_last_stage(encoder_name):
            return
        if input_ids is None:  # a later pipeline stage, which reads nothing
            grids = self.mimo_config.module_to_grid_map
            own, language = (grids[name].shape[grids[name].dim_names.index("dp")] for name in (encoder_name, LANGUAGE))
            if own % language == 0:  # all of its rows go to one rank
                return
            raise AlignmentError(
                f"The last stage of {encoder_name!r} has no input_ids, so it cannot tell whose embeddings go to "
                "which rank. Give the encoder pp=1, or a DP size that is a multiple of the language model's."
            )
        if self._token_indices and encoder_name in self._token_indices:
            slots = self._token_indices[encoder_name] // input_ids.shape[1]
            sizes = torch.bincount(slots, minlength=len(input_ids)).tolist()
        else:
            sizes = (input_ids == token).sum(dim=1).tolist()
        if sum(sizes) != len(output):
            raise AlignmentError(
                f"The encoder {encoder_name!r} gave {len(output)} embeddings for {sum(sizes)} placeholders. "
                "Use the processor, and the pixel settings, that belong to this model."
            )
        setattr(output, SPLIT_SIZES, sizes)

    def align_embeddings_by_token_positions(
        self,
        modality_embeddings: dict[str, torch.Tensor],
        input_ids: torch.Tensor,
        special_token_ids: dict[str, int],
        modality_token_indices: dict[str, torch.Tensor] | None = None,
    ) -> Any:
        # An encoder that is wider than the language model, as with DeepStack, sends wide rows even when it
        # sends none. Reshaped, they fit, and still get their gradient.
        width = self.config.hidden_size
        fitted = {name: rows if len(rows) else rows.reshape(0, width) for name, rows in modality_embeddings.items()}
        return super().align_embeddings_by_token_positions(fitted, input_ids, special_token_ids, modality_token_indices)


def make_canonical(model: MimoModel) -> MimoModel:
    """Mix `CanonicalMimoModel` into a built model. It keeps its own class, such as Qwen3-VL's, underneath."""
    kind = type(model)
    if kind is MimoModel:
        model.__class__ = CanonicalMimoModel
    elif not isinstance(model, CanonicalMimoModel):
        model.__class__ = type(kind.__name__, (CanonicalMimoModel, kind), {})
    return model
