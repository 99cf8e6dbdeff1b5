"""What Megatron-Bridge's `vlm_step` reads, for an unsplit model. It drops every name that it does not know."""

from typing import Any

import numpy as np
import torch

from ...errors import ConfigError, DataError
from ...layout import LANGUAGE, Layout, encoders
from ..rows import TokenRows
from ..sample import Sample
from . import BatchFormat


class VlmStepFormat(BatchFormat):
    @staticmethod
    def check_layout(layout: Layout) -> None:
        if encoders(layout):
            raise ConfigError(
                f"batch_format='vlm_step' feeds an unsplit model, but the layout is {layout}; leave out the encoders, "
                "or use batch_format='megatron'."
            )

    def check_sample(self, sample: Sample) -> None:
        if others := {item.modality for item in sample.media} - {"images", "video"}:
            raise DataError(
                f"the row has {min(others)}, and Bridge's vlm_step passes on only images and video; leave it out with "
                "the dataset's ignore, or train a MIMO model"
            )

    def text_fields(self, rows: TokenRows, samples: list[Sample]) -> dict[str, Any]:
        """Every stage has the ids, from which a model may derive its positions or its mask."""
        processor, ids = self.processor, rows.input_ids(self.processor)
        fields: dict[str, Any] = {"input_ids": ids, "position_ids": rows.positions(processor), "attention_mask": None}
        fields |= rows.megatron_targets() if "labels" in self.inputs.fields else {"labels": None, "loss_mask": None}
        for side in ("q", "kv") if rows.packed else ():
            fields[f"cu_seqlens_{side}"], fields[f"cu_seqlens_{side}_padded"] = rows.unpadded_bounds(), rows.bounds()
            # A tensor, so that it stays on the host, where the step reads it.
            fields[f"max_seqlen_{side}"] = torch.tensor(rows.max_seqlen())
        visual = {} if self.inputs.decodes[LANGUAGE] else self._grids(samples)
        if "mm_token_type_ids" in processor.type_fields:
            visual["mm_token_type_ids"] = processor.builder.token_types(ids)
        return fields | {"visual_inputs": visual}

    def with_media(self, fields: dict[str, Any], media: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
        return fields | {"visual_inputs": super().with_media(fields["visual_inputs"], media)}

    def _grids(self, samples: list[Sample]) -> dict[str, np.ndarray]:
        """For a later stage, which decodes nothing."""
        grids: dict[str, np.ndarray] = {}
        for modality, adapter in self.processor.family.adapters.items():
            if shapes := [span.shape for sample in samples for span in sample.spans if span.modality == modality]:
                grids |= adapter.grid_fields(shapes)
        return grids


FORMAT = VlmStepFormat
