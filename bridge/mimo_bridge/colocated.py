"""Hands embeddings from encoders to the language model where all of them run on the same ranks.

Read in DP order, an encoder's rows and the language model's placeholders are the same sequence, cut at other
places. So ranks first tell each other how many rows they have and want, and then swap the overlaps. Gradients take
the same way back.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mimo_loader import AlignmentError, ConfigError
from mimo_loader.layout import LANGUAGE, colocated_pairs, routes

Replicas = list[list[int]]  # a module's ranks by DP rank, counted within the ranks that exchange rows


class _Counts(NamedTuple):
    """What one rank tells the others about one encoder."""

    rows: int
    wanted: int
    width: int
    learns: int


class _Partition(NamedTuple):
    """How one module holds the rows."""

    replicas: Replicas
    edges: list[int]  # where each replica's rows start, and where the last one's end


class ColocatedExchange:
    """All ranks must make it, and call it for each micro-batch, also those that have no media."""

    def __init__(self, grids: Mapping[str, Any]) -> None:
        replicas = {name: _replicas_of(name, grid) for name, grid in grids.items()}
        groups = _exchange_groups(list(replicas.values()))
        self._ranks = next(ranks for ranks in groups if dist.get_rank() in ranks)
        self._own = self._ranks.index(dist.get_rank())
        self._group: Any = dist.new_subgroups_by_enumeration(groups)[0] if len(self._ranks) > 1 else None
        numbers = {rank: number for number, rank in enumerate(self._ranks)}
        self._replicas = {
            name: [[numbers[rank] for rank in peers] for peers in own if peers[0] in numbers]
            for name, own in replicas.items()
        }

    def __call__(self, embeddings: Mapping[str, torch.Tensor], wanted: Mapping[str, int]) -> dict[str, torch.Tensor]:
        """Each encoder's rows for this rank's language share, which has `wanted` placeholders for it."""
        names, language = sorted(embeddings), self._replicas[LANGUAGE]
        own = [_Counts(len(e := embeddings[name]), wanted[name], e.shape[1], e.requires_grad) for name in names]
        inputs, partitions = [], []
        for name, gathered in zip(names, self._gather(own, embeddings[names[0]].device), strict=True):
            source = _partition(self._replicas[name], [counts.rows for counts in gathered])
            destination = _partition(language, [counts.wanted for counts in gathered])
            self._check(name, source, destination)
            rows = embeddings[name]
            if not len(rows):  # it cannot know its encoder's width, and must still take part in the backward pass
                width = max(gathered, key=lambda counts: counts.rows).width
                rows = rows.new_empty(0, width, requires_grad=any(counts.learns for counts in gathered))
            inputs.append(rows)
            partitions.append((source, destination))
        return dict(zip(names, _Exchange.apply(self, partitions, *inputs), strict=True))

    def move(self, rows: torch.Tensor, source: _Partition, destination: _Partition) -> torch.Tensor:
        """This rank's rows under one partition -> its rows under the other."""
        sent, received = [rows[:0]] * len(self._ranks), {}
        for (sender, receiver), (i, j) in colocated_pairs(source.replicas, destination.replicas).items():
            start, stop = _overlap(source, i, destination, j)
            if sender == self._own:
                sent[receiver] = rows[start - source.edges[i] : stop - source.edges[i]]
            if receiver == self._own:
                received[sender] = stop - start
        if self._group is None:
            return rows.clone()
        sizes = [received.get(sender, 0) for sender in range(len(self._ranks))]
        arrived = rows.new_empty(sum(sizes), rows.shape[1])
        dist.all_to_all_single(arrived, torch.cat(sent), sizes, list(map(len, sent)), self._group)
        by_sender = arrived.split(sizes)
        return torch.cat([by_sender[sender] for sender in received])  # in DP order, which need not be rank order

    def destroy(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None

    def _gather(self, own: list[_Counts], device: torch.device) -> list[list[_Counts]]:
        """For each encoder, every rank's counts."""
        if self._group is None:
            return [[counts] for counts in own]
        mine = torch.tensor(own, dtype=torch.int64, device=device)
        everyone = [torch.empty_like(mine) for _ in self._ranks]
        dist.all_gather(everyone, mine, self._group)
        return [[_Counts(*counts) for counts in gathered] for gathered in torch.stack(everyone, 1).tolist()]

    def _check(self, name: str, source: _Partition, destination: _Partition) -> None:
        """Every row must have a placeholder in a share with which its own has a canonical group in common."""
        pairs = routes(len(source.replicas), len(destination.replicas))
        routed = sum(stop - start for start, stop in (_overlap(source, i, destination, j) for i, j in pairs))
        if not routed == source.edges[-1] == destination.edges[-1]:
            rows, wanted = ([b - a for a, b in itertools.pairwise(own.edges)] for own in (source, destination))
            raise AlignmentError(
                f"On the ranks {self._ranks}, the shares of {name!r} gave {rows} embeddings, and the language "
                f"model's have {wanted} placeholders. Use the processor, and the pixel settings, that belong to this "
                "model, and draw one batch on every rank in each step."
            )


class _Exchange(torch.autograd.Function):
    """One node for all encoders, so that every rank meets their collectives in the same order."""

    @staticmethod
    def forward(
        context: Any, exchange: ColocatedExchange, partitions: list[tuple[_Partition, _Partition]], *rows: torch.Tensor
    ) -> Any:
        context.exchange, context.partitions = exchange, partitions
        return tuple(exchange.move(own, *pair) for own, pair in zip(rows, partitions, strict=True))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        each = zip(gradients, context.partitions, context.needs_input_grad[2:], strict=True)
        return None, None, *(context.exchange.move(own, *pair[::-1]) if learns else None for own, pair, learns in each)


def _replicas_of(name: str, grid: Any) -> Replicas:
    sizes = dict(zip(grid.dim_names, grid.shape, strict=True))
    if sizes.get("pp", 1) > 1 or sizes.get("cp", 1) > 1:
        raise ConfigError(f"The grid of {name!r} is {sizes}, and colocated modules need pp=1 and cp=1; use tp and dp.")
    if "tp" not in sizes:
        return [[grid.rank_offset + number] for number in range(grid.size)]
    return grid.get_rank_enum(["tp"])


def _exchange_groups(modules: Sequence[Replicas]) -> list[list[int]]:
    """Sets of ranks that hold the same canonical groups in every module. Each need wait for no other."""
    count = math.gcd(*map(len, modules))

    def split(replicas: Replicas) -> list[list[int]]:
        return [sorted(itertools.chain(*own)) for own in itertools.batched(replicas, len(replicas) // count)]

    first, *others = map(split, modules)
    return first if all(other == first for other in others) else [sorted(itertools.chain(*first))]


def _partition(replicas: Replicas, rows_by_rank: list[int]) -> _Partition:
    if any(rows_by_rank[rank] != rows_by_rank[peers[0]] for peers in replicas for rank in peers):
        raise AlignmentError(
            f"Tensor-parallel peers have different numbers of embeddings or placeholders: {rows_by_rank}. Give the "
            "loader the model's own layout, as from Layout.from_grids()."
        )
    return _Partition(replicas, list(itertools.accumulate((rows_by_rank[peers[0]] for peers in replicas), initial=0)))


def _overlap(source: _Partition, i: int, destination: _Partition, j: int) -> tuple[int, int]:
    start = max(source.edges[i], destination.edges[j])
    return start, max(start, min(source.edges[i + 1], destination.edges[j + 1]))
