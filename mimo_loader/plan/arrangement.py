"""What a global batch costs each rank, and so how it is dealt out over its micro-batches."""

from collections.abc import Sequence

import numpy as np

from ..config import LoaderConfig, global_batch_size, keeps_lanes
from .balance import Work, balance
from .entries import Costs
from .first_balance import first_balance
from .slots import Slot

# A sample of this many tokens costs as much in attention as in all else, in a model about 2,700 wide.
_ATTENTION_PARITY = 32_768
_RULE_FOLLOWS = 0  # in a geometry, where it can be no DP size


def with_attention(tokens: np.ndarray) -> np.ndarray:
    return tokens + tokens * tokens // _ATTENTION_PARITY


class Arranger:
    def __init__(self, config: LoaderConfig, costs: Costs) -> None:
        self._config, self._costs, self._loads, self._size = config, costs, costs.loads, config.micro_batch_size
        self._is_packed = config.packing != "none"

    def geometry(self, by_first_rule: bool) -> list[int]:
        """All that the arrangement depends on, beside the samples."""
        config = self._config
        sizes = [self._size, global_batch_size(config), *(load.dp for load in self._loads)]
        rule = [self._is_packed, config.pad_to_seq_length, keeps_lanes(config)]
        digest = [] if self._costs.digest is None else [self._costs.digest]
        return sizes if by_first_rule else [*sizes, _RULE_FOLLOWS, *map(int, rule), *digest]

    def arranged(self, slots: list[Slot], by_first_rule: bool) -> list[Slot]:
        """Empty slots come first, since they stand for micro-batches that have passed."""
        return [slot for slot in slots if not slot] + self._balanced([slot for slot in slots if slot], by_first_rule)

    def _balanced(self, slots: list[Slot], by_first_rule: bool) -> list[Slot]:
        ids = np.array([draw.sample_id for slot in slots for draw in slot])
        starts = np.cumsum([0, *map(len, slots[:-1])])
        tokens = [load.tokens(ids) for load in self._loads]
        works = [Work(np.add.reduceat(own, starts), load.dp) for own, load in zip(tokens, self._loads, strict=True)]
        if by_first_rule:
            order = first_balance([work.costs for work in works], [work.ranks for work in works], self._size)
            return [slots[number] for number in order]
        if self._costs.lengths:  # tokens stand for memory, and these for time
            works += self._language_time(np.add.reduceat(with_attention(tokens[-1]), starts))
        return [slots[number] for number in balance(works, self._size, self._lanes())]

    def _language_time(self, compute: np.ndarray) -> list[Work]:
        if self._is_packed:
            return [Work(compute, self._loads[-1].dp)]
        # A rank pads to its longest sample, so a micro-batch takes as long as if each slot had its own rank.
        return [] if self._config.pad_to_seq_length else [Work(compute, self._size)]

    def _lanes(self) -> np.ndarray | None:
        """A number for each stretch of the micro-batch that lies within one rank of every module."""
        if not keeps_lanes(self._config):
            return None
        return np.sum([np.arange(self._size) * load.dp // self._size for load in self._loads], axis=0)


def is_of_first_rule(geometry: Sequence[int]) -> bool:
    return _RULE_FOLLOWS not in geometry


def described(geometry: Sequence[int]) -> str:
    end = len(geometry) if is_of_first_rule(geometry) else geometry.index(_RULE_FOLLOWS)
    micro, whole, *dp_sizes = geometry[:end]
    switches = zip(("packing", "pad_to_seq_length", "keep_lanes"), geometry[end + 1 :], strict=False)
    settings = "".join(f", {name} {'on' if is_on else 'off'}" for name, is_on in switches)
    settings += "".join(f", costs {digest:x}" for digest in geometry[end + 4 :])
    return f"micro-batch {micro}, global batch {whole}, DP sizes {dp_sizes}{settings}"
