"""The arguments of `MimoModel.forward`. Those that a rank's stage does not take are None."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

from ...models.processor import encoder_key
from ..rows import TokenRows
from ..sample import Sample
from . import BatchFormat

MEGATRON_FIELDS = (
    "input_ids",
    "position_ids",
    "attention_mask",
    "labels",
    "loss_mask",
    "modality_inputs",
    "cu_seqlens",
    "cu_seqlens_padded",
    "max_seqlen",
    "modality_token_indices",
)


class MegatronFormat(BatchFormat):
    one_tensor_per_module, shares_media, empty_fields = True, True, MEGATRON_FIELDS

    def text_fields(self, rows: TokenRows, samples: list[Sample]) -> dict[str, Any]:
        ids, wanted = rows.input_ids(self.processor), self.inputs.fields
        fields: dict[str, Any] = {"input_ids": ids}
        shared = self._embedding_indices(samples)
        if "position_ids" in wanted:
            fields["position_ids"] = rows.positions(self.processor)
        else:  # an encoder counts its rows by the placeholders, so repeats must not show
            for key, indices in shared.items():
                places = self._token_indices(ids.ravel())[key]
                ids.flat[np.delete(places, np.unique(indices, return_index=True)[1])] = self.processor.builder.pad_id
        if "labels" in wanted:
            fields |= rows.megatron_targets()
        if rows.packed:
            fields["cu_seqlens"], fields["cu_seqlens_padded"] = rows.unpadded_bounds()[None], rows.bounds()[None]
            fields["max_seqlen"] = np.array([rows.max_seqlen()])
        # An encoder counts its rows by its own placeholder, and must be told where it also takes another.
        if any(self.inputs.hosts[name] != name for sample in samples for name, _ in sample.encoded.values()):
            wanted += ("modality_token_indices",)
        if "modality_token_indices" in wanted:
            fields["modality_token_indices"] = self._token_indices(ids.ravel())
        batch = {name: fields.get(name) if name in wanted else None for name in MEGATRON_FIELDS}
        # Only where it is needed, since MimoModel itself does not take it.
        return batch | {"embedding_indices": shared} if shared and "embedding_indices" in wanted else batch

    def with_media(self, fields: dict[str, Any], media: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for modality, tensors in media.items():
            names = self.processor.family.adapters[modality].megatron_names
            renamed = {names.get(key, key): tensor for key, tensor in tensors.items() if names.get(key, key)}
            encoders = inputs.setdefault(self.inputs.input_keys[modality], {})
            encoders[encoder_key(self.config, self.processor, modality)] = renamed
        return fields | {"modality_inputs": inputs or None}

    def _embedding_indices(self, samples: list[Sample]) -> dict[str, np.ndarray]:
        """For each encoder of which an embedding is used twice: the row that each of its placeholders takes."""
        if all(len(sample.sequences) == 1 for sample in samples):
            return {}
        keys, rows, indices = self.inputs.input_keys, Counter[str](), defaultdict(list)
        for sample in samples:
            own = {}
            for span in sample.spans:
                own[span.item] = rows[keys[span.modality]] + np.arange(span.placeholders)
                rows[keys[span.modality]] += span.placeholders
            for span in (span for sequence in sample.sequences for span in sequence.spans):
                indices[keys[span.modality]].append(own[span.item])
        return {key: np.concatenate(own) for key, own in indices.items() if sum(map(len, own)) > rows[key]}

    def _token_indices(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        # MimoModel wants an entry for every encoder that sends to it, even one that sends no rows.
        masks = {name: np.zeros(len(ids), bool) for name in self.inputs.encoders}
        text = np.ones(len(ids), bool)
        for modality, key in self.inputs.input_keys.items():
            own = ids == self.processor.builder.placeholder_ids[modality]
            if own.any():
                masks[key] = own | masks.get(key, False)
                text &= ~own
        return {key: np.flatnonzero(mask) for key, mask in {**masks, "text": text}.items()}


FORMAT = MegatronFormat
