"""The arguments of an unsplit transformers model."""

from typing import Any

import numpy as np
import torch

from ...errors import ConfigError, DataError, EveryRankFault
from ...layout import LANGUAGE, Layout, encoders
from ...models.checks import has_linear_kernels, takes_bounds
from ...models.proof import example_sequence
from ..rows import IGNORED, TokenRows
from ..sample import FILLER, Sample
from . import BatchFormat


class ExactTensor(torch.Tensor):
    """Positions or seconds. Lightning, DeepSpeed and FSDP cast every float of a batch to 16 bits, where 257 is 256.

    Its own `to` moves it and leaves out that cast. All that is computed from it is a plain tensor.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def to(self, *arguments: Any, **options: Any) -> torch.Tensor:
        result = super().to(*arguments, **options)
        if result.dtype in (torch.bfloat16, torch.float16):
            result = super().to(result.device)
        return result.as_subclass(ExactTensor) if result.is_floating_point() else result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone().as_subclass(ExactTensor)


class TransformersFormat(BatchFormat):
    @staticmethod
    def check_layout(layout: Layout) -> None:
        if encoders(layout) or layout.modules[LANGUAGE].pp > 1:
            raise ConfigError(
                f"batch_format='transformers' feeds an unsplit model, but the layout is {layout}; use "
                "Layout.data_parallel(n), or batch_format='megatron'."
            )

    def check_sample(self, sample: Sample) -> None:
        if odd := {weight for sequence in sample.sequences for weight in sequence.weights.tolist()} - {0, 1}:
            raise DataError(
                f"an answer has the weight {min(odd):g}, and transformers' labels can only count a token or leave it "
                "out; use batch_format='megatron', whose loss_mask carries weights, or give only 0 and 1"
            )

    def in_order(self, rows: list[list[Sample]]) -> list[list[Sample]]:
        """TRL takes all chosen sides, and then all rejected ones. Its mean would count a pair that has no loss."""
        if self.config.objective != "preference":
            return rows
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        if self.inputs.drops_idle_pairs:  # one stays if there is no other, since every rank must run the model
            pairs = [pair for pair in pairs if any(row[0].supervised_tokens for row in pair)] or pairs[:1]
        return [chosen for chosen, _ in pairs] + [rejected for _, rejected in pairs]

    def add_fillers(self, slots: list[list[Sample]], training: bool) -> None:
        """One for each call of a tower that this share would not make.

        DDP waits for the gradients of a tower that was not called. FSDP and ZeRO-3 gather a tower's weights in every
        call, so all ranks must make as many, and a model calls its vision tower once for images and once for video.
        """
        if not (training or self.inputs.has_peers):
            return
        calls = self.inputs.hosts if self.inputs.has_peers else self.inputs.input_keys
        made = {calls[span.modality] for slot in slots for sample in slot for span in sample.spans}
        # Behind a sample, which cannot see them. A row of their own would be padded to the longest.
        host = slots[-1] if self.config.packing != "none" else min(slots, key=lambda slot: slot[0].tokens)
        used = self._used_modalities()
        if self.inputs.is_sharded and self.inputs.has_peers and (unforeseen := made - {calls[name] for name in used}):
            raise DataError(
                f"A row has {min(unforeseen)}, which neither the data's columns nor its first row show, so the other "
                "ranks would not call that sharded tower. Give it a column, or put such a row first."
            )
        for modality in used:
            if calls[modality] not in made:
                made.add(calls[modality])
                host.append(self._filler(modality))

    def text_fields(self, rows: TokenRows, samples: list[Sample]) -> dict[str, Any]:
        """The model shifts `labels` itself. It cannot do that, nor derive positions, for a row that CP has cut."""
        sequences, processor = rows.sequences, self.processor
        ids = rows.input_ids(processor)
        fields: dict[str, Any] = {"input_ids": ids, "labels": rows.labels()}
        if self.config.objective == "preference":
            fields["completion_mask"] = (fields.pop("labels") != IGNORED).astype(np.int64)
        fields |= {name: processor.builder.token_types(ids) for name in processor.type_fields}
        if self.inputs.cuts_rows:
            fields["shift_labels"] = rows.labels(shift=1)
        if not rows.packed:
            if self.inputs.cuts_rows or processor.family.overrules_positions(sequences):
                fields["position_ids"] = rows.positions(processor)
            return {**fields, "attention_mask": rows.fill([np.ones_like(own.ids) for own in sequences], 0)}
        # transformers keeps packed samples apart by their restarting positions, if it has no mask and no cache.
        positions = rows.positions(processor)
        if positions.ndim == 3:
            positions = np.concatenate([rows.counted_positions()[None].astype(positions.dtype), positions])
        if takes_bounds(processor.family.model_config):
            fields |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), rows.bounds())
            fields |= dict.fromkeys(("max_length_q", "max_length_k"), int(rows.max_seqlen()))
        if has_linear_kernels(processor.family.model_config):
            fields["seq_idx"] = rows.seq_idx()
        return {**fields, "position_ids": positions, "use_cache": False}

    def with_media(self, fields: dict[str, Any], media: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
        batch = super().with_media(fields, media)
        return batch | {name: value.as_subclass(ExactTensor) for name, value in batch.items() if _is_exact(name, value)}

    def _used_modalities(self) -> list[str]:
        """A tower that the data never uses has no gradients on any rank, and is the model's to freeze."""
        towers = self.inputs.input_keys
        used = self.reader.with_carried(self.reader.catalog.modalities) & towers.keys()
        if towers[first := self.processor.modalities[0]] not in map(towers.get, used):
            used.add(first)
        if self.inputs.is_sharded:  # the first rows do not show all that a dataset holds
            used = {name for name in towers if towers[name] in map(towers.get, used)}
        return [name for name in towers if name in used]

    def _filler(self, modality: str) -> Sample:
        adapter = self.processor.family.adapters[modality]
        shape = adapter.examples.cheapest
        try:
            sample = Sample(FILLER, [example_sequence(self.processor.builder, modality, [shape])])
        except EveryRankFault as fault:
            raise ConfigError(
                f"A shard without {modality} needs a blank one, to keep in step with other ranks, but {fault}."
            ) from None
        sample.drop_loss()
        sample.encoded[0] = modality, adapter.encode(self.reader.blank(modality, shape), shape)
        return sample


def _is_exact(name: str, value: Any) -> bool:
    """Pixels and features have more axes than a clip's seconds."""
    return torch.is_tensor(value) and value.is_floating_point() and (name == "position_ids" or value.ndim == 1)


FORMAT = TransformersFormat
