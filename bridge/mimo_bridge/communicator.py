"""Megatron's bridge, for any two DP sizes and for samples with different numbers of embeddings.

A sender and a receiver exchange the rows of the canonical groups that both own. Gradients go back
split as the rows arrived. These classes override private methods of megatron-core 0.21, whose
signatures the tests pin.
"""

import itertools
from collections import deque
from typing import Any

import torch
from megatron.core.pipeline_parallel.bridge_communicator import BridgeCommunicator, CommRole, RankCommInfo
from megatron.core.pipeline_parallel.multimodule_communicator import MultiModulePipelineCommunicator

from mimo_loader import AlignmentError, ConfigError
from mimo_loader.layout import routes

SPLIT_SIZES = "_mimo_bridge_split_sizes"  # megatron-core's attribute for each slot's number of rows


class CanonicalBridgeCommunicator(BridgeCommunicator):
    """A drop-in for `BridgeCommunicator`. Set `forward_only` while no gradients will go back."""

    forward_only = False

    def build_comm_map(self, src_tp_leaders: list[int], dest_tp_leaders: list[int]) -> None:
        self._received: deque[list[int]] = deque()
        self._groups_per_peer: list[int] = []
        for grid in (self.src_grid, self.dest_grid):
            self.comm_map.update({grid.rank_offset + i: RankCommInfo() for i in range(grid.size)})
        for (source, destination), groups in routes(len(src_tp_leaders), len(dest_tp_leaders)).items():
            sender, receiver = src_tp_leaders[source], dest_tp_leaders[destination]
            self.comm_map[sender].role, self.comm_map[receiver].role = CommRole.SENDER, CommRole.RECEIVER
            self.comm_map[sender].send_to_ranks.append(receiver)
            self.comm_map[receiver].recv_from_ranks.append(sender)
            if sender == self.current_rank:
                self._groups_per_peer.append(groups)
        if self.skip_shape_exchange and len(dest_tp_leaders) % len(src_tp_leaders):
            raise ConfigError(
                f"At DP {len(src_tp_leaders)} to {len(dest_tp_leaders)} a rank receives from several senders, "
                "and cannot derive each one's shape; leave skip_shape_exchange off."
            )

    def _split_tensor_at_batch_dim(self, aggregated_tensor: torch.Tensor, num_splits: int) -> list[torch.Tensor]:
        rows = aggregated_tensor.shape[self._batch_dim]
        if self.comm_map[self.current_rank].role is CommRole.SENDER:
            sizes = self._rows_per_receiver(rows, getattr(aggregated_tensor, SPLIT_SIZES, None))
        else:
            sizes = self._rows_per_sender(rows, num_splits)
        return [part.contiguous() for part in aggregated_tensor.split(sizes, self._batch_dim)]

    def _communicate_shapes(
        self,
        tensor_to_send_next: Any = None,
        recv_next: bool = False,
        recv_prev: bool = False,
        tensor_to_send_prev: Any = None,
    ) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        forward, backward = super()._communicate_shapes(tensor_to_send_next, recv_next, recv_prev, tensor_to_send_prev)
        if len(forward) > 1 and self.requires_backward and not self.forward_only:
            self._received.append([shape[self._batch_dim] for shape in forward])
        return self._one_width(forward), self._one_width(backward)

    def _one_width(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Give the parts without rows the other parts' width, so that they can be joined.

        An encoder rank without images cannot know how wide its output would have been.
        """
        dim = self._batch_dim
        fullest = max(shapes, key=lambda shape: shape[dim], default=())
        return [shape if shape[dim] else (*fullest[:dim], 0, *fullest[dim + 1 :]) for shape in shapes]

    def _rows_per_receiver(self, rows: int, per_slot: Any) -> list[int]:
        groups = sum(self._groups_per_peer)
        if len(self._groups_per_peer) == 1:
            return [rows]
        per_slot = [rows // groups] * groups if per_slot is None else [int(size) for size in per_slot]
        if len(per_slot) % groups or sum(per_slot) != rows:
            raise AlignmentError(
                f"Rank {self.current_rank} cannot split {rows} rows over its {groups} canonical groups by the "
                f"sizes {per_slot}. Use CanonicalMimoModel and a micro-batch that the grid divides, or set the "
                f"tensor's {SPLIT_SIZES} to each sample's rows."
            )
        sizes = iter(per_slot)
        return [sum(itertools.islice(sizes, count * len(per_slot) // groups)) for count in self._groups_per_peer]

    def _rows_per_sender(self, rows: int, senders: int) -> list[int]:
        if senders == 1:
            return [rows]
        sizes = self._received.popleft() if self._received else None
        if sizes is None or sum(sizes) != rows:
            raise AlignmentError(
                f"Rank {self.current_rank} has a gradient of {rows} rows, but the oldest embeddings that await "
                f"one had {sizes}. Send gradients in order, and set forward_only while evaluating."
            )
        return sizes


class CanonicalPipelineCommunicator(MultiModulePipelineCommunicator):
    """A drop-in for `MultiModulePipelineCommunicator` whose bridges are canonical."""

    def _build_bridge_comms(self) -> None:
        grids = self.module_to_grid_map
        self.bridge_comms.extend(
            CanonicalBridgeCommunicator(
                grids[source],
                grids[destination],
                dim_mapping=self.dim_mapping,
                comm_dtype=self._bridge_comm_dtype(source),
                src_module_name=source,
                dest_module_name=destination,
                tensor_ndim=self.module_output_ndim.get(source, 3),
                skip_shape_exchange=source in self.bridge_recv_shape_fns,
                requires_backward=self.bridge_requires_backward.get(source, True),
            )
            for source in grids
            for destination in self.topology[source]
        )

    @property
    def current_stage(self) -> int:
        """Counted back from the last, or the shallower of two encoders would run too far ahead, and hang."""
        name, own = next(iter(self.rank_module_map.items()))
        return self.total_stages - self._stages_from(name) + own.pp_rank

    def _stages_from(self, module: str) -> int:
        grid = self.module_to_grid_map[module]
        return grid.shape[grid.dim_names.index("pp")] + max(map(self._stages_from, self.topology[module]), default=0)

    def set_forward_only(self, forward_only: bool) -> None:
        super().set_forward_only(forward_only)
        for bridge in self.bridge_comms:
            bridge.forward_only = forward_only
