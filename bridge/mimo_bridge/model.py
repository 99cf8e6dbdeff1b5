"""`MimoModel`, for encoders whose DP size is larger than the language model's or does not divide it."""

import torch
from megatron.core.models.mimo import MimoModel

from mimo_loader import AlignmentError
from mimo_loader.layout import LANGUAGE

from .communicator import SPLIT_SIZES


class CanonicalMimoModel(MimoModel):
    """A drop-in for `MimoModel` that always tells the bridge how many rows each slot has."""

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
        sizes = (input_ids == token).sum(dim=1).tolist()
        if sum(sizes) != len(output):
            raise AlignmentError(
                f"The encoder {encoder_name!r} gave {len(output)} embeddings for {sum(sizes)} placeholders. "
                "Use the processor, and the pixel settings, that belong to this model."
            )
        setattr(output, SPLIT_SIZES, sizes)
