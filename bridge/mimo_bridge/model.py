"""`MimoModel`, for any DP sizes and ragged media, with encoders on their own ranks or on the language model's."""

import functools
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.mimo import MimoModel

from mimo_loader import AlignmentError
from mimo_loader.layout import LANGUAGE

from .colocated import ColocatedExchange
from .communicator import SPLIT_SIZES


class CanonicalMimoModel(MimoModel):
    """A drop-in for `MimoModel` that routes embeddings by how many each sample has. All ranks must build it."""

    _input_ids: Any = None
    _token_indices: Any = None
    _embedding_indices: Mapping[str, torch.Tensor] = {}

    @functools.wraps(MimoModel.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._relays = _relays_for(self.mimo_config.module_to_grid_map)

    @functools.wraps(MimoModel.forward, assigned=())
    def forward(self, *arguments: Any, **batch: Any) -> Any:
        self._input_ids = arguments[0] if arguments else batch.get("input_ids")
        # An encoder's batch has these where it takes more than its own placeholder, as with images and video.
        self._token_indices = batch.get("modality_token_indices")
        # A sample's sequences share its embeddings. These tell which one each placeholder takes.
        self._embedding_indices = batch.pop("embedding_indices", None) or {}
        return super().forward(*arguments, **batch)

    def _build_colocated_communicators(self) -> None:
        if names := list(self.mimo_config.modality_submodules_spec):
            exchange = ColocatedExchange(self.mimo_config.module_to_grid_map)
            self.colocated_comms = {(name, LANGUAGE): exchange for name in names}

    def _apply_colocated_comms(self, modality_embeddings: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        names, exchange = list(self.modality_submodules), next(iter(self.colocated_comms.values()))
        rows = {name: modality_embeddings.get(name, self._empty_encoder_output(name)) for name in names}
        wanted = {name: sum(self._placeholders(name, self._input_ids)) for name in names}
        wanted |= {name: int(indices.max()) + 1 for name, indices in self._embedding_indices.items()}
        # One type, since a rank without media cannot know its encoder's.
        rows = exchange({name: own.to(self.config.params_dtype) for name, own in rows.items()}, wanted)
        if self._token_indices is not None:
            for name in names:
                self._token_indices.setdefault(name, self._input_ids.new_empty(0))  # even no rows need their gradient
        return rows

    def _attach_modality_split_sizes(
        self, output: torch.Tensor, input_ids: torch.Tensor | None, encoder_name: str
    ) -> None:
        if encoder_name not in self.special_token_ids:
            return
        relay = self._relays.get(encoder_name)
        if relay and self.role.is_first_stage(encoder_name):
            relay.send(self._placeholders(encoder_name, input_ids))
        if not self.role.is_last_stage(encoder_name) or (input_ids is None and not relay):
            return  # without either, all of its rows go to one rank
        sizes = relay.receive() if relay else self._placeholders(encoder_name, input_ids)
        if output.ndim != 2:
            return
        if sum(sizes) != len(output):
            raise AlignmentError(
                f"The encoder {encoder_name!r} gave {len(output)} embeddings for {sum(sizes)} placeholders. "
                "Use the processor, and the pixel settings, that belong to this model."
            )
        setattr(output, SPLIT_SIZES, sizes)

    def _placeholders(self, encoder_name: str, input_ids: Any) -> list[int]:
        """An encoder's, in each row."""
        if input_ids is None:
            raise AlignmentError(
                f"The first stage of {encoder_name!r} has no input_ids, so it cannot tell whose embeddings go to which "
                "rank. Pass it the loader's whole batch."
            )
        if self._token_indices and encoder_name in self._token_indices:
            slots = self._token_indices[encoder_name] // input_ids.shape[1]
            return torch.bincount(slots, minlength=len(input_ids)).tolist()
        return (input_ids == self.special_token_ids[encoder_name]).sum(dim=1).tolist()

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
        for name, indices in self._embedding_indices.items():
            # Megatron counts only the gathered rows, which always fit.
            if (arrived := len(fitted.get(name, ()))) != (wanted := int(indices.max()) + 1):
                raise AlignmentError(
                    f"The encoder {name!r} gave {arrived} embeddings, and this rank's media have {wanted}. Use the "
                    "processor that belongs to this model, and draw one batch on every rank in each step."
                )
            fitted[name] = fitted[name].index_select(0, indices)
        return super().align_embeddings_by_token_positions(fitted, input_ids, special_token_ids, modality_token_indices)


def make_canonical(model: MimoModel) -> MimoModel:
    """Mix `CanonicalMimoModel` into a built model. It keeps its own class, such as Qwen3-VL's, underneath."""
    kind = type(model)
    if kind is MimoModel:
        model.__class__ = CanonicalMimoModel
    elif not isinstance(model, CanonicalMimoModel):
        model.__class__ = type(kind.__name__, (CanonicalMimoModel, kind), {})
    if not hasattr(model, "_relays"):
        model._relays = _relays_for(model.mimo_config.module_to_grid_map)
    return model


def _size_of(grid: Any, dimension: str) -> int:
    return dict(zip(grid.dim_names, grid.shape, strict=True)).get(dimension, 1)


class _SizeRelay:
    """Tells an encoder's last pipeline stage how many rows each canonical group has. Only the first stage sees text.

    All ranks must make it. It has gloo groups of its own, so that it never meets the pipeline's messages.
    """

    def __init__(self, encoder: Any, language: Any) -> None:
        ends = [[stages[0], stages[-1]] for stages in encoder.get_rank_enum(["pp"])]
        self._group: Any = dist.new_subgroups_by_enumeration(ends, backend="gloo")[0]
        self._first, self._last = next((pair for pair in ends if dist.get_rank() in pair), ends[0])
        dp = _size_of(encoder, "dp")
        self._groups = math.lcm(dp, _size_of(language, "dp")) // dp
        self._sending: deque[Any] = deque()
        self._in_flight = 2 * _size_of(encoder, "pp")  # more than the first stage can be ahead of the last

    def send(self, rows_per_slot: list[int]) -> None:
        rows = torch.tensor(rows_per_slot, device="cpu").view(self._groups, -1).sum(dim=1)
        self._sending.append(dist.isend(rows, self._last, self._group))
        if len(self._sending) > self._in_flight:
            self._sending.popleft().wait()

    def receive(self) -> list[int]:
        rows = torch.empty(self._groups, dtype=torch.int64, device="cpu")
        dist.recv(rows, self._first, self._group)
        return rows.tolist()


def _relays_for(grids: dict[str, Any] | None) -> dict[str, _SizeRelay]:
    """One for each pipelined encoder whose ranks send to more than one language rank."""
    return {
        name: _SizeRelay(grid, grids[LANGUAGE])
        for name, grid in (grids or {}).items()
        if grids and name != LANGUAGE and _size_of(grid, "pp") > 1
        if _size_of(grid, "dp") % _size_of(grids[LANGUAGE], "dp")
    }
