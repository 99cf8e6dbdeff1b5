"""Checks that all ranks hold the same samples, with one all-reduce of one number.

Everything that ranks must agree on is a claim: a name and a value. Of the n ranks that make a claim,
one adds its hash -(n - 1) times and the others add theirs once. So the sum over all ranks and claims
is zero when they agree, and its size never depends on the layout. Details travel only when it is not.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..common.hashing import digest
from ..errors import AlignmentError, ConfigError
from ..layout import LANGUAGE, Layout, Role, leads
from ..sample_source.task import Checksums

_MODULUS = 2**42 - 11  # prime, and small enough that a sum over a million ranks fits in int64
_SHOWN = 8


class Claim(NamedTuple):
    name: str
    value: str  # this rank's
    weight: int  # in the sum


class Guard:
    def __init__(self, layout: Layout, rank: int, micro_batch_size: int) -> None:
        self._layout, self._rank, self._window = layout, rank, micro_batch_size // layout.grid_size
        self._roles = [role for role in layout.roles(rank) if role.reads_text]
        # The ranks that read one group. An encoder's later stages read nothing.
        self._readers = sum(m.tp * m.cp * (m.pp if name == LANGUAGE else 1) for name, m in layout.modules.items())
        self.reset()

    def reset(self) -> None:
        # For each group and aspect: a running checksum, and the first few values to show.
        # It is replaced and never changed, so that the loader can go back to an earlier one.
        self.seen: dict[tuple[int, str], tuple[int, list[int]]] = {}

    def record(self, slots: Mapping[int, Checksums]) -> None:
        """`slots` are by their place in the micro-batch."""
        seen = dict(self.seen)
        for group in sorted({group for role in self._roles for group in role.groups}):
            own = [slots[place] for place in range(group * self._window, (group + 1) * self._window)]
            for aspect in own[0]:
                values = [slot[aspect] for slot in own]
                checksum, shown = seen.get((group, aspect), (0, []))
                if len(shown) < _SHOWN:
                    shown = [*shown, *(value for slot in values for value in slot)][:_SHOWN]
                seen[group, aspect] = (zlib.crc32(repr(values).encode(), checksum), shown)
        self.seen = seen

    def claims(self, shared: Mapping[str, Any]) -> Iterator[Claim]:
        for name, value in shared.items():
            yield Claim(name, str(value), 1 - self._layout.world_size if self._rank == 0 else 1)
        for (group, aspect), (checksum, shown) in self.seen.items():
            value = f"checksum {checksum:08x}" if aspect in ("tokens", "contents") else f"{shown} ({checksum:08x})"
            weight = sum(self._weight(role) for role in self._roles if group in role.groups)
            yield Claim(f"group {group} {aspect}", value, weight)

    def _weight(self, role: Role) -> int:
        """A colocated rank counts once for each module in which it owns a group."""
        return 1 - self._readers if role.module == LANGUAGE and leads(role) else 1

    def check(self, shared: Mapping[str, Any], group: Any) -> None:
        claims = list(self.claims(shared))
        self.reset()
        launched = dist.get_world_size(group) if dist.is_initialized() else 1
        if launched != self._layout.world_size:
            raise ConfigError(
                f"check_alignment() reaches {launched} ranks, and the layout has {self._layout.world_size}; "
                "initialise torch.distributed, and call it on every rank."
            )
        if launched == 1:
            return
        own = sum(weight * int(digest(name, value), 16) for name, value, weight in claims) % _MODULUS
        if sum_over_ranks(own, group) % _MODULUS:
            everyone: list[Any] = [None] * launched
            dist.all_gather_object(everyone, (self._rank, claims), group=group)
            raise misalignment(dict(everyone)) or AlignmentError(
                "The ranks agree on their data but not on who they are; give each its own rank."
            )


def sum_over_ranks(number: int, group: Any = None) -> int:
    total = torch.tensor([number], device="cpu" if "cpu:" in dist.get_backend_config(group) else "cuda")
    dist.all_reduce(total, group=group)
    return int(total)


def misalignment(claims_by_rank: Mapping[int, Sequence[Claim]]) -> AlignmentError | None:
    ranks_by_value: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, claims in claims_by_rank.items():
        for name, value, _ in claims:
            ranks_by_value[name][value].append(rank)
    lines = [
        f"  {name}: " + "; ".join(f"{_name(ranks)} {value}" for value, ranks in list(values.items())[:4])
        for name, values in ranks_by_value.items()
        if len(values) > 1
    ]
    if not lines:
        return None
    more = [f"  and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return AlignmentError(
        "\n".join(["The ranks disagree, so media would be paired with the wrong text:", *lines[:_SHOWN], *more])
        + "\nGive every rank the same config and data, and draw the same number of batches on each."
    )


def _name(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:_SHOWN])) + (f" and {len(ranks) - _SHOWN} more" if ranks[_SHOWN:] else "")
    return f"rank {listed} has" if len(ranks) == 1 else f"ranks {listed} have"
